//! The values of labels that exist only for the metrics.

#[derive(Clone, Copy, strum::IntoStaticStr, strum::VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum Ec2Call {
    Describe,
    Terminate,
    DescribeAttribute,
}

#[derive(Clone, Copy, strum::IntoStaticStr, strum::VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum QueueCall {
    Connect,
    Send,
    Receive,
    Ack,
    Visibility,
    Depth,
}

#[derive(Clone, Copy, strum::IntoStaticStr, strum::VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum ApiCall {
    Get,
    List,
    Watch,
    Patch,
    Delete,
    Evict,
    Event,
    Lease,
    Review,
}

/// Work that lived only in a message or a channel, and was given up.
#[derive(Clone, Copy, strum::IntoStaticStr, strum::VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum Dropped {
    /// A change in the cluster that the bridge had no room for.
    Change,
    /// A vanished object that a follower had no room to remember.
    Handover,
    /// A task that the leader did not get into the queue.
    Unsent,
    /// A warning, a recommendation or a notice whose time ran out before it was acted on.
    Expired,
    /// A post that the webhook refused, or did not take in time.
    Post,
}

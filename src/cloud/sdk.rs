//! The AWS SDK behind the `Ec2` trait.

use super::{Ec2, Query};
use crate::{
    classify,
    termination::{Fault, Instance, InstanceId, NODEPOOL, State, secs},
};
use async_trait::async_trait;
use aws_config::{SdkConfig, retry::RetryConfig, timeout::TimeoutConfig};
use aws_sdk_ec2::{
    Client,
    error::ProvideErrorMetadata,
    primitives::DateTime,
    types::{self, Filter, InstanceAttributeName},
};
use jiff::Timestamp;

/// Small pages bound the memory that the SDK's large instance type takes.
const PAGE_SIZE: i32 = 500;

/// The standard chains. The SDK does not retry, because a retry of ours is a message and respects the rate limit.
pub async fn load_config() -> SdkConfig {
    let timeouts = TimeoutConfig::builder().connect_timeout(secs(5)).operation_timeout(secs(15)).build();
    aws_config::from_env().retry_config(RetryConfig::disabled()).timeout_config(timeouts).load().await
}

pub async fn caller_account(aws: &SdkConfig) -> Result<String, Fault> {
    let identity = aws_sdk_sts::Client::new(aws).get_caller_identity().send().await;
    let identity = identity.map_err(|error| classify::aws("sts:GetCallerIdentity", &error))?;
    identity.account().map(crate::text::printable).ok_or_else(|| Fault::unavailable("STS did not name the account"))
}

pub struct Sdk(Client);

impl Sdk {
    pub fn new(aws: &SdkConfig) -> Self {
        Self(Client::new(aws))
    }

    /// Asks whether the call would be allowed. EC2 says yes with an error.
    pub async fn dry_run_terminate(&self, id: &InstanceId) -> Result<(), Fault> {
        match self.0.terminate_instances().instance_ids(id.as_str()).dry_run(true).send().await {
            Err(error) if error.code() != Some("DryRunOperation") => {
                Err(classify::aws("ec2:TerminateInstances", &error))
            }
            _ => Ok(()),
        }
    }
}

fn strings(ids: &[InstanceId]) -> Option<Vec<String>> {
    Some(ids.iter().map(InstanceId::to_string).collect())
}

fn convert(raw: &types::Instance) -> Result<Instance, Fault> {
    let time = |time: &DateTime| Timestamp::from_second(time.secs()).ok();
    let id = raw.instance_id().and_then(|id| id.parse().ok());
    let state = raw.state().and_then(|state| State::from_code(state.code()?));
    // Dropping it instead would make a live instance look absent.
    let (id, state) =
        id.zip(state).ok_or_else(|| Fault::unavailable("EC2 described an instance without an id or a known state"))?;
    let kind = raw.instance_type().map_or("", |kind| kind.as_str());
    let mut instance = Instance::untagged(id, state, kind, raw.launch_time().and_then(time));
    for tag in raw.tags() {
        instance.tag(tag.key().unwrap_or_default(), tag.value().unwrap_or_default());
    }
    Ok(instance)
}

#[async_trait]
impl Ec2 for Sdk {
    async fn describe(
        &self,
        query: Query<'_>,
        token: Option<String>,
    ) -> Result<(Vec<Instance>, Option<String>), Fault> {
        let filter = |name: &str| Filter::builder().name(name);
        let request = self.0.describe_instances().set_next_token(token);
        let request = match query {
            Query::Ids(ids) => request.set_instance_ids(strings(ids)),
            Query::Filter(ids) => {
                request.filters(filter("instance-id").set_values(strings(ids)).build()).max_results(PAGE_SIZE)
            }
            Query::Cluster(name) => request
                .filters(filter(&format!("tag:kubernetes.io/cluster/{name}")).values("owned").build())
                .filters(filter("tag-key").values(NODEPOOL).build())
                .max_results(PAGE_SIZE),
        };
        let page = request.send().await.map_err(|error| classify::aws("ec2:DescribeInstances", &error))?;
        let instances = page.reservations().iter().flat_map(|reservation| reservation.instances()).map(convert);
        Ok((instances.collect::<Result<_, _>>()?, page.next_token))
    }

    async fn terminate(&self, ids: &[InstanceId], skip_os_shutdown: bool) -> Result<(), Fault> {
        let request = self
            .0
            .terminate_instances()
            .set_instance_ids(strings(ids))
            .set_skip_os_shutdown(skip_os_shutdown.then_some(true));
        request.send().await.map(drop).map_err(|error| classify::aws("ec2:TerminateInstances", &error))
    }

    async fn is_protected(&self, id: &InstanceId) -> Result<bool, Fault> {
        let request = self
            .0
            .describe_instance_attribute()
            .instance_id(id.as_str())
            .attribute(InstanceAttributeName::DisableApiTermination);
        let answer = request.send().await.map_err(|error| classify::aws("ec2:DescribeInstanceAttribute", &error))?;
        Ok(answer.disable_api_termination().and_then(|attribute| attribute.value()).unwrap_or(false))
    }
}

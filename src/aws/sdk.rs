//! The AWS SDK behind the `Ec2Api` trait.

use super::{Ec2Api, OsShutdown, Query, errors::classify};
use crate::model::{ClusterName, Fault, Instance, InstanceId, InstanceState, NODEPOOL, Protection, printable, secs};
use async_trait::async_trait;
use aws_config::{Region, SdkConfig, retry::RetryConfig, timeout::TimeoutConfig};
use aws_sdk_ec2::{
    Client,
    config::{
        ConfigBag, Intercept, RuntimeComponents,
        interceptors::{AfterDeserializationInterceptorContextRef, BeforeTransmitInterceptorContextMut},
    },
    error::{BoxError, ProvideErrorMetadata},
    primitives::DateTime,
    types::{self, Filter, InstanceAttributeName},
};
use aws_smithy_types::body::SdkBody;
use http_body::Frame;
use http_body_util::StreamBody;
use jiff::Timestamp;
use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};
use tokio::time::Instant;

/// Small pages bound the memory that the SDK's large instance type takes.
pub(super) const PAGE_SIZE: i32 = 500;

/// The standard chains. The SDK does not retry, because a retry of ours is a message and respects the rate limit.
pub async fn load_config(region: Option<&str>) -> SdkConfig {
    let timeouts = TimeoutConfig::builder().connect_timeout(secs(5)).operation_timeout(secs(15)).build();
    let mut loader = aws_config::from_env().retry_config(RetryConfig::disabled()).timeout_config(timeouts);
    if let Some(region) = region {
        loader = loader.region(Region::new(region.to_owned()));
    }
    loader.load().await
}

pub fn in_region(aws: &SdkConfig, name: &str) -> SdkConfig {
    aws.to_builder().region(Region::new(name.to_owned())).build()
}

pub struct Caller {
    pub account: String,
    pub arn: Option<String>,
}

pub async fn caller(aws: &SdkConfig) -> Result<Caller, Fault> {
    let identity = aws_sdk_sts::Client::new(aws).get_caller_identity().send().await;
    let identity = identity.map_err(|error| classify("sts:GetCallerIdentity", &error))?;
    let account = identity.account().ok_or_else(|| Fault::unavailable("STS did not name the account"))?;
    Ok(Caller { account: printable(account), arn: identity.arn().map(printable) })
}

/// The SDK reads XML that stops short as an answer with nothing in it, which would make live instances look absent.
#[derive(Debug)]
pub(super) struct WholeAnswer;

impl Intercept for WholeAnswer {
    fn name(&self) -> &'static str {
        "WholeAnswer"
    }

    fn read_after_deserialization(
        &self,
        context: &AfterDeserializationInterceptorContextRef<'_>,
        _: &RuntimeComponents,
        _: &mut ConfigBag,
    ) -> Result<(), BoxError> {
        let body = context.response().body().bytes().unwrap_or_default().trim_ascii_end();
        let last_tag = body.rsplit(|byte| *byte == b'<').next().unwrap_or_default();
        let is_whole = last_tag.starts_with(b"/") && last_tag.ends_with(b"Response>");
        if is_whole || !context.response().status().is_success() { Ok(()) } else { Err("the XML stops short".into()) }
    }
}

/// Withholds the body of a request that has been held up, as by renewing credentials or by a slow connection.
#[derive(Clone, Debug)]
struct SendBy {
    deadline: Instant,
    missed: Arc<AtomicBool>,
}

impl SendBy {
    fn check(&self) -> Result<(), Fault> {
        let missed = Instant::now() > self.deadline;
        self.missed.store(missed, Relaxed);
        if missed { Err(Fault::stale()) } else { Ok(()) }
    }
}

impl Intercept for SendBy {
    fn name(&self) -> &'static str {
        "SendBy"
    }

    fn modify_before_transmit(
        &self,
        context: &mut BeforeTransmitInterceptorContextMut<'_>,
        _: &RuntimeComponents,
        _: &mut ConfigBag,
    ) -> Result<(), BoxError> {
        self.check()?;
        let (send_by, body) = (self.clone(), context.request_mut().body_mut());
        let bytes = body.bytes().ok_or("the request has no body")?.to_vec();
        let once_connected = async move { send_by.check().map(|()| Frame::data(bytes.into())) };
        *body = SdkBody::from_body_1_x(StreamBody::new(futures::stream::once(once_connected)));
        Ok(())
    }
}

pub struct Sdk(Client);

impl Sdk {
    pub fn new(aws: &SdkConfig) -> Self {
        Self(Client::from_conf(aws_sdk_ec2::config::Builder::from(aws).interceptor(WholeAnswer).build()))
    }

    /// Asks whether the call would be allowed. EC2 says yes with an error.
    pub async fn dry_run_terminate(&self, id: &InstanceId) -> Result<(), Fault> {
        match self.0.terminate_instances().instance_ids(id.as_str()).dry_run(true).send().await {
            Err(error) if error.code() != Some("DryRunOperation") => Err(classify("ec2:TerminateInstances", &error)),
            _ => Ok(()),
        }
    }
}

fn strings(ids: &[InstanceId]) -> Option<Vec<String>> {
    Some(ids.iter().map(InstanceId::to_string).collect())
}

pub(super) fn filter(name: &str, values: &[&str]) -> Filter {
    Filter::builder().name(name).set_values(Some(values.iter().map(|value| (*value).into()).collect())).build()
}

/// Selects the instances that this cluster's Karpenter has launched.
pub(super) fn of_cluster(name: &ClusterName) -> Vec<Filter> {
    vec![filter(&format!("tag:kubernetes.io/cluster/{name}"), &["owned"]), filter("tag-key", &[NODEPOOL])]
}

pub(super) fn time(time: &DateTime) -> Option<Timestamp> {
    Timestamp::from_second(time.secs()).ok()
}

pub(super) fn convert(raw: &types::Instance) -> Result<Instance, Fault> {
    let id = raw.instance_id().and_then(|id| id.parse().ok());
    let state = raw.state().and_then(|state| InstanceState::from_code(state.code()?));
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
impl Ec2Api for Sdk {
    async fn describe(
        &self,
        query: Query<'_>,
        token: Option<String>,
    ) -> Result<(Vec<Instance>, Option<String>), Fault> {
        let request = self.0.describe_instances().set_next_token(token);
        let request = match query {
            Query::Ids(ids) => request.set_instance_ids(strings(ids)),
            Query::Filter(ids) => request
                .filters(Filter::builder().name("instance-id").set_values(strings(ids)).build())
                .max_results(PAGE_SIZE),
            Query::Cluster(name) => request.set_filters(Some(of_cluster(name))).max_results(PAGE_SIZE),
        };
        let page = request.send().await.map_err(|error| classify("ec2:DescribeInstances", &error))?;
        let reservations = page
            .reservations
            .as_deref()
            .ok_or_else(|| Fault::unavailable("ec2:DescribeInstances answered with no list"))?;
        let instances = reservations.iter().flat_map(|reservation| reservation.instances()).map(convert);
        Ok((instances.collect::<Result<_, _>>()?, page.next_token))
    }

    async fn terminate(&self, ids: &[InstanceId], os_shutdown: OsShutdown, send_by: Instant) -> Result<(), Fault> {
        let request = self
            .0
            .terminate_instances()
            .set_instance_ids(strings(ids))
            .set_skip_os_shutdown((os_shutdown == OsShutdown::Skipped).then_some(true));
        let send_by = SendBy { deadline: send_by, missed: Arc::default() };
        match request.customize().interceptor(send_by.clone()).send().await {
            Ok(_) => Ok(()),
            Err(_) if send_by.missed.load(Relaxed) => Err(Fault::stale()),
            Err(error) => Err(classify("ec2:TerminateInstances", &error)),
        }
    }

    async fn has(&self, id: &InstanceId, protection: Protection) -> Result<bool, Fault> {
        let attribute = match protection {
            Protection::Termination => InstanceAttributeName::DisableApiTermination,
            Protection::Stop => InstanceAttributeName::DisableApiStop,
        };
        let request = self.0.describe_instance_attribute().instance_id(id.as_str()).attribute(attribute);
        let answer = request.send().await.map_err(|error| classify("ec2:DescribeInstanceAttribute", &error))?;
        let value = match protection {
            Protection::Termination => answer.disable_api_termination(),
            Protection::Stop => answer.disable_api_stop(),
        };
        Ok(value.and_then(|attribute| attribute.value()).unwrap_or(false))
    }
}

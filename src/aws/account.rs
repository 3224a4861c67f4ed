//! One set of credentials, for the commands that look beyond instances.

use super::{Iam, PriceList, Region, Roles, caller, errors::classify, in_region};
use crate::model::{Fault, mins, printable, secs};
use aws_config::{SdkConfig, retry::RetryConfig, timeout::TimeoutConfig};
use aws_sdk_ec2::error::{ProvideErrorMetadata, SdkError};
use std::time::Duration;

/// For all the pages of one list.
const LONGEST_LIST: Duration = mins(10);
/// Where the services that have no region of their own are asked, if none is set.
const DEFAULT_REGION: &str = "us-east-1";

#[derive(Clone)]
pub struct Account(SdkConfig);

impl Account {
    /// These calls have no message to be retried by, so the SDK retries them.
    pub fn new(aws: &SdkConfig) -> Self {
        let retries = RetryConfig::standard().with_max_attempts(6).with_initial_backoff(Duration::from_millis(200));
        let timeouts = TimeoutConfig::builder().connect_timeout(secs(5)).operation_timeout(secs(20)).build();
        let region = aws.region().cloned().unwrap_or(aws_config::Region::new(DEFAULT_REGION));
        Self(aws.to_builder().retry_config(retries).timeout_config(timeouts).region(region).build())
    }

    pub async fn assume(&self, role_arn: &str) -> Self {
        Self(Roles::default().assume(&self.0, role_arn, None).await)
    }

    pub async fn id(&self) -> Result<String, Fault> {
        Ok(caller(&self.0).await?.account)
    }

    /// Those that are enabled.
    pub async fn regions(&self) -> Result<Vec<String>, Fault> {
        let answer = aws_sdk_ec2::Client::new(&self.0).describe_regions().send().await;
        let answer = answer.map_err(|error| classify("ec2:DescribeRegions", &error))?;
        Ok(answer.regions().iter().filter_map(|region| region.region_name().map(printable)).collect())
    }

    pub fn region(&self, name: &str) -> Region {
        Region::new(name, &in_region(&self.0, name))
    }

    pub fn iam(&self) -> Iam {
        Iam::new(&self.0)
    }

    /// AWS serves it from a few regions only, for all the others.
    pub fn price_list(&self) -> PriceList {
        PriceList::new(&in_region(&self.0, DEFAULT_REGION))
    }
}

/// `action` is the IAM name of the call, so that a denial names the permission.
pub(super) async fn ask<T, E: ProvideErrorMetadata + std::error::Error + 'static>(
    action: &str,
    call: impl Future<Output = Result<T, SdkError<E>>>,
) -> Result<T, Fault> {
    match tokio::time::timeout(LONGEST_LIST, Box::pin(call)).await {
        Ok(answer) => answer.map_err(|error| classify(action, &error)),
        Err(_) => Err(Fault::unavailable(format!("{action} kept answering with a further page"))),
    }
}

//! The SDK's client for one queue: where it connects, and how much it may read at once.

use super::{
    SqsAddress,
    load::{Load, Weight},
};
use aws_config::{Region, SdkConfig};
use aws_sdk_sqs::{
    Client,
    config::{
        Builder, ConfigBag, Intercept, RuntimeComponents, interceptors::BeforeDeserializationInterceptorContextMut,
    },
    error::{BoxError, SdkError},
};
use aws_smithy_types::config_bag::{Storable, StoreReplace};
use aws_types::service_config::ServiceConfigKey;

/// Answers to calls other than a receive are far smaller.
const LARGE_ANSWER: usize = 64 * 1024;

pub fn client(aws: &SdkConfig, address: &SqsAddress, load: Load) -> Client {
    let region = address.region.clone().map(Region::new).or(aws.region().cloned());
    let mut config = Builder::from(aws).region(region).interceptor(WeighAnswers(load));
    if let Some(endpoint) = address.endpoint.as_ref().filter(|_| !has_own_endpoint(aws)) {
        // The host already says which, and the SDK refuses these two beside an endpoint.
        config = config.endpoint_url(endpoint).use_fips(false).use_dual_stack(false);
    }
    Client::from_conf(config.build())
}

/// Whether a variable or the profile says where SQS is, which outranks a queue's URL.
fn has_own_endpoint(aws: &SdkConfig) -> bool {
    let key = ServiceConfigKey::builder().service_id("SQS").env("AWS_ENDPOINT_URL").profile("endpoint_url").build();
    aws.endpoint_url().is_some() || key.ok().and_then(|key| aws.service_config()?.load_config(key)).is_some()
}

/// Whether the answer was left unread for want of room. Its messages come back when their visibility ends.
pub fn was_left_unread<E: std::error::Error + 'static>(error: &SdkError<E>) -> bool {
    std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source())
        .any(|error| error.is::<NoRoom>())
}

#[derive(Debug, thiserror::Error)]
#[error("there is no room for so large an answer now")]
struct NoRoom;

/// Sixteen polls that each bring ten of the largest messages would take 160 MiB before any is seen.
#[derive(Debug)]
struct WeighAnswers(Load);

impl Storable for Weight {
    type Storer = StoreReplace<Self>;
}

impl Intercept for WeighAnswers {
    fn name(&self) -> &'static str {
        "WeighAnswers"
    }

    fn modify_before_deserialization(
        &self,
        context: &mut BeforeDeserializationInterceptorContextMut<'_>,
        _: &RuntimeComponents,
        call: &mut ConfigBag,
    ) -> Result<(), BoxError> {
        let length = context.response().headers().get("content-length").and_then(|length| length.parse().ok());
        match length {
            Some(LARGE_ANSWER..) if self.0.is_full() => return Err(NoRoom.into()),
            Some(length @ LARGE_ANSWER..) => _ = call.interceptor_state().store_put(self.0.add(length)),
            _ => {}
        }
        Ok(())
    }
}

//! The bearer token of an EKS cluster, which is a signed call to STS that the API server makes to learn who we are.

use crate::model::{ClusterName, Fault, error_chain, mins, printable, secs};
use aws_config::SdkConfig;
use aws_sdk_sts::config::{Credentials, ProvideCredentials};
use aws_sigv4::{
    http_request::{SignableBody, SignableRequest, SignatureLocation, SigningSettings, sign},
    sign::v4::SigningParams,
};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use http::HeaderValue;
use std::time::{Duration, SystemTime};
use tokio::{
    sync::Mutex,
    time::{Instant, timeout},
};

/// EKS takes one for 15 minutes, or until its credentials expire.
const RENEW_AFTER: Duration = mins(10);
/// Until this is over, those who waited for a failed renewal share its failure.
const RETRY_AFTER: Duration = secs(1);
const TIMEOUT: Duration = secs(8);

pub struct EksTokens {
    aws: SdkConfig,
    cluster: ClusterName,
    last: Mutex<Option<(Result<HeaderValue, Fault>, Instant)>>,
}

impl EksTokens {
    pub fn new(aws: &SdkConfig, cluster: ClusterName) -> Self {
        Self { aws: aws.clone(), cluster, last: Mutex::new(None) }
    }

    /// The value of the `Authorization` header.
    pub async fn current(&self) -> Result<HeaderValue, Fault> {
        let mut last = self.last.lock().await;
        if let Some((token, _)) = last.as_ref().filter(|(_, until)| Instant::now() < *until) {
            return token.clone();
        }
        let renewed = self.renew().await.map_err(|error| {
            Fault::unavailable(printable(&format!("cannot make a token for EKS: {}", error_chain(&*error))))
        });
        let lasts = renewed.as_ref().map_or(RETRY_AFTER, |(_, lasts)| *lasts);
        last.insert((renewed.map(|(token, _)| token), Instant::now() + lasts)).0.clone()
    }

    async fn renew(&self) -> anyhow::Result<(HeaderValue, Duration)> {
        let (Some(provider), Some(region)) = (self.aws.credentials_provider(), self.aws.region()) else {
            anyhow::bail!("there are no AWS credentials, or no region");
        };
        let (credentials, now) = (timeout(TIMEOUT, provider.provide_credentials()).await??, SystemTime::now());
        let left = credentials.expiry().map(|expiry| expiry.duration_since(now).unwrap_or_default());
        let mut header = HeaderValue::try_from(format!("Bearer {}", self.token(credentials, region.as_ref(), now)?))?;
        header.set_sensitive(true);
        Ok((header, left.map_or(RENEW_AFTER, |left| (left / 2).clamp(RETRY_AFTER, RENEW_AFTER))))
    }

    fn token(&self, credentials: Credentials, region: &str, now: SystemTime) -> anyhow::Result<String> {
        let domain = if region.starts_with("cn-") { "amazonaws.com.cn" } else { "amazonaws.com" };
        let url = format!("https://sts.{region}.{domain}/?Action=GetCallerIdentity&Version=2011-06-15");
        let mut settings = SigningSettings::default();
        (settings.signature_location, settings.expires_in) = (SignatureLocation::QueryParams, Some(secs(60)));
        let identity = credentials.into();
        let parameters = SigningParams::builder().identity(&identity).region(region).name("sts").time(now);
        // Signing the cluster's name keeps the token from being used on a cluster of another name.
        let headers = [("x-k8s-aws-id", self.cluster.as_str())];
        let signable = SignableRequest::new("GET", &url, headers.into_iter(), SignableBody::empty())?;
        let (signature, _) = sign(signable, &parameters.settings(settings).build()?.into())?.into_parts();
        let mut request = http::Request::get(url).body(())?;
        signature.apply_to_request_http1x(&mut request);
        Ok(format!("k8s-aws-v1.{}", BASE64_URL_SAFE_NO_PAD.encode(request.uri().to_string())))
    }
}

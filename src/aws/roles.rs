//! Roles, each assumed once for all its clusters and clients.

use aws_config::{SdkConfig, identity::IdentityCache, sts::AssumeRoleProvider};
use aws_credential_types::{
    Credentials,
    provider::{self, ProvideCredentials, SharedCredentialsProvider, future},
};
use std::{collections::BTreeMap, sync::Arc, time::SystemTime};
use tokio::sync::Mutex;

/// The part of a session's life after which it is renewed.
const RENEW_AFTER: f64 = 0.8;

/// By ARN and external id.
type Sessions = BTreeMap<(String, Option<String>), SdkConfig>;

#[derive(Clone, Default)]
pub struct Roles(Arc<Mutex<Sessions>>);

impl Roles {
    /// STS is asked in the region of `own`, since the caller's account may not have the cluster's enabled.
    /// A role that cannot be assumed shows at the first call.
    pub async fn assume(&self, own: &SdkConfig, arn: &str, external_id: Option<&str>) -> SdkConfig {
        let (key, mut sessions) = ((arn.to_owned(), external_id.map(String::from)), self.0.lock().await);
        if let Some(known) = sessions.get(&key) {
            return known.clone();
        }
        let mut role = AssumeRoleProvider::builder(arn).session_name(env!("CARGO_PKG_NAME")).configure(own);
        if let Some(id) = external_id {
            role = role.external_id(id);
        }
        let session = SharedCredentialsProvider::new(Session { role: role.build().await, current: Mutex::new(None) });
        // The SDK's cache holds 64 providers, and the tokens for EKS do not go through it.
        let config = own.to_builder().credentials_provider(session).identity_cache(IdentityCache::no_cache()).build();
        sessions.entry(key).or_insert(config).clone()
    }
}

#[derive(Debug)]
struct Session {
    role: AssumeRoleProvider,
    /// With when to renew them.
    current: Mutex<Option<(Credentials, SystemTime)>>,
}

impl Session {
    async fn credentials(&self) -> provider::Result {
        let mut current = self.current.lock().await;
        let now = SystemTime::now();
        if let Some((credentials, _)) = current.as_ref().filter(|(_, renew_at)| now < *renew_at) {
            return Ok(credentials.clone());
        }
        let credentials = self.role.provide_credentials().await?;
        let life = credentials.expiry().and_then(|expiry| expiry.duration_since(now).ok()).unwrap_or_default();
        *current = Some((credentials.clone(), now + life.mul_f64(RENEW_AFTER)));
        Ok(credentials)
    }
}

impl ProvideCredentials for Session {
    fn provide_credentials<'a>(&'a self) -> future::ProvideCredentials<'a>
    where
        Self: 'a,
    {
        future::ProvideCredentials::new(self.credentials())
    }
}

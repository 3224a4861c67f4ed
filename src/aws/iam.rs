//! Instance profiles. IAM has no regions, so these are those of every cluster in the account.

use super::{
    account::ask,
    sdk::{WholeAnswer, time},
};
use crate::model::{Detail, Fault, Resource, if_found};
use aws_config::SdkConfig;
use aws_sdk_iam::{Client, types::InstanceProfile};
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use std::collections::BTreeSet;

/// IAM throttles at about 20 calls a second.
const PARALLEL_READS: usize = 4;
const PAGE_SIZE: i32 = 1000;

pub struct Iam {
    client: Client,
    /// The ids of those whose tags have been read and name no cluster.
    strangers: Mutex<BTreeSet<String>>,
}

impl Iam {
    pub(super) fn new(aws: &SdkConfig) -> Self {
        let config = aws_sdk_iam::config::Builder::from(aws).interceptor(WholeAnswer).build();
        Self { client: Client::from_conf(config), strangers: Mutex::default() }
    }

    /// Those that some cluster's Karpenter has made.
    pub async fn profiles(&self) -> Result<Vec<Resource>, Fault> {
        let all = self.client.list_instance_profiles().max_items(PAGE_SIZE).into_paginator().items().send();
        let mut listed = ask("iam:ListInstanceProfiles", all.try_collect()).await?;
        listed.retain(|profile| !self.strangers.lock().contains(&profile.instance_profile_id));
        let read = stream::iter(listed).map(|profile| self.if_karpenters(profile)).buffered(PARALLEL_READS);
        Ok(read.try_collect::<Vec<_>>().await?.into_iter().flatten().collect())
    }

    /// A list leaves out the tags.
    async fn if_karpenters(&self, profile: InstanceProfile) -> Result<Option<Resource>, Fault> {
        let request = self.client.get_instance_profile().instance_profile_name(&profile.instance_profile_name);
        let Some(answer) = if_found(ask("iam:GetInstanceProfile", request.send()).await)? else { return Ok(None) };
        let whole = answer.instance_profile;
        let tags = whole.and_then(|whole| whole.tags).into_iter().flatten().map(|tag| (tag.key, tag.value)).collect();
        let roles = profile.roles.into_iter().map(|role| role.role_name).collect();
        let resource = Resource {
            id: profile.instance_profile_name,
            created: time(&profile.create_date),
            tags,
            detail: Detail::InstanceProfile { arn: profile.arn, path: profile.path, roles },
        };
        if resource.cluster().is_none() {
            self.strangers.lock().insert(profile.instance_profile_id);
            return Ok(None);
        }
        Ok(Some(resource))
    }

    pub async fn delete_profile(&self, name: &str, roles: &[String]) -> Result<(), Fault> {
        for role in roles {
            let call = self.client.remove_role_from_instance_profile().instance_profile_name(name).role_name(role);
            if_found(ask("iam:RemoveRoleFromInstanceProfile", call.send()).await)?;
        }
        let call = self.client.delete_instance_profile().instance_profile_name(name);
        if_found(ask("iam:DeleteInstanceProfile", call.send()).await).map(drop)
    }
}

//! The posts that are about no one claim. The Lease keeps their ids, so that the next leader does not repeat them.

use crate::{
    fleet::Cluster,
    model::{Instance, Post, PostType, TimeExt, secs},
    policy::Survey,
};
use std::time::Duration;
use tokio::time::sleep;
use tracing::warn;

/// Bounds the Lease's annotation. The oldest orphans come first.
const MOST_ORPHANS: usize = 200;
const LOOK_EVERY: Duration = secs(2);

pub async fn orphans(cluster: &Cluster, survey: &Survey) {
    let post = |orphan: &Instance| Post {
        instance_id: Some(orphan.id.clone()),
        ..new_post(cluster, PostType::Orphan, orphan.id.as_str())
    };
    // An orphan drops out of the list whenever its NodePool is launching, and must not be posted anew afterwards.
    let mut current: Vec<_> = survey.undecided.iter().map(post).collect();
    current.retain(|post| cluster.posted.lock().contains(&post.id));
    current.extend(survey.orphans.iter().map(post));
    current.truncate(MOST_ORPHANS);
    post_new(cluster, PostType::Orphan, current).await;
}

/// Never returns.
pub async fn takeovers(cluster: &Cluster) {
    loop {
        if let Some(since) = cluster.karpenter.down_since() {
            let post = new_post(cluster, PostType::Takeover, &since.as_second().to_string());
            post_new(cluster, PostType::Takeover, vec![post]).await;
        }
        sleep(LOOK_EVERY).await;
    }
}

fn id_prefix(cluster: &Cluster, r#type: PostType) -> String {
    format!("{}/{type}/", cluster.policy.key())
}

fn new_post(cluster: &Cluster, r#type: PostType, name: &str) -> Post {
    Post::new(r#type, id_prefix(cluster, r#type) + name, cluster.clock.now().whole())
}

/// `current` are all of that type that still hold. The others are forgotten.
async fn post_new(cluster: &Cluster, r#type: PostType, current: Vec<Post>) {
    if cluster.webhook.is_none() {
        return;
    }
    let prefix = id_prefix(cluster, r#type);
    cluster.posted.lock().retain(|id| !id.starts_with(&prefix) || current.iter().any(|post| post.id == *id));
    for post in current {
        if cluster.posted.lock().contains(&post.id) {
            continue;
        }
        if let Err(fault) = cluster.queue_post(&post).await {
            return warn!(%fault, "cannot queue a post for the webhook yet");
        }
        cluster.posted.lock().insert(post.id);
    }
}

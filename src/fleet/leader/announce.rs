//! The posts that are about no one claim. Each leaves an Event with its id, so that the next leader does not repeat it.

use crate::{
    fleet::cluster::Cluster,
    model::{Code, Fault, Instance, ObjectRef, Post, PostType, TimeExt},
    policy::{KubeEvent, Survey},
    runtime::{BELIEVED_FOR, RECHECK},
};
use tokio::time::{Instant, sleep};
use tracing::{debug, warn};

/// Bounds the posts of one sweep. The oldest orphans come first.
const MOST_ORPHANS: usize = 200;
const POSTED: &str = "PostedToWebhook";

pub async fn orphans(cluster: &Cluster, survey: &Survey) {
    let post = |orphan: &Instance| Post {
        instance_id: Some(orphan.id.clone()),
        ..new_post(cluster, PostType::Orphan, orphan.id.as_str())
    };
    // An orphan drops out of the list whenever its NodePool is launching, and must not be posted anew afterwards.
    let undecided: Vec<_> = survey.undecided.iter().map(|instance| post(instance).id).collect();
    post_new(cluster, PostType::Orphan, survey.orphans.iter().take(MOST_ORPHANS).map(post).collect(), &undecided).await;
}

/// Never returns.
pub async fn takeovers(cluster: &Cluster) {
    let mut last = None;
    loop {
        last.take_if(|(_, at): &mut (_, Instant)| at.elapsed() >= BELIEVED_FOR);
        if let Some(since) = cluster.karpenter.down_since().filter(|since| last.is_none_or(|(last, _)| last != *since))
        {
            let post = new_post(cluster, PostType::Takeover, &since.as_second().to_string());
            last = post_new(cluster, PostType::Takeover, vec![post], &[]).await.then(|| (since, Instant::now()));
        }
        sleep(RECHECK).await;
    }
}

fn id_prefix(cluster: &Cluster, r#type: PostType) -> String {
    format!("{}/{type}/", cluster.policy.key())
}

fn new_post(cluster: &Cluster, r#type: PostType, name: &str) -> Post {
    Post::new(r#type, id_prefix(cluster, r#type) + name, cluster.clock.now().whole())
}

/// Says whether all are in the queue. Posts of that type are forgotten unless they are `current` or to be `kept`.
async fn post_new(cluster: &Cluster, r#type: PostType, current: Vec<Post>, kept: &[String]) -> bool {
    if cluster.webhook.is_none() {
        return true;
    }
    let prefix = id_prefix(cluster, r#type);
    let still_holds = |id: &String| kept.contains(id) || current.iter().any(|post| post.id == *id);
    cluster.posted.lock().retain(|id| !id.starts_with(&prefix) || still_holds(id));
    post_each(cluster, current)
        .await
        .inspect_err(|fault| warn!(%fault, "cannot queue a post for the webhook yet"))
        .is_ok()
}

async fn post_each(cluster: &Cluster, posts: Vec<Post>) -> Result<(), Fault> {
    let noted = match cluster.api.event_messages(POSTED).await {
        Err(fault) if fault.code == Code::Denied => vec![],
        noted => noted?,
    };
    let mut may_note = true;
    for post in posts {
        let is_noted = noted.contains(&post.id);
        if !is_noted && !cluster.posted.lock().contains(&post.id) {
            cluster.queue_post(&post).await?;
        }
        cluster.posted.lock().insert(post.id.clone());
        // The API server drops an Event after an hour, and it is then made again.
        if may_note
            && !is_noted
            && let Err(fault) = note(cluster, post.id).await
        {
            debug!(%fault, "cannot note a post, so the next leader may repeat it");
            // Each further one could take as long to fail.
            may_note = false;
        }
    }
    Ok(())
}

async fn note(cluster: &Cluster, id: String) -> Result<(), Fault> {
    let uid = env!("CARGO_PKG_NAME").parse().map_err(Fault::permanent)?;
    let about = ObjectRef { api_version: "v1", kind: "Namespace", namespace: None, name: "default".into(), uid };
    cluster.writer(None).notify(&about, &KubeEvent { warning: false, ..KubeEvent::warning(POSTED, id) }).await
}

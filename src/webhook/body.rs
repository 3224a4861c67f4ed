//! What the webhook receives. A chat service shows `text`, and a program reads the rest.

use crate::model::{ClusterName, Finding, Post, PostType};
use serde_json::{Value, json};

const BLOCKERS_IN_TEXT: usize = 10;

pub fn of(post: &Post, cluster: &ClusterName) -> Value {
    json!({
        "text": text(post, cluster),
        "type": post.r#type,
        "id": post.id,
        "cluster": cluster,
        "claim": post.claim,
        "instanceId": post.instance_id,
        "due": post.due,
        "blockers": post.blockers,
    })
}

/// A cluster that has gone and left instances behind.
pub struct Gone<'a> {
    pub cluster: &'a ClusterName,
    pub sign: &'a str,
    pub instances: usize,
    pub command: &'a str,
}

pub fn of_gone(Gone { cluster, sign, instances, command }: &Gone) -> Value {
    let name = inert(cluster.as_str());
    json!({
        "text": format!(
            "Cluster {name} seems to have gone: {sign}. Its Karpenter instances run on, {instances} in all. \
             If it is gone for good, end them with:\n`{command}`"
        ),
        "type": "gone",
        "id": format!("{cluster}/gone"),
        "cluster": cluster,
        "claim": null,
        "instanceId": null,
        "due": null,
        "blockers": [],
        "instances": instances,
        "command": command,
    })
}

fn text(post: &Post, cluster: &ClusterName) -> String {
    let (cluster, claim) = (inert(cluster.as_str()), post.claim.as_deref().map(inert));
    let due = post.due.map(|due| due.to_string()).unwrap_or_default();
    let mut text = match (post.r#type, claim) {
        (PostType::Orphan, _) => {
            let id = post.instance_id.as_ref().map_or("", |id| id.as_str());
            format!("Instance {id} of cluster {cluster} is running with no NodeClaim.")
        }
        (_, None) => format!("Karpenter is down in cluster {cluster}, so nodeclaim-reaper drives every termination."),
        (PostType::Takeover, Some(claim)) => {
            format!(
                "Karpenter has stopped moving NodeClaim {claim} of cluster {cluster}, so nodeclaim-reaper drives it."
            )
        }
        (PostType::Blocked, Some(claim)) if post.due.is_some() => {
            format!("NodeClaim {claim} of cluster {cluster} cannot terminate. Its pods may be forced from {due}.")
        }
        (PostType::Blocked, Some(claim)) => format!("NodeClaim {claim} of cluster {cluster} cannot terminate."),
        (PostType::Drifted, Some(claim)) => {
            format!("NodeClaim {claim} of cluster {cluster} is out of date, and its pods keep it from being replaced.")
        }
        (PostType::Warning, Some(claim)) => {
            format!("NodeClaim {claim} of cluster {cluster} will be forced from {due}, unless its pods are let go.")
        }
        (PostType::Forced, Some(claim)) => {
            format!("NodeClaim {claim} of cluster {cluster} is being forced. Its pods are deleted by {due}.")
        }
    };
    text.extend(post.blockers.iter().take(BLOCKERS_IN_TEXT).map(line));
    if post.blockers.len() > BLOCKERS_IN_TEXT {
        text += &format!("\nAnd {} more.", post.blockers.len() - BLOCKERS_IN_TEXT);
    }
    text
}

/// Names and the fix only. A blocker's `why` may quote a tenant's admission webhook.
fn line(blocker: &Finding) -> String {
    let name = match (&blocker.namespace, &blocker.pod) {
        (Some(namespace), Some(pod)) => format!("pod {}/{}", inert(namespace), inert(pod)),
        (None, _) | (_, None) => inert(&blocker.name),
    };
    let workload = blocker.workload.as_deref().map_or(String::new(), |workload| format!(" of {}", inert(workload)));
    let owner = blocker.owner.as_deref().map_or(String::new(), |owner| format!(", owner {}", inert(owner)));
    // Slack reads angle brackets even in code.
    let remedy = blocker.remedy.as_ref().map(ToString::to_string).filter(|line| !line.contains(['`', '<', '>']));
    let fix = remedy.map_or(String::new(), |line| format!(". Fix: `{line}`"));
    format!("\n- {}: {name}{workload}{owner}{fix}", blocker.reason)
}

/// With nothing that a chat service reads as a mention, markup or a link. It links even a bare `name.com`.
fn inert(name: &str) -> String {
    let mut text = String::new();
    for c in name.chars() {
        match c {
            '.' => text += "[.]",
            _ if c.is_ascii_alphanumeric() || "-_/".contains(c) => text.push(c),
            _ => text.push('?'),
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{fixtures::NOW, model::Reason};

    #[test]
    fn no_name_becomes_a_mention_or_a_link() {
        let hostile = "<!channel> @here <@U1> <https://a.example|x> [x](http://a.example) www.example.com\n*";
        let field = || Some(hostile.to_owned());
        let blocker = Finding {
            namespace: field(),
            pod: field(),
            workload: field(),
            owner: field(),
            ..Finding::new(Reason::EvictionRefused, hostile, hostile, hostile)
        };
        let post =
            Post { claim: field(), blockers: vec![blocker], ..Post::new(PostType::Blocked, hostile.into(), NOW) };
        let text = text(&post, &"a.example".parse().unwrap());
        assert!(!text.contains(['<', '>', '@', '(', '*']) && !text.contains("://") && !text.contains(".ex"), "{text}");
        assert_eq!(text.lines().count(), 2);
    }
}

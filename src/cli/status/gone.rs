//! The story of a claim or Node that has just gone, from the Events that outlive it.

use super::story::{Moment, Story};
use crate::{
    cluster::{Kube, PastEvent},
    model::{Fault, TO_LIFT_IT},
};

/// `None` where no Event mentions the name.
pub async fn story(kube: &Kube, name: &str) -> Result<Option<Story>, Fault> {
    let mut events = kube.past_events().await?;
    events.sort_by_key(|event| event.time);
    // The claim's Events name its Node and its instance, and of those with one name the latest is meant.
    let latest = |kind: &str, is_it: &dyn Fn(&PastEvent) -> bool| {
        events.iter().rfind(|event| event.kind == kind && is_it(event)).map(|event| event.name.clone())
    };
    let claim = latest("NodeClaim", &|event| event.name == name || mentions(event, name));
    let is_the_claims = |event: &PastEvent| event.kind == "NodeClaim" && Some(&event.name) == claim.as_ref();
    let claim_mentions = |node: &str| events.iter().any(|event| is_the_claims(event) && mentions(event, node));
    let node = latest("Node", &|event| event.name == name || claim_mentions(&event.name));

    let timeline: Vec<_> = events
        .iter()
        .filter(|event| is_the_claims(event) || (event.kind == "Node" && Some(&event.name) == node.as_ref()))
        .map(|event| Moment { time: event.time, what: format!("{}: {}", event.reason, without_remedy(&event.message)) })
        .collect();
    let is_a_nodes_name = claim.as_deref() != Some(name) && !name.starts_with("i-");
    let node = node.or(is_a_nodes_name.then(|| name.into()));
    let note = Some("it is gone, and this is what its Events tell. Its record in the fleet's log has more".into());
    Ok((!timeline.is_empty()).then_some(Story { name: claim, node, timeline, note, ..Story::default() }))
}

/// It has nothing left to lift.
fn without_remedy(message: &str) -> &str {
    message.split(TO_LIFT_IT).next().unwrap_or(message)
}

/// As a Node or an instance. A message also has the names of pods, namespaces and much else.
fn mentions(event: &PastEvent, name: &str) -> bool {
    let words: Vec<_> = event.message.split_whitespace().collect();
    words.windows(2).any(|pair| {
        ["Node", "node", "Instance", "instance"].contains(&pair[0])
            && pair[1].trim_matches(|c: char| !c.is_ascii_alphanumeric()) == name
    })
}

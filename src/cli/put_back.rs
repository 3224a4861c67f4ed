//! `put-back`: give every detached pod back to its ReplicaSet, and lift every cordon of ours.

use super::{
    output::{count, say},
    session::{Purpose, Session},
};
use crate::{
    cluster::Stored,
    fleet::{Cluster, Connector, Scheduler},
    model::{Cause, Hint, MOVING, Node, Pod, Task},
    policy::{Order, Recall},
};
use anyhow::{Context, ensure};
use futures::future::join_all;
use jiff::Timestamp;
use std::sync::Arc;

pub const EXAMPLES: &str = "Example:
  # After the fleet has been uninstalled in the middle of a move or a roll
  nodeclaim-reaper put-back

A fleet that still runs with --move-pods or --roll-after begins each again.";

pub async fn run(connector: &Connector) -> anyhow::Result<()> {
    let session = Session::open(connector, Purpose::End).await?;
    let order = Order {
        cause: Cause::Operator,
        by: "put-back".into(),
        deadline: None,
        overrides_admission: false,
        recall: None,
        roll: None,
    };
    let cache = &session.cluster.cache;
    let has_a_place =
        |node: &Node| cache.claims.keyed(node.key().unwrap_or_default()).iter().any(|claim| claim.is_rolling());
    let nodes = cache.nodes.all().into_iter().filter(|node| node.has_our_work() || has_a_place(node));
    let left = put_back(&session.cluster, nodes.collect(), &order, Recall::All).await;
    ensure!(
        left.is_empty(),
        "{} left. Running the command again is safe\n{}",
        count(left.len(), "thing"),
        left.join("\n")
    );

    let labelled = session.kube()?.pods_labelled(MOVING).await.context("cannot confirm that no pod is detached")?;
    let strangers: Vec<_> = labelled.iter().filter(|pod| pod.deleted.is_none() && !pod.is_finished()).collect();
    for pod in &strangers {
        say(format_args!(
            "warning: pod {pod} has the label {MOVING}, but its Node listed no move of it, so it was left alone"
        ));
    }
    say(if strangers.is_empty() { "No pod is detached." } else { "No move is left." });
    Ok(())
}

/// Undoes the moves and rolls on those Nodes, and says so. Answers what could not be undone.
pub async fn put_back(cluster: &Arc<Cluster>, nodes: Vec<Arc<Node>>, order: &Order, whose: Recall) -> Vec<String> {
    let scheduler = Scheduler::of_command(cluster.clone(), Order { recall: Some(whose), ..order.clone() });
    join_all(nodes.iter().map(|node| on_node(&scheduler, node))).await.concat()
}

async fn on_node(scheduler: &Scheduler, node: &Node) -> Vec<String> {
    let name = &node.meta.name;
    let task = Task::until(Hint::node(node), scheduler.cluster.clock.now(), Timestamp::MAX);
    let Some(pass) = scheduler.run_now(task).await else { return vec![format!("Node {name} was not looked at")] };
    let (pods, answers) = (pass.facts.observed.pods.as_deref().unwrap_or_default(), &pass.facts.answers);
    for pod in pods.iter().filter(|pod| answers.put_back.contains(&pod.uid)) {
        say(format_args!("Pod {pod} is back in its ReplicaSet."));
    }
    if node.open_roll().is_some() && pass.facts.nodes().any(|node| !node.unschedulable) {
        say(format_args!("Node {name} is uncordoned."));
    }
    if let Some(pause) = pass.outcome.pause() {
        let why = pause.block.as_ref().map_or(&pause.detail, |block| &block.message);
        return vec![format!("Node {name} may still be cordoned, or have a detached pod: {why}")];
    }
    let moves: Vec<_> = pass.facts.moves().collect();
    let is_left = |pod: &&Pod| moves.iter().any(|one| !one.is_open() && one.has_detached(pod));
    let in_words = |pod: &Pod| match answers.refused_moves.get(&pod.uid) {
        Some(fault) => format!("pod {pod} is still detached: {fault}"),
        None => {
            format!("pod {pod} is still detached: its ReplicaSet has gone. Delete it once its Deployment is available")
        }
    };
    pods.iter().filter(is_left).map(in_words).collect()
}

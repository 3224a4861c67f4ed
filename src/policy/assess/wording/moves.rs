//! What a move is waiting for, and what a block says of one that did not work.

use crate::{
    model::{Finding, Move, MoveStatus, Parent, Pod, TimeExt, printable, shortened},
    policy::{assess::phase::Stage, facts::context::Context},
};
use jiff::Timestamp;

/// Leaves room in a condition for the rest of the block.
const QUOTED_CHARS: usize = 200;

impl Stage<'_> {
    pub fn in_words(&self, pod: &Pod, now: Timestamp) -> MoveStatus {
        let (open, waits_for) = match self {
            Self::Due(_) => (None, "it is about to be detached from its ReplicaSet".into()),
            Self::Queued { behind, .. } => (None, format!("pod {} of the same Deployment goes first", behind.pod)),
            Self::Starting(open, parent) => (Some(open), why_not_replaced(open, parent, now)),
            Self::Replaced(open) => (Some(open), "its replacement is available, so it can be evicted".into()),
        };
        let deployment = open.map(|open| &open.lineage.deployment).or(pod.workload.as_ref().map(|its| &its.name));
        MoveStatus {
            namespace: pod.namespace.clone(),
            pod: pod.name.clone(),
            workload: printable(&format!("Deployment/{}", deployment.map_or("", String::as_str))),
            since: open.map(|open| open.since.whole()),
            until: open.map(|open| open.until.whole()),
            waits_for: printable(&waits_for),
        }
    }
}

pub fn why_not_replaced(open: &Move, parent: &Parent, now: Timestamp) -> String {
    let deployment = match parent {
        Parent::Deployment(deployment) => deployment,
        Parent::OrphanedReplicaSet | Parent::Gone => return "its Deployment has been deleted".into(),
        Parent::Unknown(fault) => return format!("its Deployment cannot be read ({})", quoted(&fault.message)),
    };
    let mut missing = deployment.pods.iter().filter(|pod| pod.uid != open.uid && !deployment.is_available(pod, now));
    match (missing.next(), &deployment.replica_failure) {
        (Some(pod), _) if pod.ready_since.is_some() => format!("{} has yet to be ready for minReadySeconds", pod.name),
        (Some(pod), _) => match &pod.trouble {
            Some(trouble) => format!("its replacement {} is not ready ({})", pod.name, quoted(trouble)),
            None => format!("its replacement {} is not ready", pod.name),
        },
        (None, Some(failure)) => format!("its replacement cannot be created ({})", quoted(failure)),
        (None, None) => "its replacement has not been created".into(),
    }
}

pub fn quoted(text: &str) -> String {
    shortened(text.trim(), QUOTED_CHARS)
}

/// The finding of a pod, with what has come of its last move.
pub fn with_last_move(cx: Context, pod: &Pod, finding: Finding) -> Finding {
    let Some(last) = cx.facts.moves().find(|listed| listed.uid == pod.uid) else {
        return finding;
    };
    // Until its ReplicaSet has adopted it again, it looks like a bare pod, whose fix would be the wrong one.
    let workload = Some(printable(&format!("Deployment/{}", last.lineage.deployment)));
    let finding = Finding { workload, remedy: finding.remedy.filter(|_| pod.workload.is_some()), ..finding };
    if last.has_detached(pod) {
        let refusal = cx.facts.answers.refused_moves.get(&pod.uid);
        let refusal = refusal.map_or(String::new(), |fault| format!(" ({})", quoted(&fault.message)));
        let why = printable(&format!("its move was called off, and it has not been put back{refusal}"));
        return Finding { why, remedy: cx.policy.command(&["put-back"]), ..finding };
    }
    match last.failure() {
        Some(failure) => {
            Finding { why: printable(&format!("{}. Its move failed: {}", finding.why, failure.why)), ..finding }
        }
        None => finding,
    }
}

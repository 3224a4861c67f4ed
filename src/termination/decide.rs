//! The one function that every command and the simulation decide with.

use super::{
    Action, Claim, Decision, Delay, Facts, Hint, Identity, InstanceId, Karpenter, Mode, Need, Node, Note, Outcome,
    Pace, Pod, Policy, Sighting, Stage, State, Step, TimeExt, Wait, assist, drive, interruption, orphan, secs,
    standing::Standing,
};
use jiff::Timestamp;
use std::time::Duration;

/// Describe may lag an event. This allows three quick retries.
const DESCRIBE_LAG: Duration = secs(6);

pub(super) type Decided = Result<Decision, Need>;

/// Says what to do next, or which fact it needs first.
pub fn decide(facts: &Facts, policy: &Policy, now: Timestamp) -> Result<Decision, Need> {
    let cx = Context { facts, policy, now };
    let hint = &facts.task.hint;
    let decision = match facts.claim.as_deref() {
        Some(claim) if !claim.is_ec2 => Decision::ignored("the claim is not of an EC2NodeClass"),
        Some(_) if matches!(hint, Hint::Follow { .. } | Hint::Orphan { .. }) => {
            cx.after_failure().unwrap_or(Decision::ignored("the instance has a claim"))
        }
        Some(claim) if claim.is_terminating() => match hint {
            Hint::Claim { .. } => terminate(cx, claim)?,
            Hint::StateChange { state, .. } if is_news(*state, claim) => terminate(cx, claim)?,
            Hint::Warning { .. } => interruption::decide(cx, claim)?,
            _ => Decision::ignored("the claim is already terminating"),
        },
        Some(claim) => interruption::decide(cx, claim)?,
        None => orphan::decide(cx)?,
    };
    Ok(match hint {
        Hint::StateChange { state, at, .. } => answer_state_change(cx, *state, at.is_some(), decision),
        _ => decision,
    })
}

fn is_news(state: State, claim: &Claim) -> bool {
    match state {
        State::Pending | State::Running => false,
        State::ShuttingDown => claim.conditions.reached(Stage::InstanceTerminating).is_none(),
        State::Stopping | State::Stopped | State::Terminated => true,
    }
}

fn terminate(cx: Context, claim: &Claim) -> Decided {
    if cx.drives(claim) { drive::decide(cx, claim) } else { assist::decide(cx, claim) }
}

/// A terminating object has a chain of its own, so an event must not start a second.
fn answer_state_change(cx: Context, reported: State, from_ec2: bool, mut decision: Decision) -> Decision {
    let facts = cx.facts;
    let age = cx.now.after(facts.task.since);
    let seen = facts.instance().map(|instance| instance.state);
    let lagging = facts.sighting.is_some() && seen != Some(reported) && seen != Some(State::Terminated);
    let has_chain = facts.claim.as_ref().is_none_or(|claim| claim.is_terminating());
    let quickly = Delay::paced(Pace::Quick, age);
    decision.outcome = match decision.outcome {
        Outcome::Ignored(_) | Outcome::Retry { .. } | Outcome::Blocked { .. }
            if from_ec2 && lagging && age < DESCRIBE_LAG && decision.step != Step::Release =>
        {
            Outcome::Retry {
                wait: Wait::DescribeLag,
                detail: format!("EC2 does not show {reported} yet"),
                delay: quickly,
            }
        }
        Outcome::Retry { wait: Wait::Error, detail, delay } if age < DESCRIBE_LAG => {
            Outcome::Retry { wait: Wait::Error, detail, delay: Delay { at_least: delay.at_least, ..quickly } }
        }
        courtesy @ Outcome::Retry { wait: Wait::Karpenter, .. } if decision.step == Step::Release => courtesy,
        Outcome::Retry { .. } | Outcome::Blocked { .. } if has_chain => Outcome::Done,
        other => other,
    };
    decision
}

#[derive(Clone, Copy)]
pub(super) struct Context<'a> {
    pub facts: &'a Facts,
    pub policy: &'a Policy,
    pub now: Timestamp,
}

impl<'a> Context<'a> {
    pub fn drives_all(self) -> bool {
        !self.policy.explain_only && (self.policy.mode != Mode::Assist || self.facts.karpenter == Karpenter::Down)
    }

    fn drives(self, claim: &Claim) -> bool {
        self.drives_all() || !self.policy.explain_only && claim.meta.notes.contains_key(&Note::TakenOverAt)
    }

    /// A retry, while Karpenter still has until `until` to do the thing itself.
    pub fn defer_to_karpenter(self, until: Timestamp, step: Step) -> Option<Decision> {
        (!self.drives_all() && self.now < until).then(|| Decision {
            step,
            ..Decision::retry(Wait::Karpenter, "Karpenter acts first", Delay::until(until, self.now))
        })
    }

    /// Where a failed call leaves a chain that has no claim to write on.
    pub fn after_failure(self) -> Option<Decision> {
        let fault = self.facts.failure.as_ref()?;
        Some(Standing::failed(self, Step::Inspect, self.facts.task.since, fault).unrecorded(self))
    }

    pub fn sighting(self) -> Result<(&'a Sighting, Timestamp), Need> {
        self.facts.sighting.as_ref().map(|(sighting, at)| (sighting, *at)).ok_or(Need::Instance)
    }

    pub fn live_node(self) -> Result<Option<&'a Node>, Need> {
        self.facts.read_at.nodes.map(|_| self.facts.node.as_deref()).ok_or(Need::LiveNode)
    }

    /// No resourceVersion guards an EC2 call, so a cache that may lag is not enough before one.
    pub fn confirm_before_terminate(self) -> Result<(), Need> {
        self.facts.read_at.cache.ok_or(Need::CaughtUp)?;
        self.live_node().map(drop)
    }

    /// The cached Node, unless the claim names one that the cache has not seen.
    pub fn node(self) -> Result<Option<&'a Node>, Need> {
        match (&self.facts.node, &self.facts.claim) {
            (None, Some(claim)) if claim.node_name.is_some() => self.live_node(),
            (node, _) => Ok(node.as_deref()),
        }
    }

    pub fn pods(self) -> Result<&'a [Pod], Need> {
        self.facts.pods.as_deref().ok_or(Need::Pods)
    }

    pub fn identity(self) -> Result<&'a Identity, Need> {
        self.facts.identity.as_ref().ok_or(Need::Identity)
    }

    pub fn gone_since(self) -> Timestamp {
        self.facts.task.memory.gone_since.map_or(self.now, |since| since.min(self.now))
    }

    pub fn awaiting_shutdown(self, id: &InstanceId, since: Timestamp) -> Standing {
        let pace = if self.policy.event_source { Pace::Slow } else { Pace::Poll };
        let mut standing = Standing::waiting(Step::Shutdown, Wait::Shutdown, since, format!("{id} is shutting down"));
        standing.pace = pace;
        if standing.is_overdue(self.now) {
            standing.block = Some(super::Block::slow_shutdown(id));
        }
        standing
    }

    /// Removes what is left of the Nodes once their instance is gone.
    pub fn release_nodes(self) -> Result<Vec<Action>, Need> {
        self.node()?;
        let mut actions = vec![];
        for Node { meta, .. } in self.facts.nodes().map(|node| &**node) {
            actions.extend(meta.deleted.is_none().then(|| Action::DeleteNode(meta.name.clone())));
            actions.extend(meta.is_held().then(|| Action::ReleaseNode(meta.name.clone())));
        }
        Ok(actions)
    }
}

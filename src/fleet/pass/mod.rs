//! One pass over one claim, Node or instance: read, decide and act, until there is an outcome.

mod act;
mod dry_run;
mod log;
mod read;

use super::Cluster;
use crate::{
    model::{Claim, Class, Code, Fault, Task},
    policy::{self, Decision, Facts, Need, Outcome, Preview, Status, Step},
};
use jiff::Timestamp;
use std::time::Duration;
use tracing::debug;

/// Far more than a pass takes. It ends one that loses every conflict.
const MAX_ROUNDS: usize = 24;
/// After this many, reads are taken to be too slow for now.
const MAX_STALE_ROUNDS: usize = 3;

pub struct Pass {
    pub facts: Facts,
    pub step: Step,
    pub outcome: Outcome,
}

impl Pass {
    /// The next message of the chain and its delay, unless the chain ends here.
    pub fn successor(&self, now: Timestamp) -> Option<(Task, Duration)> {
        let delay = policy::redelivery(self.outcome.delay()?, fastrand::f64());
        let task = policy::successor(&self.facts, self.step, &self.outcome, delay, now)?;
        Some((task, delay))
    }
}

impl Cluster {
    pub async fn pass(&self, mut facts: Facts) -> Pass {
        facts.answers.failure = self.catch_up(&mut facts).await.err();
        let mut step = Step::Inspect;
        let (mut rounds, mut stale_rounds, mut pods_asked) = (0, 0, 0);
        while rounds < MAX_ROUNDS {
            // An operator's deadline needs an answer about every pod within one pass, however slow each is.
            if facts.overrides_admission() && facts.answers.evictions.len() > pods_asked {
                pods_asked = facts.answers.evictions.len();
                (rounds, stale_rounds) = (0, 0);
            }
            rounds += 1;
            let decision = match self.decide(&mut facts).await {
                Ok(decision) => decision,
                Err(fault) => return Pass { facts, step: Step::Inspect, outcome: Outcome::failed(&fault) },
            };
            step = decision.step();
            let stopped_by = match self.act(decision.actions(), &mut facts).await {
                Ok(()) => None,
                Err(fault) if fault.class == Class::Stale && stale_rounds < MAX_STALE_ROUNDS => {
                    stale_rounds += 1;
                    facts.forget_old_evidence(self.clock.now());
                    continue;
                }
                Err(fault) if fault.class != Class::Stale && matches!(fault.code, Code::Conflict | Code::NotFound) => {
                    debug!(%fault, "reading again");
                    match self.reread(&mut facts).await {
                        Ok(()) => continue,
                        Err(fault) => Some(fault),
                    }
                }
                Err(fault) => Some(fault),
            };
            // The first failure gets a round in which to be written on the claim.
            if stopped_by.is_some() && facts.answers.failure.is_none() {
                facts.answers.failure = stopped_by;
            } else if let Some(outcome) = decision.outcome(&facts, stopped_by.as_ref()) {
                return Pass { facts, step, outcome };
            }
        }
        let fault = Fault::unavailable("the objects kept changing during the pass");
        Pass { facts, step, outcome: Outcome::failed(&fault) }
    }

    /// Where a terminating claim stands. It only reads.
    pub async fn status(&self, claim: &Claim, facts: &mut Facts) -> Result<Status, Fault> {
        facts.recall_refusals();
        self.answer(facts, |facts| policy::status(claim, facts, &self.policy, self.clock.now())).await
    }

    /// What a termination with a deadline that far off would do to the pods. It only reads.
    pub async fn preview(&self, facts: &mut Facts, deadline: Option<Duration>) -> Result<Preview, Fault> {
        facts.recall_refusals();
        self.answer(facts, |facts| policy::preview(facts, &self.policy, self.clock.now(), deadline)).await
    }

    async fn decide(&self, facts: &mut Facts) -> Result<Decision, Fault> {
        self.answer(facts, |facts| policy::decide(facts, &self.policy, self.clock.now())).await
    }

    /// Reads what `question` needs until it has an answer. One failed read is a fact like any other; a second ends it.
    async fn answer<T>(&self, facts: &mut Facts, question: impl Fn(&Facts) -> Result<T, Need>) -> Result<T, Fault> {
        loop {
            let need = match question(facts) {
                Ok(answer) => return Ok(answer),
                Err(need) => need,
            };
            if let Err(fault) = self.read(need, facts).await {
                match &facts.answers.failure {
                    Some(first) => return Err(first.clone()),
                    None => facts.answers.failure = Some(fault),
                }
            }
        }
    }
}

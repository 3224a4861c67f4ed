//! One pass over one claim, Node or instance: read, decide and act, until there is an outcome.

mod act;
mod dry_run;
mod log;
mod read;

use super::{Cluster, WakeUp};
use crate::{
    model::{Claim, Class, Code, Fault, Task, TimeExt},
    policy::{self, Awaited, Decision, Facts, Need, Outcome, Preview, Status, Step},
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
    /// What would end its pause, and when that ends anyway.
    awaited: Option<(Awaited, Option<Timestamp>)>,
}

impl Pass {
    fn failed(facts: Facts, step: Step, fault: &Fault) -> Self {
        Self { facts, step, outcome: Outcome::failed(fault), awaited: None }
    }

    pub fn can_be_woken(&self) -> bool {
        self.awaited.is_some()
    }

    /// What follows if this process carries the chain on by itself, unless the chain ends here.
    pub fn wake_up(&self, now: Timestamp) -> Option<WakeUp> {
        let delay = self.outcome.delay()?;
        let poll = policy::redelivery(delay, fastrand::f64());
        let (task, _) = self.successor_after(Duration::ZERO, now)?;
        let (awaited, ends) = self.awaited.clone().unzip();
        // A block may lift in a way that no watch shows, so it is looked at by the clock too.
        let at = if matches!(self.outcome, Outcome::Retry { .. }) { ends } else { None };
        Some(WakeUp { task, awaited, at: at.unwrap_or(Some(now.plus(poll))), poll, lasted: delay.lasted })
    }

    /// The next message of the chain and its delay, unless the chain ends here.
    pub fn successor(&self, now: Timestamp) -> Option<(Task, Duration)> {
        let delay = policy::redelivery(self.outcome.delay()?, fastrand::f64());
        self.successor_after(delay, now)
    }

    pub(super) fn successor_after(&self, delay: Duration, now: Timestamp) -> Option<(Task, Duration)> {
        Some((policy::successor(&self.facts, self.step, &self.outcome, delay, now)?, delay))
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
                Err(fault) => return Pass::failed(facts, Step::Inspect, &fault),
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
                let is_as_planned = stopped_by.is_none() && outcome.delay().is_some() && !facts.answers.dry_run;
                return Pass { facts, step, outcome, awaited: decision.awaited().filter(|_| is_as_planned) };
            }
        }
        let fault = Fault::unavailable("the objects kept changing during the pass");
        Pass::failed(facts, step, &fault)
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

//! One pass over one claim, Node or instance: read, decide and act, until there is an outcome.

mod act;
mod dry_run;
pub(super) mod log;
mod moves;
mod read;

use super::cluster::Cluster;
use crate::{
    model::{Claim, Class, Code, Fault},
    policy::{self, Context, Decision, Facts, Need, Next, Outcome, Step},
    report::{self, Preview, Status},
};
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
    /// `None` where nothing is left to do.
    pub next: Option<Next>,
}

impl Cluster {
    /// Only the scheduler calls this.
    pub(super) async fn pass(&self, mut facts: Facts) -> Pass {
        let (step, outcome) = self.go_through_rounds(&mut facts).await;
        let cx = Context { facts: &facts, policy: &self.policy, now: self.clock.now() };
        let next = outcome.pause().map(|pause| Next::after(cx, pause, fastrand::f64()));
        let pass = Pass { facts, step, outcome, next };
        log::outcome(&pass);
        pass
    }

    async fn go_through_rounds(&self, facts: &mut Facts) -> (Step, Outcome) {
        let failed = |step, fault: &Fault| (step, Outcome::failed(step, fault, self.clock.now()));
        facts.answers.failure = self.catch_up(facts).await.err();
        let mut step = Step::Inspect;
        let (mut rounds, mut stale_rounds, mut pods_asked) = (0, 0, 0);
        while rounds < MAX_ROUNDS {
            // An operator's deadline needs an answer about every pod within one pass, however slow each is.
            if facts.overrides_admission() && facts.answers.evictions.len() > pods_asked {
                pods_asked = facts.answers.evictions.len();
                (rounds, stale_rounds) = (0, 0);
            }
            rounds += 1;
            let decision = match self.decide(facts).await {
                Ok(decision) => decision,
                Err(fault) => return failed(Step::Inspect, &fault),
            };
            step = decision.step();
            let stopped_by = match self.act(decision.actions(), facts).await {
                Ok(()) => None,
                Err(fault) if fault.class == Class::Stale && stale_rounds < MAX_STALE_ROUNDS => {
                    stale_rounds += 1;
                    facts.forget_old_evidence(self.clock.now());
                    continue;
                }
                Err(fault) if fault.class != Class::Stale && matches!(fault.code, Code::Conflict | Code::NotFound) => {
                    debug!(%fault, "reading again");
                    match self.reread(facts).await {
                        Ok(()) => continue,
                        Err(fault) => Some(fault),
                    }
                }
                Err(fault) => Some(fault),
            };
            // The first failure gets a round in which to be written on the claim.
            if stopped_by.is_some() && facts.answers.failure.is_none() {
                facts.answers.failure = stopped_by;
            } else if let Some(outcome) = decision.outcome(facts, stopped_by.as_ref()) {
                return (step, outcome);
            }
        }
        failed(step, &Fault::unavailable("the objects kept changing during the pass"))
    }

    /// Where a terminating claim stands. It only reads.
    pub async fn status(&self, claim: &Claim, facts: &mut Facts) -> Result<Status, Fault> {
        facts.recall_refusals();
        self.answer(facts, |facts| report::status(claim, facts, &self.policy, self.clock.now())).await
    }

    /// What a termination with a deadline that far off would do to the pods. It only reads.
    pub async fn preview(&self, facts: &mut Facts, deadline: Option<Duration>) -> Result<Preview, Fault> {
        facts.recall_refusals();
        self.answer(facts, |facts| report::preview(facts, &self.policy, self.clock.now(), deadline)).await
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

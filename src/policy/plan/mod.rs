//! What to do now, and what follows once it is done.

pub mod awaited;
pub mod dead_volumes;
pub mod head_start;
pub mod pace;
pub mod pause;
pub mod posts;
pub mod turn;

use super::{
    action::Action,
    assess::phase::Step,
    facts::{Need, context::Context},
};
use pause::Pause;

pub type Planned = Result<Plan, Need>;

#[derive(Clone, Debug)]
pub struct Plan {
    pub step: Step,
    /// To be carried out in order, stopping at the first that fails.
    pub actions: Vec<Action>,
    pub then: Then,
}

#[derive(Clone, Debug)]
pub enum Then {
    Done,
    Ignore(&'static str),
    /// Plan again at once, with what the actions answered.
    Continue,
    Pause(Pause),
}

impl Plan {
    pub fn act(step: Step, actions: Vec<Action>) -> Self {
        Self { step, actions, then: Then::Continue }
    }

    pub fn done(step: Step, actions: Vec<Action>) -> Self {
        Self { step, actions, then: Then::Done }
    }

    pub fn ignore(why: &'static str) -> Self {
        Self { step: Step::Inspect, actions: vec![], then: Then::Ignore(why) }
    }

    pub fn pause(pause: Pause) -> Self {
        Self::pause_after(vec![], pause)
    }

    pub fn pause_after(actions: Vec<Action>, pause: Pause) -> Self {
        Self { step: pause.step, actions, then: Then::Pause(pause) }
    }

    /// If a call has failed in a chain that has no terminating claim to say so on.
    pub fn after_failure(cx: Context) -> Option<Self> {
        let fault = cx.facts.answers.failure.as_ref()?;
        Some(Self::pause(Pause::failed(cx, Step::Inspect, cx.facts.task.since, fault).or_stalled(cx)))
    }
}

//! What the steps share.

use crate::{
    model::Instance,
    policy::{
        assess::phase::{Blocker, Phase},
        facts::{Need, context::Context},
    },
};

/// A step that has something left to do.
pub struct Unfinished<'a> {
    pub phase: Phase<'a>,
    pub blockers: Vec<Blocker<'a>>,
}

impl<'a> From<Phase<'a>> for Unfinished<'a> {
    fn from(phase: Phase<'a>) -> Self {
        Self { phase, blockers: vec![] }
    }
}

/// With no Node, or with a stopped instance, there is nothing to drain, detach or deregister.
pub fn can_run_pods(cx: Context, instance: &Instance) -> Result<bool, Need> {
    Ok(cx.node()?.is_some() && instance.state.runs_pods())
}

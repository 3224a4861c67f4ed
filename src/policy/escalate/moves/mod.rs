//! Moves a held pod: list the move on its Node, detach the pod, and let the drain evict it once it has a replacement.
//!
//! The list is written before the pod is changed, in both directions. So whoever comes after a crash finds what to
//! finish or undo.

mod begin;
mod course;
mod settle;

pub use begin::{begin, begin_among};
pub use settle::settle;

use crate::{
    model::{Move, ObjectRef, printable},
    policy::action::KubeEvent,
};

/// For the Deployment. That of a later try is no repeat.
fn event(of: &Move, event: KubeEvent) -> Box<(ObjectRef, KubeEvent)> {
    let (message, round) = (printable(&event.message), of.since.as_second().unsigned_abs());
    Box::new((of.deployment(), KubeEvent { message, round, ..event }))
}

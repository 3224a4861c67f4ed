//! Receive, read, decide, act, settle.

mod act;
mod bystander;
mod consume;
mod election;
mod engine;
mod identity;
mod lanes;
mod leader;
mod read;
mod settle;
mod stop;
mod sweep;

pub use bystander::Bystander;
pub use consume::{Source, Worker};
pub use election::Election;
pub use engine::{Engine, Pass};
pub use leader::Leader;
pub use settle::{Fate, successor};
pub use stop::Stop;

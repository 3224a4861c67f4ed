//! Receive, read, decide, act, settle.

mod act;
mod consume;
mod engine;
mod lanes;
mod read;
mod settle;
pub mod sweep;

pub use consume::{Source, Stop, Worker};
pub use engine::{Engine, Pass};
pub use settle::{Fate, successor};

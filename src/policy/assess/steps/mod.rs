//! The steps of a termination. `assess` has their order.

pub mod cordon;
pub mod detach;
pub mod drain;
pub mod inspect;
pub mod pods;
pub mod terminate;
mod unfinished;

pub use unfinished::{Unfinished, can_run_pods};

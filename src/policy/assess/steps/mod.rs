//! The steps of a termination. `assess` has their order.

mod blockers;
pub mod cordon;
pub mod detach;
pub mod drain;
pub mod inspect;
pub mod moving;
pub mod pods;
pub mod terminate;
mod unfinished;

pub use blockers::blockers;
pub use unfinished::{Unfinished, can_run_pods};

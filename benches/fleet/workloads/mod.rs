//! One function for each kind of work.

mod check;
mod growth;
mod memory;
mod speed;
mod trouble;

pub use check::check;
pub use growth::{replicas, scale};
pub use memory::{bursts, loaded};
pub use speed::{burst, drain, foreign, lag, shutdown};
pub use trouble::trouble;

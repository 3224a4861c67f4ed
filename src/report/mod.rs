//! What the commands tell an operator. Like the policy that it builds on, it does no I/O and reads no clock.

mod forecast;
pub mod leftovers;
mod preview;
mod status;

pub use forecast::{Bound, Forecast, Prediction, Specs, Terms, Verdict};
pub use preview::{PodAtStake, Preview, preview};
pub use status::{Status, left_by_finalizers, needs_a_person, status};

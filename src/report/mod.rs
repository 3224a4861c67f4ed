//! What the commands tell an operator. Like the policy that it builds on, it does no I/O and reads no clock.

mod costs;
mod drift;
mod forecast;
pub mod leftovers;
mod movable;
mod preview;
mod status;

pub use costs::{Cost, Costs, CostsBy};
pub use drift::{Drift, DriftCensus, DriftState, Surroundings};
pub use forecast::{Bound, Forecast, Nodes, Prediction, Specs, Terms, Verdict};
pub use preview::{PodAtStake, Preview, preview};
pub use status::{Status, left_by_finalizers, needs_a_person, status};

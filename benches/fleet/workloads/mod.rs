//! One function for each kind of work.

mod audit;
mod beside;
mod check;
mod clusters;
mod costs;
mod growth;
mod memory;
mod moves;
mod roll;
mod speed;
mod trouble;
mod versus;
mod volumes;

pub use audit::audit;
pub use beside::{healthy, held, held_assist};
pub use check::check;
pub use clusters::clusters;
pub use costs::costs;
pub use growth::{replicas, scale};
pub use memory::{bursts, loaded};
pub use moves::moves;
pub use roll::roll;
pub use speed::{burst, drain, foreign, lag, shutdown};
pub use trouble::trouble;
pub use versus::{hundred, tiers, wave};
pub use volumes::{dead, race};

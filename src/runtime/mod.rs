//! Tools that know nothing of terminations.

pub mod batch;
mod bucket;
mod clock;
mod input;
mod outage;
mod recent;
mod shared_read;
mod slots;

pub use bucket::Bucket;
pub use clock::Clock;
pub use input::open_input;
pub use outage::{BELIEVED_FOR, Outage, RECHECK};
pub use recent::Recent;
pub use shared_read::SharedRead;
pub use slots::step_aside_when_slow;

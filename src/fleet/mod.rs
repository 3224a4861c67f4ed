//! What a replica is made of. The commands use the same scheduler, with no queue or leader around it.
//!
//! Each module uses only those in the groups above its own.

mod cluster;
mod stop;

mod connector;
mod drift;
mod outbox;
mod pass;

mod leader;
mod scheduler;

mod worker;

mod serve;

mod replica;

pub use cluster::{Cluster, Witness};
pub use connector::{Connector, Opened};
pub use drift::{Depth, DriftSurvey};
pub use outbox::Outbox;
pub use pass::Pass;
pub use replica::run;
pub use scheduler::Scheduler;
pub use serve::{Shared, serve};
pub use stop::Stop;
pub use worker::{Member, Source};

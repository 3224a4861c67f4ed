//! What a replica is made of. The commands run the same passes, with no queue or leader around them.

mod cluster;
mod connector;
mod http;
mod identity;
mod karpenter;
mod leader;
mod observer_queue;
mod owners;
mod pass;
mod replica;
mod stop;
mod tasks;
mod worker;
mod zonal_shifts;

pub use cluster::Cluster;
pub use connector::{Connector, Opened};
pub use leader::{Election, Leader, Publisher};
pub use pass::Pass;
pub use replica::run;
pub use stop::Stop;
pub use worker::{Source, Worker};

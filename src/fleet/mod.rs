//! What a replica is made of. The commands run the same passes, with no queue or leader around them.

mod cluster;
mod connector;
mod crowd;
mod http;
mod hub;
mod identity;
mod karpenter;
mod leader;
mod observer_queue;
mod owners;
mod pass;
mod queues;
mod replica;
mod single;
mod stop;
mod tasks;
mod wake_up;
mod worker;
mod zonal_shifts;

pub use cluster::Cluster;
pub use connector::{Connector, Opened};
pub use identity::Witness;
pub use leader::{Election, Leader, Publisher, Spread};
pub use pass::Pass;
pub use replica::run;
pub use stop::Stop;
pub use wake_up::WakeUp;
pub use worker::{Consumer, Lanes, Member, Outbox, Source, Worker};

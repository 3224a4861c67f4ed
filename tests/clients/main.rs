//! The queue and EC2 clients against real and scripted servers, and the message decoders against example events.

mod ec2;
mod messages;
mod queues;
#[path = "../support/mod.rs"]
mod support;

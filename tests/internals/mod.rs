//! The queue and EC2 clients against real and scripted servers. These compile into the binary's own tests.

mod ec2;
mod queues;

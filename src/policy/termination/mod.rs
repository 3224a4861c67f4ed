//! The plan for a termination: `own` where we drive it, `assist` where Karpenter does, and `orphan` with no claim.

pub mod assist;
mod block_change;
pub mod explain;
mod healthy;
pub mod orphan;
pub mod own;
pub mod release;
mod standstill;
pub mod trace;

//! When passes run. `next` has the rules, `chain` says how long messages follow one another, and `holds` tells when a
//! held claim may have been let go.

pub mod chain;
pub mod holds;
pub mod next;

//! `check` with no cluster: it works out what the controllers would make of some manifests, and judges that.
//!
//! ```text
//! files ──> yaml ──> objects ──> workloads and their pods ──> budgets' status ──> the live check's forecast ──> places
//! ```

mod budgets;
mod files;
mod forecast;
mod objects;
mod workloads;
mod yaml;

pub use files::read;
pub use forecast::{Judged, forecast};

/// It names the file, and the line if there is one.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Broken(String);

//! What a resource costs.

/// AWS's own convention.
pub const HOURS_A_MONTH: f64 = 730.0;

#[derive(Clone, Debug, PartialEq)]
pub enum Price {
    DollarsAnHour(f64),
    /// AWS does not charge for it, or not in its present state.
    NotBilled,
    /// With the reason.
    Unknown(String),
}

impl Price {
    pub fn hourly(&self) -> Option<f64> {
        if let Self::DollarsAnHour(dollars) = self { Some(*dollars) } else { None }
    }
}

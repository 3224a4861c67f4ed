//! The columns that say what a resource costs, which `sweep` and `audit` share.

use super::output::count;
use crate::model::{Capacity, Detail, HOURS_A_MONTH, Price, Resource};
use serde::Serialize;
use std::collections::BTreeMap;

const NOT_BILLED: &str = "not billed";

#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Cost {
    capacity_type: Option<Capacity>,
    pub dollars_per_hour: Option<f64>,
    dollars_per_month: Option<f64>,
    /// Why there is no price.
    price_note: Option<String>,
}

impl Cost {
    pub const COLUMNS: [&str; 4] = ["capacityType", "dollarsPerHour", "dollarsPerMonth", "priceNote"];

    pub const HEADER: [&str; 3] = ["CAPACITY", "$/HOUR", "$/MONTH"];

    pub fn new(resource: Option<&Resource>, price: Price) -> Self {
        let rounded = |dollars: f64, steps: f64| (dollars * steps).round() / steps;
        Self {
            capacity_type: match resource.map(|resource| &resource.detail) {
                Some(Detail::Instance { offering, .. }) => Some(offering.capacity),
                _ => None,
            },
            dollars_per_hour: price.hourly().map(|hourly| rounded(hourly, 1e6)),
            dollars_per_month: price.hourly().map(|hourly| rounded(hourly * HOURS_A_MONTH, 100.0)),
            price_note: match price {
                Price::DollarsAnHour(_) => None,
                Price::NotBilled => Some(NOT_BILLED.into()),
                Price::Unknown(why) => Some(why),
            },
        }
    }

    /// The capacity type, and the dollars an hour and a month.
    pub fn cells(&self) -> [String; 3] {
        [
            self.capacity_type.map(|capacity| capacity.to_string()),
            self.dollars_per_hour.map(|dollars| format!("{dollars:.4}")),
            self.dollars_per_month.map(|dollars| format!("{dollars:.2}")),
        ]
        .map(Option::unwrap_or_default)
    }

    fn why_unknown(&self) -> Option<&str> {
        self.price_note.as_deref().filter(|note| *note != NOT_BILLED)
    }
}

pub fn hourly<'a>(costs: impl IntoIterator<Item = &'a Cost>) -> f64 {
    costs.into_iter().filter_map(|cost| cost.dollars_per_hour).fold(0.0, |sum, dollars| sum + dollars)
}

/// It is never called zero where a price is missing.
pub fn total<'a>(costs: impl IntoIterator<Item = &'a Cost> + Clone) -> String {
    let (hourly, unknown) = (hourly(costs.clone()), costs.into_iter().filter_map(Cost::why_unknown).count());
    let dollars = format!("${hourly:.2} an hour, ${:.2} a month", hourly * HOURS_A_MONTH);
    match unknown {
        0 => dollars,
        _ if hourly == 0.0 => "cost unknown".into(),
        _ => format!("{dollars}, and {} with no price", count(unknown, "resource")),
    }
}

/// A line for each reason why a price is missing.
pub fn missing_prices<'a>(costs: impl IntoIterator<Item = &'a Cost>) -> Vec<String> {
    let mut reasons = BTreeMap::<_, usize>::new();
    for why in costs.into_iter().filter_map(Cost::why_unknown) {
        *reasons.entry(why).or_default() += 1;
    }
    reasons.into_iter().map(|(why, number)| format!("No price for {}: {why}.", count(number, "resource"))).collect()
}

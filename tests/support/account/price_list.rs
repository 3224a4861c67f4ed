//! GetProducts, as the Price List's reference describes it, over a few invented prices.

use serde_json::{Value, json};
use std::time::Instant;

/// The Price List's quota for an account: a bucket of 10 calls that refills at 5 a second.
#[derive(Default)]
pub struct Quota {
    /// How much had been used, and when.
    used: Option<(f64, Instant)>,
    pub throttled: usize,
}

impl Quota {
    pub fn allows_another(&mut self) -> bool {
        let used = self.used.map_or(0.0, |(used, at)| (used - 5.0 * at.elapsed().as_secs_f64()).max(0.0));
        if used > 9.0 {
            self.throttled += 1;
            return false;
        }
        self.used = Some((used + 1.0, Instant::now()));
        true
    }
}

pub fn many_kinds() -> Vec<String> {
    let sizes = ["large", "xlarge", "2xlarge", "4xlarge", "8xlarge", "12xlarge"];
    let families = ["m6i", "c6i", "r6i", "m6a", "c6a", "r6a", "m6g", "c6g", "r6g", "m7g"];
    families.iter().flat_map(|family| sizes.map(|size| format!("{family}.{size}"))).collect()
}

/// Each instance type has several products, of which a loose filter would pick the wrong one.
fn products() -> Vec<(Value, f64)> {
    let mut products = vec![];
    for (region, factor) in [("us-west-2", 1.0), ("eu-west-1", 1.5)] {
        products
            .push((json!({"regionCode": region, "productFamily": "Storage", "volumeApiName": "gp3"}), 0.073 * factor));
        let others = many_kinds().into_iter().map(|kind| (kind, 0.5));
        for (kind, hourly) in [("m5.large".into(), 0.1), ("m5.4xlarge".into(), 0.8)].into_iter().chain(others) {
            let plain = json!({
                "regionCode": region, "instanceType": kind, "productFamily": "Compute Instance",
                "operatingSystem": "Linux", "tenancy": "Shared", "licenseModel": "No License required",
                "preInstalledSw": "NA", "capacitystatus": "Used", "marketoption": "OnDemand",
            });
            for (field, value) in [
                ("operatingSystem", "Windows"),
                ("tenancy", "Dedicated"),
                ("preInstalledSw", "SQL Std"),
                ("capacitystatus", "UnusedCapacityReservation"),
            ] {
                let mut other = plain.clone();
                other[field] = value.into();
                products.push((other, 2.0 * hourly * factor));
            }
            products.push((plain, hourly * factor));
        }
    }
    products
}

pub fn answer(request: &Value) -> Value {
    let filters = request["Filters"].as_array().unwrap();
    let matches =
        |attributes: &Value| filters.iter().all(|one| attributes[one["Field"].as_str().unwrap()] == one["Value"]);
    let as_text = |(attributes, dollars): (Value, f64)| {
        let term = |dollars: f64| json!({"SKU.TERM": {"priceDimensions": {"SKU.TERM.RATE": {"pricePerUnit": {"USD": format!("{dollars:.10}")}}}}});
        json!({"product": {"attributes": attributes}, "terms": {"OnDemand": term(dollars), "Reserved": term(dollars / 2.0)}}).to_string()
    };
    let list: Vec<_> = products().into_iter().filter(|(attributes, _)| matches(attributes)).map(as_text).collect();
    json!({"FormatVersion": "aws_v1", "PriceList": list})
}

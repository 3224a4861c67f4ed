//! GetProducts, as the Price List's reference describes it, over a few invented prices.

use serde_json::{Value, json};

/// Each instance type has several products, of which a loose filter would pick the wrong one.
fn products() -> Vec<(Value, f64)> {
    let mut products = vec![];
    for (region, factor) in [("us-west-2", 1.0), ("eu-west-1", 1.5)] {
        products
            .push((json!({"regionCode": region, "productFamily": "Storage", "volumeApiName": "gp3"}), 0.073 * factor));
        for (kind, hourly) in [("m5.large", 0.1), ("m5.4xlarge", 0.8)] {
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

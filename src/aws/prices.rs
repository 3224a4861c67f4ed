//! List prices, from AWS's Price List and from EC2's Spot price history. Discounts show in neither.

use super::{Region, account::ask};
use crate::{
    model::{Capacity, Detail, Fault, HOURS_A_MONTH, Offering, Price, Resource},
    runtime::Bucket,
};
use aws_config::SdkConfig;
use aws_sdk_ec2::types::SpotPrice;
use aws_sdk_pricing::types::{Filter, FilterType};
use futures::future::join_all;
use parking_lot::Mutex;
use serde_json::Value;
use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::SystemTime,
};
use tokio::sync::OnceCell;

/// A little under the Price List's own bucket of 10, which refills at 5 a second. The SDK retries a throttled call.
const CALLS_AT_ONCE: f64 = 8.0;
const CALLS_A_SECOND: f64 = 4.5;
/// Regions of other partitions start so. Their credentials do not work where prices in dollars are served.
const OTHER_PARTITIONS: [&str; 5] = ["cn-", "us-gov-", "us-iso", "eu-iso", "eusc-"];

/// The attributes that pick one product.
type Product = Vec<(&'static str, String)>;
/// In dollars for the product's own unit, or why there is none.
type Rate = Result<f64, String>;

pub struct PriceList {
    client: aws_sdk_pricing::Client,
    calls: Bucket,
    /// Each product is asked for once, whichever account has it.
    rates: Mutex<BTreeMap<Product, Arc<OnceCell<Rate>>>>,
}

impl PriceList {
    pub(super) fn new(aws: &SdkConfig) -> Self {
        Self {
            client: aws_sdk_pricing::Client::new(aws),
            calls: Bucket::new(CALLS_AT_ONCE, CALLS_A_SECOND),
            rates: Mutex::default(),
        }
    }

    /// One for each of `resources`, which are all in that region.
    pub async fn of(&self, resources: &[Resource], region: &Region) -> Vec<Price> {
        let spot_history = OnceCell::new();
        let is_elsewhere = OTHER_PARTITIONS.iter().any(|start| region.name.starts_with(start));
        let price = async |resource: &Resource| {
            let hourly = match &resource.detail {
                Detail::Instance { instance, .. } if !instance.state.runs_pods() => return Price::NotBilled,
                Detail::Instance { offering, .. } if offering.capacity == Capacity::Spot => {
                    spot_rate(offering, spot_history.get_or_init(|| region.spot_history(resources)).await)
                }
                Detail::Instance { .. } | Detail::Volume { .. } if is_elsewhere => {
                    Err(format!("AWS's Price List in dollars cannot be asked from the partition of {}", region.name))
                }
                Detail::Instance { offering, .. } => self.on_demand(offering).await,
                Detail::Volume { kind, gibibytes, zone } => {
                    let product =
                        vec![("productFamily", "Storage".into()), ("volumeApiName", kind.clone()), place(zone)];
                    self.rate(product).await.map(|monthly| monthly * f64::from(*gibibytes) / HOURS_A_MONTH)
                }
                Detail::LaunchTemplate { .. } | Detail::InstanceProfile { .. } | Detail::NetworkInterface { .. } => {
                    return Price::NotBilled;
                }
            };
            hourly.map_or_else(Price::Unknown, Price::DollarsAnHour)
        };
        join_all(resources.iter().map(price)).await
    }

    async fn on_demand(&self, offering: &Offering) -> Rate {
        if offering.capacity == Capacity::CapacityBlock {
            return Err("a capacity block is paid for in advance".into());
        }
        let system = match offering.platform.as_str() {
            "Linux/UNIX" => "Linux",
            "Windows" => "Windows",
            "Red Hat Enterprise Linux" => "RHEL",
            "SUSE Linux" => "SUSE",
            other => return Err(format!("prices for {other} are not looked up")),
        };
        let tenancy = match offering.tenancy.as_str() {
            "default" => "Shared",
            "dedicated" => "Dedicated",
            _ => return Err("a Dedicated Host is billed as a whole".into()),
        };
        let attributes = [
            ("instanceType", offering.kind.as_str()),
            ("operatingSystem", system),
            ("tenancy", tenancy),
            ("licenseModel", "No License required"),
            ("preInstalledSw", "NA"),
            ("capacitystatus", "Used"),
            ("marketoption", "OnDemand"),
        ];
        self.rate(
            attributes.map(|(name, value)| (name, value.into())).into_iter().chain([place(&offering.zone)]).collect(),
        )
        .await
    }

    async fn rate(&self, product: Product) -> Rate {
        let known = self.rates.lock().entry(product.clone()).or_default().clone();
        known.get_or_init(|| self.look_up(product)).await.clone()
    }

    async fn look_up(&self, product: Product) -> Rate {
        self.calls.take(|| None).await;
        let mut request = self.client.get_products().service_code("AmazonEC2");
        for (name, value) in product {
            let filter = Filter::builder().r#type(FilterType::TermMatch).field(name).value(value).build();
            request = request.filters(filter.map_err(|error| error.to_string())?);
        }
        let products = ask("pricing:GetProducts", request.send()).await.map_err(|fault| fault.message)?;
        let mut rates = products.price_list().iter().flat_map(|product| dollars(product));
        let rate = rates.next().ok_or("AWS's Price List has no price in dollars for it")?;
        if rates.all(|other| other == rate) {
            Ok(rate)
        } else {
            Err("AWS's Price List has several prices for it".into())
        }
    }
}

/// A Local Zone has prices of its own, under its name without the last letter. So has a region.
fn place(zone: &str) -> (&'static str, String) {
    ("regionCode", zone.trim_end_matches(|c: char| c.is_ascii_lowercase()).into())
}

/// The on-demand rates in one product's JSON.
fn dollars(product: &str) -> Vec<f64> {
    let product: Value = serde_json::from_str(product).unwrap_or_default();
    let fields =
        |object: &Value| object.as_object().into_iter().flat_map(|fields| fields.values().cloned()).collect::<Vec<_>>();
    let dimensions =
        fields(&product["terms"]["OnDemand"]).into_iter().flat_map(|term| fields(&term["priceDimensions"]));
    dimensions.filter_map(|dimension| amount(dimension["pricePerUnit"]["USD"].as_str()?)).collect()
}

fn amount(text: &str) -> Option<f64> {
    text.parse().ok().filter(|dollars: &f64| dollars.is_finite() && *dollars > 0.0)
}

fn spot_rate(offering: &Offering, history: &Result<Vec<SpotPrice>, Fault>) -> Rate {
    if offering.zone.starts_with("cn-") {
        return Err("prices in China are not in dollars".into());
    }
    let is_its = |price: &&SpotPrice| {
        let product = price.product_description().map_or("", |product| product.as_str());
        price.instance_type().is_some_and(|kind| kind.as_str() == offering.kind)
            && price.availability_zone() == Some(&offering.zone)
            && product.trim_end_matches(" (Amazon VPC)") == offering.platform
    };
    let history = history.as_ref().map_err(|fault| fault.message.clone())?;
    let latest = history.iter().filter(is_its).max_by_key(|price| price.timestamp().map(|at| at.secs()));
    latest.and_then(|price| amount(price.spot_price()?)).ok_or("EC2 has no Spot price for it".into())
}

impl Region {
    /// The current prices of the types of those that are Spot instances.
    async fn spot_history(&self, resources: &[Resource]) -> Result<Vec<SpotPrice>, Fault> {
        let spot_kinds = resources.iter().filter_map(|resource| match &resource.detail {
            Detail::Instance { offering, .. } if offering.capacity == Capacity::Spot => Some(offering.kind.as_str()),
            _ => None,
        });
        let kinds = spot_kinds.collect::<BTreeSet<_>>().into_iter().map(Into::into).collect();
        let request = self.ec2.describe_spot_price_history().set_instance_types(Some(kinds));
        let all = request.start_time(SystemTime::now().into()).into_paginator().items().send().try_collect();
        ask("ec2:DescribeSpotPriceHistory", all).await
    }
}

//! The AWS events that we act on.

use super::Body;
use crate::model::{Cause, Hint, InstanceId, InstanceState, TimeExt, mins, printable};
use jiff::{Timestamp, fmt::rfc2822::DateTimeParser};
use serde::Deserialize;
use serde_json::Value;
use std::{collections::BTreeMap, time::Duration};

const NOTICE: Duration = mins(2);

pub fn read(source: &str, kind: &str, event: &Value) -> Result<Body, String> {
    let instance = || {
        text(event, "/detail/instance-id")?.parse::<InstanceId>().map_err(|why| format!("detail.instance-id: {why}"))
    };
    let hint = match (source, kind) {
        ("aws.ec2", "EC2 Instance State-change Notification") => {
            let state = InstanceState::deserialize(&event["detail"]["state"])
                .map_err(|error| format!("detail.state: {error}"))?;
            Hint::StateChange { instance: instance()?, state, at: Some(time(event, "/time")?) }
        }
        ("aws.ec2", "EC2 Spot Instance Interruption Warning") => Hint::Warning {
            instance: instance()?,
            cause: Cause::SpotInterruption,
            ends_at: time(event, "/time")?.plus(NOTICE),
        },
        ("aws.ec2", "EC2 Capacity Reservation Instance Interruption Warning") => {
            let ends_at = time(event, "/detail/instance-termination-time")
                .or_else(|_| time(event, "/time").map(|at| at.plus(NOTICE)))?;
            Hint::Warning { instance: instance()?, cause: Cause::CapacityReservationInterruption, ends_at }
        }
        ("aws.ec2", "EC2 Instance Rebalance Recommendation") => Hint::Rebalance { instance: instance()? },
        ("aws.health", "AWS Health Event") => return health(event),
        ("aws.autoscaling", _) if kind.ends_with("Lifecycle Action") => return Ok(Body::Lifecycle),
        _ => return Ok(Body::Other),
    };
    Ok(Body::News(vec![hint]))
}

fn health(event: &Value) -> Result<Body, String> {
    let detail = &event["detail"];
    if detail["service"] != "EC2" || detail["eventTypeCategory"] != "scheduledChange" {
        return Ok(Body::Other);
    }
    // Either list may be empty or hold things other than instances. The value says whether that one is settled.
    let instance = |name: &Value| name.as_str()?.rsplit('/').next()?.parse::<InstanceId>().ok();
    let resources = event["resources"].as_array().map_or(std::slice::from_ref(&event["resources"]), Vec::as_slice);
    let mut affected: BTreeMap<_, _> = resources.iter().filter_map(|name| Some((instance(name)?, false))).collect();
    let entities = detail["affectedEntities"].as_array().into_iter().flatten();
    affected.extend(
        entities.filter_map(|entity| Some((instance(&entity["entityValue"])?, entity["status"] == "RESOLVED"))),
    );
    if affected.is_empty() {
        return Ok(Body::Other);
    }

    let arn = printable(text(event, "/detail/eventArn")?);
    let cancelled = detail["statusCode"] == "closed"
        || detail["eventTypeCode"].as_str().is_some_and(|code| code.contains("CANCEL"));
    let start = if cancelled { None } else { Some(time(event, "/detail/startTime")?) };
    let as_of = time(event, "/time")?;
    let hints = affected.into_iter().map(|(instance, settled)| Hint::Maintenance {
        instance,
        event: arn.clone(),
        start: start.filter(|_| !settled),
        as_of,
    });
    Ok(Body::News(hints.collect()))
}

fn field_name(pointer: &str) -> String {
    pointer[1..].replace('/', ".")
}

fn text<'a>(event: &'a Value, pointer: &str) -> Result<&'a str, String> {
    let value = event.pointer(pointer).and_then(Value::as_str);
    value.map(str::trim).ok_or_else(|| format!("{} is missing or not a string", field_name(pointer)))
}

/// The envelope writes RFC 3339, and AWS Health writes RFC 2822.
fn time(event: &Value, pointer: &str) -> Result<Timestamp, String> {
    let text = text(event, pointer)?;
    text.parse()
        .or_else(|_| DateTimeParser::new().relaxed_weekday(true).parse_timestamp(text))
        .map_err(|_| format!("{}: \"{text}\" is not a time with a zone", field_name(pointer)))
}

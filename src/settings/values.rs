//! Reads a setting's value as people type it. An error says what was expected.

use crate::{
    model::{is_object_name, parse_duration, printable, secs},
    policy::Mode,
    queue::Address,
};
use std::{
    fmt::Display,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs},
    ops::RangeInclusive,
    str::FromStr,
    time::Duration,
};
use tracing::level_filters::LevelFilter;

/// The first of these that can be bound.
#[derive(Clone)]
pub struct Listen(pub Vec<SocketAddr>);

fn is_not(text: &str, expected: &str) -> String {
    format!("\"{}\" is not {expected}", printable(text))
}

pub fn mode(text: &str) -> Result<Mode, String> {
    text.parse().map_err(|_| is_not(text, "own, assist or observe"))
}

pub fn log_level(text: &str) -> Result<LevelFilter, String> {
    text.parse().map_err(|_| is_not(text, "error, warn, info or debug"))
}

pub fn within<T>(range: RangeInclusive<T>) -> impl Fn(&str) -> Result<T, String> + Clone
where
    T: FromStr + PartialOrd + Display + Clone,
{
    move |text| match text.parse() {
        Ok(value) if range.contains(&value) => Ok(value),
        Ok(_) | Err(_) => Err(is_not(text, &format!("a number from {} to {}", range.start(), range.end()))),
    }
}

pub fn switch(text: &str) -> Result<bool, String> {
    match text.to_lowercase().as_str() {
        "true" | "yes" | "on" | "1" => Ok(true),
        "false" | "no" | "off" | "0" => Ok(false),
        _ => Err(is_not(text, "true or false")),
    }
}

pub fn interval(text: &str) -> Result<Duration, String> {
    let interval = parse_duration(text)?;
    if interval >= secs(1) { Ok(interval) } else { Err(is_not(text, "at least 1s")) }
}

pub fn listen(text: &str) -> Result<Listen, String> {
    if let Ok(port) = text.trim_start_matches(':').parse::<u16>() {
        // The IPv6 wildcard takes IPv4 too. The second is for a host without IPv6.
        return Ok(Listen(vec![(Ipv6Addr::UNSPECIFIED, port).into(), (Ipv4Addr::UNSPECIFIED, port).into()]));
    }
    match text.to_socket_addrs().ok().and_then(|mut addresses| addresses.next()) {
        Some(address) => Ok(Listen(vec![address])),
        None => Err(is_not(text, "an address like :8080 or 127.0.0.1:8080")),
    }
}

/// The console shows an account id with hyphens.
pub fn account(text: &str) -> Result<String, String> {
    let digits = text.replace('-', "");
    let is_valid = digits.len() == 12 && digits.bytes().all(|byte| byte.is_ascii_digit());
    if is_valid { Ok(digits) } else { Err(is_not(text, "an AWS account id of 12 digits")) }
}

pub fn region(text: &str) -> Result<String, String> {
    let name = text.to_lowercase();
    let is_region = name.ends_with(|c: char| c.is_ascii_digit())
        && name.split('-').count() >= 3
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
    if is_region { Ok(name) } else { Err(is_not(text, "a region, such as us-west-2")) }
}

pub fn role_arn(text: &str) -> Result<String, String> {
    let arn = text.trim();
    if arn.starts_with("arn:") && arn.contains(":role/") && arn.chars().all(|c| c.is_ascii_graphic()) {
        Ok(arn.into())
    } else {
        Err("it is not a role's ARN, such as arn:aws:iam::123456789012:role/reaper".into())
    }
}

pub fn object_name(text: &str) -> Result<String, String> {
    if is_object_name(text) { Ok(text.into()) } else { Err(is_not(text, "a Kubernetes name")) }
}

pub fn work_queue(text: &str) -> Result<Address, String> {
    match text.parse()? {
        Address::Sqs(address) if address.is_fifo() => Err(
            "a FIFO queue cannot be the work queue, because retries need a delay for each message and FIFO has none. \
             Use a standard queue; a FIFO queue can be given to --events"
                .into(),
        ),
        address @ (Address::Sqs(_) | Address::Amqp(_)) => Ok(address),
    }
}

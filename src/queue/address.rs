//! How a queue is named in a setting. No error or display here repeats a password.

use lapin::uri::AMQPUri;
use std::{fmt, str::FromStr};
use url::Url;

#[derive(Clone, PartialEq)]
pub enum Address {
    Sqs(SqsAddress),
    Amqp(AmqpAddress),
}

#[derive(Clone, Debug, PartialEq)]
pub struct SqsAddress {
    pub name: String,
    pub url: Option<String>,
    pub account: Option<String>,
    pub region: Option<String>,
    /// The URL's origin, unless it is the region's ordinary one: FIPS, dual-stack or a VPC endpoint.
    pub endpoint: Option<String>,
}

#[derive(Clone, PartialEq)]
pub struct AmqpAddress {
    pub broker: Box<AMQPUri>,
    /// From `?queue=`.
    pub queue: Option<String>,
}

impl Address {
    pub fn is_same_queue(&self, other: &Self) -> bool {
        let agree = |a: &Option<String>, b: &Option<String>| a.is_none() || b.is_none() || a == b;
        match (self, other) {
            (Self::Sqs(a), Self::Sqs(b)) => {
                a.name == b.name && agree(&a.region, &b.region) && agree(&a.account, &b.account)
            }
            // Without a name, each setting has a default of its own.
            (Self::Amqp(a), Self::Amqp(b)) => a.queue.is_some() && a == b,
            _ => false,
        }
    }
}

impl FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.get(..4).is_some_and(|start| start.eq_ignore_ascii_case("amqp")) && text.contains(':') {
            text.parse().map(Self::Amqp)
        } else {
            text.parse().map(Self::Sqs)
        }
    }
}

impl FromStr for SqsAddress {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut address = Self { name: text.into(), url: None, account: None, region: None, endpoint: None };
        if let ["arn", _, "sqs", region, account, name] = text.split(':').collect::<Vec<_>>()[..] {
            address = Self {
                name: name.into(),
                url: None,
                account: Some(account.into()),
                region: Some(region.into()),
                endpoint: None,
            };
        } else if let Some(url) =
            Url::parse(text).ok().filter(|url| url.scheme().starts_with("http") && url.authority().find('@').is_none())
        {
            let host: Vec<_> = url.host_str().unwrap_or_default().split('.').collect();
            let is_aws = ["amazonaws", "aws", "amazonwebservices"].iter().any(|label| host.contains(label));
            let region = host.windows(2).find(|pair| pair[0].starts_with("sqs") && is_aws);
            address.region = region.map(|pair| pair[1].into());
            let is_ordinary = matches!(host[..], ["sqs", _, "amazonaws", ..] | [.., "queue", "amazonaws", "com"]);
            address.endpoint = (!is_ordinary).then(|| url.origin().ascii_serialization());
            address.name = url.path().trim_end_matches('/').rsplit('/').next().unwrap_or_default().into();
            address.url = Some(text.trim_end_matches('/').into());
        }
        let stem = address.name.strip_suffix(".fifo").unwrap_or(&address.name);
        if (1..=80).contains(&stem.len()) && stem.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_".contains(&b)) {
            Ok(address)
        } else {
            Err("not the name, URL or ARN of an SQS queue".into())
        }
    }
}

impl SqsAddress {
    pub fn is_fifo(&self) -> bool {
        self.name.ends_with(".fifo")
    }
}

impl FromStr for AmqpAddress {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const INVALID: &str = "not a URL like amqps://user:password@host:5671/vhost?queue=name \
            (percent-encode any of / ? # @ in the password)";
        let mut url = Url::parse(text).map_err(|_| INVALID)?;
        // A stray delimiter would turn part of the password into the host or vhost, which we print.
        if url.host_str().is_none() || url[url::Position::BeforePath..].contains('@') {
            return Err(INVALID.into());
        }
        // The specification reads a lone slash as an empty vhost; people mean the default one.
        if url.path() == "/" {
            url.set_path("");
        }
        let queue = url.query_pairs().find(|(key, _)| key == "queue").map(|(_, name)| name.into_owned());
        let is_name = |name: &String| (1..=200).contains(&name.len()) && name.bytes().all(|b| b.is_ascii_graphic());
        if !queue.as_ref().is_none_or(is_name) {
            return Err("its ?queue= must be 1 to 200 printable ASCII characters".into());
        }
        Ok(Self { broker: Box::new(url.as_str().parse().map_err(|_| INVALID)?), queue })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Sqs(address) => write!(f, "SQS queue {}", address.name),
            Self::Amqp(AmqpAddress { broker, queue }) => {
                let (host, port) = (&broker.authority.host, broker.authority.port);
                write!(f, "RabbitMQ queue {} at {host}:{port}", queue.as_deref().unwrap_or("(default)"))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_sqs_queue_is_named_by_name_url_or_arn() {
        let read = |text: &str| text.parse::<SqsAddress>().map(|address| (address.name, address.region)).unwrap();
        assert_eq!(read("work"), ("work".into(), None));
        assert_eq!(
            read("https://sqs.eu-west-1.amazonaws.com/123456789012/work/"),
            ("work".into(), Some("eu-west-1".into()))
        );
        assert_eq!(read("arn:aws-cn:sqs:cn-north-1:123456789012:a.fifo"), ("a.fifo".into(), Some("cn-north-1".into())));
    }

    #[test]
    fn a_url_keeps_its_host_unless_that_is_the_ordinary_one() {
        let read = |host: &str| format!("https://{host}/123456789012/work").parse::<SqsAddress>().unwrap();
        for host in
            ["sqs-fips.us-east-2.amazonaws.com", "sqs.us-east-2.api.aws", "vpce-0a-b1.sqs.us-east-2.vpce.amazonaws.com"]
        {
            assert_eq!(
                (read(host).endpoint, read(host).region),
                (Some(format!("https://{host}")), Some("us-east-2".into()))
            );
        }
        assert_eq!(read("sqs.us-east-2.amazonaws.com").endpoint, None);
    }

    #[test]
    fn a_password_is_never_repeated() {
        for text in [
            "amqp://u:hunter2@h/v?queue=q",
            "amqp://u:12/hunter2@h",
            "amqp://u:hunter2@h:x",
            "ampq://u:hunter2@h",
            "amqp:u:hunter2@h",
        ] {
            let shown = text.parse::<Address>().map_or_else(|error| error, |address| address.to_string());
            assert!(!shown.contains("hunter2"), "{shown}");
        }
    }

    #[test]
    fn a_trailing_slash_means_the_default_vhost() {
        assert_eq!("amqp://host/?queue=q".parse::<AmqpAddress>().ok().unwrap().broker.vhost, "/");
    }
}

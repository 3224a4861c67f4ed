//! The queues and their settings.

use super::Report;
use crate::{
    cli::output::span,
    fleet::Connector,
    model::{ClusterName, Code, secs},
    queue::{Address, Sqs, SqsAddress},
    settings::QueueRole,
};

/// Long enough to outlast a night with the fleet down.
const LEAST_RETENTION: u64 = 24 * 3600;
/// Each restart of a replica can spend one receive of a healthy message.
const LEAST_RECEIVES: u64 = 5;

/// The Karpenter of one cluster.
#[derive(Clone)]
pub struct Neighbour {
    pub cluster: ClusterName,
    /// The queue that it reads, if that could be found.
    pub queue: Option<String>,
}

impl Neighbour {
    fn may_read(&self, name: &str) -> bool {
        let is_usual = || name.strip_prefix("Karpenter-").unwrap_or(name) == self.cluster.as_str();
        self.queue.as_ref().map_or_else(is_usual, |queue| queue == name)
    }
}

pub async fn check(report: &mut Report, connector: &Connector, neighbours: &[Neighbour]) {
    let settings = &connector.settings;
    if settings.queues.queue.is_none() {
        report.ok("queue", "in memory, which serves one replica");
    }
    for (role, address) in settings.queue_addresses() {
        let Address::Sqs(address) = address else {
            rabbitmq(report, connector, role).await;
            continue;
        };
        let Some(queue) = sqs(report, connector, role, &address).await else { continue };
        if takes_events(role) {
            redrive(report, connector, role, &queue).await;
            sharing(report, role, &address.name, neighbours);
        }
    }
}

fn takes_events(role: QueueRole) -> bool {
    match role {
        QueueRole::Work | QueueRole::Events => true,
        QueueRole::DeadLetter | QueueRole::Outcomes => false,
    }
}

async fn rabbitmq(report: &mut Report, connector: &Connector, role: QueueRole) {
    const FIX: &str = "Check the URL, and that its user may configure, write and read in the vhost";
    let opened = match role {
        QueueRole::Work => connector.work_queue().await,
        QueueRole::Events => connector.events_queue().await,
        QueueRole::DeadLetter => connector.dead_letter_queue(&[]).await,
        QueueRole::Outcomes => connector.outcomes_queue().await,
    };
    match opened {
        Ok(Some(opened)) => report.ok(&role.to_string(), format!("{} is declared", opened.address)),
        Ok(None) => {}
        Err(error) => report.fail(&role.to_string(), error, FIX),
    }
}

async fn sqs(report: &mut Report, connector: &Connector, role: QueueRole, address: &SqsAddress) -> Option<Sqs> {
    let fix = |code| match code {
        Code::Denied => "Allow the SQS actions of the policy in config/aws",
        Code::NotFound => "Check its name and the region, or deploy the stack in config/aws",
        Code::Throttled | Code::Unavailable | Code::Conflict | Code::Refused => {
            "Check the AWS credentials, and the route to SQS"
        }
    };
    let queue = Sqs::open(&connector.own_aws, address, &connector.telemetry.metrics)
        .await
        .map_err(|fault| report.fail(&role.to_string(), format!("{}: {fault}", address.name), fix(fault.code)))
        .ok()?;
    report.ok(&role.to_string(), format!("SQS queue {}", address.name));

    let check = format!("{role} retention");
    match queue.attribute("MessageRetentionPeriod").and_then(|period| period.parse().ok()).unwrap_or(0) {
        period @ LEAST_RETENTION.. => report.ok(&check, span(secs(period))),
        period => report.warn(
            &check,
            format!("messages are dropped after {}", span(secs(period))),
            "Set MessageRetentionPeriod to a day or more",
        ),
    }
    let check = format!("{role} encryption");
    match (queue.attribute("KmsMasterKeyId"), queue.attribute("SqsManagedSseEnabled")) {
        (Some(key), _) if key.ends_with("alias/aws/sqs") && takes_events(role) => {
            report.fail(
                &check,
                "EventBridge cannot write with the AWS-managed key alias/aws/sqs",
                "Use SqsManagedSseEnabled, or a key of your own",
            );
        }
        (Some(_), _) => report.ok(&check, "KMS"),
        (None, Some("true")) => report.ok(&check, "SQS-managed"),
        (None, _) => report.warn(&check, "not encrypted at rest", "Set SqsManagedSseEnabled=true"),
    }
    Some(queue)
}

async fn redrive(report: &mut Report, connector: &Connector, role: QueueRole, queue: &Sqs) {
    let settings = &connector.settings;
    let check = format!("{role} redrive");
    let Some((target, receives)) = queue.redrive() else {
        let loss = if settings.queues.dead_letter.is_some() {
            "a message that keeps failing is never set aside"
        } else {
            "bad messages are only logged"
        };
        return report.warn(
            &check,
            format!("there is none, so {loss}"),
            "Set a RedrivePolicy with a maxReceiveCount of 10",
        );
    };
    if receives < LEAST_RECEIVES {
        report.warn(
            &check,
            format!("maxReceiveCount is {receives}, so a restart can dead-letter healthy work"),
            "Raise it to 10",
        );
    } else {
        report.ok(&check, format!("to {} after {receives} receives", target.name));
    }
    if settings.queues.dead_letter.is_none() {
        sqs(report, connector, QueueRole::DeadLetter, &target).await;
    }
}

/// Each message goes to one reader, and Karpenter discards those it does not know.
fn sharing(report: &mut Report, role: QueueRole, name: &str, neighbours: &[Neighbour]) {
    const FIX: &str = "Give nodeclaim-reaper a queue of its own, as the stack in config/aws does";
    let check = format!("{role} is not Karpenter's");
    let rival = neighbours.iter().find(|neighbour| neighbour.may_read(name));
    match rival.or(neighbours.first()).and_then(|neighbour| neighbour.queue.as_deref()) {
        Some(theirs) if theirs == name => {
            report.fail(&check, format!("Karpenter reads {name} too, so each would lose events to the other"), FIX)
        }
        Some(theirs) => report.ok(&check, format!("Karpenter reads {theirs}")),
        None if rival.is_some() => {
            report.fail(
                &check,
                format!("{name} is what Karpenter's own queue is usually called, and sharing it loses events"),
                FIX,
            );
        }
        None => report.ok(&check, "no Karpenter was found that reads it"),
    }
}

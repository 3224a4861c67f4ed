//! `terminate`: finish one claim now.

use super::{
    output::span,
    runner::{Attended, Job, Runner},
    session::{Purpose, Session},
};
use crate::{
    fleet::Connector,
    model::{Cause, TimeExt, parse_duration, printable},
    policy::Order,
};
use anyhow::{Context, ensure};
use std::time::Duration;

pub const EXAMPLES: &str = "Examples:
  # Drain it, terminate its instance, and release it once EC2 says terminated
  nodeclaim-reaper terminate default-x7k2p --cluster-name prod

  # After two minutes, stop waiting for budgets and do-not-disrupt
  nodeclaim-reaper terminate i-0a1b2c3d4e5f60718 --cluster-name prod --deadline 2m --yes";

#[derive(clap::Args)]
pub struct Args {
    /// A NodeClaim, its Node or its instance id
    name: String,
    /// The time from now after which budgets and do-not-disrupt no longer hold it, unless the claim has an earlier deadline
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    deadline: Option<Duration>,
    #[command(flatten)]
    attended: Attended,
}

pub async fn run(connector: &Connector, args: Args) -> anyhow::Result<()> {
    let session = Session::open(connector, Purpose::End).await?;
    let missing = || {
        format!(
            "{} has no NodeClaim. An instance without one is ended by: nodeclaim-reaper sweep --terminate",
            printable(&args.name)
        )
    };
    let claim = session.find(&args.name)?.claim.with_context(missing)?;
    ensure!(claim.is_ec2, "claim {} is not of an EC2NodeClass, so it is left alone", claim.meta.name);

    let job = Job::Claim(claim);
    let force = args
        .deadline
        .map(|deadline| format!(" Pods still there in {} are deleted, whatever protects them.", span(deadline)));
    session
        .confirm(&format!("This drains and terminates {}.{}", job.name(), force.unwrap_or_default()), args.attended.yes)
        .await?;
    let deadline = args.deadline.map(|deadline| session.cluster.clock.now().plus(deadline));
    let mut runner = Runner::new(
        &session.cluster,
        Order { cause: Cause::Operator, deadline, overrides_admission: true },
        args.attended.timeout,
    );
    runner.run(&[job]).await?;
    runner.conclude()
}

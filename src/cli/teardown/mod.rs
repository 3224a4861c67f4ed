//! `teardown`: end every Karpenter instance of a cluster that is being destroyed, and see to what else is left.

mod clean_up;
mod guards;
mod instances;
mod report;

use super::{
    output::{Format, Output, UNCHANGED, count, print, say},
    preview::{Request, Stakes, agree},
    runner::{Attended, CutShort, Job, Runner},
    session::{Purpose, Session},
    settings::Usage,
    signals::interruption,
};
use crate::{
    aws::Account,
    fleet::Connector,
    model::{Cause, parse_duration},
    policy::{Refusal, answered},
    report::leftovers::{Found, foresee},
};
use anyhow::{Context, anyhow, bail};
use clean_up::CleanUp;
use guards::Guards;
use instances::{Remains, end_all};
use report::Report;
use serde::Serialize;
use serde_json::Value;
use std::time::Duration;

pub const EXAMPLES: &str = "Examples:
  # See all that Karpenter has left
  nodeclaim-reaper teardown --cluster-name prod --all --dry-run

  # After Karpenter has been uninstalled
  nodeclaim-reaper teardown --cluster-name prod --all

  # After the API server is gone too
  nodeclaim-reaper teardown --cluster-name prod --all --no-cluster --account-id 123456789012 --yes";

#[derive(clap::Args)]
pub struct Args {
    /// After the instances, remove NodePools, EC2NodeClasses, Karpenter's launch templates and instance profiles, and the CNI's detached network interfaces
    #[arg(long)]
    all: bool,
    /// Show what would go and what would be left, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Go by tags alone and drain nothing, for when the API server is gone. Requires --account-id
    #[arg(long)]
    no_cluster: bool,
    /// With --no-cluster, go on although EKS or the kubeconfig shows the cluster at work, or cannot be asked
    #[arg(long, requires = "no_cluster")]
    even_if_live: bool,
    /// The time from now after which budgets and do-not-disrupt no longer hold a Node
    #[arg(long, visible_alias = "drain-deadline", value_name = "DURATION", value_parser = parse_duration, default_value = "5m")]
    deadline: Duration,
    #[command(flatten)]
    attended: Attended,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
struct Json {
    /// The claims and instances that it began with.
    #[serde(flatten)]
    began_with: Value,
    #[serde(flatten)]
    report: Report,
}

struct Teardown<'a> {
    args: &'a Args,
    connector: &'a Connector,
    session: &'a Session,
    clean_up: CleanUp<'a>,
    report: Report,
}

pub async fn run(connector: &Connector, args: Args) -> anyhow::Result<()> {
    if args.no_cluster && connector.settings.access.account_id.is_none() {
        bail!(Usage(
            "--no-cluster requires --account-id, since without a cluster nothing else confirms the account".into()
        ));
    }
    let purpose = if args.no_cluster { Purpose::TeardownWithoutCluster } else { Purpose::Teardown };
    let session = Session::open(connector, purpose).await?;
    let cluster = &session.cluster;
    let identity = answered("whose instances these are", cluster.identity().await).context(UNCHANGED)?;
    if identity.mismatch().is_some() {
        return Err(identity.doubt(&cluster.policy)).context(UNCHANGED);
    }
    let clean_up = CleanUp::new(&session, &Account::new(&connector.aws), &identity);
    let mut teardown = Teardown { args: &args, connector, session: &session, clean_up, report: Report::default() };
    teardown.unless_dry_run(teardown.guards().check().await)?;
    // Only now, since Karpenter may have launched more while it was stopping.
    let remains = Remains::find(cluster).await?;
    teardown.unless_dry_run(teardown.guards().check_identity(&identity, &remains))?;

    let began_with = remains.as_json(cluster);
    teardown.show(&remains.as_text(cluster))?;
    let result = if args.dry_run { teardown.dry_run(&remains).await } else { teardown.carry_out(remains).await };
    // One document, however it has ended.
    args.output.show(&Json { began_with, report: teardown.report }, String::new)?;
    result
}

impl Teardown<'_> {
    fn guards(&self) -> Guards<'_> {
        Guards {
            cluster: &self.session.cluster,
            kube: self.session.kube.as_deref(),
            connector: self.connector,
            region: &self.clean_up.region,
            args: self.args,
        }
    }

    fn unless_dry_run(&self, check: anyhow::Result<()>) -> anyhow::Result<()> {
        match check.as_ref().err().and_then(anyhow::Error::downcast_ref::<Refusal>) {
            Some(refusal) if self.args.dry_run => say(format_args!("A real run would stop here: {refusal}")),
            Some(_) | None => return check,
        }
        Ok(())
    }

    /// Whoever is asked to agree must see it, even where stdout is for the JSON.
    fn show(&self, text: &str) -> anyhow::Result<()> {
        match self.args.output.output {
            Format::Table => return print(text),
            Format::Json if !text.is_empty() => say(text.trim_end()),
            Format::Json => {}
        }
        Ok(())
    }

    /// As it would end if nothing failed.
    async fn forecast(&mut self) -> Report {
        let found = self.clean_up.find().await;
        let (mut going, mut left) = foresee(&found, self.session.cluster.clock.now());
        if !self.args.all {
            left.splice(..0, going.drain(..));
        }
        Report::new(going.iter().map(|leftover| &leftover.thing), &left, &found, &self.session.cluster.policy)
    }

    fn intent(&self, remains: &Remains, further: usize) -> String {
        let claims = remains.jobs().iter().filter(|job| matches!(job, Job::Claim(_))).count();
        let further =
            if self.args.all { format!(" It then removes {}.", count(further, "other thing")) } else { String::new() };
        format!(
            "This deletes {} and terminates {}.{further}",
            count(claims, "claim"),
            count(remains.instances.len(), "instance")
        )
    }

    async fn dry_run(&mut self, remains: &Remains) -> anyhow::Result<()> {
        self.report = self.forecast().await;
        let jobs = remains.jobs();
        if !jobs.is_empty() {
            self.show(&(Stakes::find(self.session, &jobs, Some(self.args.deadline)).await?.as_text() + "\n"))?;
        }
        self.show(&(self.report.removed_as_text("Would then remove:") + &self.report.left_as_text("Would leave:")))?;
        self.report.warnings().for_each(say);
        say(format_args!(
            "{} It is a dry run, so nothing was changed.",
            self.intent(remains, self.report.count_removed())
        ));
        Ok(())
    }

    async fn carry_out(&mut self, remains: Remains) -> anyhow::Result<()> {
        let (session, args) = (self.session, self.args);
        let (cluster, jobs, yes) = (&session.cluster, remains.jobs(), args.attended.yes);
        let deadline = Some(args.deadline);
        let request = Request { command: "teardown", cause: Cause::Teardown, deadline, overrides_admission: true, yes };
        let forecast = if args.all { self.forecast().await } else { Report::default() };
        self.show(&forecast.removed_as_text("Then to remove:"))?;
        let is_asked = !jobs.is_empty() || forecast.count_removed() > 0;
        let mut order = request.order(session, None);
        if is_asked {
            order = agree(session, &jobs, &self.intent(&remains, forecast.count_removed()), &request).await?;
        }
        if is_asked && !yes {
            // The question may have waited for hours.
            self.guards().check().await?;
        }

        // Listening from here on, so that no signal is lost between the stages.
        let mut interrupted = interruption()?;
        let mut runner = Runner::new(cluster, order, args.attended.timeout);
        end_all(remains, &mut runner, cluster).await?;
        let has_stopped = runner.cut_short == Some(CutShort::Interrupted);
        if has_stopped {
            interrupted = interruption()?;
        }
        let (removes, instances) = (args.all && (is_asked || yes) && !has_stopped, runner.conclude());
        let found = tokio::select! {
            biased;
            () = interrupted => None,
            found = self.see_to_the_rest(removes, instances.is_ok()) => Some(found),
        };
        let Some(found) = found else {
            self.report = Report::cut_short(&self.clean_up.removed);
            return instances
                .and(Err(anyhow!("interrupted before all that is left was known. Running the command again is safe")));
        };
        self.tell_what_is_left(&found)?;
        instances?;
        say(format_args!(
            "No Karpenter instance of cluster {} is left in {}.",
            cluster.policy.cluster, cluster.policy.region
        ));
        match self.report.shortfall().filter(|_| args.all) {
            Some(shortfall) => bail!(shortfall),
            None => Ok(()),
        }
    }

    async fn see_to_the_rest(&mut self, removes: bool, have_instances_ended: bool) -> Found {
        if have_instances_ended {
            self.clean_up.let_lists_catch_up().await;
        }
        if removes { self.clean_up.remove_all().await } else { self.clean_up.find().await }
    }

    fn tell_what_is_left(&mut self, found: &Found) -> anyhow::Result<()> {
        self.report = Report::new(
            self.clean_up.removed.iter(),
            &self.clean_up.leftovers(found),
            found,
            &self.session.cluster.policy,
        );
        self.report.warnings().for_each(say);
        self.show(&self.report.left_as_text("Left, each with the command that removes it:"))
    }
}

//! Runs chains of passes in this process until each ends, showing their progress.

use super::{
    output::{cell, count, progress_bar, say},
    put_back::put_back,
    signals::interruption,
};
use crate::{
    fleet::{Cluster, Scheduler},
    model::{Aim, Block, Claim, Finding, Hint, InstanceId, TO_LIFT_IT, Task, parse_duration, secs},
    policy::{Facts, Need, Order, Outcome, Pause, Recall, Step, stays_unseen},
    report::{left_by_finalizers, needs_a_person},
};
use anyhow::bail;
use futures::future::join_all;
use indicatif::ProgressBar;
use jiff::Timestamp;
use parking_lot::Mutex;
use std::{collections::BTreeMap, sync::Arc, time::Duration};
use tokio::time::{Instant, sleep, sleep_until};

const FINALIZERS_WITHIN: Duration = secs(30);

// The flags of every command that ends things. A doc comment here would become each command's help.
#[derive(clap::Args)]
pub struct Attended {
    /// How long to wait before giving up
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, default_value = "30m")]
    pub timeout: Duration,
    /// Do not ask for confirmation
    #[arg(short, long)]
    pub yes: bool,
}

pub enum Job {
    Claim(Arc<Claim>),
    Orphan(InstanceId),
}

impl Job {
    pub fn instance(&self) -> Option<&InstanceId> {
        match self {
            Self::Claim(claim) => claim.instance(),
            Self::Orphan(id) => Some(id),
        }
    }

    pub fn task(&self, now: Timestamp) -> Task {
        let hint = match self {
            Self::Claim(claim) => Hint::claim(claim),
            Self::Orphan(id) => Hint::Orphan { instance: id.clone() },
        };
        Task::until(hint, now, Timestamp::MAX)
    }

    pub fn short_name(&self) -> String {
        match self {
            Self::Claim(claim) => claim.meta.name.clone(),
            Self::Orphan(id) => id.to_string(),
        }
    }

    pub fn name(&self) -> String {
        match self {
            Self::Claim(claim) => match claim.instance() {
                Some(id) => format!("claim {} ({id})", claim.meta.name),
                None => format!("claim {}", claim.meta.name),
            },
            Self::Orphan(id) => format!("instance {id}"),
        }
    }
}

pub struct Runner<'a> {
    cluster: &'a Arc<Cluster>,
    scheduler: Scheduler,
    order: Order,
    end: Instant,
    bar: ProgressBar,
    /// What is unfinished, and where it stands.
    open: Mutex<BTreeMap<String, String>>,
    /// Why waiting stopped before everything had ended.
    pub cut_short: Option<CutShort>,
}

#[derive(Clone, Copy, PartialEq, strum::Display)]
pub enum CutShort {
    #[strum(serialize = "the timeout was reached")]
    Timeout,
    #[strum(serialize = "interrupted")]
    Interrupted,
}

impl<'a> Runner<'a> {
    pub fn new(cluster: &'a Arc<Cluster>, order: Order, within: Duration) -> Self {
        Self {
            cluster,
            scheduler: Scheduler::of_command(cluster.clone(), order.clone()),
            order,
            end: Instant::now() + within,
            bar: progress_bar(),
            open: Mutex::default(),
            cut_short: None,
        }
    }

    pub async fn run(&mut self, jobs: &[Job]) -> anyhow::Result<()> {
        let interrupted = interruption()?;
        self.bar.inc_length(jobs.len() as u64);
        self.bar.enable_steady_tick(Duration::from_millis(120));
        self.cut_short = tokio::select! {
            _ = join_all(jobs.iter().map(|job| self.finish(job))) => None,
            () = sleep_until(self.end) => Some(CutShort::Timeout),
            () = interrupted => Some(CutShort::Interrupted),
        };
        self.put_pods_back(jobs).await
    }

    /// Nobody may be left to see a command's moves through. A second signal gives that up too.
    async fn put_pods_back(&self, jobs: &[Job]) -> anyhow::Result<()> {
        let nodes = jobs.iter().filter_map(Job::instance).flat_map(|id| self.cluster.cache.nodes.keyed(id.as_str()));
        let nodes = nodes.filter(|node| node.has_our_work());
        let left = tokio::select! {
            biased;
            left = put_back(self.cluster, nodes.collect(), &self.order, Recall::Own) => left,
            () = interruption()? => vec!["pods may still be detached".into()],
        };
        if !left.is_empty() {
            let command = cell(self.cluster.policy.aimed_command(&["put-back"]));
            self.leave("moves".into(), &format!("{}. To put them back, run:\n  {command}", left.join("; ")));
        }
        Ok(())
    }

    pub fn leave(&self, name: String, why: &str) {
        self.open.lock().entry(name).or_insert(why.into());
    }

    /// Fails, naming each thing that is left.
    pub fn conclude(self) -> anyhow::Result<()> {
        self.bar.finish_and_clear();
        let open = self.open.into_inner();
        if open.is_empty() {
            return Ok(());
        }
        let lines: String = open.iter().map(|(name, progress)| format!("\n{name}: {progress}")).collect();
        let why = self.cut_short.map_or(String::new(), |why| format!("{why}; "));
        bail!("{why}{} left. Running the command again is safe{lines}", count(open.len(), "thing"))
    }

    async fn finish(&self, job: &Job) {
        let name = job.name();
        self.leave(name.clone(), "not started");
        let ending = match job {
            Job::Orphan(id) => self.chain(&name, Hint::Orphan { instance: id.clone() }, None).await,
            Job::Claim(claim) => match (self.chain(&name, Hint::claim(claim), None).await, claim.instance()) {
                // Someone else removed the claim, which says nothing about its instance.
                (Some(Ending::Elsewhere), Some(id)) => {
                    self.chain(&name, Hint::Orphan { instance: id.clone() }, Some(claim)).await
                }
                (ending, _) => ending,
            },
        };
        if let Some(ending) = ending {
            self.open.lock().remove(&name);
            self.tell(&name, if ending == Ending::Gone { "finished" } else { "someone else has taken care of it" });
            self.bar.inc(1);
        }
    }

    /// `None` where waiting would not help.
    async fn chain(&self, name: &str, hint: Hint, vanished: Option<&Claim>) -> Option<Ending> {
        let mut task = Task::until(hint, self.cluster.clock.now(), Timestamp::MAX);
        loop {
            let pass = self.scheduler.run_now(task).await?;
            let left = pass.facts.pods_left();
            if !left.is_empty() {
                self.tell(name, &format!("terminated with pods that admission would not delete: {}", left.join(", ")));
            }
            let pause = match &pass.outcome {
                Outcome::Done if pass.step == Step::Release => return self.await_nodes(name, pass.facts).await,
                Outcome::Done | Outcome::Ignored(_) => return Some(Ending::Elsewhere),
                Outcome::Paused(pause) => pause,
            };
            if pause.block.is_some() && vanished.is_some_and(|claim| stays_unseen(claim, &pass.facts)) {
                return Some(Ending::Elsewhere);
            }
            let progress = progress(pause, &self.cluster.policy.aim);
            if self.open.lock().insert(name.into(), progress.clone()).as_ref() != Some(&progress) {
                self.bar.set_message(format!("{name}: {}", progress.lines().next().unwrap_or_default()));
                if self.bar.is_hidden() || pause.block.is_some() {
                    self.tell(name, &progress);
                }
            }
            if pause.block.as_ref().is_some_and(|block| needs_a_person(block.reason, &pass.facts)) {
                return None;
            }
            let next = { pass }.next?;
            task = self.scheduler.until_due(next).await;
        }
    }

    /// Another controller's finalizer may keep a Node. That is waited for a little, and then named.
    async fn await_nodes(&self, name: &str, mut facts: Facts) -> Option<Ending> {
        let (cluster, patience) = (self.cluster, Instant::now() + FINALIZERS_WITHIN);
        facts.observed.claim = facts.observed.claim.filter(|claim| !claim.meta.finalizers.is_empty());
        loop {
            let left = left_by_finalizers(&facts, &cluster.policy, cluster.clock.now());
            let Some(block) = Finding::block(&left) else { return Some(Ending::Gone) };
            self.open.lock().insert(name.into(), in_words(&block, &left, &cluster.policy.aim));
            if Instant::now() >= patience {
                return None;
            }
            sleep(secs(1)).await;
            // A read that fails leaves what was last seen.
            let _ = cluster.read(Need::LiveNode, &mut facts).await;
        }
    }

    fn tell(&self, name: &str, what: &str) {
        self.bar.suspend(|| say(format_args!("{name}: {what}")));
    }
}

/// Where a claim stands, with the fix for its block.
pub fn progress(pause: &Pause, aim: &Aim) -> String {
    match &pause.block {
        Some(block) => in_words(block, &pause.findings, aim),
        None => format!("{}: {}", pause.step, pause.detail),
    }
}

fn in_words(block: &Block, findings: &[Finding], aim: &Aim) -> String {
    let fix = findings.first().map(|first| fix_below(first, aim)).unwrap_or_default();
    format!("{}: {}{fix}", block.reason, block.cause())
}

/// What follows a sentence, with the command on a line of its own. Empty where no fix is known.
pub fn fix_below(finding: &Finding, aim: &Aim) -> String {
    let remedy = finding.remedy.as_ref().and_then(|remedy| remedy.aimed(aim));
    remedy.map_or(String::new(), |remedy| format!("{}\n  {remedy}", TO_LIFT_IT.trim_end()))
}

#[derive(PartialEq)]
enum Ending {
    Gone,
    Elsewhere,
}

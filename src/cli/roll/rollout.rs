//! Sees a `roll` through: begins each claim when its turn comes, shows its passes, and undoes what is unfinished.

use crate::{
    cli::{
        output::{cell, count, progress_bar, say},
        put_back::put_back,
        runner::{CutShort, fix_below, progress},
        signals::interruption,
    },
    fleet::{Cluster, Depth, DriftSurvey, Scheduler},
    model::{Claim, Hint, Task, Uid, printable},
    policy::{Bar, Gate, Order, Recall},
    report::{Drift, DriftState},
};
use anyhow::bail;
use indicatif::ProgressBar;
use jiff::Timestamp;
use parking_lot::Mutex;
use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};
use tokio::{
    task::JoinSet,
    time::{Instant, sleep},
};

const BETWEEN_ROUNDS: Duration = Duration::from_millis(250);
/// A claim whose pass has begun nothing is not tried again sooner.
const BETWEEN_TRIES: Duration = Duration::from_secs(5);
const AFTER_A_FAILED_SURVEY: Duration = Duration::from_secs(30);

pub struct Rollout {
    chains: Arc<Chains>,
    survey: DriftSurvey,
    /// The claims that have yet to be replaced.
    open: BTreeMap<Uid, Arc<Claim>>,
    /// Those that the preview said would be left alone.
    spared: BTreeSet<Uid>,
    running: JoinSet<Uid>,
    followed: BTreeSet<Uid>,
    /// When the passes over each claim last ended.
    ended: BTreeMap<Uid, Instant>,
    began: Timestamp,
    progressed: Instant,
}

/// What the claims' chains of passes share.
struct Chains {
    cluster: Arc<Cluster>,
    scheduler: Scheduler,
    order: Order,
    bar: ProgressBar,
    /// Where each claim last stood.
    shown: Mutex<BTreeMap<Uid, String>>,
}

impl Rollout {
    pub fn new(cluster: &Arc<Cluster>, order: Order, survey: DriftSurvey, spared: BTreeSet<Uid>) -> Self {
        let began = order.roll.as_ref().map_or(cluster.clock.now(), |roll| roll.began);
        let (scheduler, bar) = (Scheduler::of_command(cluster.clone(), order.clone()), progress_bar());
        Self {
            chains: Arc::new(Chains { cluster: cluster.clone(), scheduler, order, bar, shown: Mutex::default() }),
            open: survey.drifts.iter().map(|drift| (drift.claim.meta.uid.clone(), drift.claim.clone())).collect(),
            survey,
            spared,
            running: JoinSet::new(),
            followed: BTreeSet::new(),
            ended: BTreeMap::new(),
            began,
            progressed: Instant::now(),
        }
    }

    pub async fn run(mut self, timeout: Option<Duration>) -> anyhow::Result<()> {
        let (interrupted, chains) = (interruption()?, self.chains.clone());
        chains.bar.set_length(self.open.len() as u64);
        chains.bar.enable_steady_tick(Duration::from_millis(120));
        let cut_short = tokio::select! {
            cut_short = self.go_on(timeout.is_some()) => cut_short,
            () = chains.cluster.watch_karpenter() => None,
            () = sleep(timeout.unwrap_or(Duration::MAX)) => Some(CutShort::Timeout),
            () = interrupted => Some(CutShort::Interrupted),
        };
        self.running.shutdown().await;
        chains.bar.finish_and_clear();
        self.drop_finished();
        let mut left = self.left();
        left.extend(self.undo().await?);
        if left.is_empty() {
            return Ok(());
        }
        let why = cut_short.map_or(String::new(), |why| format!("{why}; "));
        bail!("{why}{} left. Running the command again is safe\n{}", count(self.open.len(), "Node"), left.join("\n"))
    }

    /// Returns once waiting would not help.
    async fn go_on(&mut self, has_timeout: bool) -> Option<CutShort> {
        let (mut is_surveyed, mut survey_from) = (true, Instant::now());
        loop {
            while let Some(Ok(claim)) = self.running.try_join_next() {
                self.followed.remove(&claim);
                self.ended.insert(claim, Instant::now());
                is_surveyed = false;
            }
            self.drop_finished();
            if self.open.is_empty() {
                return None;
            }
            if self.survey.may_be_repeated() && Instant::now() >= survey_from {
                match self.chains.cluster.survey_drift(self.latest().collect(), Depth::FixesForOrder(self.began)).await
                {
                    Ok(survey) => (self.survey, is_surveyed) = (survey, true),
                    Err(fault) => {
                        self.chains.bar.suspend(|| say(format_args!("warning: cannot survey the drift: {fault}")));
                        survey_from = Instant::now() + AFTER_A_FAILED_SURVEY;
                    }
                }
            }
            let is_any_to_come = self.begin_those_due();
            if !is_any_to_come && self.followed.is_empty() && is_surveyed {
                return None;
            }
            if !has_timeout && self.progressed.elapsed() > self.patience() {
                return Some(CutShort::Timeout);
            }
            sleep(BETWEEN_ROUNDS).await;
        }
    }

    /// A roll that is under way ends by its own timeout.
    fn patience(&self) -> Duration {
        let (cluster, deadline) = (&self.chains.cluster, self.gate().order.and_then(|order| order.deadline.as_ref()));
        let longest = self.open.values().map(|claim| cluster.policy.rolling.rule(claim).timeout).max();
        longest.unwrap_or_default() + deadline.map_or(Duration::ZERO, |deadline| deadline.span) + 2 * BETWEEN_TRIES
    }

    fn gate(&self) -> Gate<'_> {
        self.chains.cluster.gate(self.chains.order.roll.as_ref())
    }

    fn latest(&self) -> impl Iterator<Item = Arc<Claim>> {
        self.open.values().filter_map(|claim| self.chains.cluster.cache.latest(claim))
    }

    fn drop_finished(&mut self) {
        let before = self.open.len();
        self.open.retain(|uid, claim| {
            let ending = match self.chains.cluster.cache.latest(claim) {
                _ if self.followed.contains(uid) && !self.running.is_empty() => return true,
                Some(now) if now.is_terminating() && !now.meta.has_finalizer() => "replaced",
                Some(now) if now.drifted_at().is_some() || now.is_terminating() || now.is_rolling() => return true,
                Some(_) => "no longer drifted",
                None => "replaced",
            };
            self.chains.tell(claim, ending);
            self.chains.bar.inc(1);
            false
        });
        if self.open.len() < before {
            self.progressed = Instant::now();
        }
    }

    /// Why its last roll was undone, if that was since this command began.
    fn why_undone(&self, claim: &Claim) -> Option<String> {
        let called_off = claim.last_roll(&*self.chains.cluster.cache.node_of(claim)?)?.called_off?;
        (called_off.at >= self.began).then_some(called_off.why)
    }

    /// Says whether any claim is waiting for its turn or for Karpenter.
    fn begin_those_due(&mut self) -> bool {
        let (cluster, gate) = (&self.chains.cluster, self.gate());
        let is_rested = |claim: &Claim| self.ended.get(&claim.meta.uid).is_none_or(|at| at.elapsed() > BETWEEN_TRIES);
        let (mut line, mut is_any_to_come) = (vec![], false);
        for (drift, bar) in cluster.line_up(&self.survey, gate) {
            let is_open = self.open.contains_key(&drift.claim.meta.uid);
            let may_roll = is_open && !self.spared.contains(&drift.claim.meta.uid);
            let is_karpenters = drift.state == DriftState::Waiting && gate.karpenter.replaces_nodes();
            is_any_to_come |= (is_open && is_karpenters) || (may_roll && matches!(bar, None | Some(Bar::PoolInUse)));
            line.extend((may_roll && bar.is_none() && is_rested(&drift.claim)).then(|| drift.claim.clone()));
        }
        let starting = self.latest().filter(|claim| !claim.is_terminating()).map(|claim| claim.meta.uid.clone());
        let mut due = cluster.within_roll_limit(line, &starting.filter(|uid| self.followed.contains(uid)).collect());
        for claim in self.latest().filter(|claim| claim.is_rolling() || claim.is_terminating()) {
            is_any_to_come = true;
            due.extend(is_rested(&claim).then_some(claim));
        }
        for claim in due {
            if self.followed.insert(claim.meta.uid.clone()) {
                if !self.ended.contains_key(&claim.meta.uid) {
                    self.progressed = Instant::now();
                }
                self.running.spawn(self.chains.clone().follow(claim));
            }
        }
        is_any_to_come
    }

    fn left(&self) -> Vec<String> {
        let (gate, shown) = (self.gate(), self.chains.shown.lock());
        let line = self.chains.cluster.line_up(&self.survey, gate);
        let why = |claim: &Claim| match (
            self.why_undone(claim),
            line.iter().find(|(drift, _)| drift.name == claim.meta.name),
        ) {
            (Some(why), _) => format!("its roll was undone: {}", printable(&why)),
            (None, Some((drift, Some(bar)))) => why_left(drift, *bar, gate),
            (None, Some(_)) if self.spared.contains(&claim.meta.uid) => "the preview did not include its roll".into(),
            (None, Some((_, None))) => "its turn under roll-limit had not come".into(),
            (None, None) => shown.get(&claim.meta.uid).cloned().unwrap_or("it had only just been begun".into()),
        };
        self.latest().map(|claim| format!("{}: {}", claim.meta.name, why(&claim))).collect()
    }

    /// Answers what could not be undone. A second signal gives up.
    async fn undo(&self) -> anyhow::Result<Option<String>> {
        let Chains { cluster, order, .. } = &*self.chains;
        let was_begun = |uid: &Uid| self.followed.contains(uid) || self.ended.contains_key(uid);
        let nodes =
            self.latest().filter(|claim| was_begun(&claim.meta.uid)).filter_map(|claim| cluster.cache.node_of(&claim));
        let left = tokio::select! {
            biased;
            left = put_back(cluster, nodes.collect(), order, Recall::Own) => left,
            () = interruption()? => vec!["Nodes may still be cordoned, and pods detached".into()],
        };
        let command = cell(cluster.policy.aimed_command(&["put-back"]));
        Ok((!left.is_empty()).then(|| format!("{}. To undo that, run:\n  {command}", left.join("; "))))
    }
}

/// Why nothing is done about it, on the first line, and then each blocker with its fix.
pub fn why_left(drift: &Drift, bar: Bar, gate: Gate) -> String {
    let mut text = match bar {
        Bar::NotHeld if !gate.karpenter.replaces_nodes() => Bar::KarpenterIsDown.to_string(),
        Bar::NotHeld if drift.blockers.is_empty() => "Karpenter has yet to replace it".into(),
        Bar::CannotClear if drift.lasting_blockers().iter().all(|blocker| blocker.movable == Some(true)) => {
            format!("{bar}, but --move-pods would")
        }
        _ => bar.to_string(),
    };
    for blocker in &drift.blockers {
        text += &format!("\n{}: {}{}", blocker.reason, blocker.sentence(), fix_below(blocker, &gate.policy.aim));
    }
    text
}

impl Chains {
    /// Runs the claim's passes until they have nothing left to do.
    async fn follow(self: Arc<Self>, claim: Arc<Claim>) -> Uid {
        let now = || self.cluster.clock.now();
        let last = self.chain(&claim, Task::until(Hint::claim(&claim), now(), Timestamp::MAX)).await;
        // There may be no fleet to make the record of what we have forced.
        if last.is_deleted_for_a_roll()
            && self.cluster.cache.latest(&claim).is_none()
            && !self.cluster.cache.is_recorded(&claim.meta.uid)
        {
            self.chain(&claim, Task::of_vanished_claim(&last, &self.cluster.policy, now())).await;
        }
        claim.meta.uid.clone()
    }

    /// Answers the claim as it was last seen.
    async fn chain(&self, claim: &Arc<Claim>, mut task: Task) -> Arc<Claim> {
        let mut last = claim.clone();
        while let Some(pass) = self.scheduler.run_now(task).await {
            last = pass.facts.observed.claim.clone().unwrap_or(last);
            let Some((pause, next)) = pass.outcome.pause().zip(pass.next) else { break };
            let stage = match pass.facts.claim() {
                Some(claim) if claim.is_terminating() => "terminating. ",
                Some(claim) if claim.is_rolling() => "cordoned. ",
                _ => "",
            };
            let text = format!("{stage}{}", progress(pause, &self.cluster.policy.aim));
            if self.shown.lock().insert(claim.meta.uid.clone(), text.clone()).as_ref() != Some(&text) {
                self.bar.set_message(format!("{}: {}", claim.meta.name, text.lines().next().unwrap_or_default()));
                if self.bar.is_hidden() || pause.block.is_some() {
                    self.tell(claim, &text);
                }
            }
            task = self.scheduler.until_due(next).await;
        }
        last
    }

    fn tell(&self, claim: &Claim, what: &str) {
        self.bar.suspend(|| say(format_args!("{}: {what}", claim.meta.name)));
    }
}

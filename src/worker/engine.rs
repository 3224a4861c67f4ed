//! One pass over one claim, Node or instance. The fleet and the commands both run this.

use crate::{
    clock::Clock,
    cloud::Cloud,
    cluster::{Api, Cache},
    queue::Queue,
    telemetry::METRICS,
    termination::{
        Class, Code, Decision, Delay, Facts, Fault, Identity, Karpenter, LeaseWatch, Mode, Outcome, Pace, Policy, Step,
        Wait, ZonalShifts, decide, secs,
    },
};
use parking_lot::Mutex;
use std::{
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};
use strum::VariantNames;
use tokio::{
    sync::{Notify, Semaphore},
    time::{Instant, sleep},
};
use tracing::{debug, info, warn};

/// Far more than a pass takes. It ends one that loses every conflict.
const MAX_ROUNDS: usize = 16;
/// After this many, reads are taken to be too slow for now.
const MAX_STALE_ROUNDS: usize = 3;
/// Each Node may always have one eviction in flight, and all Nodes together this many more.
const FURTHER_EVICTIONS: usize = 32;
const LEASE_POLL: Duration = secs(3);

pub struct Engine {
    pub policy: Policy,
    pub clock: Clock,
    pub api: Arc<dyn Api>,
    pub cache: Arc<Cache>,
    pub cloud: Cloud,
    pub outcomes: Option<Arc<dyn Queue>>,
    /// Set once `--account-id` is known to match the credentials.
    pub account_confirmed: AtomicBool,
    /// Tells the bridge to resync, so that no claim waits out a delay that was meant for Karpenter.
    pub takeover: Notify,
    pub(super) karpenter: Mutex<Karpenter>,
    /// Credentials do not change account, so a match holds for the life of the process.
    pub(super) matched: AtomicBool,
    pub(super) unmatched: tokio::sync::Mutex<Option<(Identity, Instant)>>,
    pub(super) zonal_shifts: Mutex<ZonalShifts>,
    pub(super) zonal_shifts_read_at: tokio::sync::Mutex<Option<Instant>>,
    pub(super) further_evictions: Semaphore,
}

pub struct Pass {
    pub facts: Facts,
    pub step: Step,
    pub outcome: Outcome,
}

impl Engine {
    pub fn new(policy: Policy, clock: Clock, api: Arc<dyn Api>, cache: Arc<Cache>, cloud: Cloud) -> Self {
        Self {
            cloud: if policy.skip_os_shutdown { cloud.skipping_os_shutdown() } else { cloud },
            policy,
            clock,
            api,
            cache,
            outcomes: None,
            account_confirmed: false.into(),
            takeover: Notify::new(),
            karpenter: Mutex::default(),
            matched: false.into(),
            unmatched: tokio::sync::Mutex::default(),
            zonal_shifts: Mutex::default(),
            zonal_shifts_read_at: tokio::sync::Mutex::default(),
            further_evictions: Semaphore::new(FURTHER_EVICTIONS),
        }
    }

    /// Reads what `decide` asks for until it has an answer. A failed read is a fact too.
    pub async fn consider(&self, facts: &mut Facts) -> Decision {
        loop {
            let need = match decide(facts, &self.policy, self.clock.now()) {
                Ok(decision) => return decision,
                Err(need) => need,
            };
            if let Err(fault) = self.read(need, facts).await
                && let Some(first) = facts.failure.replace(fault)
            {
                return Decision { step: Step::Inspect, actions: vec![], outcome: retry_after(&first) };
            }
        }
    }

    pub async fn pass(&self, mut facts: Facts) -> Pass {
        facts.failure = self.catch_up(&mut facts).await.err();
        let (mut step, mut rounds, mut stale_rounds, mut pods_asked) = (Step::Inspect, 0, 0, 0);
        while rounds < MAX_ROUNDS {
            // An operator's deadline needs an answer about every pod within one pass, however slow each is.
            if facts.order.is_some_and(|order| order.overrides_admission) && facts.evictions.len() > pods_asked {
                (rounds, stale_rounds, pods_asked) = (0, 0, facts.evictions.len());
            }
            rounds += 1;
            let decision = self.consider(&mut facts).await;
            step = decision.step;
            let fault = match self.act(&decision.actions, &mut facts).await {
                Ok(()) if decision.outcome == Outcome::Again => continue,
                Ok(()) => return Pass { facts, step, outcome: decision.outcome },
                Err(fault) if fault.class == Class::Stale && stale_rounds < MAX_STALE_ROUNDS => {
                    stale_rounds += 1;
                    facts.forget_old_evidence(self.clock.now());
                    continue;
                }
                Err(fault) if fault.class == Class::Stale => fault,
                Err(fault) if matches!(fault.code, Code::Conflict | Code::NotFound) => {
                    debug!(%fault, "reading again");
                    let Err(fault) = self.reread(&mut facts).await else { continue };
                    fault
                }
                Err(fault) => fault,
            };
            // The first failure gets a round in which to be written on the claim.
            if facts.failure.replace(fault.clone()).is_some() {
                let outcome = match decision.outcome {
                    blocked @ Outcome::Blocked { .. } => blocked,
                    Outcome::Retry { wait, detail, delay } => Outcome::Retry {
                        wait,
                        detail,
                        delay: Delay { at_least: delay.at_least.max(fault.retry_after), ..delay },
                    },
                    _ => retry_after(&fault),
                };
                return Pass { facts, step, outcome };
            }
        }
        Pass { facts, step, outcome: retry_after(&Fault::unavailable("the objects kept changing during the pass")) }
    }

    /// Never returns.
    pub async fn watch_karpenter(&self, lease: &str, takeover_after: Duration) {
        let mut watch = LeaseWatch::default();
        let mut failing = false;
        export(Karpenter::Unread);
        loop {
            if failing || *self.karpenter.lock() != Karpenter::Unread {
                sleep(LEASE_POLL).await;
            }
            match self.api.freshest_lease(lease).await {
                Ok(renewal) => {
                    failing = false;
                    self.set_karpenter(watch.read(renewal, self.clock.now(), takeover_after), lease);
                }
                Err(fault) => {
                    watch.failed();
                    if !std::mem::replace(&mut failing, true) {
                        warn!(%fault, "cannot read Karpenter's Lease, so no time counts toward a takeover");
                    }
                }
            }
        }
    }

    fn set_karpenter(&self, new: Karpenter, lease: &str) {
        let old = std::mem::replace(&mut *self.karpenter.lock(), new);
        if old == new {
            return;
        }
        export(new);
        match (self.policy.mode, old, new) {
            (Mode::Assist, _, Karpenter::Unseen) => {
                warn!(
                    lease,
                    "no Lease of Karpenter's was found, so there can be no takeover of all claims. If Karpenter is gone, use --mode own"
                );
            }
            (Mode::Assist, _, Karpenter::Down) => {
                warn!(lease, "takeover: Karpenter's Lease has expired, so we drive every claim");
                METRICS.takeovers.with_label_values(&["all"]).inc();
                METRICS.takeover_active.set(1);
                self.takeover.notify_one();
            }
            (Mode::Assist, Karpenter::Down, _) => {
                info!(lease, "hand-back: Karpenter is renewing its Lease again");
                METRICS.handbacks.inc();
                METRICS.takeover_active.set(0);
            }
            _ => {}
        }
    }
}

fn export(karpenter: Karpenter) {
    for name in Karpenter::VARIANTS {
        METRICS.karpenter.with_label_values(&[name]).set((*name == <&str>::from(karpenter)).into());
    }
}

fn retry_after(fault: &Fault) -> Outcome {
    let delay = Delay { at_least: fault.retry_after, ..Delay::paced(Pace::Poll, Duration::ZERO) };
    Outcome::Retry { wait: Wait::Error, detail: fault.message.clone(), delay }
}

//! Every metric. Each series exists from start-up, and no label names an object, but for namespaces and NodePools.

use super::{ApiCall, Dropped, Ec2Call, Health, QueueCall};
use crate::{
    model::{
        Annotation, Claim, Code, Fate, Fault, Finisher, Hint, MoveResult, Reason, Record, TimeExt, is_object_name,
    },
    policy::{Action, Karpenter, Policy, Wait},
    report::DriftState,
};
use jiff::Timestamp;
use prometheus::{
    Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry,
    core::{Collector, MetricVec, MetricVecBuilder},
};
use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};
use strum::VariantNames;

/// The namespaces that block least share one series, whose name no namespace can have.
const MOST_NAMESPACES: usize = 50;
pub(super) const OTHERS: &str = "(other)";
/// No cluster can have this name.
const THE_FLEET: &str = "(fleet)";
const HELD_BY: [(&str, &[&str]); 3] = [("nodepool", &[OTHERS]), ("pod_namespace", &[OTHERS]), ("reason", &[OTHERS])];
const STEPS: [&str; 5] = ["drain", "detach", "terminate", "shutdown", "total"];
const STEP_BUCKETS: [f64; 13] = [1., 2., 5., 10., 20., 30., 60., 120., 300., 600., 1800., 3600., 21600.];
const LAG_BUCKETS: [f64; 9] = [0.25, 0.5, 1., 1.5, 2., 5., 10., 35., 60.];

macro_rules! metrics {
    ($($field:ident: $kind:ty = $make:expr;)*) => {
        pub struct Metrics {
            $(pub $field: $kind,)*
            /// These two are exported only for a cluster among many.
            pub cluster_up: IntGauge,
            pub left_behind: IntGauge,
        }

        impl Metrics {
            fn new() -> prometheus::Result<Self> {
                Ok(Self {
                    $($field: $make?,)*
                    cluster_up: IntGauge::new("cluster_up", "1 while this replica serves the cluster")?,
                    left_behind: IntGauge::new("instances_left_behind", "Live instances of a cluster that has gone")?,
                })
            }

            fn register(&self, registry: &Registry) -> prometheus::Result<()> {
                $(registry.register(Box::new(self.$field.clone()))?;)*
                Ok(())
            }
        }
    };
}

metrics! {
    messages: IntCounterVec = counters("messages_total", "Messages handled", &[
        ("kind", &[Hint::VARIANTS, &["post", "lifecycle", "other", "malformed", "newer", "foreign"]].concat()),
        ("outcome", Fate::VARIANTS),
    ]);
    redeliveries: IntCounterVec = counters("redeliveries_total", "Delayed redeliveries scheduled", &[
        ("reason", &[Wait::VARIANTS, Reason::VARIANTS, &["Backlog"]].concat()),
    ]);
    wake_ups: IntCounter = IntCounter::new("wake_ups_total", "Passes that began ahead of their delayed message");
    dropped: IntCounterVec = counters("dropped_total", "Work that was given up", &[("what", Dropped::VARIANTS)]);
    ec2_calls: IntCounterVec = calls("ec2_calls_total", "Calls to EC2", Ec2Call::VARIANTS);
    queue_calls: IntCounterVec = calls("queue_calls_total", "Calls to SQS or RabbitMQ", QueueCall::VARIANTS);
    api_calls: IntCounterVec = calls("api_calls_total", "Calls to the Kubernetes API server", ApiCall::VARIANTS);
    actions: IntCounterVec = counters("actions_total", "Actions carried out, or in observe mode left out", &[
        ("action", Action::VARIANTS),
        ("dry_run", &["false", "true"]),
    ]);
    terminations: IntCounterVec = counters("terminations_total", "Finished terminations", &[("finished_by", Finisher::VARIANTS)]);
    noticed: IntCounterVec = counters("shutdowns_noticed_total", "How the end of a shutdown was noticed", &[("by", &["event", "poll"])]);
    takeovers: IntCounterVec = counters("takeovers_total", "Takeovers from Karpenter", &[("scope", &["claim", "all"])]);
    moves: IntCounterVec = counters("moves_total", "Moves of pods that have ended", &[("result", MoveResult::VARIANTS)]);
    handbacks: IntCounter = IntCounter::new("handbacks_total", "Hand-backs to Karpenter");
    sweeps: IntCounterVec = counters("sweeps_total", "Sweeps for orphans", &[("result", &["ok", "refused", "failed"])]);
    step_duration: HistogramVec = HistogramVec::new(
        HistogramOpts::new("step_duration_seconds", "How long each step of a finished termination took").buckets(STEP_BUCKETS.into()),
        &["step"],
    ).map(|family| zeroed(family, &[("step", &STEPS)]));
    release_lag: Histogram = Histogram::with_opts(
        HistogramOpts::new("release_lag_seconds", "From EC2's terminated event to the release").buckets(LAG_BUCKETS.into()),
    );
    terminating: IntGauge = IntGauge::new("claims_terminating", "Claims being deleted");
    blocked: IntGaugeVec = gauges("claims_blocked", "Claims that carry TerminationBlocked", &[("reason", Reason::VARIANTS)]);
    blocked_by_namespace: IntGaugeVec = gauges("claims_blocked_by_namespace", "Blocked claims that a pod of that namespace holds", &[
        ("pod_namespace", &[OTHERS]),
    ]);
    moves_in_flight: IntGauge = IntGauge::new("moves_in_flight", "Pods that are being moved");
    posts: IntCounterVec = calls("webhook_calls_total", "Calls to the webhook", &["post"]);
    taken_over: IntGauge = IntGauge::new("claims_taken_over", "Terminating claims that were taken over one by one");
    oldest: IntGauge = IntGauge::new("oldest_termination_seconds", "Time since the oldest terminating claim was deleted");
    oldest_stuck: IntGauge = IntGauge::new("oldest_stuck_seconds", "The same, among the claims that do not wait for a move");
    drifted: IntGaugeVec = gauges("claims_drifted", "Claims that Karpenter has marked Drifted", &[("state", DriftState::VARIANTS)]);
    drift_held: IntGaugeVec = gauges("drift_held", "Drifted claims that Karpenter does not begin on", &HELD_BY);
    oldest_held_drift: IntGaugeVec = gauges("oldest_held_drift_seconds", "Time since the oldest of those drifted", &HELD_BY);
    orphans: IntGauge = IntGauge::new("orphans", "Orphans found by the last sweep");
    oldest_orphan: IntGauge = IntGauge::new("oldest_orphan_seconds", "Age of the oldest orphan at the last sweep");
    depth: IntGaugeVec = gauges("queue_depth", "Messages waiting", &[("queue", &["work", "dead_letter"])]);
    karpenter: IntGaugeVec = gauges("karpenter_state", "1 for the state of Karpenter's Lease", &[("state", Karpenter::VARIANTS)]);
    takeover_active: IntGauge = IntGauge::new("takeover_active", "1 while assist drives every claim");
    leader: IntGauge = IntGauge::new("leader", "1 on the leader, while it has its queue and watches");
    lease_conflict: IntGauge = IntGauge::new("lease_conflict", "1 while the Lease is held by a fleet with another queue");
    in_flight: IntGauge = IntGauge::new("passes_in_flight", "Messages being worked on");
    dependency_up: IntGaugeVec = IntGaugeVec::new(Opts::new("dependency_up", "0 while a dependency fails"), &["dependency"]);
    event_source: IntGauge = IntGauge::new("event_source", "1 if EventBridge is expected to deliver events");
    info: IntGaugeVec = IntGaugeVec::new(Opts::new("build_info", "Always 1"), &["version", "mode"]);
}

fn labelled(cluster: &str) -> prometheus::Result<Registry> {
    Registry::new_custom(Some("reaper".into()), Some([("cluster".into(), cluster.into())].into()))
}

type Labels<'a> = [(&'a str, &'a [&'a str])];

fn zeroed<B: MetricVecBuilder>(family: MetricVec<B>, labels: &Labels) -> MetricVec<B> {
    let combinations = labels.iter().fold(vec![vec![]], |heads, (_, values)| {
        heads.iter().flat_map(|head| values.iter().map(move |value| [&head[..], &[*value]].concat())).collect()
    });
    for values in combinations {
        family.with_label_values(&values);
    }
    family
}

fn names<'a>(labels: &Labels<'a>) -> Vec<&'a str> {
    labels.iter().map(|(name, _)| *name).collect()
}

fn counters(name: &str, help: &str, labels: &Labels) -> prometheus::Result<IntCounterVec> {
    Ok(zeroed(IntCounterVec::new(Opts::new(name, help), &names(labels))?, labels))
}

fn gauges(name: &str, help: &str, labels: &Labels) -> prometheus::Result<IntGaugeVec> {
    Ok(zeroed(IntGaugeVec::new(Opts::new(name, help), &names(labels))?, labels))
}

fn calls(name: &str, help: &str, operations: &[&str]) -> prometheus::Result<IntCounterVec> {
    counters(name, help, &[("operation", operations), ("result", &[&["ok"], Code::VARIANTS].concat())])
}

fn count_call<T>(family: &IntCounterVec, operation: &str, result: &Result<T, Fault>) {
    let result = match result {
        Ok(_) => "ok",
        Err(fault) => fault.code.into(),
    };
    family.with_label_values(&[operation, result]).inc();
}

impl Default for Metrics {
    fn default() -> Self {
        Self::new().expect("the metric definitions are valid")
    }
}

impl Metrics {
    pub fn registry(&self, policy: &Policy) -> prometheus::Result<Registry> {
        let registry = labelled(policy.key().as_str())?;
        self.register(&registry)?;
        if policy.entry.is_some() {
            self.shared_by_clusters().into_iter().try_for_each(|family| registry.unregister(family))?;
            registry.register(Box::new(self.cluster_up.clone()))?;
            registry.register(Box::new(self.left_behind.clone()))?;
        }
        self.info.with_label_values(&[env!("CARGO_PKG_VERSION"), &policy.mode.to_string()]).set(1);
        self.event_source.set(policy.event_source.into());
        Ok(registry)
    }

    /// For what belongs to no one of many clusters.
    pub fn registry_of_the_fleet(&self) -> prometheus::Result<Registry> {
        let registry = labelled(THE_FLEET)?;
        self.shared_by_clusters().into_iter().try_for_each(|family| registry.register(family))?;
        registry.register(Box::new(self.messages.clone()))?;
        Ok(registry)
    }

    fn shared_by_clusters(&self) -> [Box<dyn Collector>; 3] {
        [Box::new(self.ec2_calls.clone()), Box::new(self.queue_calls.clone()), Box::new(self.depth.clone())]
    }

    pub fn count_ec2_call<T>(&self, call: Ec2Call, result: &Result<T, Fault>) {
        count_call(&self.ec2_calls, call.into(), result);
    }

    pub fn count_queue_call<T>(&self, call: QueueCall, result: &Result<T, Fault>) {
        count_call(&self.queue_calls, call.into(), result);
    }

    pub fn count_api_call<T>(&self, call: ApiCall, result: &Result<T, Fault>) {
        count_call(&self.api_calls, call.into(), result);
    }

    /// Counts a pass for as long as the result is kept.
    pub fn count_pass(&self) -> impl Sized {
        struct Counted<'a>(&'a IntGauge);
        impl Drop for Counted<'_> {
            fn drop(&mut self) {
                self.0.dec();
            }
        }
        self.in_flight.inc();
        Counted(&self.in_flight)
    }

    pub fn count_post(&self, result: &Result<(), Fault>) {
        count_call(&self.posts, "post", result);
    }

    pub fn show_karpenter(&self, state: Karpenter) {
        for name in Karpenter::VARIANTS {
            self.karpenter.with_label_values(&[name]).set(0);
        }
        self.karpenter.with_label_values(&[<&str>::from(state)]).set(1);
    }

    pub fn show_health(&self, health: &Health) {
        self.cluster_up.set(health.readiness().is_ok().into());
        for dependency in health.dependencies() {
            self.dependency_up.with_label_values(&[<&str>::from(dependency)]).set(health.is_up(dependency).into());
        }
    }

    pub fn count_dropped(&self, what: Dropped, count: usize) {
        self.dropped.with_label_values(&[<&str>::from(what)]).inc_by(count as u64);
    }

    pub fn count_claims(&self, terminating: &[Arc<Claim>], now: Timestamp) {
        let reasons: Vec<&str> =
            terminating.iter().filter_map(|claim| claim.conditions.block_reason().map(Into::into)).collect();
        for reason in Reason::VARIANTS {
            self.blocked
                .with_label_values(&[reason])
                .set(reasons.iter().filter(|found| *found == reason).count() as i64);
        }
        self.count_by_namespace(terminating);
        let age = |claim: &Arc<Claim>| now.after(claim.meta.deleted.unwrap_or(now)).as_secs() as i64;
        let taken_over =
            terminating.iter().filter(|claim| claim.meta.annotations.contains_key(&Annotation::TakenOverAt));
        self.terminating.set(terminating.len() as i64);
        self.taken_over.set(taken_over.count() as i64);
        self.oldest.set(terminating.iter().map(age).max().unwrap_or(0));
        self.oldest_stuck.set(terminating.iter().filter(|claim| !claim.awaits_a_move(now)).map(age).max().unwrap_or(0));
    }

    fn count_by_namespace(&self, terminating: &[Arc<Claim>]) {
        let mut counts = BTreeMap::<String, i64>::new();
        for claim in terminating.iter().filter(|claim| claim.conditions.block().is_some()) {
            let namespaces: BTreeSet<_> = claim.held_pods().into_iter().map(|pod| pod.namespace).collect();
            for namespace in namespaces.into_iter().filter(|namespace| is_object_name(namespace)) {
                *counts.entry(namespace).or_default() += 1;
            }
        }
        let mut counts: Vec<_> = counts.into_iter().collect();
        counts.sort_by_key(|(_, count)| Reverse(*count));
        let others = counts.split_off(MOST_NAMESPACES.min(counts.len()));
        self.blocked_by_namespace.reset();
        self.blocked_by_namespace.with_label_values(&[OTHERS]).set(others.iter().map(|(_, count)| count).sum());
        for (namespace, count) in counts {
            self.blocked_by_namespace.with_label_values(&[namespace]).set(count);
        }
    }

    pub fn count_record(&self, record: &Record) {
        self.terminations.with_label_values(&[<&str>::from(record.finished_by)]).inc();
        let times = &record.times;
        let ready = times.volumes_detached.or(times.drained).or(times.deleted);
        let spans = [
            (times.deleted, times.drained),
            (times.drained, times.volumes_detached),
            (ready, times.terminating),
            (times.terminating, times.gone),
            (times.deleted, times.released.or(times.gone)),
        ];
        for (step, span) in STEPS.iter().zip(spans) {
            if let (Some(start), Some(end)) = span {
                self.step_duration.with_label_values(&[step]).observe(end.after(start).as_secs_f64());
            }
        }
    }
}

//! Ordinary objects, for the unit tests and the simulation to vary.

use crate::{
    model::{
        Aim, Budget, BudgetStatus, Claim, Conditions, FINALIZER, Instance, InstanceState, Limit, Meta, Node, Pod,
        PodPhase, Provider, TimeExt, Windows, mins, secs,
    },
    policy::{After, Force, ForceRule, Interruptions, Mode, MoveRule, Moving, Policy, RollRule, Rolling},
};
use jiff::Timestamp;
use std::time::Duration;

pub const NOW: Timestamp = Timestamp::constant(1_800_000_000, 0);
const INSTANCE: &str = "i-0123456789abcdef0";

pub fn ago(span: Duration) -> Timestamp {
    NOW.minus(span)
}

pub fn policy() -> Policy {
    Policy {
        cluster: "blue".parse().expect("a valid name"),
        entry: None,
        region: "us-west-2".into(),
        aim: Aim::default(),
        mode: Mode::Own,
        event_source: true,
        resync_interval: mins(5),
        sweep_interval: mins(5),
        concurrency: 256,
        karpenter_lease: "karpenter".into(),
        takeover_after: mins(1),
        orphan_min_age: mins(5),
        terminate_orphans: false,
        max_orphans: None,
        delete_stopped: false,
        release_volumes: true,
        deregistration_delay: Duration::ZERO,
        interruptions: Interruptions::default(),
        force: Force {
            cluster: ForceRule {
                after: After::Off,
                warn_before: mins(60),
                grace: mins(5),
                limit: 1,
                max_delay: secs(0),
            },
            nodepools: [].into(),
        },
        moving: Moving { cluster: MoveRule { is_on: false, timeout: mins(10) }, nodepools: [].into() },
        rolling: Rolling {
            cluster: RollRule { after: After::Off, limit: 1, timeout: mins(120) },
            nodepools: [].into(),
        },
        window: Windows::default(),
        owner_label: None,
        notify_after: mins(5),
        has_webhook: false,
    }
}

fn meta(name: &str) -> Meta {
    let (uid, finalizers) = (name.parse().expect("a valid name"), vec![FINALIZER.into()]);
    Meta {
        name: name.into(),
        uid,
        version: "1".into(),
        generation: 2,
        created: ago(mins(60)),
        deleted: None,
        finalizers,
        annotations: [].into(),
    }
}

fn provider() -> Provider {
    Provider::parse(&format!("aws:///us-west-2a/{INSTANCE}"))
}

pub fn claim() -> Claim {
    let conditions = Conditions::default();
    Claim {
        meta: meta("claim"),
        is_ec2: true,
        nodepool: None,
        grace_period: None,
        expire_after: None,
        provider: provider(),
        node_name: None,
        conditions,
    }
}

pub fn node() -> Node {
    Node {
        meta: meta("node"),
        provider: provider(),
        taints: vec![],
        unschedulable: false,
        excluded_from_load_balancers: false,
        unready_since: None,
        do_not_disrupt: false,
    }
}

pub fn pod(name: &str) -> Pod {
    Pod {
        namespace: "default".into(),
        name: name.into(),
        uid: name.parse().expect("a valid name"),
        version: "1".into(),
        node: "node".into(),
        workload: None,
        labels: [("app".into(), name.into())].into(),
        finalizers: vec![],
        phase: PodPhase::Running,
        ready: true,
        ends_by_itself: false,
        mirror: false,
        daemon: false,
        critical: false,
        tolerations: vec![],
        do_not_disrupt: None,
        refuses_moves: false,
        say: Default::default(),
        started: ago(mins(60)),
        grace: secs(30),
        deleted: None,
        stopping_since: None,
        volume_claims: vec![],
    }
}

/// It does not let the pod of that name go.
pub fn budget(name: &str) -> Budget {
    Budget {
        namespace: "default".into(),
        name: name.into(),
        uid: name.parse().expect("a valid name"),
        version: "1".into(),
        selector: [("app".to_owned(), name.to_owned())].into_iter().collect(),
        limit: Limit::MinAvailable(1),
        always_allows_unready: false,
        generation: 1,
        manager: None,
        coverage: None,
        status: BudgetStatus { is_current: true, healthy: 1, desired: 1, expected: 1, ..BudgetStatus::default() },
    }
}

pub fn instance(state: InstanceState) -> Instance {
    let id = INSTANCE.parse().expect("a valid id");
    Instance {
        owners: vec!["blue".into()],
        nodepool: Some(String::new()),
        ..Instance::untagged(id, state, "m5.large", Some(ago(mins(60))))
    }
}

//! Ordinary objects, for the unit tests and the simulation to vary.

use crate::{
    model::{
        Claim, Conditions, FINALIZER, Instance, InstanceState, Meta, Node, Pod, PodPhase, Provider, TimeExt, mins, secs,
    },
    policy::{Interruptions, Mode, Policy},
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
        region: "us-west-2".into(),
        mode: Mode::Own,
        event_source: true,
        orphan_min_age: mins(5),
        terminate_orphans: false,
        max_orphans: None,
        delete_stopped: false,
        deregistration_delay: Duration::ZERO,
        interruptions: Interruptions::default(),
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
        excluded_from_load_balancers: false,
        unready_since: None,
    }
}

pub fn pod(name: &str) -> Pod {
    Pod {
        namespace: "default".into(),
        name: name.into(),
        uid: name.parse().expect("a valid name"),
        labels: [].into(),
        phase: PodPhase::Running,
        ready: true,
        mirror: false,
        daemon: false,
        critical: false,
        tolerations: vec![],
        do_not_disrupt: None,
        started: ago(mins(60)),
        grace: secs(30),
        deleted: None,
        volume_claims: vec![],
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

//! What a seed puts in the world, and what befalls it.

use super::{
    STORM,
    karpenter::karpenter,
    replica,
    world::{Delta, Faults, Machine, Shared, Tenant, World, chance, up_to},
};
use crate::termination::{
    Attachment, Claim, Conditions, FINALIZER, Instance, InstanceId, Mode, NODEPOOL, Node, Pod, Provider, Reason, Stage,
    State, TimeExt, Truth, mins, secs, tests,
};
use jiff::Timestamp;
use serde_json::json;
use std::{sync::Arc, time::Duration};
use tokio::sync::Semaphore;

pub fn stage(shared: &Shared) {
    let world = &mut *shared.lock();
    world.policy.mode = if chance(0.6) { Mode::Own } else { Mode::Assist };
    world.policy.event_source = chance(0.8);
    world.policy.terminate_orphans = chance(0.3);
    world.policy.max_orphans = Some(100);
    world.idyll = world.policy.mode == Mode::Assist && chance(0.15);
    if !world.idyll {
        // Each seed leaves some kinds out, so that the others are not drowned.
        let rate = |most: f64| if chance(0.6) { fastrand::f64() * most } else { 0.0 };
        world.faults = Faults {
            slow: rate(0.1),
            refused: rate(0.2),
            reply_lost: rate(0.15),
            crash: rate(0.02),
            conflict: rate(0.3),
            stale_cache: rate(0.3),
            stale_read: rate(0.8),
            terminate_lost: rate(0.6),
            message_lost: rate(0.3),
            message_repeated: rate(0.15),
            message_late: rate(0.2),
        };
    }
    let (mode, idyll) = (world.policy.mode, world.idyll);
    world.note(format_args!("mode {mode}, idyll {idyll}"));

    // Nothing ever happens to this one, so it must come through untouched.
    launch(world, "bystander", mins(60), true);
    for index in 0..fastrand::usize(1..=3) {
        let id = launch(world, &format!("claim-{index}"), if chance(0.2) { up_to(60) } else { mins(60) }, chance(0.7));
        if !idyll {
            afflict(world, shared, &id);
        }
        shared.after(up_to(60), move |world, shared| befall(world, shared, &id));
    }
    if !idyll {
        mischief(world, shared);
    }
    if mode == Mode::Assist {
        let spell = |likelihood: f64| {
            let start = world.now().plus(up_to(60));
            let end = if chance(0.3) { Timestamp::MAX } else { start.plus(up_to(800)) };
            if !idyll && chance(likelihood) { start..end } else { start..start }
        };
        tokio::spawn(karpenter(shared.clone(), spell(0.4), spell(0.2)));
    }
    let lease = Arc::new(Semaphore::new(if chance(0.2) { 2 } else { 1 }));
    for _ in 0..fastrand::usize(2..=3) {
        tokio::spawn(replica::run(shared.clone(), lease.clone()));
    }
}

/// A claim, its instance and perhaps a Node with pods, all under one name.
pub fn launch(world: &mut World, name: &str, age: Duration, with_node: bool) -> InstanceId {
    let id: InstanceId = format!("i-{:08x}", world.next_serial()).parse().unwrap();
    let launched = world.now().minus(age).whole();
    let mut instance = Instance::untagged(id.clone(), State::Running, "m5.large", Some(launched));
    instance.tag(&format!("kubernetes.io/cluster/{}", world.policy.cluster), "owned");
    instance.tag(NODEPOOL, "default");
    let (absent, zone_down_until) = (launched..launched, launched);
    let machine = Machine {
        instance,
        before: None,
        absent,
        zone_down_until,
        protected: false,
        doomed: false,
        cause_given: false,
        stuck: None,
    };
    world.machines.insert(id.clone(), machine);
    world.note(format_args!("{name} is launched as {id}, {age:?} ago"));

    let provider = Provider::parse(&format!("aws:///{}a/{id}", world.policy.region));
    let mut conditions = Conditions::default();
    conditions.put(Stage::Launched, Truth::True, "Launched", "", launched);
    conditions.0.push(conditions.0[0].clone());
    conditions.0[1].kind = "Ready".into();
    let finalizers: &[&str] = if chance(0.15) { &["example.com/other", FINALIZER] } else { &[FINALIZER] };
    let claim = Claim {
        meta: world.meta(name, finalizers, age),
        provider: provider.clone(),
        node_name: with_node.then(|| name.into()),
        grace_period: chance(0.2).then(|| secs(fastrand::u64(5..90))),
        conditions: conditions.restamped(1),
        ..tests::claim()
    };
    world.put_claim(claim);
    if with_node {
        let meta = world.meta(name, if chance(0.9) { &[FINALIZER] } else { &[] }, age);
        world.put_node(Node { meta, provider, ..tests::node() });
        for index in 0..fastrand::usize(0..3) {
            let (name, node) = (format!("{name}-pod-{index}"), name.into());
            let pod =
                Pod { uid: world.meta("", &[], age).uid, daemon: chance(0.3), grace: secs(10), ..tests::pod(&name) };
            world.tenants.push(Tenant { pod, node, instance: id.clone(), pinned_until: launched });
        }
    }
    id
}

/// Gives it something that makes a termination hard.
fn afflict(world: &mut World, shared: &Shared, id: &InstanceId) {
    let (now, mut claim) = (world.now(), world.claim_of(id).unwrap().clone());
    let machine = world.machines.get_mut(id).unwrap();
    let tenant = world.tenants.iter_mut().find(|tenant| tenant.instance == *id);
    let (kind, soon) = (fastrand::u8(0..16), now.plus(up_to(90)));
    match (kind, tenant) {
        (0, _) => {
            (machine.instance.owners, machine.stuck) =
                (vec![format!("{}-2", world.policy.cluster)], Some(Reason::NotOwned))
        }
        (1, _) if world.policy.mode == Mode::Own => {
            (machine.instance.nodepool, machine.stuck) = (None, Some(Reason::NotOwned))
        }
        (2, _) => (machine.protected, machine.stuck) = (true, Some(Reason::TerminationProtection)),
        (3, Some(tenant)) if claim.grace_period.is_none() => {
            (tenant.pinned_until, machine.stuck) = (Timestamp::MAX, Some(Reason::PodDisruptionBudget))
        }
        (4 | 5, Some(tenant)) => tenant.pinned_until = soon,
        (6, _) => machine.zone_down_until = soon,
        // EC2 may take minutes to show a new instance, and may miss an old one for a moment.
        (7..=9, _) if now.after(claim.meta.created) < mins(2) => machine.absent = now..soon.plus(mins(1)),
        (7..=9, _) => machine.absent = soon..soon.plus(secs(4)),
        (10, Some(tenant)) => {
            let node = tenant.node.clone();
            let attachment =
                Attachment { meta: world.meta(&node, &[], secs(0)), node: node.clone(), volume: Some("data".into()) };
            world.attachments.insert(node.clone(), attachment.clone());
            shared.after(STORM, move |world, _| {
                world.attachments.remove(&node);
                world.announce(Delta::Attachment(attachment, false));
            });
        }
        (11, _) => {
            claim.is_ec2 = false;
            world.put_claim(claim);
        }
        _ => {}
    }
    world.note(format_args!("{id} has affliction {kind}"));
}

/// What sets its termination off.
fn befall(world: &mut World, shared: &Shared, id: &InstanceId) {
    let (Some(claim), node) = (world.claim_of(id).cloned(), world.node_of(id).cloned()) else { return };
    let kind = if world.idyll || world.machines[id].stuck.is_some() || !claim.is_ec2 { 0 } else { fastrand::u8(0..10) };
    world.note(format_args!("{} meets fate {kind}", claim.meta.name));
    match (kind, node) {
        (5, Some(node)) => {
            world.machines.get_mut(id).unwrap().cause_given = true;
            world.delete_node(node);
        }
        (6, _) => world.shut_down(shared, id),
        (7, _) => {
            world.machines.get_mut(id).unwrap().cause_given = true;
            world.send_event("EC2 Spot Instance Interruption Warning", json!({"instance-id": id}));
        }
        (8, _) => {
            world.set_state(id, State::Stopped);
            world.delete_claim(claim);
        }
        (9, _) => {
            let (name, uid) = (claim.meta.name.clone(), world.delete_claim(claim).meta.uid);
            shared.after(up_to(15), move |world, _| {
                if let Some(mut claim) = world.claims.get(&name).filter(|claim| claim.meta.uid == uid).cloned() {
                    world.note(format_args!("someone strips the finalizers of {name}"));
                    claim.meta.finalizers.clear();
                    world.put_claim(claim);
                }
            });
        }
        _ => drop(world.delete_claim(claim)),
    }
}

fn mischief(world: &mut World, shared: &Shared) {
    let bystander = world.claims["bystander"].instance().unwrap().clone();
    shared.after(up_to(100), move |world, _| world.report_state(&bystander, State::Terminated));
    if chance(0.15) {
        shared.after(up_to(100), |world, _| {
            world.note(format_args!("every message is lost"));
            world.messages.values_mut().for_each(|message| message.lost = true);
        });
    }
    if chance(0.05) {
        let claim = Claim {
            meta: world.meta("unlaunched", &[FINALIZER], up_to(400)),
            provider: Provider::Unset,
            ..tests::claim()
        };
        let claim = world.put_claim(Claim { node_name: None, ..claim });
        world.delete_claim(claim);
    }
    if chance(0.1) {
        let id = launch(world, "leak", up_to(900), false);
        let leaked = world.claims.remove("leak").unwrap();
        world.note(format_args!("{id} has never had claim {}", leaked.meta.name));
    }
}

/// Once an instance has ended, a new claim and Node may take the names of its own.
pub fn reuse_names(shared: &Shared, ended: &InstanceId) {
    let ended = ended.clone();
    shared.after(up_to(10), move |world, _| {
        let name = format!("claim-{}", fastrand::usize(0..3));
        if world.stormy && !world.claims.contains_key(&name) && !world.nodes.contains_key(&name) {
            world.note(format_args!("{ended} has ended, and the name {name} is used again"));
            launch(world, &name, secs(0), true);
        }
    });
}

/// One replica, no faults, and one claim whose instance takes ten minutes to shut down.
pub fn stage_long_shutdown(shared: &Shared, event_source: bool) {
    let world = &mut *shared.lock();
    (world.policy.event_source, world.shutdown, world.stormy) = (event_source, Some(mins(10)), false);
    launch(world, "slow", mins(60), false);
    shared.after(secs(20) + up_to(280), |world, _| drop(world.delete_claim(world.claims["slow"].clone())));
    tokio::spawn(replica::run(shared.clone(), Arc::new(Semaphore::new(1))));
}

//! What makes a claim's termination hard, what sets it off, and what happens around it.

use super::{
    STORM,
    scenario::{launch, move_to_zone, register},
    world::{Shared, World, chance, up_to},
};
use jiff::Timestamp;
use nodeclaim_reaper::{
    fixtures,
    model::{
        Attachment, Claim, FINALIZER, InstanceId, InstanceState, Protection, Provider, Reason, TimeExt, mins, secs,
    },
    policy::Mode,
};
use serde_json::json;

/// Gives it something that makes a termination hard.
pub fn afflict(world: &mut World, shared: &Shared, id: &InstanceId) {
    let (now, mut claim, mode) = (world.now(), world.claim_of(id).unwrap().clone(), world.policy.mode);
    let machine = world.machines.get_mut(id).unwrap();
    let tenant = world.tenants.iter_mut().find(|tenant| tenant.instance == *id);
    let (kind, soon) = (fastrand::u8(0..24), now.plus(up_to(90)));
    machine.untroubled = kind > 16;
    match (kind, tenant) {
        (0, _) => {
            (machine.instance.owners, machine.stuck) =
                (vec![format!("{}-2", world.policy.cluster)], Some(Reason::NotOwned))
        }
        (1, _) if mode == Mode::Own => (machine.instance.nodepool, machine.stuck) = (None, Some(Reason::NotOwned)),
        (2, _) => {
            machine.protection = Some(if chance(0.5) { Protection::Termination } else { Protection::Stop });
            machine.stuck = Some(Reason::TerminationProtection);
        }
        (3, Some(tenant)) if claim.grace_period.is_none() => {
            (tenant.pinned_until, machine.stuck) = (Timestamp::MAX, Some(Reason::PodDisruptionBudget))
        }
        (4 | 5, Some(tenant)) => tenant.pinned_until = soon,
        (6, _) => {
            machine.zone_down_until = soon;
            move_to_zone(world, id, 'b');
        }
        // EC2 may take minutes to show a new instance, and may miss an old one for a moment.
        (7..=9, _) if now.after(claim.meta.created) < mins(2) => machine.absent = now..soon.plus(mins(1)),
        (7..=9, _) => machine.absent = soon..soon.plus(secs(4)),
        (10, Some(tenant)) => {
            let node = tenant.node.clone();
            let attachment =
                Attachment { meta: world.meta(&node, &[], secs(0)), node: node.clone(), volume: Some("data".into()) };
            world.attachments.insert(node.clone(), attachment);
            shared.after(STORM, move |world, _| world.detach(&node));
        }
        (11, _) => {
            claim.is_ec2 = false;
            world.put_claim(claim);
        }
        (12, Some(tenant)) if claim.grace_period.is_none() && chance(0.3) => {
            (tenant.pod.do_not_disrupt, machine.stuck) = (Some("true".into()), Some(Reason::DoNotDisrupt))
        }
        (12, Some(tenant)) => tenant.pod.do_not_disrupt = Some(format!("{}s", fastrand::u8(1..100))),
        (13, _) if mode == Mode::Own => (machine.denied, machine.stuck) = (true, Some(Reason::Unauthorized)),
        (14, _) if mode == Mode::Own => {
            machine.stuck = Some(Reason::NotOwned);
            let id = id.clone();
            shared.after(up_to(90), move |world, _| {
                let (now, machine) = (world.now(), world.machines.get_mut(&id).unwrap());
                (machine.instance.nodepool, machine.untagged_at) = (None, Some(now));
                world.note(format_args!("{id} loses a tag"));
            });
        }
        (15, _) if mode == Mode::Assist && world.karpenter_stays_up => {
            machine.shifted_until = Some(now.plus(mins(13)));
            move_to_zone(world, id, 'c');
        }
        (16, _) if claim.node_name.is_some() => {
            register(world, id, &format!("twin-of-{}", claim.meta.name), mins(1), claim.provider)
        }
        _ => {}
    }
    world.note(format_args!("{id} has affliction {kind}"));
}

/// What sets its termination off.
pub fn befall(world: &mut World, shared: &Shared, id: &InstanceId) {
    let Some(claim) = world.claim_of(id).cloned() else { return };
    let node = claim.node_name.as_ref().and_then(|name| world.nodes.get(name)).cloned();
    let kind = if world.idyll || world.machines[id].stuck.is_some() || !claim.is_ec2 { 0 } else { fastrand::u8(0..13) };
    world.note(format_args!("{} meets fate {kind}", claim.meta.name));
    let (has_events, now) = (world.policy.event_source, world.now());
    // Deletions by choice wait for Karpenter.
    let replaces_nodes = world.karpenter_stays_up;
    let machine = world.machines.get_mut(id).unwrap();
    match (kind, node) {
        (5, Some(node)) => {
            machine.cause_given = true;
            world.delete_node(node);
        }
        (6, _) => world.shut_down(shared, id),
        (7, _) => {
            (machine.cause_given, machine.must_end) = (true, has_events);
            world.send_event("aws.ec2", "EC2 Spot Instance Interruption Warning", json!({"instance-id": id}));
        }
        (8, _) => {
            world.set_state(id, InstanceState::Stopped);
            world.delete_claim(claim);
        }
        (9 | 10, _) => {
            machine.must_end = true;
            let (name, uid) = (claim.meta.name.clone(), world.delete_claim(claim).meta.uid);
            shared.after(up_to(15), move |world, _| {
                if let Some(mut claim) = world.claims.get(&name).filter(|claim| claim.meta.uid == uid).cloned() {
                    world.note(format_args!("someone strips the finalizers of {name}"));
                    claim.meta.finalizers.clear();
                    world.put_claim(claim);
                }
            });
        }
        (11, _) => {
            (machine.cause_given, machine.must_end) = (true, has_events && replaces_nodes);
            let detail = json!({
                "eventArn": "retirement",
                "service": "EC2",
                "eventTypeCategory": "scheduledChange",
                "startTime": now.plus(mins(24 * 60) + up_to(60)).whole(),
                "affectedEntities": [{"entityValue": id}],
            });
            world.send_event("aws.health", "AWS Health Event", detail);
        }
        (12, _) => {
            (machine.cause_given, machine.must_end) = (true, has_events && replaces_nodes);
            world.send_event("aws.ec2", "EC2 Instance Rebalance Recommendation", json!({"instance-id": id}));
        }
        _ => drop(world.delete_claim(claim)),
    }
}

pub fn mischief(world: &mut World, shared: &Shared) {
    let bystander = world.claims["bystander"].instance().unwrap().clone();
    shared.after(up_to(100), move |world, _| world.report_state(&bystander, InstanceState::Terminated));
    if !world.lossless && !world.punctual && chance(0.25) {
        shared.after(up_to(100), |world, _| {
            world.note(format_args!("every message is lost"));
            world.messages.values_mut().for_each(|message| message.lost = true);
        });
    }
    if chance(0.05) {
        let claim = Claim {
            meta: world.meta("unlaunched", &[FINALIZER], up_to(400)),
            provider: Provider::Unset,
            ..fixtures::claim()
        };
        let claim = world.put_claim(Claim { node_name: None, ..claim });
        world.delete_claim(claim);
    }
    for index in
        0..if chance(if world.policy.terminate_orphans { 0.4 } else { 0.05 }) { fastrand::u8(1..=3) } else { 0 }
    {
        leak(world, shared, &format!("leak-{index}"));
    }
}

/// An instance with no claim, which may be in mid-launch and may get one.
fn leak(world: &mut World, shared: &Shared, name: &str) {
    let (in_mid_launch, age) = (chance(0.2), secs(240) + up_to(600));
    let id = launch(world, name, age, !in_mid_launch && chance(0.4));
    let claim = world.claims.remove(name).unwrap();
    world.note(format_args!("{id} has never had claim {name}"));
    if in_mid_launch {
        world.put_claim(Claim { provider: Provider::Unset, ..claim.clone() });
    } else if chance(0.5) {
        return;
    }
    world.machines.get_mut(&id).unwrap().in_mid_launch = in_mid_launch;
    shared.after(up_to(if in_mid_launch { 100 } else { 40 }), move |world, _| {
        world.note(format_args!("{id} gets its claim"));
        let (now, machine) = (world.now(), world.machines.get_mut(&id).unwrap());
        machine.adopted_at = Some(now);
        if machine.instance.state.is_alive() {
            world.put_claim(claim);
        } else {
            machine.adopted_at = None;
        }
    });
}

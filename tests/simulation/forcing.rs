//! `force_after`: seeds that turn it on, and the promise that a force is no surprise.

use super::world::{Shared, Tenant, World, chance, up_to};
use jiff::Timestamp;
use nodeclaim_reaper::{
    fixtures,
    model::{Annotation, Claim, InstanceId, Pod, Reading, Reason, TimeExt, secs},
    policy::After,
};

pub fn turn_on(world: &mut World) {
    let rule = &mut world.policy.force.cluster;
    rule.after = After::Lasting(secs(fastrand::u64(..60)));
    rule.warn_before = secs(fastrand::u64(..40));
    rule.grace = secs(fastrand::u64(5..40));
    rule.limit = fastrand::usize(1..=2);
    let rule = *rule;
    world.note(format_args!("forcing is {rule:?}"));
}

/// Gives the claim a pod that will not go, and perhaps another that shows up later.
pub fn pin(world: &mut World, shared: &Shared, id: &InstanceId) {
    let Some(node) = world.nodes_of(id).pop().map(|node| node.meta.name) else { return };
    let add = |world: &mut World, name: String, node: String, instance| {
        let pod = Pod {
            uid: world.meta("", &[], secs(0)).uid,
            grace: secs(10),
            started: world.now(),
            ..fixtures::pod(&name)
        };
        world.tenants.push(Tenant { pod, node, instance, pinned_until: Timestamp::MAX });
    };
    add(world, format!("{node}-pinned"), node.clone(), id.clone());
    let machine = world.machines.get_mut(id).unwrap();
    (machine.untroubled, machine.stuck) = (false, Some(Reason::PodDisruptionBudget));
    if chance(0.3) {
        let id = id.clone();
        shared.after(up_to(100), move |world, _| {
            if world.claim_of(&id).is_some_and(|claim| claim.deadline().is_none()) {
                world.note(format_args!("a further pod shows up on {node}"));
                add(world, format!("{node}-late"), node, id);
            }
        });
    }
}

/// Whether a claim that has this block must come to be forced.
pub fn ends(world: &World, reason: Reason) -> bool {
    let is_on = world.policy.force.cluster.after != After::Off;
    is_on && world.karpenter_stays_up && matches!(reason, Reason::PodDisruptionBudget | Reason::DoNotDisrupt)
}

pub fn check(world: &mut World, old: &Claim, new: &Claim) {
    if old.meta.time(Annotation::ForcedAt) == new.meta.time(Annotation::ForcedAt) {
        return;
    }
    let (rule, now, name) = (world.policy.force.cluster, world.now(), &old.meta.name);
    let is_late_enough = matches!(rule.after, After::Lasting(after) if now.after(old.meta.deleted.unwrap()) >= after);
    world.require(is_late_enough, format_args!("promise 9: {name} was forced before force_after"));

    // A pod that came within the life of the evidence cannot have been seen.
    let is_at_stake = |tenant: &&Tenant| {
        Some(&tenant.instance) == old.instance()
            && tenant.pod.deleted.is_none()
            && (tenant.pinned_until > now || tenant.pod.is_do_not_disrupt(Reading::Lenient, now))
            && tenant.pod.started.plus(secs(5)) < world.sent_at
    };
    let has_stood =
        |tenant: &Tenant| world.warned.get(&tenant.pod.uid).is_some_and(|at| now.after(*at) >= rule.warn_before);
    let all_warned = world.tenants.iter().filter(is_at_stake).all(has_stood);
    world.require(all_warned, format_args!("promise 9: {name} was forced before a pod's warning had stood"));

    let is_being_forced = |other: &&Claim| {
        other.meta.uid != old.meta.uid
            && other.meta.has_finalizer()
            && other.meta.time(Annotation::ForcedAt).is_some()
            && other.deadline().is_some_and(|deadline| now < deadline)
    };
    let others = world.claims.values().filter(is_being_forced).count();
    world.require(others < rule.limit, format_args!("{name} was forced beside {others} others, over the limit"));
    let is_sooner = old.deadline().is_none_or(|before| new.deadline() <= Some(before));
    world.require(is_sooner, format_args!("a force put the deadline of {name} back"));
}

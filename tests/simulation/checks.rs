//! The promises, checked against the truth at each effect, and convergence once the faults stop.

use super::{
    forcing,
    line::Life,
    queue::Queued,
    replica::RESYNC,
    rolling,
    world::{Party, World},
};
use jiff::Timestamp;
use nodeclaim_reaper::{
    model::{
        Annotation, Claim, ConditionType, FINALIZER, InstanceId, InstanceState, MOVING, Meta, Node, Pod, Reading,
        Reason, TimeExt, mins, secs,
    },
    policy::Mode,
};
use std::time::Duration;

const OURS: [&str; 4] = ["Drained", "VolumesDetached", "InstanceTerminating", "TerminationBlocked"];

/// How old the evidence for a call may be.
const FRESH: Duration = secs(5);

fn is_terminated(world: &World, id: &InstanceId) -> bool {
    world.machines[id].instance.state == InstanceState::Terminated
}

/// Whether it came so shortly before the call was sent that no fresh evidence need show it.
fn is_too_recent(world: &World, change: Option<Timestamp>) -> bool {
    change.is_some_and(|at| at.plus(FRESH) > world.sent_at)
}

/// Whether the instance may be drained.
fn is_fair_game(world: &World, id: &InstanceId) -> bool {
    let machine = &world.machines[id];
    let is_old = world.now().after(machine.instance.launched.unwrap()) >= mins(5);
    let is_orphan = machine.doomed || world.policy.terminate_orphans && is_old && !machine.in_mid_launch;
    let wanted = match world.claim_of(id) {
        Some(claim) => claim.is_terminating() || is_orphan && is_too_recent(world, machine.adopted_at),
        None => is_orphan,
    };
    let tagged = machine.instance.owners == [world.policy.cluster.as_str()] && machine.instance.nodepool.is_some();
    wanted && (tagged || machine.untagged_at.is_some())
}

fn finalizers_changed(world: &mut World, old: &Meta, new: &Meta, gone: bool) {
    let others = |meta: &Meta| meta.finalizers.iter().filter(|name| *name != FINALIZER).cloned().collect::<Vec<_>>();
    world.require(
        others(old) == others(new) && (old.has_finalizer() || !new.has_finalizer()),
        format_args!("promise 7: finalizers of {} changed", old.name),
    );
    world.require(
        gone || old.has_finalizer() == new.has_finalizer(),
        format_args!("promise 1: {} was released while its instance lives", old.name),
    );
}

pub fn claim_patched(world: &mut World, old: &Claim, new: &Claim) {
    let name = &old.meta.name;
    let gone = old.instance().map_or(world.now().after(old.meta.created) >= mins(5), |id| is_terminated(world, id));
    finalizers_changed(world, &old.meta, &new.meta, gone);
    world.require(old.is_ec2, format_args!("promise 4: {name} is not of an EC2NodeClass"));
    world.require(old != new, format_args!("a write to {name} changed nothing"));
    let recorded = old.meta.has_finalizer() == new.meta.has_finalizer() || world.recorded.contains(&old.meta.uid);
    world.require(recorded, format_args!("promise 5: {name} was released before its record was sent"));
}

pub fn claim_deleted(world: &mut World, claim: &Claim) {
    let entitled = claim.is_ec2
        && (claim.instance().is_some_and(|id| world.machines[id].cause_given) || rolling::may_delete(world, claim));
    world.require(entitled, format_args!("promise 4: {} was deleted without cause", claim.meta.name));
    let is_rebalancing = |claim: &Claim| claim.meta.annotation(Annotation::Cause) == Some("RebalanceRecommendation");
    let another_is = world
        .claims
        .values()
        .any(|other| other.is_terminating() && other.meta.has_finalizer() && is_rebalancing(other));
    world.require(
        !(is_rebalancing(claim) && another_is),
        format_args!("more claims are rebalancing than the limit of 1"),
    );
}

pub fn status_written(world: &mut World, old: &Claim, new: &Claim) {
    let name = &old.meta.name;
    let current = new.conditions.0.iter().all(|condition| condition.observed_generation == Some(new.meta.generation));
    let theirs = |claim: &Claim| {
        let conditions = claim.conditions.0.iter().filter(|condition| !OURS.contains(&&*condition.kind));
        conditions.map(|condition| (condition.kind.clone(), condition.status, condition.since)).collect::<Vec<_>>()
    };
    world.require(
        current && theirs(old) == theirs(new),
        format_args!("promise 3: a write left conditions of {name} stale or moved"),
    );
    if let (Some(since), None) = (
        old.conditions.reached(ConditionType::InstanceTerminating),
        new.conditions.reached(ConditionType::InstanceTerminating),
    ) {
        world.require(
            world.now().after(since) >= secs(5),
            format_args!("promise 2: {name}'s terminate was not given 5 s"),
        );
    }
}

/// Handing a condition over now and then is fine. Taking turns at it is not.
pub fn no_fight(world: &mut World, old: &Claim, new: &Claim, party: Party) {
    for kind in OURS {
        let find = |claim: &Claim| {
            claim
                .conditions
                .0
                .iter()
                .find(|condition| &*condition.kind == kind)
                .map(|found| (found.status, found.message.clone()))
        };
        if find(old) != find(new) {
            let (last, turns) = world.authors.entry((old.meta.uid.clone(), kind.into())).or_insert((party, 0));
            *turns += u32::from(std::mem::replace(last, party) != party);
            let turns = *turns;
            world.require(turns <= 4, format_args!("we and Karpenter fight over {kind} of {}", old.meta.name));
        }
    }
}

pub fn node_written(world: &mut World, old: &Node, new: &Node, deleting: bool) {
    let (id, name) = (old.instance().unwrap(), &old.meta.name);
    let gone = is_terminated(world, id);
    finalizers_changed(world, &old.meta, &new.meta, gone);
    let is_marked = old.out_of_service().is_none() && new.out_of_service().is_some();
    world.require(gone || !is_marked, format_args!("Node {name} was marked out of service while its instance lives"));
    let is_of_a_roll = rolling::has_been_rolled(world, id) && !deleting && old.taints == new.taints;
    world.require(
        gone || is_of_a_roll || is_fair_game(world, id),
        format_args!("promise 4: Node {name} is not ours to touch"),
    );
    world.require(
        gone || !deleting || old.meta.has_finalizer(),
        format_args!("promise 1: Node {name} was deleted with nothing to hold it"),
    );
    world.machines.get_mut(id).unwrap().cause_given |= deleting;
}

/// `grace` is that of a deletion. An eviction has none.
pub fn pod_removed(world: &mut World, pod: &Pod, id: &InstanceId, grace: Option<Duration>) {
    let is_moved = rolling::has_been_rolled(world, id) && pod.labels.contains_key(MOVING);
    world.require(
        is_moved || is_fair_game(world, id),
        format_args!("promise 4: pod {pod} is not on a Node that is going"),
    );
    let now = world.now();
    let Some(grace) = grace else {
        let is_protected = pod.protected_until(Reading::Lenient).is_some_and(|until| now < until);
        return world.require(!is_protected, format_args!("pod {pod} was evicted despite do-not-disrupt"));
    };
    let Some(claim) = world.claim_of(id) else { return };
    // A stopping pod is given the deadline of a force just before the claim is.
    let is_ahead_of_a_force = pod.deleted.is_some() && claim.meta.annotation(Annotation::ForceWarning).is_some();
    let coming = is_ahead_of_a_force.then(|| world.sent_at.plus(world.policy.force.cluster.grace).minus(FRESH));
    let deadline = claim.deadline().into_iter().chain(coming).min();
    let is_due = deadline.is_some_and(|deadline| pod.deleted.is_some() || now.plus(pod.grace) >= deadline);
    world.require(is_due, format_args!("pod {pod} was deleted before its time"));
    let has_its_time = Some(pod.stopping_since.unwrap_or(now).plus(grace)) >= deadline.map(TimeExt::whole);
    world.require(has_its_time, format_args!("promise 9: pod {pod} must stop before the deadline"));
}

pub fn dead_pod_removed(world: &mut World, pod: &Pod, id: &InstanceId) {
    world.require(is_terminated(world, id), format_args!("pod {pod} got no grace period while its instance lives"));
}

pub fn terminate_sent(world: &mut World, life: &Life, ids: &[InstanceId]) {
    let now = world.now();
    let has_gone = life.abandoned_at.is_some_and(|at| at < now);
    world.require(!has_gone, format_args!("promise 4: {ids:?} were sent for callers that have gone"));
    for id in ids {
        let is_fresh = life.described.get(id).is_some_and(|at| now.after(*at) <= FRESH);
        world.require(is_fresh, format_args!("promise 4: {id} was sent on a describe over 5 s old"));
    }
}

pub fn terminating(world: &mut World, id: &InstanceId) {
    let machine = &world.machines[id];
    let has_tags = machine.untagged_at.is_none() || is_too_recent(world, machine.untagged_at);
    let is_held_back = machine.shifted_until.is_some_and(|until| world.now() < until) && world.claim_of(id).is_some();
    world.require(has_tags, format_args!("promise 4: {id} had lost its tags when the call was sent"));
    world.require(!is_held_back, format_args!("assist terminated {id} in a shifted zone"));
    world.require(world.policy.mode != Mode::Observe, format_args!("observe terminated {id}"));
    world.require(!world.idyll, format_args!("assist terminated {id} beside a healthy Karpenter"));
    world.require(is_fair_game(world, id), format_args!("promise 4: {id} must not be terminated"));
    let occupied = world.machines[id].instance.state.runs_pods()
        && world.tenants.iter().any(|tenant| tenant.instance == *id && tenant.pod.deleted.is_none());
    world.require(!occupied, format_args!("{id} was terminated before it was drained"));
}

pub fn acknowledged(world: &mut World, message: &Queued) {
    // `observe` finishes nothing, so its chains end where `own` would have been done.
    let Some((uid, expires)) =
        message.chain.as_ref().filter(|_| message.must_continue && world.policy.mode != Mode::Observe)
    else {
        return;
    };
    let unfinished = world
        .claims
        .values()
        .any(|claim| claim.meta.uid == *uid && claim.is_terminating() && claim.meta.has_finalizer());
    let continued = world.messages.values().any(|other| other.chain.as_ref().is_some_and(|(other, _)| other == uid));
    // A chain ends one delay before its expiry at most. That is a minute, or what the number of held claims makes it.
    let is_held = world.claims.values().any(|claim| claim.meta.uid == *uid && claim.is_held());
    let held = if is_held { world.claims.values().filter(|claim| claim.is_held()).count() } else { 0 };
    let expiring = world.now().plus(secs(held as u64 / 5).max(mins(1)) + secs(1)) >= *expires;
    world.require(
        !unfinished || continued || expiring,
        format_args!("promise 5: a message for {uid} was acknowledged with no successor"),
    );
}

/// Without faults, a chain looks at least once a minute and a resync makes up for one that was lost.
pub fn not_fooled(world: &World, calm_for: Duration) -> Result<(), String> {
    let limit = RESYNC + mins(3);
    let fooled = world.claims.values().find(|claim| {
        let alive = claim.instance().is_some_and(|id| world.machines[id].instance.state.is_alive());
        // Karpenter goes by no tags, and its word on an instance that is not ours is left alone.
        let is_karpenters = !claim.conditions.terminated_by_us()
            && claim.conditions.block().is_some_and(|(block, _)| block.reason == Reason::NotOwned);
        alive
            && !is_karpenters
            && claim
                .conditions
                .reached(ConditionType::InstanceTerminating)
                .is_some_and(|since| world.now().after(since).min(calm_for) > limit)
    });
    match fooled.filter(|_| world.policy.mode == Mode::Own) {
        Some(claim) => {
            Err(format!("promise 2: {} shows InstanceTerminating while its instance lives on", claim.meta.name))
        }
        None => Ok(()),
    }
}

/// Trouble stays where it is. The limit allows for a change of leader, two tiers of pods and their retries.
pub fn not_held_up(world: &World) -> Result<(), String> {
    let is_late = |claim: &&Claim| {
        let untouched = |id| world.machines[id].untroubled && world.machines[id].instance.state.is_alive();
        claim.instance().is_some_and(untouched)
            && claim.meta.deleted.is_some_and(|at| world.now().after(at) > secs(100))
    };
    match world.claims.values().find(is_late).filter(|_| world.punctual && world.policy.mode == Mode::Own) {
        Some(claim) => Err(format!("promise 8: {} is held up by trouble that is not its own", claim.meta.name)),
        None => Ok(()),
    }
}

/// A message that no replica can act on is kept for half an hour, and not for good.
pub fn nothing_is_put_back(world: &World) -> Result<(), String> {
    let put_backs = world.messages.values().filter(|queued| !queued.lost).map(|queued| queued.message.put_backs);
    put_backs
        .filter(|count| *count > 0)
        .max()
        .map_or(Ok(()), |count| Err(format!("a message is still being put back, after {count} times")))
}

pub fn converged(world: &World) -> Result<(), String> {
    if world.policy.mode == Mode::Observe {
        return Ok(());
    }
    for (id, machine) in
        world.machines.iter().filter(|(_, machine)| machine.instance.state.is_alive() && machine.stuck.is_none())
    {
        let is_marked =
            world.nodes_of(id).iter().any(|node| node.meta.annotations.contains_key(&Annotation::CordonedAt));
        if is_marked && world.claim_of(id).is_none() {
            return Err(format!("promise 5: we began to drain {id}, and it runs on"));
        }
        if machine.must_end && world.lossless {
            return Err(format!("promise 5: we were told to end {id}, and it runs on"));
        }
    }
    let mut waiting = 0;
    for claim in world.claims.values().filter(|claim| claim.is_terminating() && !claim.meta.has_finalizer()) {
        let is_gone = claim.instance().is_none_or(|id| is_terminated(world, id));
        if is_gone && claim.conditions.block_reason() != Some(Reason::Finalizer) {
            return Err(format!("promise 6: {} does not say that another's finalizer keeps it", claim.meta.name));
        }
        waiting += 1;
    }
    for claim in world.claims.values().filter(|claim| claim.is_ec2 && claim.meta.has_finalizer()) {
        let (name, machine) = (&claim.meta.name, claim.instance().map(|id| &world.machines[id]));
        let stuck = machine.filter(|machine| machine.instance.state.is_alive()).and_then(|machine| machine.stuck);
        let stuck = stuck.filter(|reason| !forcing::ends(world, *reason));
        match (claim.is_terminating(), stuck) {
            (true, None) => return Err(format!("promise 5: {name} is never finished")),
            (true, reason) if claim.conditions.block().map(|(block, _)| block.reason) != reason => {
                return Err(format!("promise 6: {name} does not say that {reason:?} blocks it"));
            }
            (true, _) => waiting += 1,
            (false, _)
                if claim.instance().and_then(|id| world.shown(id)).is_some_and(|shown| !shown.state.is_alive()) =>
            {
                return Err(format!("{name} outlives its instance"));
            }
            // A deletion by choice waits for as long as Karpenter is down.
            (false, _) => {
                waiting += usize::from(!world.karpenter_stays_up && machine.is_some_and(|machine| machine.cause_given))
            }
        }
    }
    for (id, machine) in world.machines.iter().filter(|(id, _)| world.claim_of(id).is_none()) {
        let leaks = world.policy.terminate_orphans
            && machine.stuck.is_none()
            && !machine.in_mid_launch
            && machine.instance.state.is_alive();
        let node_left = world.nodes_of(id).iter().any(|node| node.is_terminating());
        if leaks || node_left && is_terminated(world, id) {
            return Err(format!("{id} or its Node is left behind"));
        }
        // An orphan may have a chain that follows it, one from the sweep and one for each of its Nodes.
        waiting += 4 * usize::from(node_left || machine.instance.state.is_alive())
            + usize::from(machine.absent.contains(&world.now()));
    }
    match world.messages.values().filter(|queued| !queued.lost).count() {
        count if count > 2 * waiting => Err(format!("{count} messages are in flight for {waiting} things that wait")),
        _ => Ok(()),
    }
}

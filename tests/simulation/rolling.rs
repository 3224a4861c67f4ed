//! `roll_after`: drifted claims that pods hold, a Karpenter that takes those that are free, and the promises of a roll.

use super::{
    forcing, scenario, troubles,
    world::{Shared, Tenant, World, up_to},
};
use jiff::Timestamp;
use nodeclaim_reaper::{
    fixtures,
    model::{
        Annotation, Claim, ConditionType, InstanceId, Node, NodePool, Pod, PoolBudget, Reading, Usage, mins, secs,
    },
    policy::{After, RollRule},
};

/// Returns the instances that are to get the pods of the Deployment.
pub fn turn_on(world: &mut World, shared: &Shared, moves: bool) -> Vec<InstanceId> {
    let (after, timeout) = (After::Lasting(secs(fastrand::u64(..30))), secs(fastrand::u64(30..240)));
    let rule = RollRule { after, limit: fastrand::usize(1..=2), timeout };
    world.policy.rolling.cluster = rule;
    world.note(format_args!("rolling is {rule:?}"));
    let mut with_the_app = vec![];
    for index in 0..fastrand::usize(2..=4) {
        let name = format!("drifted-{index}");
        let id = scenario::launch(world, &name, mins(60), true);
        world.machines.get_mut(&id).unwrap().untroubled = false;
        let mut claim = Claim { grace_period: None, ..world.claims[&name].clone() };
        claim.conditions.reach(ConditionType::Initialized, claim.meta.created);
        claim.conditions.reach(ConditionType::Drifted, world.now());
        world.put_claim(claim);
        match fastrand::u8(0..10) {
            0..5 if moves => with_the_app.push(id.clone()),
            0..7 => add_job(world, shared, &id, &name),
            _ => forcing::pin(world, shared, &id),
        }
        meddle(shared, id, name);
    }
    with_the_app
}

/// It is annotated `do-not-disrupt`, and ends by itself.
fn add_job(world: &mut World, shared: &Shared, id: &InstanceId, node: &str) {
    let job =
        Pod { do_not_disrupt: Some("true".into()), ends_by_itself: true, ..fixtures::pod(&format!("{node}-job")) };
    let uid = job.uid.clone();
    world.tenants.push(Tenant { pod: job, node: node.into(), instance: id.clone(), pinned_until: Timestamp::MIN });
    shared.after(up_to(200), move |world, _| world.tenants.retain(|tenant| tenant.pod.uid != uid));
}

fn meddle(shared: &Shared, id: InstanceId, name: String) {
    shared.after(up_to(100), move |world, shared| {
        let (Some(mut claim), Some(node)) = (world.claims.get(&name).cloned(), world.nodes.get(&name).cloned()) else {
            return;
        };
        let what = fastrand::u8(0..12);
        world.note(format_args!("someone meddles with {name} in way {what}"));
        match what {
            0 | 1 => {
                claim.conditions.remove(ConditionType::Drifted);
                world.put_claim(claim);
            }
            2 if !node.unschedulable => {
                world.cordoned_by_others.insert(name);
                world.put_node(Node { unschedulable: true, ..node });
            }
            3 => drop(world.put_node(Node { unschedulable: false, ..node })),
            4 => drop(world.put_node(Node { do_not_disrupt: true, ..node })),
            5 => troubles::befall(world, shared, &id),
            _ => {}
        }
    });
}

pub fn nodepool() -> NodePool {
    let budgets = vec![PoolBudget { nodes: "3".into(), ..PoolBudget::default() }];
    NodePool { name: "default".into(), budgets, usage: Usage::default() }
}

/// Karpenter deletes a drifted claim that nothing holds.
pub fn replace_one(world: &mut World) {
    let (budgets, now) = (world.budgets(), world.now());
    let holds = |pod: &Pod| {
        let is_closed = budgets.iter().any(|budget| budget.covers(pod) && budget.status.allowed == 0);
        pod.deleted.is_none() && (is_closed || pod.is_do_not_disrupt(Reading::Karpenters, now))
    };
    let is_free = |claim: &&Claim| {
        let may_go = world.nodes.get(&claim.meta.name).is_some_and(|node| !node.do_not_disrupt);
        claim.drifted_at().is_some()
            && !claim.is_terminating()
            && may_go
            && !world.pods_on(&claim.meta.name).iter().any(holds)
    };
    if let Some(claim) = world.claims.values().find(is_free).cloned() {
        world.note(format_args!("Karpenter replaces {}", claim.meta.name));
        world.delete_claim(claim);
    }
}

/// Whether we may write to its Node, and evict the pods that we have moved.
pub fn has_been_rolled(world: &World, id: &InstanceId) -> bool {
    world.rolled.contains(id)
}

pub fn claim_patched(world: &mut World, old: &Claim, new: &Claim) {
    if old.roll().is_none() && new.roll().is_some() {
        let is_due = old.drifted_at().is_some() && world.policy.rolling.cluster.after != After::Off;
        world.require(is_due, format_args!("a roll of {} began, and it has not drifted", old.meta.name));
        world.rolled.extend(old.instance().cloned());
    }
}

pub fn may_delete(world: &World, claim: &Claim) -> bool {
    let has_timed_out = claim.roll().is_some_and(|roll| roll.until <= world.now());
    let is_for_drift = claim.meta.annotation(Annotation::Cause) == Some("Drifted") && claim.drifted_at().is_some();
    is_for_drift && has_timed_out && world.policy.force.cluster.after != After::Off
}

pub fn node_patched(world: &mut World, old: &Node, new: &Node) {
    let name = &old.meta.name;
    let is_anothers = world.cordoned_by_others.contains(name);
    world.require(!is_anothers || new.unschedulable, format_args!("we lifted another's cordon of {name}"));
    if old.unschedulable || !new.unschedulable {
        return;
    }
    world.require(new.open_roll().is_some(), format_args!("promise 5: the cordon of {name} is not marked as ours"));
    // A Node goes just before its claim is released.
    let is_under_way = |claim: &&Claim| match world.nodes.get(&claim.meta.name) {
        Some(node) => node.open_roll().is_some(),
        None => claim.roll().is_some(),
    };
    let others = world.claims.values().filter(|claim| claim.meta.has_finalizer()).filter(is_under_way).count();
    world.require(
        others < world.policy.rolling.cluster.limit,
        format_args!("{name} was cordoned beside {others} others, over the limit"),
    );
}

pub fn converged(world: &World) -> Result<(), String> {
    for node in world.nodes.values().filter(|node| node.meta.deleted.is_none()) {
        let (name, claim) = (&node.meta.name, node.instance().and_then(|id| world.claim_of(id)));
        let is_cordoned = node.unschedulable && !world.cordoned_by_others.contains(name);
        if !claim.is_some_and(Claim::is_terminating) && (is_cordoned || claim.is_some_and(Claim::is_rolling)) {
            return Err(format!("promise 5: the roll of {name} is neither finished nor undone"));
        }
    }
    Ok(())
}

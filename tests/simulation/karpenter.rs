//! Karpenter, as it behaves when healthy, wedged or down.

use super::{
    checks, moving, rolling,
    world::{Party, Shared, World},
};
use jiff::Timestamp;
use nodeclaim_reaper::model::{
    Claim, ConditionStatus, ConditionType, FINALIZER, InstanceState, Reading, Renewal, Taint, TimeExt, secs,
};
use std::ops::Range;
use tokio::time::sleep;

/// While `down` it does nothing. While `wedged` it only renews its Lease.
pub async fn karpenter(shared: Shared, down: Range<Timestamp>, wedged: Range<Timestamp>) {
    loop {
        {
            let world = &mut *shared.lock();
            let now = world.now();
            if !down.contains(&now) {
                world.lease = Some(Renewal { at: now, lasts: secs(15) });
            }
            if !down.contains(&now) && !wedged.contains(&now) {
                rolling::replace_one(world);
                let deleting: Vec<_> = world
                    .claims
                    .values()
                    .filter(|claim| claim.is_terminating() && claim.meta.has_finalizer())
                    .cloned()
                    .collect();
                deleting.into_iter().for_each(|claim| finalize(world, &shared, claim));
            }
        }
        sleep(secs(5)).await;
    }
}

fn finalize(world: &mut World, shared: &Shared, mut claim: Claim) {
    let machine = claim.instance().map(|id| &world.machines[id]);
    if machine
        .is_some_and(|machine| machine.zone_down_until > world.now() || !machine.instance.is_in(&world.policy.cluster))
    {
        return;
    }
    let nodes = claim.instance().map(|id| world.nodes_of(id)).unwrap_or_default();
    // It believes the first "not found", which is how instances leak.
    let Some(instance) =
        claim.instance().and_then(|id| world.shown(id)).filter(|instance| instance.state != InstanceState::Terminated)
    else {
        world.note(format_args!("Karpenter releases {}", claim.meta.name));
        for node in nodes {
            let mut node = world.delete_node(node);
            if node.meta.has_finalizer() {
                node.meta.finalizers.retain(|name| name != FINALIZER);
                world.put_node(node);
            }
        }
        claim.meta.finalizers.retain(|name| name != FINALIZER);
        world.put_claim(claim);
        return;
    };
    if !nodes.is_empty() && instance.state.runs_pods() {
        for mut node in nodes {
            if !node.is_tainted() {
                node.taints.push(Taint::disrupted());
                node = world.put_node(node);
            }
            if node.meta.has_finalizer() {
                world.delete_node(node);
            }
        }
        let (now, deadline) = (world.now(), claim.deadline());
        let tenants: Vec<_> = world.tenants.iter().filter(|tenant| tenant.instance == instance.id).collect();
        let is_overdue = deadline.is_some_and(|deadline| now >= deadline);
        let may_go = tenants.iter().filter(|tenant| {
            tenant.pinned_until <= now && !tenant.pod.is_do_not_disrupt(Reading::Karpenters, now) || is_overdue
        });
        let leaving: Vec<_> =
            may_go.filter(|tenant| tenant.pod.deleted.is_none()).map(|tenant| tenant.pod.clone()).collect();
        let draining = !tenants.is_empty() || claim.conditions.get(ConditionType::Drained).is_none();
        for pod in leaving {
            if is_overdue || moving::ask_budget(world, &pod, false).is_ok() {
                world.stop_pod(shared, &pod.uid, pod.grace);
            }
        }
        claim = set(
            world,
            claim,
            ConditionType::Drained,
            if draining { ConditionStatus::Unknown } else { ConditionStatus::True },
        );
        if draining {
            return;
        }
    }
    let machine = &world.machines[&instance.id];
    if machine.protection.is_none() && !machine.denied && machine.shifted_until.is_none_or(|until| until <= world.now())
    {
        world.shut_down(shared, &instance.id);
        set(world, claim, ConditionType::InstanceTerminating, ConditionStatus::True);
    }
}

/// It rewrites a condition whose status or wording is not its own.
fn set(world: &mut World, old: Claim, kind: ConditionType, status: ConditionStatus) -> Claim {
    let current = old.conditions.get(kind).filter(|condition| condition.status == status);
    if current.is_some_and(|condition| condition.message.as_deref() == Some("Karpenter")) {
        return old;
    }
    let mut new = old.clone();
    new.conditions.put(
        kind,
        status,
        kind.into(),
        "Karpenter",
        current.map_or(world.now().whole(), |condition| condition.since),
    );
    new.conditions = new.conditions.restamped(new.meta.generation);
    world.note(format_args!("Karpenter sets {kind:?}={status:?} on {}", old.meta.name));
    checks::no_fight(world, &old, &new, Party::Karpenter);
    world.put_claim(new)
}

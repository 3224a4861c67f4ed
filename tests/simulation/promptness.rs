//! How soon a drain goes on, and what a wait costs. Only virtual time allows a test of either.

use super::{
    in_virtual_time,
    isolation::{delete, plain, quiet_world, time_until},
    karpenter::karpenter,
    line::Plight,
    replica::{self, RESYNC},
    world::{Shared, Tenant, World, up_to},
};
use jiff::Timestamp;
use nodeclaim_reaper::{
    fixtures,
    model::{InstanceId, Pod, TimeExt, mins, secs},
    policy::Mode,
};
use std::time::Duration;
use tokio::time::sleep;

/// A Node with one pod that does not go by itself.
fn occupied(world: &mut World, name: &str, edit: impl FnOnce(&mut Tenant)) -> InstanceId {
    let id = plain(world, name, true);
    let mut claim = world.claims[name].clone();
    claim.grace_period = None;
    world.put_claim(claim);
    let pod = Pod { deleted: Some(world.now().plus(mins(60))), ..fixtures::pod(name) };
    let mut tenant = Tenant { pod, node: name.into(), instance: id.clone(), pinned_until: Timestamp::MIN };
    edit(&mut tenant);
    world.tenants.push(tenant);
    id
}

fn pinned(tenant: &mut Tenant) {
    (tenant.pod.deleted, tenant.pinned_until) = (None, Timestamp::MAX);
}

async fn start(shared: &Shared, replicas: usize) {
    for _ in 0..replicas {
        replica::spawn(shared, Plight::default());
    }
    sleep(secs(10)).await;
}

fn is_asked_to_go(world: &World, pod: &str) -> bool {
    world.tenants.iter().all(|tenant| tenant.pod.name != pod || tenant.pod.deleted.is_some())
}

#[test]
fn the_next_tier_is_evicted_within_a_second_or_two_where_nothing_may_be_watched() {
    for (seed, may_watch) in (0..40).zip([true, false].into_iter().cycle()) {
        in_virtual_time(seed, async {
            let shared = quiet_world();
            shared.lock().may_watch = may_watch;
            let instance = occupied(&mut shared.lock(), "a", |_| {});
            let pod = Pod { daemon: true, ..fixtures::pod("agent") };
            let agent = Tenant { pod, node: "a".into(), instance: instance.clone(), pinned_until: Timestamp::MIN };
            shared.lock().tenants.push(agent);
            start(&shared, 2).await;
            delete(&mut shared.lock(), &instance);
            sleep(secs(1) + up_to(120)).await;
            shared.after(Duration::ZERO, |world, _| world.tenants.retain(|tenant| tenant.pod.daemon));
            let took = time_until(&shared, |world| is_asked_to_go(world, "agent")).await;
            assert!(took <= secs(if may_watch { 1 } else { 2 }), "seed {seed}: {took:?}");
        });
    }
}

#[test]
fn a_budget_that_opens_is_used_within_a_second_in_a_crowd_too() {
    for (seed, is_crowded) in (0..40).zip([true, false].into_iter().cycle()) {
        in_virtual_time(seed, async {
            let shared = quiet_world();
            shared.lock().any_block_is_a_crowd = is_crowded;
            let id = occupied(&mut shared.lock(), "a", pinned);
            start(&shared, 2).await;
            delete(&mut shared.lock(), &id);
            sleep(secs(1) + up_to(200)).await;
            shared.after(Duration::ZERO, |world, _| world.tenants[0].pinned_until = Timestamp::MIN);
            let took = time_until(&shared, |world| is_asked_to_go(world, "a")).await;
            assert!(took <= secs(1), "seed {seed}: {took:?}");
        });
    }
}

#[test]
fn an_empty_node_is_terminated_five_seconds_after_its_taint_and_no_sooner() {
    for seed in 0..20 {
        in_virtual_time(seed, async {
            let shared = quiet_world();
            let id = plain(&mut shared.lock(), "a", true);
            start(&shared, 2).await;
            sleep(up_to(1)).await;
            delete(&mut shared.lock(), &id);
            time_until(&shared, |world| world.nodes["a"].is_tainted()).await;
            let took = time_until(&shared, |world| world.machines[&id].terminated_at.is_some()).await;
            assert!((4950..5300).contains(&took.as_millis()), "seed {seed}: {took:?}");
            sleep(mins(1)).await;
            assert_eq!(shared.lock().terminates, 1);
        });
    }
}

#[test]
fn each_claim_of_a_crowd_costs_one_list_for_each_resync() {
    const HELD: usize = 260;
    in_virtual_time(0, async {
        let shared = quiet_world();
        for index in 0..HELD {
            let id = occupied(&mut shared.lock(), &format!("held-{index}"), pinned);
            delete(&mut shared.lock(), &id);
        }
        start(&shared, 1).await;
        sleep(RESYNC * 3 / 2).await;
        let before = shared.lock().api_calls;
        sleep(RESYNC).await;
        // The sweep lists the claims, and 100 Nodes get a watch.
        assert_eq!(shared.lock().api_calls - before, HELD + 1 + 100);
    });
}

#[test]
fn a_claim_of_a_crowd_is_handed_to_another_replica_by_one_that_stops() {
    for seed in 0..10 {
        in_virtual_time(seed, async {
            let shared = quiet_world();
            shared.lock().any_block_is_a_crowd = true;
            let id = occupied(&mut shared.lock(), "a", pinned);
            start(&shared, 1).await;
            replica::spawn(&shared, Plight { stops_after: Some(mins(1)), ..Plight::default() });
            delete(&mut shared.lock(), &id);
            sleep(mins(2)).await;
            shared.after(Duration::ZERO, |world, _| world.tenants[0].pinned_until = Timestamp::MIN);
            let took = time_until(&shared, |world| is_asked_to_go(world, "a")).await;
            assert!(took <= secs(1), "seed {seed}: {took:?}");
        });
    }
}

#[test]
fn a_healthy_claim_costs_assist_one_describe() {
    for seed in 0..30 {
        in_virtual_time(seed, async {
            let shared = quiet_world();
            let id = {
                let world = &mut *shared.lock();
                (world.policy.mode, world.idyll, world.has_karpenter) = (Mode::Assist, true, true);
                world.shutdown = Some(up_to(80));
                let never = world.start..world.start;
                tokio::spawn(karpenter(shared.clone(), never.clone(), never));
                occupied(world, "a", |_| {})
            };
            start(&shared, 2).await;
            delete(&mut shared.lock(), &id);
            shared.after(up_to(100), |world, _| world.tenants.clear());
            sleep(mins(4)).await;
            let world = shared.lock();
            assert_eq!((&world.violation, world.recorded.len(), world.describes), (&None, 1, 1), "seed {seed}");
        });
    }
}

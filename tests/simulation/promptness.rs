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
    model::{Annotation, InstanceId, Pod, TimeExt, mins, secs},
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

fn annotated(tenant: &mut Tenant) {
    (tenant.pod.deleted, tenant.pod.do_not_disrupt) = (None, Some("true".into()));
}

const HOLDS: [fn(&mut Tenant); 2] = [pinned, annotated];

fn let_go(shared: &Shared, pod: &str) {
    let name = pod.to_owned();
    shared.after(Duration::ZERO, move |world, _| {
        let tenant = world.tenants.iter_mut().find(|tenant| tenant.pod.name == name).unwrap();
        (tenant.pinned_until, tenant.pod.do_not_disrupt) = (Timestamp::MIN, None);
    });
}

/// So many that each is looked at only every 80 s. One in ten is held by a budget.
fn hold_400(shared: &Shared) {
    for index in 0..400 {
        let id =
            occupied(&mut shared.lock(), &format!("held-{index}"), if index % 10 == 0 { pinned } else { annotated });
        delete(&mut shared.lock(), &id);
    }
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
fn a_budget_that_opens_or_an_annotation_that_goes_is_used_within_a_second() {
    for (seed, hold) in (0..40).zip(HOLDS.into_iter().cycle()) {
        in_virtual_time(seed, async {
            let shared = quiet_world();
            let id = occupied(&mut shared.lock(), "a", hold);
            start(&shared, 2).await;
            delete(&mut shared.lock(), &id);
            sleep(secs(1) + up_to(400)).await;
            let_go(&shared, "a");
            let took = time_until(&shared, |world| is_asked_to_go(world, "a")).await;
            assert!(took <= secs(1), "seed {seed}: {took:?}");
        });
    }
}

#[test]
fn assist_sees_within_a_second_that_a_block_has_lifted() {
    for (seed, hold) in (0..10).zip(HOLDS.into_iter().cycle()) {
        in_virtual_time(seed, async {
            let shared = quiet_world();
            shared.lock().policy.mode = Mode::Assist;
            let id = occupied(&mut shared.lock(), "a", hold);
            start(&shared, 2).await;
            delete(&mut shared.lock(), &id);
            time_until(&shared, |world| world.claims["a"].is_held()).await;
            sleep(secs(1) + up_to(200)).await;
            let_go(&shared, "a");
            let took = time_until(&shared, |world| !world.claims["a"].is_held()).await;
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
fn many_held_claims_cost_five_calls_a_second_and_a_deadline_among_them_is_kept() {
    in_virtual_time(0, async {
        let shared = quiet_world();
        hold_400(&shared);
        let deadline = shared.lock().now().plus(RESYNC * 3 + secs(20));
        for name in ["held-1", "held-99"] {
            let mut claim = shared.lock().claims[name].clone();
            claim.meta.annotate(&vec![Annotation::Deadline.at(deadline)]);
            shared.lock().put_claim(claim);
        }
        start(&shared, 2).await;
        sleep(RESYNC * 3 / 2).await;
        let before = shared.lock().api_calls;
        sleep(RESYNC).await;
        // Jitter shortens each delay by up to a tenth.
        let rate = (shared.lock().api_calls - before) as f64 / RESYNC.as_secs_f64();
        assert!(rate <= 5.0 / 0.9, "{rate}");

        time_until(&shared, |world| is_asked_to_go(world, "held-1") && is_asked_to_go(world, "held-99")).await;
        let due = deadline.minus(fixtures::pod("any").grace);
        assert!(shared.lock().now() <= due.plus(secs(3)), "{} is after {due}", shared.lock().now());
    });
}

#[test]
fn one_of_many_held_claims_moves_within_five_seconds_of_being_let_go_whatever_becomes_of_the_leader() {
    let (stopped, killed) = (Some(mins(2)), Some(mins(2)));
    for plight in
        [Plight { stops_after: stopped, ..Plight::default() }, Plight { killed_after: killed, ..Plight::default() }]
    {
        in_virtual_time(0, async {
            let shared = quiet_world();
            hold_400(&shared);
            replica::spawn(&shared, plight);
            sleep(secs(5)).await;
            replica::spawn(&shared, Plight::default());
            sleep(mins(2) - secs(5)).await;
            // Through the change of leader and its resync.
            for index in 0..12 {
                let pod = format!("held-{}", 399 - index * 3);
                let_go(&shared, &pod);
                let took = time_until(&shared, |world| is_asked_to_go(world, &pod)).await;
                assert!(took <= secs(5), "{pod}: {took:?}");
                sleep(secs(2)).await;
            }
        });
    }
}

/// Its next message was sent while 400 were held, and is over a minute off.
#[test]
fn the_last_of_many_held_claims_to_be_let_go_does_not_stall_after_a_long_tier() {
    in_virtual_time(0, async {
        let shared = quiet_world();
        shared.lock().policy.resync_interval = secs(100);
        let instance = occupied(&mut shared.lock(), "a", annotated);
        delete(&mut shared.lock(), &instance);
        let pod = Pod { daemon: true, ..fixtures::pod("agent") };
        shared.lock().tenants.push(Tenant { pod, node: "a".into(), instance, pinned_until: Timestamp::MIN });
        hold_400(&shared);
        start(&shared, 1).await;
        sleep(secs(92)).await;
        shared.after(Duration::ZERO, |world, _| world.tenants.retain(|tenant| tenant.node == "a"));
        shared.after(secs(15), |world, _| world.tenants[0].pod.deleted = Some(world.now().plus(mins(60))));
        sleep(secs(55)).await;
        assert!(!is_asked_to_go(&shared.lock(), "agent"));
        shared.after(Duration::ZERO, |world, _| world.tenants.retain(|tenant| tenant.pod.daemon));
        let took = time_until(&shared, |world| is_asked_to_go(world, "agent")).await;
        assert!(took <= secs(1), "{took:?}");
    });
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

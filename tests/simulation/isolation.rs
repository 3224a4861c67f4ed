//! Promise 8 by the clock, which only virtual time allows a test.

use super::{
    in_virtual_time,
    line::{Plight, Service},
    many, replica,
    scenario::{launch, move_to_zone},
    world::{Machine, Shared, World},
};
use jiff::Timestamp;
use nodeclaim_reaper::{
    cluster::lease::Lease,
    model::{InstanceId, InstanceState, Protection, Reason, TimeExt, mins, secs},
    queue::Memory,
};
use std::{sync::Arc, time::Duration};
use tokio::time::{Instant, sleep};

const TROUBLED: usize = 200;
const CHART_SHARE: Option<f64> = Some(0.2);

pub fn quiet_world() -> Shared {
    let shared = Shared::new();
    let mut world = shared.lock();
    (world.punctual, world.stormy, world.shutdown, world.zones_fail_filters) = (true, false, Some(secs(3)), true);
    world.share = CHART_SHARE;
    drop(world);
    shared
}

/// With no pod and no grace period, so that it always takes as long.
pub fn plain(world: &mut World, name: &str, with_node: bool) -> InstanceId {
    let id = launch(world, name, mins(60), with_node);
    world.tenants.retain(|tenant| tenant.instance != id);
    id
}

pub fn delete(world: &mut World, id: &InstanceId) {
    world.delete_claim(world.claim_of(id).unwrap().clone());
}

pub async fn time_until(shared: &Shared, holds: impl Fn(&World) -> bool) -> Duration {
    let start = Instant::now();
    while !holds(&shared.lock()) {
        assert!(start.elapsed() < mins(10), "it never happens");
        assert_eq!(shared.lock().violation, None);
        sleep(Duration::from_millis(50)).await;
    }
    start.elapsed()
}

async fn drain_takes(shared: &Shared, id: &InstanceId) -> Duration {
    delete(&mut shared.lock(), id);
    time_until(shared, |world| world.claim_of(id).is_none_or(|claim| !claim.meta.has_finalizer())).await
}

/// Puts 200 claims in trouble, and drains others at various times after. Returns how long naming them all took.
fn beside_trouble(share: Option<f64>, reason: Reason, afflict: impl Fn(&mut World, &InstanceId)) -> Duration {
    in_virtual_time(1, async {
        let shared = quiet_world();
        shared.lock().share = share;
        let [alone, others @ ..] =
            [0, 1, 2, 3, 4, 5].map(|index| plain(&mut shared.lock(), &format!("well-{index}"), true));
        let troubled: Vec<_> =
            (0..TROUBLED).map(|index| plain(&mut shared.lock(), &format!("ill-{index}"), false)).collect();
        replica::spawn(&shared, Plight::default());
        sleep(secs(10)).await;
        let usual = drain_takes(&shared, &alone).await;
        sleep(mins(1)).await;

        for id in &troubled {
            afflict(&mut shared.lock(), id);
            delete(&mut shared.lock(), id);
        }
        let is_named = |world: &World, id| {
            world.claim_of(id).unwrap().conditions.block().is_some_and(|(block, _)| block.reason == reason)
        };
        let drains = others.iter().zip([0, 10, 30, 70, 240]).map(async |(id, wait)| {
            sleep(secs(wait)).await;
            let took = drain_takes(&shared, id).await;
            assert!(took <= usual + secs(3), "{reason}: after {wait} s a drain took {took:?}, and alone {usual:?}");
        });
        let naming = time_until(&shared, |world| troubled.iter().all(|id| is_named(world, id)));
        futures::future::join(naming, futures::future::join_all(drains)).await.0
    })
}

#[test]
fn two_hundred_claims_in_trouble_hold_up_no_other_and_are_named_within_a_minute() {
    for protection in [Protection::Termination, Protection::Stop] {
        let took = beside_trouble(CHART_SHARE, Reason::TerminationProtection, |world, id| {
            world.machines.get_mut(id).unwrap().protection = Some(protection)
        });
        assert!(took <= mins(1), "{protection} protection: {took:?}");
    }
    let took = beside_trouble(CHART_SHARE, Reason::TerminateIneffective, |world, id| {
        world.machines.get_mut(id).unwrap().immortal = true
    });
    assert!(took <= mins(1), "no effect: {took:?}");
    let took = beside_trouble(CHART_SHARE, Reason::InstanceNotVisible, |world, id| {
        let (now, mut claim) = (world.now(), world.claim_of(id).unwrap().clone());
        world.machines.get_mut(id).unwrap().absent = now..Timestamp::MAX;
        claim.conditions.0.iter_mut().for_each(|condition| condition.since = now.plus(mins(10)).whole());
        world.put_claim(claim);
    });
    assert!(took <= mins(1), "not found: {took:?}");
    let took = beside_trouble(CHART_SHARE, Reason::Stalled, |world, id| {
        world.machines.get_mut(id).unwrap().zone_down_until = Timestamp::MAX;
        move_to_zone(world, id, 'b');
    });
    assert!(took <= mins(1), "a disrupted zone: {took:?}");
}

/// A block is named within a minute of when its cause can be known. Only a call of its own shows that an id is denied,
/// and a share of 0.2 allows 20 calls and then one a second. So the last of 200 can be known after three minutes.
#[test]
fn two_hundred_denied_claims_are_named_within_a_minute_of_what_the_bucket_allows() {
    for (share, limit) in [(None, mins(1)), (CHART_SHARE, mins(3) + mins(1))] {
        let deny = |world: &mut World, id: &InstanceId| world.machines.get_mut(id).unwrap().denied = true;
        let took = beside_trouble(share, Reason::Unauthorized, deny);
        assert!(took <= limit, "{share:?}: {took:?}");
    }
}

fn among_refused(seed: u64, afflict: fn(&mut Machine)) {
    in_virtual_time(seed, async {
        let shared = quiet_world();
        let [alone, well] = ["alone", "well"].map(|name| plain(&mut shared.lock(), name, true));
        let troubled: Vec<_> =
            (0..TROUBLED).map(|index| plain(&mut shared.lock(), &format!("ill-{index}"), true)).collect();
        replica::spawn(&shared, Plight::default());
        sleep(secs(10)).await;
        let usual = drain_takes(&shared, &alone).await;
        sleep(mins(1)).await;

        shared.lock().machines.get_mut(&well).unwrap().instance.nodepool = Some("other".into());
        // Odd seeds spread the 200 over four seconds, with the well one in the middle.
        let pause = Duration::from_millis(20) * (seed % 2) as u32;
        let delete_all = async |ids: &[InstanceId]| {
            for id in ids {
                afflict(shared.lock().machines.get_mut(id).unwrap());
                delete(&mut shared.lock(), id);
                sleep(pause).await;
            }
        };
        let (before, after) = troubled.split_at(TROUBLED / 2);
        delete_all(before).await;
        let (took, ()) = futures::future::join(drain_takes(&shared, &well), delete_all(after)).await;
        assert!(took <= usual + secs(3), "seed {seed}: it took {took:?}, and alone {usual:?}");
    });
}

#[test]
fn a_claim_whose_drain_ends_along_with_200_refused_ones_of_another_nodepool_is_on_time() {
    for seed in 0..4 {
        among_refused(seed, |machine| machine.protection = Some(Protection::Termination));
        among_refused(seed, |machine| machine.denied = true);
    }
}

/// The burst waits minutes for EC2's tokens, and is more than the replica has room for.
#[test]
fn a_burst_in_one_cluster_of_a_hub_does_not_starve_another() {
    in_virtual_time(0, async {
        let worlds = [quiet_world(), quiet_world()];
        for (index, shared) in worlds.iter().enumerate() {
            let world = &mut *shared.lock();
            (world.policy.entry, world.policy.concurrency) = (Some(format!("cluster-{index}").parse().unwrap()), 16);
            (world.policy.event_source, world.account) = (false, ["111111111111", "222222222222"][index]);
        }
        let [busy, quiet] = worlds.clone();
        busy.lock().share = Some(0.01);
        let burst: Vec<_> = (0..400).map(|index| plain(&mut busy.lock(), &format!("claim-{index}"), false)).collect();
        let [alone, beside] = ["alone", "beside"].map(|name| plain(&mut quiet.lock(), name, true));
        let queue = Arc::new(Memory::default());
        tokio::spawn(replica::run(Plight::default(), move |plight| {
            many::start(many::lines(&worlds, plight, false), None, Some(queue.clone()))
        }));
        sleep(secs(10)).await;
        let usual = drain_takes(&quiet, &alone).await;
        burst.iter().for_each(|id| delete(&mut busy.lock(), id));
        sleep(secs(5)).await;
        let took = drain_takes(&quiet, &beside).await;
        assert!(took <= usual + secs(3), "it took {took:?}, and alone {usual:?}");
        assert!(busy.lock().claims.len() > 200, "the burst was over too soon to prove anything");
    });
}

#[test]
fn one_denied_id_of_190_is_named_and_the_others_go_within_15_seconds() {
    for position in [0, 77, 189] {
        in_virtual_time(2, async {
            let shared = quiet_world();
            let ids: Vec<_> =
                (0..190).map(|index| plain(&mut shared.lock(), &format!("claim-{index}"), false)).collect();
            shared.lock().machines.get_mut(&ids[position]).unwrap().denied = true;
            replica::spawn(&shared, Plight::default());
            sleep(secs(10)).await;
            ids.iter().for_each(|id| delete(&mut shared.lock(), id));
            let settled = |world: &World| {
                world.machines.values().filter(|machine| machine.terminated_at.is_some()).count() == 189
                    && world.claim_of(&ids[position]).unwrap().conditions.block().is_some()
            };
            let took = time_until(&shared, settled).await;
            assert!(took <= secs(15), "{took:?}");
        });
    }
}

#[test]
fn a_leader_that_alone_loses_its_queue_or_its_watch_is_replaced_within_30_seconds() {
    for (seed, service) in (0..30).zip([Service::Queue, Service::Sending, Service::Watch].into_iter().cycle()) {
        in_virtual_time(seed, async {
            let shared = quiet_world();
            let id = plain(&mut shared.lock(), "claim", true);
            let lost_at = shared.lock().now().plus(secs(20));
            replica::spawn(&shared, Plight { lost: Some((service, lost_at..Timestamp::MAX)), ..Plight::default() });
            sleep(secs(5)).await;
            replica::spawn(&shared, Plight::default());
            sleep(secs(15)).await;
            let holder = |world: &World| world.fleet_lease.as_ref().unwrap().holder.clone();
            let first = holder(&shared.lock());
            let (took, _) =
                futures::future::join(time_until(&shared, |world| holder(world) != first), drain_takes(&shared, &id))
                    .await;
            assert!(took <= secs(30), "{service:?}: {took:?}");
            let second = holder(&shared.lock());
            sleep(mins(10)).await;
            assert_eq!(holder(&shared.lock()), second, "the Lease went back");
        });
    }
}

/// No resync finds a claim that has vanished, so only that send leads to its record.
#[test]
fn a_send_that_is_cut_short_with_the_lease_is_made_when_the_lease_comes_back() {
    in_virtual_time(0, async {
        let shared = quiet_world();
        let id = plain(&mut shared.lock(), "claim", false);
        let lost_at = shared.lock().now().plus(secs(10));
        let lost = Some((Service::Sending, lost_at..lost_at.plus(secs(10))));
        replica::spawn(&shared, Plight { lost, ..Plight::default() });
        sleep(secs(10)).await;
        shared.after(Duration::ZERO, |world, _| {
            let mut claim = world.delete_claim(world.claims["claim"].clone());
            claim.meta.finalizers.clear();
            world.put_claim(claim);
        });
        shared.after(secs(1), |world, _| {
            let version = Some(world.next_serial().to_string());
            let lease = world.fleet_lease.take().unwrap();
            world.fleet_lease = Some(Lease { holder: Some("one that dies".into()), version, ..lease });
        });
        shared.after(mins(1), move |world, _| world.set_state(&id, InstanceState::Terminated));
        time_until(&shared, |world| world.recorded.len() == 1).await;
    });
}

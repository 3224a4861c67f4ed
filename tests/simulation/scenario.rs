//! What a seed puts in the world, and what befalls it.

use super::{
    forcing,
    karpenter::karpenter,
    line::{Plight, Service},
    moving, replica, rolling, troubles,
    world::{Faults, Machine, Shared, Tenant, World, chance, up_to},
};
use jiff::Timestamp;
use nodeclaim_reaper::{
    fixtures,
    model::{
        Attachment, Claim, ConditionStatus, ConditionType, Conditions, FINALIZER, Instance, InstanceId, InstanceState,
        NODEPOOL, Node, Pod, Provider, TimeExt, mins, secs,
    },
    policy::Mode,
};
use std::time::Duration;

pub fn stage(shared: &Shared) {
    let world = &mut *shared.lock();
    choose_mode(world);
    world.idyll = world.policy.mode == Mode::Assist && chance(0.15);
    choose_faults(world);
    populate(world, shared);
    for plight in plights(world) {
        replica::spawn(shared, plight);
    }
}

pub fn choose_mode(world: &mut World) {
    world.policy.mode = match fastrand::u8(0..20) {
        0 => Mode::Observe,
        1..8 => Mode::Assist,
        _ => Mode::Own,
    };
    world.policy.event_source = chance(0.8);
    world.policy.terminate_orphans = chance(0.3);
    world.policy.max_orphans = Some(100);
    world.policy.interruptions.cluster = toml::from_str("rebalance = 'delete'").unwrap();
}

pub fn choose_faults(world: &mut World) {
    world.punctual = world.idyll || chance(0.15);
    world.lossless = world.idyll || chance(0.35);
    world.zones_fail_filters = chance(0.5);
    world.may_watch = chance(0.85);
    if !world.punctual {
        world.faults = faults(world.lossless);
        // At the smallest share a describe waits 5 s for its token, and a terminate 20 s.
        world.share = chance(0.15).then_some(0.01);
    }
}

pub fn populate(world: &mut World, shared: &Shared) {
    let (mode, idyll, punctual, lossless, share) =
        (world.policy.mode, world.idyll, world.punctual, world.lossless, world.share);
    world.note(format_args!("mode {mode}, idyll {idyll}, punctual {punctual}, lossless {lossless}, share {share:?}"));

    if mode == Mode::Assist || chance(0.15) {
        let spell = |likelihood: f64| {
            let start = world.now().plus(up_to(60));
            let end = if chance(0.3) && mode == Mode::Assist { Timestamp::MAX } else { start.plus(up_to(400)) };
            if !idyll && chance(likelihood) { start..end } else { start..start }
        };
        let (down, wedged) = (spell(0.4), spell(0.2));
        (world.has_karpenter, world.karpenter_stays_up) = (true, down.is_empty());
        tokio::spawn(karpenter(shared.clone(), down, wedged));
    }
    let forces = !idyll && chance(0.2);
    if forces {
        forcing::turn_on(world);
    }
    world.policy.notify_after = secs(fastrand::u64(..120));
    // Nothing ever happens to this one, so it must come through untouched.
    launch(world, "bystander", mins(60), true);
    let (moves, mut with_the_app) = (!idyll && chance(0.2), vec![]);
    for index in 0..fastrand::usize(1..=3) {
        let id = launch(world, &format!("claim-{index}"), if chance(0.2) { up_to(60) } else { mins(60) }, chance(0.7));
        if !idyll && chance(0.3) {
            attach_volume(world, &id);
        }
        if moves && chance(0.85) {
            with_the_app.push(id.clone());
        } else if forces && chance(0.7) {
            forcing::pin(world, shared, &id);
        } else if !idyll {
            troubles::afflict(world, shared, &id);
        }
        shared.after(up_to(60), move |world, shared| troubles::befall(world, shared, &id));
    }
    if !idyll && chance(0.2) {
        with_the_app.extend(rolling::turn_on(world, shared, moves));
    }
    if moves {
        moving::deploy(world, shared, &with_the_app);
    }
    if !idyll {
        troubles::mischief(world, shared);
    }
}

/// One for each replica.
pub fn plights(world: &mut World) -> Vec<Plight> {
    let count = if chance(0.3) { 3 } else { 2 };
    (0..count).map(|index| if world.lossless { Plight::default() } else { plight(world, index == 0) }).collect()
}

/// Each seed leaves some kinds out, so that the others are not drowned.
fn faults(lossless: bool) -> Faults {
    let rate = |most: f64| if chance(0.6) { fastrand::f64() * most } else { 0.0 };
    let loss = |most: f64| if lossless { 0.0 } else { rate(most) };
    Faults {
        slow: rate(0.1),
        refused: rate(0.2),
        reply_lost: rate(0.15),
        crash: loss(0.02),
        conflict: rate(0.3),
        stale_cache: rate(0.3),
        stale_read: rate(0.8),
        terminate_lost: rate(0.6),
        message_lost: loss(0.3),
        message_repeated: rate(0.15),
        message_late: rate(0.2),
        relist: loss(0.1),
    }
}

/// Only the first replica, which is the first leader, may lose a dependency, so that another is always whole.
fn plight(world: &mut World, is_first: bool) -> Plight {
    let (now, mut plight) = (world.now(), Plight::default());
    if is_first && chance(0.4) {
        // A replica that cannot reach EC2 or the API server still takes messages, and each costs its claim a retry.
        let all = [Service::Queue, Service::Watch, Service::Sending, Service::Ec2, Service::Api];
        let service = *fastrand::choice(if world.punctual { &all[..2] } else { &all }).unwrap();
        let start = now.plus(up_to(60));
        plight.lost = Some((service, start..if chance(0.3) { Timestamp::MAX } else { start.plus(up_to(120)) }));
    }
    if !world.punctual && chance(0.2) {
        let start = now.plus(up_to(80));
        plight.frozen = start..start.plus(up_to(40));
    }
    plight.stops_after = (!world.punctual && chance(0.15)).then(|| up_to(90));
    world.note(format_args!("a replica has {plight:?}"));
    plight
}

/// A claim, its instance and perhaps a Node with pods, all under one name.
pub fn launch(world: &mut World, name: &str, age: Duration, with_node: bool) -> InstanceId {
    let id: InstanceId = format!("i-{:08x}", world.first_instance + world.machines.len()).parse().unwrap();
    let launched = world.now().minus(age).whole();
    let mut instance = Instance::untagged(id.clone(), InstanceState::Running, "m5.large", Some(launched));
    instance.tag(&format!("kubernetes.io/cluster/{}", world.policy.cluster), "owned");
    instance.tag(NODEPOOL, "default");
    if with_node {
        instance.tag("karpenter.sh/nodeclaim", name);
    }
    let (absent, zone_down_until) = (launched..launched, launched);
    let machine = Machine {
        instance,
        before: None,
        absent,
        zone_down_until,
        aged_out: false,
        shifted_until: None,
        protection: None,
        denied: false,
        immortal: false,
        in_mid_launch: false,
        untagged_at: None,
        adopted_at: None,
        must_end: false,
        untroubled: true,
        terminated_at: None,
        doomed: false,
        cause_given: false,
        stuck: None,
    };
    world.machines.insert(id.clone(), machine);
    world.note(format_args!("{name} is launched as {id}, {age:?} ago"));

    let provider = Provider::parse(&format!("aws:///{}a/{id}", world.policy.region));
    let mut conditions = Conditions::default();
    conditions.put(ConditionType::Launched, ConditionStatus::True, "Launched", "", launched);
    conditions.0.push(conditions.0[0].clone());
    conditions.0[1].kind = "Ready".into();
    let finalizers: &[&str] =
        if !world.idyll && chance(0.15) { &["example.com/other", FINALIZER] } else { &[FINALIZER] };
    let claim = Claim {
        meta: world.meta(name, finalizers, age),
        nodepool: Some("default".into()),
        provider: provider.clone(),
        node_name: with_node.then(|| name.into()),
        grace_period: chance(0.2).then(|| secs(fastrand::u64(5..90))),
        conditions: conditions.restamped(1),
        ..fixtures::claim()
    };
    world.put_claim(claim);
    if with_node {
        register(world, &id, name, age, provider);
    }
    id
}

/// A Node with pods.
pub fn register(world: &mut World, id: &InstanceId, name: &str, age: Duration, provider: Provider) {
    let meta = world.meta(name, if chance(0.9) { &[FINALIZER] } else { &[] }, age);
    world.put_node(Node { meta, provider, ..fixtures::node() });
    for index in 0..fastrand::usize(0..3) {
        let (name, node) = (format!("{name}-pod-{index}"), name.into());
        let pod = Pod {
            uid: world.meta("", &[], age).uid,
            daemon: chance(0.3),
            grace: secs(10),
            started: world.start,
            ..fixtures::pod(&name)
        };
        world.tenants.push(Tenant { pod, node, instance: id.clone(), pinned_until: Timestamp::MIN });
    }
}

/// It detaches once a pod has stopped, or once the Node is out of service.
fn attach_volume(world: &mut World, id: &InstanceId) {
    let Some(node) = world.tenants.iter().find(|tenant| tenant.instance == *id).map(|tenant| tenant.node.clone())
    else {
        return;
    };
    let attachment =
        Attachment { meta: world.meta(&node, &[], secs(0)), node: node.clone(), volume: Some("data".into()) };
    world.attachments.insert(node, attachment);
}

/// Puts the claim and its Nodes in another zone of the region.
pub fn move_to_zone(world: &mut World, id: &InstanceId, letter: char) {
    let provider = Provider::parse(&format!("aws:///{}{letter}/{id}", world.policy.region));
    let claim = Claim { provider: provider.clone(), ..world.claim_of(id).unwrap().clone() };
    world.put_claim(claim);
    for node in world.nodes_of(id) {
        world.put_node(Node { provider: provider.clone(), ..node });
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
    replica::spawn(shared, Plight::default());
}

//! `move_pods`: Deployments under budgets that never open, their controllers, and the promise that a move costs no downtime.

use super::{
    api::refusal,
    world::{Shared, Tenant, World, chance, up_to},
};
use jiff::Timestamp;
use nodeclaim_reaper::{
    fixtures,
    model::{
        Budget, BudgetStatus, Claim, Class, Code, Coverage, Deployment, Fault, InstanceId, Limit, MOVING, Pod, Reason,
        Replica, Scaler, Strategy, TEMPLATE_HASH, TimeExt, Uid, Workload, WorkloadSpec, secs,
    },
};
use serde_json::Value;
use std::{collections::BTreeMap, time::Duration};
use tokio::time::sleep;

const NAME: &str = "shop";
const HASH: &str = "5d8f";

/// A Deployment whose budget asks for all its replicas.
pub struct App {
    replicas: i64,
    min_ready: Duration,
    /// Whether a new pod ever becomes Ready.
    starts: bool,
    exists: bool,
    /// The pods on Nodes that stay, each with when it is Ready.
    elsewhere: Vec<(Pod, Timestamp)>,
    /// As its controller last wrote it.
    budget: Budget,
}

/// Gives each of those instances one or two of its pods.
pub fn deploy(world: &mut World, shared: &Shared, instances: &[InstanceId]) {
    (world.policy.moving.cluster.is_on, world.policy.moving.cluster.timeout) = (true, secs(fastrand::u64(60..200)));
    let (starts, is_deleted) = (chance(0.75), chance(0.15));
    let mut replicas = 0;
    for id in instances {
        let Some(node) = world.nodes_of(id).pop().map(|node| node.meta.name) else { continue };
        for _ in 0..if chance(0.25) { 2 } else { 1 } {
            let pod = new_pod(world);
            world.tenants.push(Tenant { pod, node: node.clone(), instance: id.clone(), pinned_until: Timestamp::MIN });
            replicas += 1;
        }
        let machine = world.machines.get_mut(id).unwrap();
        machine.untroubled = false;
        if !starts && !is_deleted {
            machine.stuck = Some(Reason::PodDisruptionBudget);
            world.put_claim(Claim { grace_period: None, ..world.claim_of(id).unwrap().clone() });
        }
    }
    let min_ready = secs(if world.has_karpenter || chance(0.6) { 0 } else { 8 });
    let budget = Budget { limit: Limit::MinAvailable(replicas), ..fixtures::budget(NAME) };
    world.app = Some(App { replicas, min_ready, starts, exists: true, elsewhere: vec![], budget });
    world.note(format_args!("{NAME} has {replicas} replicas, starts {starts}, is deleted {is_deleted}, {min_ready:?}"));
    update_budget(world);
    if is_deleted {
        shared.after(up_to(100), |world, _| world.app.as_mut().unwrap().exists = false);
    }
    tokio::spawn(run_controllers(shared.clone()));
}

fn new_pod(world: &mut World) -> Pod {
    let serial = world.next_serial();
    Pod {
        labels: labels(&[("app", NAME), (TEMPLATE_HASH, HASH)]),
        workload: Some(Workload { kind: "Deployment".into(), name: NAME.into() }),
        grace: secs(10),
        ..fixtures::pod(&format!("{NAME}-{serial}"))
    }
}

fn labels(pairs: &[(&str, &str)]) -> BTreeMap<String, String> {
    pairs.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect()
}

fn is_of_the_app(pod: &Pod) -> bool {
    pod.labels["app"] == NAME
}

fn is_attached(pod: &Pod) -> bool {
    pod.labels.contains_key(TEMPLATE_HASH)
}

/// Those that are not stopping, each with when it is Ready.
fn pods(world: &World) -> Vec<(Pod, Timestamp)> {
    let here = world.tenants.iter().map(|tenant| (tenant.pod.clone(), tenant.pod.started));
    let all = here.chain(world.app.iter().flat_map(|app| app.elsewhere.clone()));
    all.filter(|(pod, _)| is_of_the_app(pod) && pod.deleted.is_none()).collect()
}

async fn run_controllers(shared: Shared) {
    loop {
        sleep(up_to(3)).await;
        let world = &mut *shared.lock();
        keep_replicas(world, &shared);
        update_budget(world);
        world.pods_changed.notify_waiters();
        if !world.tenants.iter().any(|tenant| is_of_the_app(&tenant.pod)) {
            return;
        }
    }
}

/// The ReplicaSet removes first the pods that have been Ready for the shortest time, or are not yet.
fn keep_replicas(world: &mut World, shared: &Shared) {
    for tenant in world.tenants.iter_mut().filter(|tenant| is_of_the_app(&tenant.pod)) {
        let workload = Workload { kind: "Deployment".into(), name: NAME.into() };
        tenant.pod.workload = is_attached(&tenant.pod).then_some(workload);
    }
    let mut own = pods(world);
    own.retain(|(pod, _)| is_attached(pod));
    own.sort_by_key(|(_, ready_at)| *ready_at);
    let app = world.app.as_ref().unwrap();
    let (wanted, starts) = (if app.exists { app.replicas as usize } else { 0 }, app.starts);
    for (pod, _) in own.iter().skip(wanted) {
        world.app.as_mut().unwrap().elsewhere.retain(|(other, _)| other.uid != pod.uid);
        world.stop_pod(shared, &pod.uid, pod.grace);
    }
    for _ in own.len()..wanted {
        let new = (new_pod(world), if starts { world.now().plus(up_to(15)).whole() } else { Timestamp::MAX });
        world.app.as_mut().unwrap().elsewhere.push(new);
    }
}

fn update_budget(world: &mut World) {
    let healthy = pods(world).iter().filter(|(_, ready_at)| *ready_at <= world.now()).count();
    write_budget(world, healthy as i64);
}

fn write_budget(world: &mut World, healthy: i64) {
    let (version, app) = (world.next_serial().to_string(), world.app.as_mut().unwrap());
    let (desired, allowed) = (app.replicas, (healthy - app.replicas).max(0));
    let status = BudgetStatus { is_current: true, sync_failed: false, allowed, healthy, desired, expected: desired };
    if status != app.budget.status {
        app.budget = Budget { status, version, ..app.budget.clone() };
    }
}

pub fn budget(world: &World) -> Option<Budget> {
    world.app.as_ref().map(|app| app.budget.clone())
}

pub fn add_pods_elsewhere(world: &World, budget: &Budget, coverage: &mut Coverage) {
    let elsewhere = world.app.iter().flat_map(|app| &app.elsewhere);
    elsewhere.filter(|(pod, _)| budget.covers(pod)).for_each(|(pod, _)| coverage.add(pod));
}

pub fn deployment(world: &World) -> Option<Deployment> {
    let app = world.app.as_ref().filter(|app| app.exists)?;
    let replica = |(pod, ready_at): (Pod, Timestamp)| Replica {
        name: pod.name,
        uid: pod.uid,
        hash: HASH.into(),
        ready_since: (ready_at <= world.now()).then_some(ready_at),
        trouble: None,
    };
    Some(Deployment {
        uid: NAME.parse().unwrap(),
        replicas: app.replicas,
        selector: app.budget.selector.clone(),
        template_labels: labels(&[("app", NAME)]),
        strategy: Strategy::RollingWithSurge,
        is_paused: false,
        is_rolling_out: false,
        is_going: false,
        min_ready: app.min_ready,
        names_a_node: false,
        volume_claims: vec![],
        single_node_volume: None,
        replica_failure: None,
        has_the_replica_set: true,
        pods: pods(world).into_iter().filter(|(pod, _)| is_attached(pod)).map(replica).collect(),
    })
}

pub fn replica_set(world: &World) -> Option<WorkloadSpec> {
    Some(WorkloadSpec {
        replicas: world.app.as_ref().filter(|app| app.exists)?.replicas,
        template_labels: labels(&[("app", NAME), (TEMPLATE_HASH, HASH)]),
        template_is_do_not_disrupt: false,
        rolls_out: false,
        manager: Some(Workload { kind: "Deployment".into(), name: NAME.into() }),
        scaler: Scaler::Unknown,
    })
}

/// What the Eviction API answers. One that is accepted uses the budget up at once.
pub fn ask_budget(world: &mut World, pod: &Pod, is_dry_run: bool) -> Result<(), Fault> {
    if !is_of_the_app(pod) || pod.deleted.is_some() {
        return Ok(());
    }
    let status = world.app.as_ref().unwrap().budget.status;
    if status.allowed == 0 {
        return Err(Fault::new(Class::Blocked(Reason::PodDisruptionBudget), Code::Refused, NAME));
    }
    if !is_dry_run {
        write_budget(world, status.healthy - 1);
    }
    Ok(())
}

/// Promise 10, at our own eviction of a detached pod.
pub fn evicted(world: &mut World, pod: &Pod) {
    let is_moving =
        world.nodes.values().flat_map(|node| node.moves()).any(|one| one.is_open() && one.has_detached(pod));
    let Some(app) = world.app.as_ref().filter(|app| app.exists && is_moving && pod.deleted.is_none()) else { return };
    let is_available = |ready_at: &Timestamp| ready_at.plus(app.min_ready) <= world.now();
    let left = pods(world).iter().filter(|(other, ready_at)| other.uid != pod.uid && is_available(ready_at)).count();
    let enough = left as i64 >= app.replicas;
    world.require(enough, format_args!("promise 10: {pod} was evicted before its replacement was available"));
}

pub fn deleted_without_a_deadline(world: &mut World, pod: &Pod) {
    let is_stray = !is_attached(pod) && world.app.as_ref().is_some_and(|app| !app.exists);
    world.require(is_stray, format_args!("promise 10: {pod} was deleted, and its Deployment has not been"));
}

pub fn patch(world: &mut World, uid: &Uid, body: &Value) -> Result<Pod, Fault> {
    let (version, conflicts) = (world.next_serial().to_string(), chance(world.faults.conflict));
    let tenant = world.tenants.iter_mut().find(|tenant| tenant.pod.uid == *uid).ok_or(refusal(Code::NotFound))?;
    if body["metadata"]["resourceVersion"] != tenant.pod.version || conflicts {
        return Err(refusal(Code::Conflict));
    }
    for (key, value) in body["metadata"]["labels"].as_object().unwrap() {
        match value.as_str() {
            Some(value) => tenant.pod.labels.insert(key.clone(), value.into()),
            None => tenant.pod.labels.remove(key),
        };
    }
    tenant.pod.version = version;
    let pod = Pod { node: tenant.node.clone(), ..tenant.pod.clone() };
    check_patch(world, &pod);
    Ok(pod)
}

fn check_patch(world: &mut World, pod: &Pod) {
    let is_a_swap = [MOVING, TEMPLATE_HASH].iter().any(|key| pod.labels == labels(&[("app", NAME), (key, HASH)]));
    world.require(is_a_swap, format_args!("promise 7: a patch left {pod} with the labels {:?}", pod.labels));
    if is_attached(pod) {
        return;
    }
    let node = &world.nodes[&pod.node];
    // A patch that was on its way when the roll was undone is undone too.
    let is_closed = node.is_tainted() || node.roll().is_some();
    let (is_tainted, is_listed) = (is_closed, node.moves().iter().any(|one| one.has_detached(pod)));
    world.require(is_tainted, format_args!("promise 10: {pod} was detached on a Node that takes new pods"));
    world.require(is_listed, format_args!("promise 5: {pod} was detached before its Node listed the move"));
    let open = world.nodes.values().flat_map(|node| node.moves()).filter(|one| one.is_open());
    let (all, now) = (pods(world), world.now());
    let at_once = open.filter(|one| now < one.until && all.iter().any(|(pod, _)| one.has_detached(pod))).count();
    world.require(at_once <= 1, format_args!("promise 10: {at_once} pods of one Deployment are being moved"));
}

pub fn converged(world: &World) -> Result<(), String> {
    let is_running = |tenant: &&Tenant| world.machines[&tenant.instance].instance.state.is_alive();
    match world.tenants.iter().filter(is_running).find(|tenant| tenant.pod.labels.contains_key(MOVING)) {
        Some(tenant) => Err(format!("promise 5: {} is left detached", tenant.pod)),
        None => Ok(()),
    }
}

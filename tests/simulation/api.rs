//! The API server: it applies the writer's real patches, with their preconditions.

use super::{
    checks, forcing,
    line::{Line, Service},
    moving, rolling,
    watches::pod_changes,
    world::{Party, Shared, World, chance},
};
use async_trait::async_trait;
use nodeclaim_reaper::{
    cluster::{
        Api, Changes, PodList, Write, Written,
        lease::{Lease, LeaseStore},
    },
    model::{
        Autoscaler, Budget, Claim, Class, Code, Condition, Conditions, Coverage, DENIED, Deployment, Fault,
        LB_EXCLUSION, Meta, Node, NodePool, Pod, Reason, Renewal, Restraints, Say, Shift, Uid, Workload, WorkloadSpec,
        secs,
    },
    policy::Mode,
};
use serde::Deserialize;
use serde_json::Value;
use tokio::time::Instant;

const REMEMBERED_LISTS: usize = 32;

#[async_trait]
impl Api for Line {
    async fn claim(&self, name: &str) -> Result<Option<Claim>, Fault> {
        self.call(Service::Api, |world| Ok(world.claims.get(name).cloned())).await
    }

    async fn claims(&self) -> Result<Vec<Claim>, Fault> {
        let (claims, listing) =
            self.call(Service::Api, |world| Ok((world.claims.values().cloned().collect(), world.listing))).await?;
        tokio::time::sleep(listing).await;
        Ok(claims)
    }

    async fn node(&self, name: &str) -> Result<Option<Node>, Fault> {
        self.call(Service::Api, |world| Ok(world.nodes.get(name).cloned())).await
    }

    async fn pods(&self, node: &str) -> Result<PodList, Fault> {
        self.call(Service::Api, |world| {
            let pods = world.pods_on(node);
            let version = world.next_serial().to_string();
            world.listed.insert(version.clone(), pods.clone());
            if world.listed.len() > REMEMBERED_LISTS {
                world.listed.retain(|listed, _| *listed == version);
            }
            Ok(PodList { pods, version })
        })
        .await
    }

    async fn all_pods(&self, take: &mut (dyn FnMut(Pod) + Send)) -> Result<(), Fault> {
        let list = |world: &mut World| Ok(world.nodes.keys().flat_map(|node| world.pods_on(node)).collect::<Vec<_>>());
        self.call(Service::Api, list).await.map(|pods| pods.into_iter().for_each(take))
    }

    async fn all_budgets(&self) -> Result<Vec<Budget>, Fault> {
        self.budgets("default").await
    }

    async fn nodepools(&self) -> Result<Vec<NodePool>, Fault> {
        self.call(Service::Api, |_| Ok(vec![rolling::nodepool()])).await
    }

    async fn lacks_of_room(&self) -> Result<Vec<(Uid, jiff::Timestamp, String)>, Fault> {
        self.call(Service::Api, |_| Ok(vec![])).await
    }

    async fn watch_pods(&self, node: &str, version: &str) -> Result<Changes<Pod>, Fault> {
        let listed = self.call(Service::Api, |world| match world.listed.remove(version) {
            _ if !world.may_watch => Err(Fault::new(DENIED.0, DENIED.1, "cannot watch")),
            Some(listed) => Ok(listed),
            None => Err(Fault::unavailable("that version is too old")),
        });
        Ok(pod_changes(self.clone(), node.into(), listed.await?))
    }

    async fn budgets(&self, _: &str) -> Result<Vec<Budget>, Fault> {
        self.call(Service::Api, |world| Ok(world.budgets())).await
    }

    async fn covered_by(&self, budget: &Budget) -> Result<Coverage, Fault> {
        self.call(Service::Api, |world| {
            let mut coverage = Coverage::default();
            world
                .tenants
                .iter()
                .filter(|tenant| budget.covers(&tenant.pod))
                .for_each(|tenant| coverage.add(&tenant.pod));
            moving::add_pods_elsewhere(world, budget, &mut coverage);
            Ok(coverage)
        })
        .await
    }

    async fn workload(&self, _: &str, workload: &Workload) -> Result<Option<WorkloadSpec>, Fault> {
        self.call(Service::Api, |world| Ok(moving::replica_set(world).filter(|_| workload.kind == "ReplicaSet"))).await
    }

    async fn deployment(&self, _: &str, _: &str) -> Result<Option<Deployment>, Fault> {
        self.call(Service::Api, |world| Ok(moving::deployment(world))).await
    }

    async fn restraints(&self) -> Result<Restraints, Fault> {
        self.call(Service::Api, |_| Ok(Restraints::default())).await
    }

    async fn autoscalers(&self, _: &str) -> Result<Vec<Autoscaler>, Fault> {
        self.call(Service::Api, |_| Ok(vec![])).await
    }

    async fn namespace_label(&self, _: &str, _: &str) -> Result<Option<String>, Fault> {
        self.call(Service::Api, |_| Ok(None)).await
    }

    async fn namespace_say(&self, _: &str) -> Result<Say, Fault> {
        self.call(Service::Api, |_| Ok(Say::default())).await
    }

    async fn volume(&self, _: &str, _: &str) -> Result<Option<String>, Fault> {
        self.call(Service::Api, |_| Ok(None)).await
    }

    async fn freshest_lease(&self, _: &str) -> Result<Option<Renewal>, Fault> {
        self.call_at_once(|world| Ok(world.lease)).await
    }

    async fn zonal_shifts(&self) -> Result<Vec<(String, Shift)>, Fault> {
        self.call(Service::Api, |world| {
            let now = world.now();
            let shift = |until: jiff::Timestamp| Shift {
                at: if now < until { world.start } else { until },
                active: now < until,
            };
            let shifts = world.machines.values().filter_map(|machine| machine.shifted_until).max().map(shift);
            Ok(shifts.map(|shift| (format!("{}c", world.policy.region), shift)).into_iter().collect())
        })
        .await
    }

    async fn event_messages(&self, _: &str) -> Result<Vec<String>, Fault> {
        self.call(Service::Api, |_| Ok(vec![])).await
    }

    async fn write(&self, write: Write<'_>, body: Value, send_by: Option<Instant>) -> Result<Written, Fault> {
        if send_by.is_some_and(|send_by| Instant::now() > send_by) {
            return Err(Fault::stale());
        }
        self.call(Service::Api, |world| {
            world.require(!self.is_mistaken, format_args!("another cluster's entry wrote: {write:?} {body}"));
            world.require(world.policy.mode != Mode::Observe, format_args!("observe wrote: {write:?} {body}"));
            world.require(!world.idyll, format_args!("assist wrote beside a healthy Karpenter: {write:?} {body}"));
            let result = apply(world, &self.world, write, &body);
            let code = result.as_ref().err().map(|fault| fault.code);
            match write {
                Write::Evict(pod) | Write::DeletePod(pod) => {
                    world.note(format_args!("remove {pod} {body} -> {code:?}"))
                }
                Write::PatchPod(pod) => world.note(format_args!("patch {pod} {body} -> {code:?}")),
                Write::TryEvict(pod) => world.note(format_args!("try to evict {pod} -> {code:?}")),
                _ => world.note(format_args!("{write:?} {body} -> {code:?}")),
            }
            result
        })
        .await
    }
}

#[async_trait]
impl LeaseStore for Line {
    async fn read(&self) -> Result<Option<Lease>, Fault> {
        self.call_at_once(|world| Ok(world.fleet_lease.clone())).await
    }

    async fn write(&self, lease: Lease) -> Result<Lease, Fault> {
        self.call_at_once(|world| {
            world.require(!self.is_mistaken, format_args!("another cluster's entry wrote the Lease"));
            let old = world.fleet_lease.as_ref();
            if old.and_then(|old| old.version.as_ref()) != lease.version.as_ref() {
                return Err(refusal(Code::Conflict));
            }
            if old.is_none_or(|old| old.holder != lease.holder) {
                world.note(format_args!("the Lease goes to {:?}", lease.holder));
            }
            let written = Lease { version: Some(world.next_serial().to_string()), ..lease };
            Ok(world.fleet_lease.insert(written).clone())
        })
        .await
    }
}

fn condition(json: &Value) -> Condition {
    let text = |key: &str| json[key].as_str().map(Box::<str>::from);
    Condition {
        kind: text("type").unwrap(),
        status: Deserialize::deserialize(&json["status"]).unwrap(),
        reason: text("reason"),
        message: text("message"),
        since: text("lastTransitionTime").unwrap().parse().unwrap(),
        since_text: None,
        observed_generation: json["observedGeneration"].as_i64(),
    }
}

pub fn refusal(code: Code) -> Fault {
    Fault::new(Class::Retryable, code, "refused by the API server")
}

/// Checks the preconditions, and applies the metadata of a merge patch.
fn admit(world: &mut World, meta: &mut Meta, body: &Value) -> Result<(), Fault> {
    let version = body["metadata"]["resourceVersion"].as_str().or(body["preconditions"]["resourceVersion"].as_str());
    world.require(version.is_some(), format_args!("promise 7: a write to {} has no resourceVersion", meta.name));
    if version != Some(&meta.version) || chance(world.faults.conflict) {
        return Err(refusal(Code::Conflict));
    }
    for (key, value) in body["metadata"]["annotations"].as_object().into_iter().flatten() {
        meta.annotate(&vec![(key.parse().unwrap(), value.as_str().map(Into::into))]);
    }
    if let Ok(finalizers) = Vec::deserialize(&body["metadata"]["finalizers"]) {
        meta.finalizers = finalizers;
    }
    Ok(())
}

fn apply(world: &mut World, shared: &Shared, write: Write, body: &Value) -> Result<Written, Fault> {
    match write {
        Write::PatchClaim(name) | Write::PatchClaimStatus(name) | Write::DeleteClaim(name) => {
            let old = world.claims.get(name).cloned().ok_or(refusal(Code::NotFound))?;
            let mut new = old.clone();
            admit(world, &mut new.meta, body)?;
            if let Write::DeleteClaim(_) = write {
                checks::claim_deleted(world, &new);
                return Ok(Written::Claim(world.delete_claim(new)));
            }
            if let Write::PatchClaimStatus(_) = write {
                new.conditions =
                    Conditions(body["status"]["conditions"].as_array().unwrap().iter().map(condition).collect());
                checks::status_written(world, &old, &new);
                checks::no_fight(world, &old, &new, Party::Reaper);
            }
            checks::claim_patched(world, &old, &new);
            forcing::check(world, &old, &new);
            rolling::claim_patched(world, &old, &new);
            Ok(Written::Claim(world.put_claim(new)))
        }
        Write::PatchNode(name) | Write::DeleteNode(name) => {
            let old = world.nodes.get(name).cloned().ok_or(refusal(Code::NotFound))?;
            let mut new = old.clone();
            admit(world, &mut new.meta, body)?;
            new.taints = Vec::deserialize(&body["spec"]["taints"]).unwrap_or(new.taints);
            new.excluded_from_load_balancers |= body["metadata"]["labels"][LB_EXCLUSION] == "karpenter";
            new.unschedulable = body["spec"]["unschedulable"].as_bool().unwrap_or(new.unschedulable);
            rolling::node_patched(world, &old, &new);
            checks::node_written(world, &old, &new, matches!(write, Write::DeleteNode(_)));
            Ok(Written::Node(if let Write::DeleteNode(_) = write {
                world.delete_node(new)
            } else {
                world.put_node(new)
            }))
        }
        Write::PatchPod(pod) => moving::patch(world, &pod.uid, body).map(Written::Pod),
        Write::Evict(pod) | Write::TryEvict(pod) | Write::DeletePod(pod) => {
            let uid = body.get("deleteOptions").unwrap_or(body)["preconditions"]["uid"].as_str();
            let tenant =
                world.tenants.iter().find(|tenant| tenant.pod.name == pod.name).ok_or(refusal(Code::NotFound))?;
            if uid.is_some_and(|uid| uid != tenant.pod.uid.as_str()) {
                return Err(refusal(Code::Conflict));
            }
            let (pod, instance, pinned) =
                (tenant.pod.clone(), tenant.instance.clone(), tenant.pinned_until > world.now());
            let grace = body["gracePeriodSeconds"].as_u64().map(secs);
            let is_dry_run = matches!(write, Write::TryEvict(_));
            if grace == Some(secs(0)) {
                checks::dead_pod_removed(world, &pod, &instance);
                world.remove_dead_pod(shared, &pod);
                return Ok(Written::Nothing);
            }
            if !is_dry_run {
                checks::pod_removed(world, &pod, &instance, grace);
            }
            if pinned && grace.is_none() {
                return Err(Fault::new(Class::Blocked(Reason::PodDisruptionBudget), Code::Refused, &pod.name));
            }
            match (write, grace) {
                (Write::DeletePod(_), Some(_)) => {}
                (Write::DeletePod(_), None) => moving::deleted_without_a_deadline(world, &pod),
                _ => moving::ask_budget(world, &pod, is_dry_run)?,
            }
            if let Write::Evict(_) = write {
                moving::evicted(world, &pod);
            }
            if !is_dry_run {
                world.stop_pod(shared, &pod.uid, grace.unwrap_or(pod.grace));
            }
            Ok(Written::Nothing)
        }
        Write::DeleteNodePool(_) | Write::PatchNodeClass(_) | Write::DeleteNodeClass(_) => {
            unreachable!("only a teardown makes {write:?}")
        }
        Write::CreateEvent(_) => {
            if body["reason"] == "WillBeForced" {
                let (pod, now) = (body["involvedObject"]["uid"].as_str().unwrap().parse().unwrap(), world.now());
                world.warned.entry(pod).or_insert(now);
            }
            Ok(Written::Nothing)
        }
    }
}

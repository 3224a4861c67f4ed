//! Carries out a decision's actions, and notes in the facts what each answered.

use super::{
    dry_run::pretend,
    log::{Effect, log},
    moves,
};
use crate::{
    aws::{Guard, Target},
    cluster::{Changed, Writer},
    fleet::cluster::Cluster,
    model::{
        Annotation, Claim, Class, Code, Eviction, Fault, Hint, InstanceId, InstanceState, MOVING, Node, Pod, Record,
        Relabel, TimeExt, Uid, secs,
    },
    policy::{Action, Allowance, Attempt, Facts, KubeEvent, Mode},
};
use async_trait::async_trait;
use jiff::Timestamp;
use std::{sync::Arc, time::Duration};
use tokio::time::Instant;
use tracing::{info, warn};

/// Pods that a hanging webhook has kept waiting this long are left for the next pass, so that the block is named.
const EVICT_WITHIN: Duration = secs(15);

impl Cluster {
    pub(super) async fn act(&self, actions: &[Action], facts: &mut Facts) -> Result<(), Fault> {
        let is_observing = self.policy.mode == Mode::Observe;
        let send_by = self.send_by(actions, facts).filter(|_| !is_observing);
        if send_by.is_some_and(|send_by| send_by <= Instant::now()) {
            return Err(Fault::stale());
        }
        for action in actions {
            let effect = if is_observing && !is_true_in_any_mode(action, facts) {
                pretend(action, facts, self.clock.now());
                Effect::DryRun
            } else {
                self.perform(action, facts, send_by).await?
            };
            if effect == Effect::None {
                continue;
            }
            let dry_run = (effect == Effect::DryRun).to_string();
            self.telemetry.metrics.actions.with_label_values(&[action.into(), dry_run.as_str()]).inc();
            log(action, effect);
            // A terminate will follow soon, and should not have to wait for its proof.
            if effect == Effect::Real
                && matches!(action, Action::Cordon(..) | Action::Evict(_) | Action::DeletePods(..))
            {
                self.cache.want_proofs();
            }
        }
        Ok(())
    }

    fn send_by(&self, actions: &[Action], facts: &Facts) -> Option<Instant> {
        facts.send_by(actions).map(|time| self.clock.instant_of(time))
    }

    async fn perform(&self, action: &Action, facts: &mut Facts, send_by: Option<Instant>) -> Result<Effect, Fault> {
        let (metrics, writer) = (&self.telemetry.metrics, self.writer(send_by));
        let now = writer.now;
        match action {
            Action::Annotate(annotations) | Action::Force(annotations) | Action::BeginRoll(annotations) => {
                change_claim(facts, async |claim| writer.annotate(&claim, annotations).await).await
            }
            Action::SetConditions(conditions) => {
                change_claim(facts, async |claim| writer.set_conditions(&claim, conditions).await).await
            }
            Action::DeleteClaim(_) => change_claim(facts, async |claim| writer.delete_claim(&claim).await).await,
            Action::ReleaseClaim => {
                let effect = change_claim(facts, async |claim| writer.release_claim(&claim).await).await?;
                if effect == Effect::Real {
                    self.count_release(facts);
                }
                Ok(effect)
            }
            Action::Cordon(name, annotations) => {
                let adds_taint = facts.nodes().any(|node| node.meta.name == *name && !node.is_tainted());
                let effect =
                    change_node(facts, name, now, async |node| writer.cordon(&node, annotations).await).await?;
                if adds_taint {
                    facts.answers.tainted_at = Some(self.clock.now());
                }
                Ok(effect)
            }
            Action::CordonForRoll(name, roll) | Action::UndoRoll(name, roll) => {
                // Until the cordon, further pods could land.
                facts.observed.forget_pods();
                change_node(facts, name, now, async |node| writer.mark_roll(&node, roll).await).await
            }
            Action::MarkOutOfService(name) => mark_out_of_service(&writer, name, facts).await,
            Action::RemoveDeadPods(pods) => {
                Ok(note_evictions(facts, writer.remove_dead_pods(pods, EVICT_WITHIN).await))
            }
            Action::DeleteNode(name) => {
                change_node(facts, name, now, async |node| writer.delete_node(&node).await).await
            }
            Action::ReleaseNode(name) => {
                change_node(facts, name, now, async |node| writer.release_node(&node).await).await
            }
            Action::Evict(pods) => Ok(evict(&writer, pods, facts).await),
            Action::TryEvict(pods) => {
                facts.answers.evictions.extend(writer.try_evict(pods, EVICT_WITHIN).await);
                Ok(Effect::Real)
            }
            Action::DeletePods(pods, deadline) => Ok(delete_pods(&writer, pods, *deadline, facts).await),
            Action::NotifyTenants(events) => {
                let result = writer.notify_all(events).await;
                facts.answers.notified.extend(events.iter().map(|(about, _)| (about.uid.clone(), result.is_ok())));
                Ok(effect_of(&result, "cannot tell a pod's owners"))
            }
            Action::WarnTenants(events) => {
                let result = writer.notify_all(events).await;
                facts.answers.warned = Some((events.iter().map(|(pod, _)| pod.uid.clone()).collect(), result.is_ok()));
                Ok(effect_of(&result, "cannot warn the pods at stake, so nothing is forced"))
            }
            Action::RemindTenants(events) => {
                let result = writer.notify_all(events).await;
                facts.answers.reminded = Some(result.is_ok());
                Ok(effect_of(&result, "cannot renew the Events of a block that lasts"))
            }
            Action::Post(post) => {
                let result = self.queue_post(post).await;
                facts.answers.posted = Some(result.is_ok());
                Ok(effect_of(&result, "cannot queue a post for the webhook yet"))
            }
            Action::Notify(event) | Action::NoteProgress(event) => Ok(notify(&writer, event, facts).await),
            Action::Terminate(attempt, allowance) => self.terminate(*attempt, *allowance, facts, send_by).await,
            Action::Record(record) => {
                let json = self.send_record(record, facts).await?;
                info!(record = json, "termination finished");
                if facts.claim().is_some_and(|claim| claim.meta.has_finalizer()) {
                    facts.answers.counts_on_release = Some(record.clone());
                } else {
                    metrics.count_record(record);
                }
                Ok(Effect::Real)
            }
            Action::RecordAgain(record) => self.send_record(record, facts).await.map(|_| Effect::Real),
            Action::TakeOver => {
                metrics.takeovers.with_label_values(&["claim"]).inc();
                Ok(Effect::Real)
            }
            Action::ListMoves(name, moves) => {
                facts.observed.moves.elsewhere_is_caught_up = false;
                // A patch that was on its way when its move was called off may have arrived since they were listed.
                if moves.iter().any(|listed| !listed.is_open()) {
                    facts.observed.forget_pods();
                }
                let list = vec![Annotation::of_moves(moves)];
                change_node(facts, name, now, async |node| writer.annotate_node(&node, &list).await).await
            }
            Action::DetachPod(pod, event) => {
                let effect = moves::relabel(&writer, pod, Relabel::Detach, facts).await?;
                if effect == Effect::Real {
                    moves::tell(&writer, event).await;
                }
                Ok(effect)
            }
            Action::PutPodBack(pod) => moves::relabel(&writer, pod, Relabel::PutBack, facts).await,
            Action::DeleteDetachedPod(pod) => moves::delete(&writer, pod, facts).await,
            Action::ReportMove(result, event) => {
                metrics.moves.with_label_values(&[<&str>::from(result)]).inc();
                moves::tell(&writer, event).await;
                Ok(Effect::Real)
            }
        }
    }

    async fn terminate(
        &self,
        attempt: Attempt,
        allowance: Allowance,
        facts: &mut Facts,
        send_by: Option<Instant>,
    ) -> Result<Effect, Fault> {
        let (Some(instance), Some(send_by)) = (facts.instance(), send_by) else { return Err(Fault::stale()) };
        let nodepool = format!("{}/{}", self.policy.key(), instance.nodepool.as_deref().unwrap_or_default());
        let target = Target { id: instance.id.clone(), attempt, allowance, nodepool };
        let result = self.ec2.terminate(&target, &mut Reasons { cluster: self, facts, id: &target.id, send_by }).await;
        let effect = match &result {
            Ok(()) => {
                facts.answers.terminated_at.get_or_insert(self.clock.now());
                Effect::Real
            }
            Err(fault) if fault.class == Class::Stale => return Err(fault.clone()),
            // A tag-scoped policy denies the call for an instance that has vanished, so look again before blaming it.
            Err(fault) if matches!(fault.code, Code::Denied | Code::NotFound) => {
                facts.observed.description = None;
                Effect::None
            }
            Err(_) => Effect::None,
        };
        facts.answers.terminate = Some(result);
        Ok(effect)
    }

    async fn send_record(&self, record: &Record, facts: &mut Facts) -> Result<String, Fault> {
        let json = serde_json::to_string(record).map_err(|error| Fault::permanent(error.to_string()))?;
        if let Some(outcomes) = &self.outcomes {
            let failed =
                |fault: Fault| Fault::unavailable(format!("cannot send the record to the outcomes queue: {fault}"));
            outcomes.send(json.clone().into_bytes().into(), Duration::ZERO).await.map_err(failed)?;
        }
        facts.answers.recorded = true;
        if let Some(uid) = &record.uid {
            self.cache.note_recorded(uid.clone());
        }
        Ok(json)
    }

    fn count_release(&self, facts: &Facts) {
        let metrics = &self.telemetry.metrics;
        if let Some(record) = &facts.answers.counts_on_release {
            metrics.count_record(record);
        }
        if let Hint::StateChange { state: InstanceState::Terminated, at: Some(at), .. } = facts.task.hint {
            metrics.release_lag.observe(self.clock.now().after(at).as_secs_f64());
            metrics.noticed.with_label_values(&["event"]).inc();
        } else if facts.claim().is_some_and(|claim| claim.conditions.terminated_by_us()) {
            metrics.noticed.with_label_values(&["poll"]).inc();
        }
    }
}

/// The record of what someone else finished.
fn is_true_in_any_mode(action: &Action, facts: &Facts) -> bool {
    matches!(action, Action::Record(_) | Action::RecordAgain(_)) && matches!(facts.task.hint, Hint::Follow { .. })
}

async fn change_claim(
    facts: &mut Facts,
    write: impl AsyncFnOnce(Arc<Claim>) -> Result<Changed<Claim>, Fault>,
) -> Result<Effect, Fault> {
    let Some(claim) = facts.observed.claim.clone() else { return Ok(Effect::None) };
    match write(claim).await? {
        Changed::No => return Ok(Effect::None),
        Changed::To(claim) => facts.observed.claim = Some(claim),
        // The facts keep it, so that the Event after a release has something to name.
        Changed::Gone => {}
    }
    facts.observed.claims = None;
    Ok(Effect::Real)
}

async fn change_node(
    facts: &mut Facts,
    name: &str,
    now: Timestamp,
    write: impl AsyncFnOnce(Arc<Node>) -> Result<Changed<Node>, Fault>,
) -> Result<Effect, Fault> {
    let mut nodes: Vec<_> = facts.nodes().cloned().collect();
    let Some(index) = nodes.iter().position(|node| node.meta.name == name) else { return Ok(Effect::None) };
    // The write is as good as a live read, but says nothing of another Node.
    let is_only_node = nodes.len() == 1;
    match write(nodes[index].clone()).await? {
        Changed::No => return Ok(Effect::None),
        Changed::To(node) => nodes[index] = node,
        Changed::Gone => drop(nodes.remove(index)),
    }
    facts.set_nodes(nodes);
    if is_only_node {
        facts.observed.read_at.nodes = Some(now);
    }
    Ok(Effect::Real)
}

/// It only saves time, so its failure must not keep the claim.
async fn mark_out_of_service(writer: &Writer<'_>, name: &str, facts: &mut Facts) -> Result<Effect, Fault> {
    match change_node(facts, name, writer.now, async |node| writer.mark_out_of_service(&node).await).await {
        Err(fault) if fault.code != Code::Conflict => {
            facts.answers.out_of_service_refused = true;
            Ok(effect_of(&Err(fault), "cannot mark the Node out of service, so its volumes detach only later"))
        }
        result => result,
    }
}

async fn evict(writer: &Writer<'_>, pods: &[Pod], facts: &mut Facts) -> Effect {
    let effect = note_evictions(facts, writer.evict(pods, EVICT_WITHIN).await);
    // A move ends only once its pod is seen to be leaving.
    if effect == Effect::Real && pods.iter().any(|pod| pod.labels.contains_key(MOVING)) {
        facts.observed.pods = None;
    }
    effect
}

async fn delete_pods(writer: &Writer<'_>, pods: &[Pod], deadline: Timestamp, facts: &mut Facts) -> Effect {
    // Going on past a pod needs its refusal, so an operator's deadline asks about every one.
    let must_ask_all = facts.overrides_admission();
    let within = if must_ask_all { Duration::MAX } else { EVICT_WITHIN };
    let listed_at = facts.observed.read_at.pods.unwrap_or(writer.now);
    let mut answers = writer.delete_pods(pods, deadline, listed_at, within).await;
    answers.retain(|(_, answer)| !must_ask_all || *answer != Eviction::Postponed);
    facts.answers.forced_pods.extend(pods.iter().filter(|pod| pod.deleted.is_none()).map(Pod::to_string));
    note_evictions(facts, answers)
}

/// For what must not stop a termination by failing.
fn effect_of(result: &Result<(), Fault>, if_failed: &str) -> Effect {
    let Err(fault) = result else { return Effect::Real };
    warn!(%fault, "{if_failed}");
    Effect::None
}

fn note_evictions(facts: &mut Facts, answers: Vec<(Uid, Eviction)>) -> Effect {
    let any_accepted = answers.iter().any(|(_, answer)| *answer == Eviction::Accepted);
    facts.answers.evictions.extend(answers);
    if any_accepted { Effect::Real } else { Effect::None }
}

/// Events are a courtesy, so a failure does not stop the pass.
async fn notify(writer: &Writer<'_>, event: &KubeEvent, facts: &Facts) -> Effect {
    let sent = match (facts.claim(), &facts.observed.node) {
        (Some(claim), _) => writer.notify(&claim.into(), event).await,
        (None, Some(node)) => writer.notify(&(&**node).into(), event).await,
        (None, None) => return Effect::None,
    };
    if sent.is_ok() { Effect::Real } else { Effect::None }
}

/// What a terminate that is waiting for its turn rests on.
struct Reasons<'a> {
    cluster: &'a Cluster,
    facts: &'a mut Facts,
    id: &'a InstanceId,
    send_by: Instant,
}

#[async_trait]
impl Guard for Reasons<'_> {
    fn send_by(&self) -> Instant {
        self.send_by
    }

    async fn recheck(&mut self) -> bool {
        self.facts.forget_old_evidence(self.cluster.clock.now());
        let Ok(decision) = self.cluster.decide(self.facts).await else { return false };
        if !matches!(decision.actions(), [Action::Terminate(..)]) || self.facts.instance_id() != Some(self.id) {
            return false;
        }
        let Some(send_by) = self.cluster.send_by(decision.actions(), self.facts) else { return false };
        self.send_by = send_by;
        true
    }
}

//! Carries out a decision's actions, or in `observe` says what they would be.

use super::Engine;
use crate::{
    cloud::{Departure, Guard, Target},
    cluster::writer::Writer,
    telemetry::METRICS,
    termination::{
        Action, Attempt, Class, Code, Eviction, Facts, Fault, Hint, InstanceId, Mode, Note, Pod, Record, Stage, State,
        Taint, TimeExt, Truth,
    },
};
use async_trait::async_trait;
use std::{sync::Arc, time::Duration};
use tokio::time::Instant;
use tracing::{debug, info, warn};

impl Engine {
    pub(super) async fn act(&self, actions: &[Action], facts: &mut Facts) -> Result<(), Fault> {
        let send_by = self.send_by(actions, facts).filter(|_| self.policy.mode != Mode::Observe);
        if send_by.is_some_and(|send_by| send_by <= Instant::now()) {
            return Err(Fault::stale());
        }
        for action in actions {
            // The record of what someone else finished is true whatever our mode.
            let anothers = matches!(action, Action::Record(_) | Action::RecordAgain(_))
                && matches!(facts.task.hint, Hint::Follow { .. });
            let dry_run = self.policy.mode == Mode::Observe && !anothers;
            let changed =
                if dry_run { self.pretend(action, facts) } else { self.perform(action, facts, send_by).await? };
            if changed {
                METRICS.actions.with_label_values(&[action.into(), if dry_run { "true" } else { "false" }]).inc();
                log(action, dry_run);
            }
        }
        Ok(())
    }

    fn send_by(&self, actions: &[Action], facts: &Facts) -> Option<Instant> {
        facts.send_by(actions).map(|time| self.clock.instant_of(time))
    }

    async fn perform(&self, action: &Action, facts: &mut Facts, send_by: Option<Instant>) -> Result<bool, Fault> {
        let now = self.clock.now();
        match action {
            Action::Terminate(attempt) => return self.terminate(*attempt, facts, send_by).await,
            Action::Record(record) => {
                let json = self.send_record(record, facts).await?;
                info!(record = json, "termination finished");
                METRICS.count_record(record);
            }
            Action::RecordAgain(record) => drop(self.send_record(record, facts).await?),
            Action::TakeOver => METRICS.takeovers.with_label_values(&["claim"]).inc(),
            _ => {
                let writer =
                    Writer { api: &*self.api, cache: &self.cache, further_evictions: &self.further_evictions, send_by };
                let changed = writer.apply(action, facts, now).await?;
                // A terminate will follow soon, and should not have to wait for its proof.
                if changed && matches!(action, Action::Cordon(..) | Action::Evict(_) | Action::DeletePods(..)) {
                    self.cache.want_proofs();
                }
                if changed && *action == Action::ReleaseClaim {
                    self.count_release(facts);
                }
                return Ok(changed);
            }
        }
        Ok(true)
    }

    async fn terminate(&self, attempt: Attempt, facts: &mut Facts, send_by: Option<Instant>) -> Result<bool, Fault> {
        let (Some(id), Some(send_by)) = (facts.instance().map(|instance| instance.id.clone()), send_by) else {
            return Err(Fault::stale());
        };
        let departure = Departure {
            nodepool: facts.instance().and_then(|instance| instance.nodepool.clone()),
            began: facts.claim.as_ref().and_then(|claim| claim.meta.deleted).unwrap_or(facts.task.since),
        };
        let target = Target { id: id.clone(), attempt, departure };
        let result = self.cloud.terminate(&target, &mut Reasons { engine: self, facts, id: &id, send_by }).await;
        match &result {
            Ok(()) => _ = facts.task.memory.terminated_at.get_or_insert(self.clock.now()),
            Err(fault) if fault.class == Class::Stale => return Err(fault.clone()),
            // A tag-scoped policy denies the call for an instance that has vanished, so look again before blaming it.
            Err(fault) if matches!(fault.code, Code::Denied | Code::NotFound) => facts.sighting = None,
            Err(_) => {}
        }
        Ok(facts.terminate.insert(result).is_ok())
    }

    async fn send_record(&self, record: &Record, facts: &mut Facts) -> Result<String, Fault> {
        let json = serde_json::to_string(record).map_err(|error| Fault::permanent(error.to_string()))?;
        if let Some(outcomes) = &self.outcomes {
            let failed =
                |fault: Fault| Fault::unavailable(format!("cannot send the record to the outcomes queue: {fault}"));
            outcomes.send(json.clone().into_bytes().into(), Duration::ZERO).await.map_err(failed)?;
        }
        facts.recorded = true;
        record.uid.iter().for_each(|uid| self.cache.note_recorded(uid.clone()));
        Ok(json)
    }

    fn count_release(&self, facts: &Facts) {
        if let Hint::StateChange { state: State::Terminated, at: Some(at), .. } = facts.task.hint {
            METRICS.release_lag.observe(self.clock.now().after(at).as_secs_f64());
            METRICS.noticed.with_label_values(&["event"]).inc();
        } else if facts.claim.as_ref().is_some_and(|claim| claim.conditions.terminated_by_us()) {
            METRICS.noticed.with_label_values(&["poll"]).inc();
        }
    }

    /// Changes the facts as the action would, so that the pass goes on to show its later actions.
    fn pretend(&self, action: &Action, facts: &mut Facts) -> bool {
        let now = self.clock.now();
        let claim = facts.claim.as_mut().map(Arc::make_mut);
        let node = facts.node.iter_mut().chain(&mut facts.twins).find(|node| Some(&*node.meta.name) == action.node());
        match (action, claim, node.map(Arc::make_mut)) {
            (Action::Annotate(notes), Some(claim), _) => claim.meta.annotate(notes),
            (Action::SetConditions(conditions), Some(claim), _) => claim.conditions = conditions.clone(),
            (Action::Cordon(_, notes), claim, Some(node)) => {
                // Dated back to the deletion, or no pass would get beyond the least time that a drain takes.
                let began = claim.and_then(|claim| {
                    let deleted = claim.meta.deleted?;
                    claim.conditions.advance(Stage::Drained, Truth::Unknown, "Draining", deleted);
                    Some(deleted)
                });
                node.meta.annotate(notes);
                node.meta.annotate(&vec![Note::CordonedAt.at(began.unwrap_or(facts.task.since))]);
                node.taints.push(Taint::disrupted());
                node.excluded_from_load_balancers = true;
            }
            (Action::DeleteNode(_), _, Some(node)) => node.meta.deleted = Some(now),
            (Action::Evict(pods) | Action::DeletePods(pods, _), ..) => {
                facts.evictions.extend(pods.iter().map(|pod| (pod.uid.clone(), Eviction::Accepted)));
            }
            (Action::Terminate(_), ..) => facts.terminate = Some(Ok(())),
            _ => {}
        }
        facts.pretended = true;
        true
    }
}

/// What a terminate that is waiting for its turn rests on.
struct Reasons<'a> {
    engine: &'a Engine,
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
        self.facts.forget_old_evidence(self.engine.clock.now());
        let actions = self.engine.consider(self.facts).await.actions;
        let still_due = matches!(actions[..], [Action::Terminate(_)]) && self.facts.instance_id() == Some(self.id);
        let Some(send_by) = self.engine.send_by(&actions, self.facts).filter(|_| still_due) else { return false };
        self.send_by = send_by;
        true
    }
}

fn log(action: &Action, dry_run: bool) {
    let names = |pods: &[Pod]| pods.iter().map(Pod::to_string).collect::<Vec<_>>().join(" ");
    let detail = match action {
        Action::Evict(pods) | Action::DeletePods(pods, _) => Some(names(pods)),
        Action::Notify(notice) => Some(format!("{}: {}", notice.reason, notice.message)),
        _ => None,
    };
    let name: &str = action.into();
    match action {
        Action::Annotate(_) | Action::SetConditions(_) | Action::Record(_) | Action::RecordAgain(_) => {
            debug!(action = name, dry_run, "acted")
        }
        _ if dry_run => info!(action = name, detail, "would act"),
        Action::TakeOver => warn!("takeover: Karpenter has not moved this claim, so we drive it"),
        Action::Notify(notice) if notice.warning => warn!(reason = notice.reason, detail = notice.message, "warning"),
        Action::Notify(_) => debug!(action = name, detail, "acted"),
        _ => info!(action = name, detail, "acted"),
    }
}

//! Carries out a decision's actions, or in `observe` says what they would be.

use super::Engine;
use crate::{
    cluster::writer::Writer,
    telemetry::METRICS,
    termination::{
        Action, Code, Eviction, Facts, Fault, Hint, Mode, Note, Pod, Record, Stage, State, Taint, TimeExt, Truth,
    },
};
use std::{sync::Arc, time::Duration};
use tracing::{debug, info, warn};

impl Engine {
    pub(super) async fn act(&self, actions: &[Action], facts: &mut Facts) -> Result<(), Fault> {
        for action in actions {
            // The record of what someone else finished is true whatever our mode.
            let anothers = matches!(action, Action::Record(_) | Action::RecordAgain(_))
                && matches!(facts.task.hint, Hint::Follow { .. });
            let dry_run = self.policy.mode == Mode::Observe && !anothers;
            let changed = if dry_run { self.pretend(action, facts) } else { self.perform(action, facts).await? };
            if changed {
                METRICS.actions.with_label_values(&[action.into(), if dry_run { "true" } else { "false" }]).inc();
                log(action, dry_run);
            }
        }
        Ok(())
    }

    async fn perform(&self, action: &Action, facts: &mut Facts) -> Result<bool, Fault> {
        let now = self.clock.now();
        match action {
            Action::Terminate { alone } => return Ok(self.terminate(*alone, facts).await),
            Action::Record(record) => {
                let json = self.send_record(record, facts).await?;
                info!(record = json, "termination finished");
                METRICS.count_record(record);
            }
            Action::RecordAgain(record) => drop(self.send_record(record, facts).await?),
            Action::TakeOver => METRICS.takeovers.with_label_values(&["claim"]).inc(),
            _ => {
                let changed = Writer { api: &*self.api, cache: &self.cache }.apply(action, facts, now).await?;
                if changed && *action == Action::ReleaseClaim {
                    self.count_release(facts);
                }
                return Ok(changed);
            }
        }
        Ok(true)
    }

    async fn terminate(&self, alone: bool, facts: &mut Facts) -> bool {
        let Some(id) = facts.instance().map(|instance| instance.id.clone()) else { return false };
        let result = self.cloud.terminate(&id, self.policy.skip_os_shutdown, alone).await;
        match &result {
            Ok(()) => _ = facts.task.memory.terminated_at.get_or_insert(self.clock.now()),
            // A tag-scoped policy denies the call for an instance that has vanished, so look again before blaming it.
            Err(fault) if matches!(fault.code, Code::Denied | Code::NotFound) => facts.sighting = None,
            Err(_) => {}
        }
        facts.terminate.insert(result).is_ok()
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
        let (claim, node) = (facts.claim.as_mut().map(Arc::make_mut), facts.node.as_mut().map(Arc::make_mut));
        match (action, claim, node) {
            (Action::Annotate(notes), Some(claim), _) => claim.meta.annotate(notes),
            (Action::SetConditions(conditions), Some(claim), _) => claim.conditions = conditions.clone(),
            (Action::Cordon(notes), claim, Some(node)) => {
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
            (Action::DeleteNode, _, Some(node)) => node.meta.deleted = Some(now),
            (Action::Evict(pods) | Action::DeletePods(pods, _), ..) => {
                facts.evictions.extend(pods.iter().map(|pod| (pod.uid.clone(), Eviction::Accepted)));
            }
            (Action::Terminate { .. }, ..) => facts.terminate = Some(Ok(())),
            _ => {}
        }
        facts.pretended = true;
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

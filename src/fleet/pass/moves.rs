//! The reads and writes of a move.

use super::log::Effect;
use crate::{
    cluster::{Writer, errors::apart_from_denial, read_restraints},
    fleet::cluster::Cluster,
    model::{Class, Code, Fault, ObjectRef, Pod, Relabel, mins, secs},
    policy::{Facts, KubeEvent, Need},
};
use std::{sync::Arc, time::Duration};
use tokio::time::Instant;
use tracing::warn;

/// Services and namespaces are listed for the whole cluster, so the looks at held claims share a list for this long.
const RESTRAINTS_LAST: Duration = mins(1);
/// No pod is detached on an older one.
const RESTRAINTS_ARE_FRESH: Duration = secs(2);

impl Cluster {
    pub(super) async fn read_restraints(&self, need: &Need, facts: &mut Facts) -> Result<(), Fault> {
        let is_fresh = *need == Need::FreshRestraints;
        let read = read_restraints(&*self.api, &self.policy.karpenter_lease, self.clock.now());
        let read = async { apart_from_denial(read.await.map(Arc::new)) };
        let age = if is_fresh { RESTRAINTS_ARE_FRESH } else { RESTRAINTS_LAST };
        let known = &mut facts.observed.moves;
        (known.restraints, known.restraints_are_fresh) = (Some(self.restraints.within(age, read).await?), is_fresh);
        Ok(())
    }

    pub(super) async fn read_moves(&self, need: &Need, facts: &mut Facts) -> Result<(), Fault> {
        if *need == Need::CaughtUpMoves {
            self.cache.until_caught_up(Instant::now()).await?;
            facts.observed.moves.elsewhere_is_caught_up = true;
            // A rival's move may have begun and ended since they were read.
            facts.observed.moves.parents.clear();
        }
        let mut elsewhere = self.cache.moves();
        elsewhere.retain(|(node, _)| facts.nodes().all(|own| own.meta.name != *node));
        facts.observed.moves.elsewhere = Some(elsewhere);
        Ok(())
    }
}

pub async fn relabel(writer: &Writer<'_>, pod: &Pod, how: Relabel, facts: &mut Facts) -> Result<Effect, Fault> {
    let Some(changed) = unless_refused(writer.relabel(pod, how).await, pod, facts)?.flatten() else {
        return Ok(Effect::None);
    };
    if let Some(listed) = facts.observed.pods.iter_mut().flatten().find(|listed| listed.uid == pod.uid) {
        *listed = changed;
    }
    facts.answers.put_back.extend((how == Relabel::PutBack).then(|| pod.uid.clone()));
    Ok(Effect::Real)
}

pub async fn delete(writer: &Writer<'_>, pod: &Pod, facts: &mut Facts) -> Result<Effect, Fault> {
    if unless_refused(writer.delete_detached(pod).await, pod, facts)?.is_none() {
        return Ok(Effect::None);
    }
    facts.observed.forget_pods();
    Ok(Effect::Real)
}

/// An Event is a courtesy, so its failure stops nothing.
pub async fn tell(writer: &Writer<'_>, event: &(ObjectRef, KubeEvent)) {
    if let Err(fault) = writer.notify_all(std::slice::from_ref(event)).await {
        warn!(%fault, "cannot tell a Deployment of a move");
    }
}

/// A refusal by RBAC or admission is about one pod, and must not stop the drain of the others.
fn unless_refused<T>(answer: Result<T, Fault>, pod: &Pod, facts: &mut Facts) -> Result<Option<T>, Fault> {
    let fault = match answer {
        Ok(answer) => return Ok(Some(answer)),
        Err(fault) => fault,
    };
    if matches!(fault.code, Code::Conflict | Code::NotFound) {
        facts.observed.forget_pods();
        return Err(fault);
    }
    if matches!(fault.class, Class::Retryable | Class::Stale) {
        return Err(fault);
    }
    warn!(%fault, %pod, "cannot change a pod for its move");
    facts.answers.refused_moves.insert(pod.uid.clone(), fault);
    Ok(None)
}

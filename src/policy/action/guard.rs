//! What must have been read before an action that cannot be undone is handed out, whichever plan asks for it.
//!
//! No `resourceVersion` guards a call to EC2, or the absence of a claim. A watch may be on an API server that lags,
//! so the API server itself is asked too.

use super::Action;
use crate::{
    model::Cause,
    policy::facts::{Facts, Need},
};

/// The first read that one of `actions` still lacks. What that read shows may change the plan.
pub fn require_proofs(facts: &Facts, actions: &[Action]) -> Result<(), Need> {
    let observed = &facts.observed;
    let read = |is_done: bool, need| if is_done { Ok(()) } else { Err(need) };
    let all_claims = || read(observed.claims.is_some() && observed.claims_are_listed, Need::ListedClaims);
    for action in actions {
        match action {
            Action::Terminate(..) => {
                read(observed.read_at.cache.is_some(), Need::CaughtUp)?;
                if may_be_anothers(facts) {
                    all_claims()?;
                }
                // A claim's Node has been drained by now. The danger is one that has only just registered.
                let has_both = observed.claim.is_some() && observed.node.is_some();
                read(has_both || observed.read_at.nodes.is_some(), Need::LiveNode)?;
                read(observed.claim.is_none() || observed.read_at.claim.is_some(), Need::LiveClaim)?;
            }
            Action::Cordon(..) | Action::DeleteNode(_) | Action::Evict(_) | Action::DeletePods(..)
                if facts.is_live_and_claimless() =>
            {
                all_claims()?
            }
            // These count the other claims against a limit.
            Action::Force(_) | Action::BeginRoll(_) => all_claims()?,
            Action::DeleteClaim(Cause::RebalanceRecommendation | Cause::Drifted) => all_claims()?,
            Action::MarkOutOfService(_) | Action::RemoveDeadPods(_) => {
                read(observed.heartbeat.is_some(), Need::Heartbeat)?
            }
            _ => {}
        }
    }
    Ok(())
}

/// Whether only a list of all claims can show that the instance is no other claim's.
fn may_be_anothers(facts: &Facts) -> bool {
    let tagged = facts.instance().and_then(|instance| instance.claim_name.as_ref());
    facts.claim().is_none_or(|claim| tagged.is_some_and(|name| *name != claim.meta.name))
}

//! Whose pods have held a claim, and for how long. The claim keeps the running account, and the record the result.
//! Both are stored formats.

use super::{Annotation, Annotations, Claim, Finding, MAX_LISTED, Reason, TimeExt, printable};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// Enough for the pods that were moved and those that were forced.
const MOST_OWNERS: usize = 2 * MAX_LISTED;
/// After that many, a holder's further time is taken to follow without a pause.
const MOST_RETURNS: usize = 5;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Holder {
    pub reason: Reason,
    pub namespace: String,
    /// A bare pod is written as `Pod/name`.
    pub workload: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Held {
    #[serde(flatten)]
    pub by: Holder,
    pub owner: Option<String>,
    pub seconds: u64,
    /// When it first held the claim.
    pub from: Timestamp,
    /// While it holds the claim. `seconds` leaves out the time from then.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub since: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub returns: Vec<Return>,
}

/// A holder has come to hold the claim again, after a pause.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Return {
    pub at: Timestamp,
    pub seconds_before: u64,
}

impl Holder {
    fn of(finding: &Finding) -> Option<Self> {
        let workload = finding.workload.clone().unwrap_or(format!("Pod/{}", finding.pod.as_ref()?));
        Some(Self { reason: finding.reason, namespace: finding.namespace.clone()?, workload })
    }
}

impl Held {
    fn holding(mut self, owner: Option<String>, now: Timestamp) -> Self {
        if self.since.is_none() && self.returns.len() < MOST_RETURNS {
            self.returns.push(Return { at: now.whole(), seconds_before: self.seconds });
        }
        Self { owner: self.owner.or(owner), since: self.since.or(Some(now.whole())), ..self }
    }

    fn ended(self, now: Timestamp) -> Self {
        let further = self.since.map_or(0, |since| now.after(since).as_secs());
        Self { seconds: self.seconds.saturating_add(further), since: None, ..self }
    }

    /// With each text cut to the size that we would have written.
    pub fn bounded(mut self) -> Self {
        self.returns.truncate(MOST_RETURNS);
        let by = Holder { namespace: printable(&self.by.namespace), workload: printable(&self.by.workload), ..self.by };
        Self { by, owner: self.owner.as_deref().map(printable), ..self }
    }
}

impl Claim {
    fn account(&self) -> Vec<Held> {
        self.meta.json(Annotation::Held).unwrap_or_default()
    }

    /// The changes, if any, that make these the holders from now on.
    pub fn note_holders(&self, findings: &[Finding], now: Timestamp) -> Annotations {
        let with_owner = |finding: &Finding| Some((Holder::of(finding)?, finding.owner.clone()));
        let (before, mut holders) =
            (self.account(), findings.iter().filter_map(with_owner).collect::<BTreeMap<_, _>>());
        let bring_up_to_date = |held: Held| match holders.remove(&held.by) {
            Some(owner) => held.holding(owner, now),
            None => held.ended(now),
        };
        let mut account: Vec<_> = before.iter().cloned().map(bring_up_to_date).collect();
        for (by, owner) in holders.into_iter().take(MAX_LISTED.saturating_sub(account.len())) {
            // A replica of an earlier release has named the block, and kept no account.
            let shown_since = self.conditions.blocked_since(by.reason).filter(|_| before.is_empty());
            let from = shown_since.unwrap_or(now).whole();
            account.push(Held { by, owner, seconds: 0, from, since: Some(from), returns: vec![] });
        }
        Vec::from_iter((account != before).then(|| Annotation::Held.json(&account)))
    }

    /// For a claim that nothing has held since `end`.
    pub fn held_until(&self, end: Timestamp) -> Vec<Held> {
        self.account().into_iter().take(MAX_LISTED).map(|held| held.ended(end).bounded()).collect()
    }

    /// By `namespace/name`, for pods that were held, moved or forced.
    pub fn pod_owners(&self) -> BTreeMap<String, String> {
        self.meta.json(Annotation::PodOwners).unwrap_or_default()
    }

    /// The changes, if any, that add those.
    pub fn note_owners(&self, further: impl IntoIterator<Item = (String, String)>) -> Annotations {
        let (before, mut owners) = (self.pod_owners(), self.pod_owners());
        for (pod, owner) in further {
            if owners.len() < MOST_OWNERS {
                owners.entry(pod).or_insert(owner);
            }
        }
        Vec::from_iter((owners != before).then(|| Annotation::PodOwners.json(&owners)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{fixtures, model::mins};

    #[test]
    fn a_holder_that_comes_back_keeps_its_entry_and_notes_when() {
        let (mut claim, start) = (fixtures::claim(), Timestamp::UNIX_EPOCH);
        let job = Finding::new(Reason::DoNotDisrupt, "Pod", "job", "");
        let job = [Finding { namespace: Some("shop".into()), pod: Some("job".into()), ..job }];
        for minute in 0..20 {
            let changes = claim.note_holders(if minute % 2 == 0 { &job } else { &[] }, start.plus(mins(minute)));
            claim.meta.annotate(&changes);
        }
        let [held] = &claim.held_until(start.plus(mins(60)))[..] else { panic!("it has not one entry") };
        assert_eq!((held.seconds, held.returns.len()), (600, MOST_RETURNS));
        assert_eq!(held.returns[1], Return { at: start.plus(mins(4)), seconds_before: 120 });
    }
}

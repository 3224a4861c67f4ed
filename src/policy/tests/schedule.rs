//! When a claim is next looked at.

use super::*;

/// Held for an hour by `do-not-disrupt`, in a chain that has just begun and ends in 5 minutes.
fn held_among(held_claims: usize, deadline: Option<Duration>) -> Next {
    let job = Pod { do_not_disrupt: Some("true".into()), grace: secs(0), ..pod("job") };
    let edit = |claim: &mut Claim| {
        claim.meta.annotate(&deadline.map(|span| Annotation::Deadline.at(NOW.plus(span))).into_iter().collect());
        claim.conditions.advance(ConditionType::Drained, ConditionStatus::Unknown, "Draining", ago(mins(60)));
    };
    let mut facts = with_pods(deleting(mins(60), running(), edit), vec![job]);
    (facts.observed.held_claims, facts.task.expires) = (held_claims, NOW.plus(mins(5)));
    let policy = Policy { notify_after: mins(1000), ..policy() };
    let outcome = decide(&facts, &policy, NOW).unwrap().outcome(&facts, None).unwrap();
    Next::after(Context { facts: &facts, policy: &policy, now: NOW }, outcome.pause().unwrap(), 0.0)
}

#[test]
fn the_more_claims_are_held_the_less_often_each_is_looked_at() {
    let delays = [1, 150, 500, 2000].map(|held| held_among(held, None).delay);
    assert_eq!(delays, [Some(secs(30)), Some(secs(30)), Some(secs(100)), None]);
}

#[test]
fn a_deadline_is_not_left_to_a_resync_that_may_reach_the_claim_late() {
    assert_eq!(held_among(2000, Some(secs(300))).delay, Some(secs(300)));
    assert_eq!(held_among(2000, Some(secs(40))).delay, Some(secs(30)));
}

#[test]
fn a_retry_after_outranks_a_known_time() {
    let facts = deleting(mins(1), running(), |_| {});
    let pause = Pause { retry_after: Some(secs(120)), ..Pause::until(Step::Hold, Wait::Error, NOW.plus(secs(2)), "") };
    let next = Next::after(Context { facts: &facts, policy: &policy(), now: NOW }, &pause, 0.5);
    assert_eq!((next.delay, next.at), (Some(secs(120)), Some(NOW.plus(secs(120)))));
}

fn held_by_budget(nth: usize) -> Arc<Claim> {
    let mut claim = claim();
    (claim.meta.uid, claim.meta.deleted) = (format!("claim-{nth}").parse().unwrap(), Some(NOW));
    let listed =
        serde_json::json!([{"namespace": "default", "name": "web", "uid": format!("pod-{nth}"), "budgets": ["web"]}]);
    claim.meta.annotate(&vec![Annotation::HeldPods.json(&listed)]);
    claim.conditions.set_block(Some(&Block::new(Reason::PodDisruptionBudget, "held")), NOW);
    Arc::new(claim)
}

fn woken(holds: &mut Holds, web: Option<&Budget>, after: Duration, patience: Duration) -> usize {
    let budget = |_: &str, _: &str| web.cloned().map(Arc::new);
    holds.take_due(&Sight { changed_pods: [].into(), budget: Some(&budget), now: NOW.plus(after) }, patience).len()
}

fn allowing(allowed: i64) -> Budget {
    let closed = budget("web");
    Budget { version: allowed.to_string(), status: BudgetStatus { allowed, ..closed.status }, ..closed }
}

#[test]
fn an_open_budget_wakes_as_many_claims_as_it_lets_go_and_one_that_has_gone_wakes_all() {
    let mut holds = Holds::default();
    holds.update((0..5).map(held_by_budget).collect(), secs(300), NOW);
    let mut round = |web: Option<Budget>| woken(&mut holds, web.as_ref(), secs(0), secs(0));
    assert_eq!(round(Some(allowing(0))), 0);
    assert_eq!([2, 2, 2, 2].map(|allowed| round(Some(allowing(allowed)))), [2, 2, 1, 0]);
    assert_eq!([round(Some(allowing(0))), round(None), round(None)], [0, 5, 0]);
}

#[test]
fn a_replica_that_does_not_lead_wakes_a_claim_only_if_the_budget_stays_open() {
    let mut holds = Holds::default();
    holds.update(vec![held_by_budget(0)], secs(300), NOW);
    let rounds = [(1, 0), (0, 1), (1, 2), (1, 3), (1, 4)];
    let woken = rounds.map(|(allowed, after)| woken(&mut holds, Some(&allowing(allowed)), secs(after), secs(2)));
    assert_eq!(woken, [0, 0, 0, 0, 1]);
}

#[test]
fn the_held_pods_of_an_earlier_release_are_read_whole() {
    let stored = serde_json::json!([{"namespace": "shop", "name": "web", "uid": "1", "graceSeconds": 30, "evictionRefused": "no"}]);
    assert_eq!(serde_json::json!(serde_json::from_value::<Vec<HeldPod>>(stored.clone()).unwrap()), stored);
}

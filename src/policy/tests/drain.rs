//! Drains and their deadlines.

use super::*;

#[test]
fn a_pod_is_waited_for_until_a_minute_past_its_deletion_time() {
    let terminates = |past| {
        let facts = deleting(mins(3), running(), |claim| {
            claim.conditions.advance(ConditionType::Drained, ConditionStatus::Unknown, "Draining", ago(mins(3)))
        });
        actions(&with_pods(facts, vec![Pod { deleted: Some(ago(secs(past))), ..pod("stuck") }]), Mode::Own)
            == ["terminate"]
    };
    assert_eq!((terminates(60), terminates(61)), (false, true));
}

#[test]
fn a_protected_pod_is_deleted_when_its_grace_period_would_pass_the_deadline() {
    let grace_given = |left: i64| {
        let facts = deleting(mins(1), running(), |claim| {
            claim.meta.annotate(&vec![Annotation::Deadline.at(NOW + jiff::SignedDuration::from_secs(left))])
        });
        let facts = with_pods(facts, vec![Pod { do_not_disrupt: Some("true".into()), ..pod("job") }]);
        decide(&facts, &policy(), NOW).unwrap().actions().iter().find_map(|action| match action {
            Action::DeletePods(pods, deadline) => Some(pods[0].grace_until(*deadline, NOW)),
            _ => None,
        })
    };
    assert_eq!([31, 30, 7, -100].map(grace_given), [None, Some(30), Some(7), Some(1)]);
}

#[test]
fn a_drain_that_a_budget_has_just_freed_is_not_stalled() {
    let facts = deleting(mins(60), running(), |claim| {
        claim.conditions.advance(ConditionType::Drained, ConditionStatus::Unknown, "Draining", ago(mins(60)))
    });
    let mut facts = with_pods(facts, vec![pod("web")]);
    facts.answers.evictions.insert(pod("web").uid, Eviction::Accepted);
    assert!(waits_for(outcome(&facts), Wait::Drain));
}

#[test]
fn an_assessment_has_every_blocker_of_its_phase_and_is_the_same_in_every_mode() {
    let job = Pod { do_not_disrupt: Some("true".into()), ..pod("job") };
    let mut facts = with_pods(deleting(mins(1), running(), |_| {}), vec![pod("web"), job, pod("db")]);
    facts.answers.evictions.insert(pod("web").uid, Eviction::Budget { name: "web".into(), retry_after: None });
    facts.answers.evictions.insert(pod("db").uid, Eviction::Refused("no".into()));
    for mode in [Mode::Own, Mode::Assist, Mode::Observe] {
        let policy = Policy { mode, ..policy() };
        let cx = Context { facts: &facts, policy: &policy, now: NOW };
        let assessment = assess::assess(cx).unwrap();
        assert!(matches!(assessment.phase, assess::phase::Phase::Drain(_)));
        let reasons: Vec<_> = assessment.blockers.iter().map(|blocker| blocker.in_words(cx).reason).collect();
        assert_eq!(reasons, [Reason::EvictionRefused, Reason::DoNotDisrupt, Reason::PodDisruptionBudget]);
    }
}

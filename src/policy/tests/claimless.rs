//! Orphans, vanished claims and the end of a chain.

use super::*;

#[test]
fn no_time_in_a_message_makes_its_chain_last_for_good() {
    let far = Some(Timestamp::MAX);
    let mut task = Task::until(Hint::claim(&claim()), Timestamp::MAX, Timestamp::MAX);
    (task.memory.gone_since, task.memory.terminated_at, task.memory.failing_since) = (far, far, far);
    let task = task.capped(NOW, &policy());
    assert_eq!((task.since, task.expires, task.memory.terminated_at), (NOW, NOW.plus(mins(15)), Some(NOW)));
    assert_eq!(task.clone().capped(NOW.plus(mins(10)), &policy()), task);
}

#[test]
fn an_instance_in_mid_launch_is_no_orphan() {
    let launching = Arc::new(Claim { provider: Provider::Unset, ..claim() });
    let named = Instance { claim_name: Some("claim".into()), ..instance(InstanceState::Running) };
    let only_launch_tags = instance(InstanceState::Running);
    let other_pool = Instance { nodepool: Some("other".into()), ..instance(InstanceState::Running) };
    let anothers = Instance { claim_name: Some("gone".into()), ..instance(InstanceState::Running) };
    let young = Instance { launched: Some(ago(mins(4))), ..other_pool.clone() };
    let orphans =
        |instance: Instance| Survey::take(&[instance], std::slice::from_ref(&launching), &policy(), NOW).orphans.len();
    assert_eq!([named, only_launch_tags, young, other_pool, anothers].map(orphans), [0, 0, 0, 1, 1]);
}

#[test]
fn a_command_waits_for_a_launch_that_may_be_its_orphans() {
    let mut facts = deleting(mins(1), running(), |_| {});
    facts.task.hint = Hint::Orphan { instance: instance(InstanceState::Running).id };
    facts.observed.claim = None;
    facts.observed.claims = Some([Arc::new(Claim { provider: Provider::Unset, ..claim() })].into());
    let policy = Policy { terminate_orphans: true, ..policy() };
    let outcome = |facts: &Facts| decide(facts, &policy, NOW).unwrap().outcome(facts, None);
    assert!(matches!(outcome(&facts), Some(Outcome::Ignored(why)) if why.contains("mid-launch")));
    facts.order = Some(Order {
        cause: Cause::Operator,
        by: "terminate".into(),
        deadline: None,
        overrides_admission: true,
        recall: None,
        roll: None,
    });
    assert!(waits_for(outcome(&facts), Wait::OrphanAge));
}

#[test]
fn a_follow_that_cannot_check_a_cached_claim_is_retried() {
    let mut facts = deleting(mins(1), running(), |_| {});
    facts.answers.failure = Some(Fault::unavailable("refused"));
    facts.task.hint = Hint::Follow { record: Box::new(Record::of_claim(&claim(), &policy().cluster, NOW)) };
    assert!(waits_for(outcome(&facts), Wait::Error));
}

#[test]
fn a_claim_that_another_replica_released_is_recorded_again_but_counted_once() {
    let follow = |finished_by, karpenter, outlived_claim| {
        let record = Box::new(Record { finished_by, ..Record::of_claim(&claim(), &policy().cluster, NOW) });
        let mut facts = Facts::new(Task::of_event(Hint::Follow { record }, NOW), karpenter);
        facts.observed.description = Some((Description::Found(instance(InstanceState::Terminated)), NOW));
        facts.task.memory.outlived_claim = outlived_claim;
        actions(&facts, Mode::Own)
    };
    assert_eq!(follow(Finisher::Reaper, Karpenter::Unseen, false), ["record_again"]);
    // In each of these, whoever removed the finalizer may have made no record.
    assert_eq!(follow(Finisher::Reaper, Karpenter::Alive, false), ["record"]);
    assert_eq!(follow(Finisher::Reaper, Karpenter::Unseen, true), ["record"]);
    assert_eq!(follow(Finisher::Unknown, Karpenter::Unseen, false), ["record"]);
}

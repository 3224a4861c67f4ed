//! Decisions at their boundaries in time, which a test on real servers would have to wait for.

use super::*;
use jiff::Timestamp;
use std::{sync::Arc, time::Duration};

const NOW: Timestamp = Timestamp::constant(1_800_000_000, 0);

fn ago(span: Duration) -> Timestamp {
    NOW.minus(span)
}

pub fn policy() -> Policy {
    Policy {
        cluster: "blue".parse().unwrap(),
        region: "us-west-2".into(),
        mode: Mode::Own,
        explain_only: false,
        event_source: true,
        orphan_min_age: mins(5),
        terminate_orphans: false,
        max_orphans: None,
        delete_stopped: false,
        deregistration_delay: Duration::ZERO,
        skip_os_shutdown: false,
        interruptions: Interruptions::default(),
    }
}

fn meta(name: &str) -> Meta {
    let (uid, finalizers) = (name.parse().unwrap(), vec![FINALIZER.into()]);
    Meta {
        name: name.into(),
        uid,
        version: "1".into(),
        generation: 2,
        created: ago(mins(60)),
        deleted: None,
        finalizers,
        notes: [].into(),
    }
}

fn provider() -> Provider {
    Provider::parse("aws:///us-west-2a/i-0123456789abcdef0")
}

pub fn claim() -> Claim {
    let conditions = Conditions::default();
    Claim {
        meta: meta("claim"),
        is_ec2: true,
        nodepool: None,
        grace_period: None,
        provider: provider(),
        node_name: None,
        conditions,
    }
}

pub fn node() -> Node {
    Node {
        meta: meta("node"),
        provider: provider(),
        taints: vec![],
        excluded_from_load_balancers: false,
        unready_since: None,
    }
}

pub fn pod(name: &str) -> Pod {
    Pod {
        namespace: "default".into(),
        name: name.into(),
        uid: name.parse().unwrap(),
        labels: [].into(),
        phase: Phase::Running,
        ready: true,
        mirror: false,
        daemon: false,
        critical: false,
        tolerations: vec![],
        do_not_disrupt: None,
        started: ago(mins(60)),
        grace: secs(30),
        deleted: None,
        volume_claims: vec![],
    }
}

fn instance(state: State) -> Instance {
    let id = provider().instance().unwrap().clone();
    Instance {
        owners: vec!["blue".into()],
        nodepool: Some(String::new()),
        ..Instance::untagged(id, state, "m5.large", Some(ago(mins(60))))
    }
}

/// A claim deleted `since` ago, with every fact read.
fn deleting(since: Duration, sighting: Sighting, edit: impl FnOnce(&mut Claim)) -> Facts {
    let mut claim = claim();
    claim.meta.deleted = Some(ago(since));
    edit(&mut claim);
    Facts {
        sighting: Some((sighting, NOW)),
        read_at: ReadAt { cache: Some(NOW), claim: Some(NOW), nodes: Some(NOW), pods: Some(NOW) },
        pods: Some(vec![]),
        budgets: Some(vec![]),
        identity: Some(Identity::Matched),
        protection: Some(None),
        zonal_shifts: Some(ZonalShifts::default()),
        ..Facts {
            claim: Some(Arc::new(claim.clone())),
            ..Facts::new(Task::of_news(Hint::claim(&claim), NOW), Karpenter::Alive)
        }
    }
}

fn running() -> Sighting {
    Sighting::Seen(instance(State::Running))
}

fn with_pods(mut facts: Facts, pods: Vec<Pod>) -> Facts {
    let mut node = Node { taints: vec![Taint::disrupted()], excluded_from_load_balancers: true, ..node() };
    node.meta.deleted = Some(NOW);
    node.meta.annotate(&vec![Note::CordonedAt.at(ago(mins(1)))]);
    (facts.node, facts.pods) = (Some(Arc::new(node)), Some(pods));
    facts
}

fn actions(facts: &Facts, mode: Mode) -> Vec<&'static str> {
    decide(facts, &Policy { mode, ..policy() }, NOW).unwrap().actions.iter().map(Into::into).collect()
}

fn releases(facts: &Facts, mode: Mode) -> bool {
    actions(facts, mode).contains(&"release_claim")
}

#[test]
fn a_claim_without_a_provider_id_is_held_for_five_minutes() {
    let aged = |age| {
        deleting(secs(1), Sighting::NotFound, |claim| {
            (claim.provider, claim.meta.created) = (Provider::Unset, ago(secs(age)))
        })
    };
    assert!(!releases(&aged(300), Mode::Own));
    assert!(releases(&aged(301), Mode::Own));
    let mismatch = Some(Mismatch::Cluster { instance: instance(State::Running).id, owner: "green".into() });
    assert!(!releases(
        &Facts { identity: Some(Identity::Unmatched { account: true, mismatch }), ..aged(301) },
        Mode::Own
    ));
}

#[test]
fn not_found_is_believed_exactly_when_all_its_evidence_is_there() {
    for case in 0..64 {
        let [missed_now, old, node_down, missed_before, long_ago, confirmed] =
            [0, 1, 2, 3, 4, 5].map(|bit| case >> bit & 1 == 1);
        let mut facts = deleting(mins(1), if missed_now { Sighting::NotFound } else { running() }, |claim| {
            claim.conditions.reach(Stage::Launched, ago(secs(if old { 301 } else { 300 })));
            let block = Block::new(if missed_before { Reason::InstanceNotVisible } else { Reason::Stalled }, "");
            claim.conditions.set_block(Some(&block), ago(secs(if long_ago { 6 } else { 5 })));
        });
        facts.node = Some(Arc::new(Node { unready_since: node_down.then_some(NOW), ..node() }));
        facts.identity = Some(Identity::Unmatched { account: confirmed, mismatch: None });
        assert_eq!(releases(&facts, Mode::Own), case == 63, "case {case:06b}");
    }
}

#[test]
fn a_node_without_a_claim_must_have_been_down_for_five_minutes() {
    let released = |down_for| {
        let mut node = Node { unready_since: Some(ago(secs(down_for))), ..node() };
        node.meta.deleted = Some(NOW);
        let facts = deleting(secs(1), Sighting::NotFound, |_| {});
        let facts =
            Facts { task: Task::of_news(Hint::node(&node), NOW), claim: None, node: Some(Arc::new(node)), ..facts };
        actions(&facts, Mode::Own) == ["release_node"]
    };
    assert_eq!((released(300), released(301)), (false, true));
}

#[test]
fn a_terminate_is_preceded_by_a_cache_that_is_caught_up_and_a_live_read() {
    let need = |forget: fn(&mut ReadAt)| {
        let mut facts = deleting(secs(1), running(), |_| {});
        forget(&mut facts.read_at);
        decide(&facts, &policy(), NOW).err()
    };
    assert_eq!(need(|read| read.nodes = None), Some(Need::LiveNode));
    assert_eq!(need(|read| read.cache = None), Some(Need::CaughtUp));
}

#[test]
fn a_terminate_must_be_sent_within_five_seconds_of_its_oldest_evidence() {
    let mut facts = with_pods(deleting(mins(1), running(), |_| {}), vec![]);
    facts.read_at.pods = Some(ago(secs(3)));
    let send_by = facts.send_by(&[Action::Terminate(Attempt::First)]).unwrap();
    assert!(NOW < send_by && send_by <= NOW.plus(secs(2)));
    facts.forget_old_evidence(NOW);
    assert_eq!(decide(&facts, &policy(), NOW), Err(Need::Pods));
}

#[test]
fn a_second_not_found_releases_only_after_the_claim_is_read_again() {
    let mut facts = deleting(mins(1), Sighting::NotFound, |claim| {
        claim.conditions.set_block(Some(&Block::new(Reason::InstanceNotVisible, "")), ago(mins(1)))
    });
    facts.read_at.claim = None;
    assert_eq!(decide(&facts, &policy(), NOW), Err(Need::LiveClaim));
}

#[test]
fn a_zonal_shift_prevents_a_takeover_until_it_is_cleared_or_three_days_old() {
    let takes_over = |news: &[(&str, u64, bool)]| {
        let mut shifts = ZonalShifts::default();
        shifts.learn(
            news.iter().map(|&(zone, hours, active)| (zone.into(), Shift { at: ago(mins(hours * 60)), active })),
            NOW,
        );
        let facts = Facts { zonal_shifts: Some(shifts), ..deleting(mins(60), running(), |_| {}) };
        actions(&facts, Mode::Assist).contains(&"take_over")
    };
    assert!(!takes_over(&[("us-west-2a", 71, true)]));
    assert!(!takes_over(&[("us-west-2a", 1, true), ("us-west-2a", 2, false)]));
    assert!(takes_over(&[("us-west-2a", 1, false), ("us-west-2a", 2, true)]));
    assert!(takes_over(&[("us-west-2a", 72, true)]));
    assert!(takes_over(&[("us-west-2b", 1, true)]));
}

#[test]
fn no_time_in_a_message_makes_its_chain_last_for_good() {
    let far = Some(Timestamp::MAX);
    let mut task = Task::until(Hint::claim(&claim()), Timestamp::MAX, Timestamp::MAX);
    (task.memory.gone_since, task.memory.terminated_at, task.memory.failing_since) = (far, far, far);
    let task = task.capped(NOW, mins(5));
    assert_eq!((task.since, task.expires, task.memory.terminated_at), (NOW, NOW.plus(mins(15)), Some(NOW)));
    assert_eq!(task.clone().capped(NOW.plus(mins(10)), mins(5)), task);
}

#[test]
fn a_pod_is_waited_for_until_a_minute_past_its_deletion_time() {
    let terminates = |past| {
        let facts = deleting(mins(3), running(), |claim| {
            claim.conditions.advance(Stage::Drained, Truth::Unknown, "Draining", ago(mins(3)))
        });
        actions(&with_pods(facts, vec![Pod { deleted: Some(ago(secs(past))), ..pod("stuck") }]), Mode::Own)
            == ["terminate"]
    };
    assert_eq!((terminates(60), terminates(61)), (false, true));
}

#[test]
fn a_protected_pod_is_deleted_when_its_grace_period_would_pass_the_deadline() {
    let first_action = |left: i64| {
        let facts = deleting(mins(1), running(), |claim| {
            claim.meta.annotate(&vec![Note::Deadline.at(NOW + jiff::SignedDuration::from_secs(left))])
        });
        let facts = with_pods(facts, vec![Pod { do_not_disrupt: Some("true".into()), ..pod("job") }]);
        match &decide(&facts, &policy(), NOW).unwrap().actions[0] {
            Action::DeletePods(_, grace) => Some(grace.as_secs()),
            _ => None,
        }
    };
    assert_eq!([31, 30, 7, -100].map(first_action), [None, Some(30), Some(7), Some(1)]);
}

#[test]
fn assist_releases_only_thirty_seconds_after_terminated() {
    let after = |seconds| {
        let mut facts = deleting(mins(1), Sighting::Seen(instance(State::Terminated)), |_| {});
        facts.task.memory.gone_since = Some(ago(secs(seconds)));
        releases(&facts, Mode::Assist)
    };
    assert_eq!((after(29), after(30)), (false, true));
}

#[test]
fn assist_takes_over_a_claim_that_is_unblocked_and_has_not_moved_for_ten_minutes() {
    let takes_over = |facts: Facts| actions(&facts, Mode::Assist).contains(&"take_over");
    let still = |since| deleting(since, running(), |_| {});
    assert!(!takes_over(still(secs(599))));
    assert!(takes_over(still(secs(600))));
    assert!(!takes_over(with_pods(still(mins(60)), vec![Pod { do_not_disrupt: Some("true".into()), ..pod("job") }])));
    assert!(!takes_over(with_pods(still(mins(60)), vec![Pod { deleted: Some(NOW.plus(mins(5))), ..pod("leaving") }])));
    let blocked = |claim: &mut Claim| {
        claim.conditions.set_block(Some(&Block::new(Reason::PodDisruptionBudget, "")), ago(mins(50)))
    };
    assert!(!takes_over(deleting(mins(60), running(), blocked)), "it has only just been freed");
    assert!(!takes_over(deleting(mins(60), running(), |claim| claim
        .meta
        .annotate(&vec![Note::UnblockedAt.at(ago(mins(9)))]))));
}

#[test]
fn only_successful_reads_count_toward_a_takeover() {
    let (mut watch, lease) = (LeaseWatch::default(), Some(Renewal { at: ago(mins(60)), lasts: secs(15) }));
    let read = |watch: &mut LeaseWatch, lease, second| watch.read(lease, NOW.plus(secs(second)), secs(20));
    assert_eq!(read(&mut watch, None, 0), Karpenter::Unseen);
    assert_eq!([0, 10].map(|second| read(&mut watch, lease, second)), [Karpenter::Expired; 2]);
    watch.failed();
    assert_eq!(
        [20, 600, 610].map(|second| read(&mut watch, lease, second)),
        [Karpenter::Expired, Karpenter::Expired, Karpenter::Down]
    );
    assert_eq!(read(&mut watch, None, 620), Karpenter::Down);
    assert_eq!(read(&mut watch, Some(Renewal { at: ago(mins(30)), lasts: secs(15) }), 630), Karpenter::Alive);
}

#[test]
fn a_zone_belongs_to_the_region_that_it_starts_with() {
    let outside =
        |zone: &str| Provider::parse(&format!("aws:///{zone}/i-0123456789abcdef0")).zone_outside("us-west-2").is_some();
    assert_eq!(
        ["us-west-2a", "us-west-2-lax-1a", "us-west-20a", "us-east-1a"].map(outside),
        [false, false, true, true]
    );
}

#[test]
fn an_instance_in_mid_launch_is_no_orphan() {
    let launching = Arc::new(Claim { provider: Provider::Unset, ..claim() });
    let named = Instance { claim_name: Some("claim".into()), ..instance(State::Running) };
    let only_launch_tags = instance(State::Running);
    let other_pool = Instance { nodepool: Some("other".into()), ..instance(State::Running) };
    let anothers = Instance { claim_name: Some("gone".into()), ..instance(State::Running) };
    let young = Instance { launched: Some(ago(mins(4))), ..other_pool.clone() };
    let orphans =
        |instance: Instance| Survey::take(&[instance], std::slice::from_ref(&launching), &policy(), NOW).orphans.len();
    assert_eq!([named, only_launch_tags, young, other_pool, anothers].map(orphans), [0, 0, 0, 1, 1]);
}

#[test]
fn a_sighting_first_clears_the_evidence_of_a_miss() {
    let missed =
        |claim: &mut Claim| claim.conditions.set_block(Some(&Block::new(Reason::InstanceNotVisible, "")), ago(mins(1)));
    let decision = decide(&deleting(mins(1), running(), missed), &policy(), NOW).unwrap();
    assert_eq!(
        (decision.actions, decision.outcome),
        (vec![Action::SetConditions(Conditions::default())], Outcome::Again)
    );
}

#[test]
fn the_right_account_does_not_outweigh_a_ready_node_that_it_cannot_see() {
    assert!(
        !Identity::Unmatched { account: true, mismatch: Some(Mismatch::Account { node: "a".into() }) }.is_confirmed()
    );
}

#[test]
fn a_drain_that_a_budget_has_just_freed_is_not_stalled() {
    let facts = deleting(mins(60), running(), |claim| {
        claim.conditions.advance(Stage::Drained, Truth::Unknown, "Draining", ago(mins(60)))
    });
    let mut facts = with_pods(facts, vec![pod("web")]);
    facts.evictions.insert(pod("web").uid, Eviction::Accepted);
    assert!(matches!(decide(&facts, &policy(), NOW).unwrap().outcome, Outcome::Retry { wait: Wait::Drain, .. }));
}

#[test]
fn assist_writes_its_own_failure_on_a_claim_only_if_it_lasts() {
    let writes = |failing_for| {
        let mut facts =
            Facts { failure: Some(Fault::unavailable("throttled")), ..deleting(mins(6), running(), |_| {}) };
        facts.task.memory.failing_since = Some(ago(secs(failing_for)));
        actions(&facts, Mode::Assist).contains(&"set_conditions")
    };
    assert_eq!((writes(59), writes(60)), (false, true));
}

#[test]
fn a_follow_that_cannot_check_a_cached_claim_is_retried() {
    let mut facts = Facts { failure: Some(Fault::unavailable("refused")), ..deleting(mins(1), running(), |_| {}) };
    facts.task.hint = Hint::Follow { record: Box::new(Record::of_claim(&claim(), &policy().cluster)) };
    assert!(matches!(decide(&facts, &policy(), NOW).unwrap().outcome, Outcome::Retry { wait: Wait::Error, .. }));
}

#[test]
fn durations_read_as_people_write_them_and_never_panic() {
    assert_eq!(
        ["90s", "1h30m", " 1H 30M ", "1.5h", "0"].map(read_duration),
        [90, 5400, 5400, 5400, 0].map(|count| Some(secs(count)))
    );
    assert_eq!(
        ["60", "-1s", "", "18446744073709551615s1000ms", "1844674407 3709551615s1000ms"].map(read_duration),
        [None; 5]
    );
}

#[test]
fn a_claim_that_another_replica_released_is_recorded_again_but_counted_once() {
    let follow = |finished_by, karpenter, outlived_claim| {
        let record = Box::new(Record { finished_by, ..Record::of_claim(&claim(), &policy().cluster) });
        let mut facts = Facts::new(Task::of_news(Hint::Follow { record }, NOW), karpenter);
        facts.sighting = Some((Sighting::Seen(instance(State::Terminated)), NOW));
        facts.task.memory.outlived_claim = outlived_claim;
        actions(&facts, Mode::Own)
    };
    assert_eq!(follow(Finisher::Reaper, Karpenter::Unseen, false), ["record_again"]);
    // In each of these, whoever removed the finalizer may have made no record.
    assert_eq!(follow(Finisher::Reaper, Karpenter::Alive, false), ["record"]);
    assert_eq!(follow(Finisher::Reaper, Karpenter::Unseen, true), ["record"]);
    assert_eq!(follow(Finisher::Unknown, Karpenter::Unseen, false), ["record"]);
}

#[test]
fn an_instance_that_outlives_a_terminate_and_loses_its_tags_is_no_longer_shown_as_terminating() {
    let untagged = Sighting::Seen(Instance { owners: vec![], ..instance(State::Running) });
    let facts = deleting(mins(2), untagged, |claim| claim.conditions.reach(Stage::InstanceTerminating, ago(mins(1))));
    let removes = |action: &Action| matches!(action, Action::SetConditions(conditions) if conditions.get(Stage::InstanceTerminating).is_none());
    assert!(decide(&facts, &policy(), NOW).unwrap().actions.iter().any(removes));
}

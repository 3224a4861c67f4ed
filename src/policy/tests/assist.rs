//! When Karpenter is left to it, and when not.

use super::*;

#[test]
fn a_zonal_shift_prevents_a_takeover_until_it_is_cleared_or_three_days_old() {
    let takes_over = |news: &[(&str, u64, bool)]| {
        let mut shifts = ZonalShifts::default();
        shifts.learn(
            news.iter().map(|&(zone, hours, active)| (zone.into(), Shift { at: ago(mins(hours * 60)), active })),
            NOW,
        );
        let mut facts = deleting(mins(60), running(), |_| {});
        facts.observed.zonal_shifts = Some(shifts);
        actions(&facts, Mode::Assist).contains(&"take_over")
    };
    assert!(!takes_over(&[("us-west-2a", 71, true)]));
    assert!(!takes_over(&[("us-west-2a", 1, true), ("us-west-2a", 2, false)]));
    assert!(takes_over(&[("us-west-2a", 1, false), ("us-west-2a", 2, true)]));
    assert!(takes_over(&[("us-west-2a", 72, true)]));
    assert!(takes_over(&[("us-west-2b", 1, true)]));
}

#[test]
fn assist_releases_only_thirty_seconds_after_terminated() {
    let after = |seconds| {
        let mut facts = deleting(mins(1), Description::Found(instance(InstanceState::Terminated)), |_| {});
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
        .annotate(&vec![Annotation::UnblockedAt.at(ago(mins(9)))]))));
}

#[test]
fn a_drain_stands_still_only_from_when_its_last_pod_left() {
    let next = |seen_for: u64, noted: Option<(usize, u64)>| {
        let note = noted.map(|(count, age)| Annotation::Standstill.json(&PodCount { count, since: ago(secs(age)) }));
        let long_deleted = deleting(mins(60), running(), |claim| claim.meta.annotate(&Vec::from_iter(note)));
        let mut facts = with_pods(long_deleted, vec![pod("web")]);
        facts.answers.evictions.insert(pod("web").uid, Eviction::WouldPass);
        facts.task.memory.pods = Some(PodCount { count: 1, since: ago(secs(seen_for)) });
        actions(&facts, Mode::Assist)
    };
    assert!(next(59, None).is_empty() && next(59, Some((2, 3000))).is_empty() && next(0, Some((1, 299))).is_empty());
    assert_eq!(next(60, None), ["annotate"]);
    assert!(!next(0, Some((1, 599))).contains(&"take_over") && next(0, Some((1, 600))).contains(&"take_over"));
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
fn assist_writes_its_own_failure_on_a_claim_only_if_it_lasts() {
    let writes = |failing_for| {
        let mut facts = deleting(mins(6), running(), |_| {});
        facts.answers.failure = Some(Fault::unavailable("throttled"));
        facts.task.memory.failing_since = Some(ago(secs(failing_for)));
        actions(&facts, Mode::Assist).contains(&"set_conditions")
    };
    assert_eq!((writes(59), writes(60)), (false, true));
}

#[test]
fn a_stuck_volume_is_named_beside_a_karpenter_that_writes_no_conditions() {
    let reason_after = |seconds| {
        let mut facts = with_pods(deleting(mins(2), running(), |_| {}), vec![]);
        facts.observed.attachments =
            vec![Arc::new(Attachment { meta: node().meta, node: "node".into(), volume: Some("data".into()) })];
        facts.observed.kept_volumes = Some(vec![]);
        facts.task.memory.pods = Some(PodCount { count: 0, since: ago(secs(seconds)) });
        let outcome = decide(&facts, &Policy { mode: Mode::Assist, ..policy() }, NOW).unwrap().outcome(&facts, None);
        outcome?.pause()?.block.as_ref().map(|block| block.reason)
    };
    assert_eq!((reason_after(29), reason_after(30)), (None, Some(Reason::VolumeAttachment)));
}

#[test]
fn a_dry_run_is_only_for_the_leaving_tier_of_a_drain_that_stands_still() {
    let asked = |seconds| {
        let mut facts =
            with_pods(deleting(mins(1), running(), |_| {}), vec![pod("web"), Pod { daemon: true, ..pod("agent") }]);
        facts.task.memory.pods = Some(PodCount { count: 2, since: ago(secs(seconds)) });
        decide(&facts, &Policy { mode: Mode::Assist, ..policy() }, NOW).unwrap().actions().to_vec()
    };
    assert_eq!((asked(14), asked(15)), (vec![], vec![Action::TryEvict(vec![pod("web")])]));
}

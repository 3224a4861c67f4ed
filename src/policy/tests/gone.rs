//! When an instance counts as gone, and when as ours to end.

use super::*;

#[test]
fn a_claim_without_a_provider_id_is_held_for_five_minutes() {
    let aged = |age| {
        deleting(secs(1), Description::NotFound, |claim| {
            (claim.provider, claim.meta.created) = (Provider::Unset, ago(secs(age)))
        })
    };
    assert!(!releases(&aged(300), Mode::Own));
    assert!(releases(&aged(301), Mode::Own));
    let mismatch = Some(Mismatch::Cluster { instance: instance(InstanceState::Running).id, owner: "green".into() });
    let mut facts = aged(301);
    facts.observed.identity = Some(Identity::Unmatched { account: true, mismatch });
    assert!(!releases(&facts, Mode::Own));
}

#[test]
fn not_found_is_believed_exactly_when_all_its_evidence_is_there() {
    for case in 0..64 {
        let [missed_now, old, node_down, missed_before, long_ago, confirmed] =
            [0, 1, 2, 3, 4, 5].map(|bit| case >> bit & 1 == 1);
        let mut facts = deleting(mins(1), if missed_now { Description::NotFound } else { running() }, |claim| {
            claim.conditions.reach(ConditionType::Launched, ago(secs(if old { 301 } else { 300 })));
            let block = Block::new(if missed_before { Reason::InstanceNotVisible } else { Reason::Stalled }, "");
            claim.conditions.set_block(Some(&block), ago(secs(if long_ago { 6 } else { 5 })));
        });
        facts.observed.node = Some(Arc::new(Node { unready_since: node_down.then_some(NOW), ..node() }));
        facts.observed.identity = Some(Identity::Unmatched { account: confirmed, mismatch: None });
        assert_eq!(releases(&facts, Mode::Own), case == 63, "case {case:06b}");
    }
}

#[test]
fn a_node_without_a_claim_must_have_been_down_for_five_minutes() {
    let released = |down_for| {
        let mut node = Node { unready_since: Some(ago(secs(down_for))), ..node() };
        node.meta.deleted = Some(NOW);
        let mut facts = deleting(secs(1), Description::NotFound, |_| {});
        facts.task = Task::of_event(Hint::node(&node), NOW);
        facts.observed.claim = None;
        facts.observed.node = Some(Arc::new(node));
        actions(&facts, Mode::Own) == ["release_node"]
    };
    assert_eq!((released(300), released(301)), (false, true));
}

#[test]
fn a_terminate_is_preceded_by_a_cache_that_is_caught_up_and_a_live_read() {
    let need = |forget: fn(&mut ReadAt)| {
        let mut facts = deleting(secs(1), running(), |_| {});
        forget(&mut facts.observed.read_at);
        decide(&facts, &policy(), NOW).err()
    };
    assert_eq!(need(|read| read.nodes = None), Some(Need::LiveNode));
    assert_eq!(need(|read| read.cache = None), Some(Need::CaughtUp));
}

#[test]
fn a_terminate_must_be_sent_within_five_seconds_of_its_oldest_evidence() {
    let mut facts = with_pods(deleting(mins(1), running(), |_| {}), vec![]);
    facts.observed.read_at.pods = Some(ago(secs(3)));
    let send_by = facts.send_by(&[Action::Terminate(Attempt::First, Allowance::Whole)]).unwrap();
    assert!(NOW < send_by && send_by <= NOW.plus(secs(2)));
    facts.forget_old_evidence(NOW);
    assert_eq!(decide(&facts, &policy(), NOW).err(), Some(Need::Pods));
}

#[test]
fn a_second_not_found_releases_only_after_the_claim_is_read_again() {
    let mut facts = deleting(mins(1), Description::NotFound, |claim| {
        claim.conditions.set_block(Some(&Block::new(Reason::InstanceNotVisible, "")), ago(mins(1)))
    });
    facts.observed.read_at.claim = None;
    assert_eq!(decide(&facts, &policy(), NOW).err(), Some(Need::LiveClaim));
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
fn seeing_the_instance_first_clears_the_evidence_of_a_miss() {
    let missed =
        |claim: &mut Claim| claim.conditions.set_block(Some(&Block::new(Reason::InstanceNotVisible, "")), ago(mins(1)));
    let facts = deleting(mins(1), running(), missed);
    assert_eq!(decide(&facts, &policy(), NOW).unwrap().actions(), [Action::SetConditions(Conditions::default())]);
    assert_eq!(outcome(&facts), None);
}

#[test]
fn the_right_account_does_not_outweigh_a_ready_node_that_it_cannot_see() {
    assert!(
        !Identity::Unmatched { account: true, mismatch: Some(Mismatch::Account { node: "a".into() }) }.is_confirmed()
    );
}

#[test]
fn an_instance_that_outlives_a_terminate_and_loses_its_tags_is_no_longer_shown_as_terminating() {
    let untagged = Description::Found(Instance { owners: vec![], ..instance(InstanceState::Running) });
    let facts =
        deleting(mins(2), untagged, |claim| claim.conditions.reach(ConditionType::InstanceTerminating, ago(mins(1))));
    let removes = |action: &Action| matches!(action, Action::SetConditions(conditions) if conditions.get(ConditionType::InstanceTerminating).is_none());
    assert!(decide(&facts, &policy(), NOW).unwrap().actions().iter().any(removes));
}

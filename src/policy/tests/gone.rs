//! When an instance counts as gone, and when as ours to end.

use super::*;

#[test]
fn a_claim_without_a_provider_id_is_held_while_a_launch_may_be_under_way() {
    assert!(!releases(&unlaunched(300, 60), Mode::Own));
    assert!(!releases(&unlaunched(9999, 29), Mode::Own));
    assert!(releases(&unlaunched(301, 30), Mode::Own));
    let mismatch = Mismatch::Cluster { instance: instance(InstanceState::Running).id, owner: "green".into() };
    for identity in [Identity::Wrong(mismatch), unconfirmed(false, EksDoubt::NoSuchCluster)] {
        let mut facts = unlaunched(301, 30);
        facts.observed.identity = Some(identity);
        assert!(!releases(&facts, Mode::Own));
    }
}

/// Made and deleted that many seconds ago.
fn unlaunched(made: u64, deleted: u64) -> Facts {
    deleting(secs(deleted), Description::NotFound, |claim| {
        (claim.provider, claim.meta.created) = (Provider::Unset, ago(secs(made)))
    })
}

fn unconfirmed(account_id_matches: bool, eks: EksDoubt) -> Identity {
    Identity::Unconfirmed { account_id_matches, eks }
}

#[test]
fn only_a_claimless_instance_of_its_own_pool_and_time_holds_a_claim_without_a_provider_id() {
    let holds = |instance: Instance| {
        let mut facts = unlaunched(3600, 1800);
        facts.observed.claimless = Some([instance].into());
        !releases(&facts, Mode::Own)
    };
    let launched = |minutes| Instance { launched: Some(ago(mins(minutes))), ..instance(InstanceState::Running) };
    let named = |name: &str, instance| Instance { claim_name: Some(name.into()), ..instance };
    let dying = Instance { state: InstanceState::ShuttingDown, ..launched(59) };
    assert_eq!([launched(59), launched(30), dying, named("claim", launched(99))].map(holds), [true; 4]);
    let other_pool = Instance { nodepool: Some("other".into()), ..launched(59) };
    assert_eq!([launched(62), launched(27), other_pool, named("other", launched(59))].map(holds), [false; 4]);
}

#[test]
fn an_account_id_never_confirms_a_cluster_and_counts_only_where_eks_has_no_namesake() {
    let unanswered = EksDoubt::Unanswered(Fault::unavailable("denied"));
    for (eks, is_right_account) in
        [(EksDoubt::NoSuchCluster, true), (EksDoubt::AnotherServer, false), (unanswered, false)]
    {
        let identity = unconfirmed(true, eks);
        assert_eq!((identity.is_confirmed(), identity.is_right_account()), (false, is_right_account), "{identity:?}");
    }
}

#[test]
fn an_instance_that_may_be_another_claims_is_ended_only_after_a_consistent_list() {
    let tagged = |name: &str| Instance { claim_name: Some(name.into()), ..instance(InstanceState::Running) };
    let need = |name| decide(&deleting(secs(1), Description::Found(tagged(name)), |_| {}), &policy(), NOW).err();
    assert_eq!((need("claim"), need("other")), (None, Some(Need::ListedClaims)));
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
        facts.observed.identity = Some(unconfirmed(confirmed, EksDoubt::NoSuchCluster));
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
    assert_eq!(need(|read| read.claim = None), Some(Need::LiveClaim));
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
    assert!(outcome(&facts).is_none());
}

#[test]
fn an_instance_that_outlives_a_terminate_and_loses_its_tags_is_no_longer_shown_as_terminating() {
    let untagged = Description::Found(Instance { owners: vec![], ..instance(InstanceState::Running) });
    let facts =
        deleting(mins(2), untagged, |claim| claim.conditions.reach(ConditionType::InstanceTerminating, ago(mins(1))));
    let removes = |action: &Action| matches!(action, Action::SetConditions(conditions) if conditions.get(ConditionType::InstanceTerminating).is_none());
    assert!(decide(&facts, &policy(), NOW).unwrap().actions().iter().any(removes));
}

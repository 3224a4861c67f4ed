//! Moves at their timeouts.

use super::*;

/// One pod of `replicas` was detached `since` ago. The Deployment's other pods have been Ready for `ready`.
fn moving(replicas: i64, since: Duration, ready: &[Duration]) -> Facts {
    let lineage = Lineage { namespace: "default".into(), deployment: "web".into(), hash: "5d8f".into() };
    let mut old = pod("web");
    old.labels.insert(MOVING.into(), lineage.hash.clone());
    let open = Move {
        owner: None,
        pod: old.name.clone(),
        uid: old.uid.clone(),
        lineage: lineage.clone(),
        deployment_uid: old.uid.clone(),
        replicas,
        since: ago(since),
        until: ago(since).plus(mins(10)),
        by: Some("terminate".into()),
        called_off: None,
    };
    let spec = serde_json::json!({"replicas": replicas});
    let metadata = serde_json::json!({"name": "web", "uid": "web", "resourceVersion": "1", "creationTimestamp": NOW});
    let mut deployment: Deployment =
        serde_json::from_value(serde_json::json!({"metadata": metadata, "spec": spec})).unwrap();
    let replica = |span: &Duration| Replica {
        name: "other".into(),
        uid: pod("other").uid,
        hash: lineage.hash.clone(),
        ready_since: Some(ago(*span)),
        trouble: None,
    };
    deployment.pods = ready.iter().map(replica).collect();

    let excuse = |claim: &mut Claim| claim.meta.annotate(&vec![Annotation::AwaitedMoveAt.at(NOW)]);
    let mut facts = with_pods(deleting(mins(90), running(), excuse), vec![old]);
    Arc::make_mut(facts.observed.node.as_mut().unwrap()).meta.annotate(&vec![Annotation::of_moves(&[open])]);
    facts.observed.moves.parents.insert(lineage, Parent::Deployment(Box::new(deployment)));
    facts
}

fn listed_next(facts: &Facts) -> Move {
    match decide(facts, &policy(), NOW).unwrap().actions() {
        [Action::ListMoves(_, moves), ..] => moves[0].clone(),
        other => panic!("{other:?}"),
    }
}

#[test]
fn a_slow_move_is_no_stall_and_is_never_taken_over() {
    let facts = moving(1, mins(9), &[]);
    assert!(waits_for(outcome(&facts), Wait::Move));
    assert_eq!(actions(&facts, Mode::Assist), [""; 0]);
}

#[test]
fn a_long_wait_for_a_move_is_noted_on_the_claim_so_that_it_does_not_page() {
    let mut facts = moving(1, mins(9), &[]);
    Arc::make_mut(facts.observed.claim.as_mut().unwrap()).meta.annotations.remove(&Annotation::AwaitedMoveAt);
    let decision = decide(&facts, &Policy { mode: Mode::Assist, ..policy() }, NOW).unwrap();
    assert!(matches!(decision.actions(), [Action::Annotate(notes)] if *notes == [Annotation::AwaitedMoveAt.at(NOW)]));
}

#[test]
fn a_move_times_out_unless_another_replica_has_just_been_replaced() {
    assert!(listed_next(&moving(1, mins(10), &[])).failure().is_some());
    assert!(listed_next(&moving(3, mins(10), &[mins(60), mins(60)])).failure().is_some());
    let renewed = listed_next(&moving(3, mins(10), &[mins(60), mins(4)]));
    assert_eq!((renewed.is_open(), renewed.until), (true, NOW.plus(mins(6))));
    assert!(listed_next(&moving(3, mins(30), &[mins(60), mins(4)])).failure().is_some());
}

#[test]
fn a_replaced_pod_that_karpenter_leaves_is_evicted_at_the_timeout_and_put_back_only_if_that_is_refused() {
    assert_eq!(actions(&moving(1, mins(9), &[mins(8)]), Mode::Assist), [""; 0]);
    let mut facts = moving(1, mins(10), &[mins(8)]);
    assert_eq!(actions(&facts, Mode::Assist), ["evict"]);
    facts.answers.evictions.insert(pod("web").uid, Eviction::Refused("no".into()));
    assert!(listed_next(&facts).failure().is_some());
}

//! Forcing, and telling a block's owners.

use super::*;

fn forcing() -> Policy {
    let mut policy = Policy { notify_after: mins(10_000), ..policy() };
    policy.force.cluster.after = After::Lasting(mins(120));
    policy
}

/// Deleted that long ago, already showing its block, and with its one pod refused by a budget.
fn held(since: Duration, edit: impl FnOnce(&mut Claim)) -> Facts {
    let mut facts = with_pods(deleting(since, running(), edit), vec![pod("web")]);
    facts.observed.budgets = Some(vec![budget("web")]);
    facts.observed.claims = Some([].into());
    facts.answers.evictions.insert(pod("web").uid, Eviction::Budget { name: "web".into(), retry_after: None });
    for action in decide(&facts, &policy(), NOW).unwrap().actions() {
        let claim = Arc::make_mut(facts.observed.claim.as_mut().unwrap());
        match action {
            Action::Annotate(annotations) => claim.meta.annotate(annotations),
            Action::SetConditions(conditions) => claim.conditions = conditions.clone(),
            _ => {}
        }
    }
    facts
}

fn warned(ago_by: Duration, pod: &str) -> impl FnOnce(&mut Claim) {
    let warning = ForceWarning::new(ago(ago_by), vec![pod.parse().unwrap()]);
    let notes =
        vec![Annotation::ForceWarning.json(&warning), Annotation::ForceTurn.at(NOW), Annotation::RemindedAt.at(NOW)];
    move |claim| claim.meta.annotate(&notes)
}

fn first_action(facts: &Facts) -> &'static str {
    decide(facts, &forcing(), NOW).unwrap().actions().first().map_or("none", Into::into)
}

#[test]
fn a_force_needs_both_its_times_and_a_week_old_claim_is_warned_first() {
    assert_eq!(first_action(&held(mins(60), |_| {})), "none");
    assert_eq!(first_action(&held(mins(61), |_| {})), "warn_tenants");
    assert_eq!(first_action(&held(mins(7 * 24 * 60), |_| {})), "warn_tenants");
    assert_eq!(first_action(&held(mins(120), warned(mins(61), "web"))), "none");
    assert_eq!(first_action(&held(mins(121), warned(mins(60), "web"))), "none");
    assert_eq!(first_action(&held(mins(121), warned(mins(61), "web"))), "force");
}

#[test]
fn a_stopping_pod_is_given_until_the_deadline_before_karpenter_can_see_that() {
    let mut facts = held(mins(999), |claim| {
        let warning = ForceWarning::new(ago(mins(999)), vec![pod("web").uid, pod("slow").uid]);
        claim.meta.annotate(&vec![Annotation::ForceWarning.json(&warning), Annotation::ForceTurn.at(NOW)])
    });
    let slow = Pod { stopping_since: Some(ago(mins(10))), deleted: Some(NOW.plus(mins(50))), ..pod("slow") };
    facts.observed.pods.as_mut().unwrap().push(slow);
    let decision = decide(&facts, &forcing(), NOW).unwrap();
    let [Action::DeletePods(pods, deadline), Action::Force(_), ..] = decision.actions() else { panic!("{decision:?}") };
    assert_eq!(pods.iter().map(|pod| pod.grace_until(*deadline, NOW)).collect::<Vec<_>>(), [15 * 60]);

    facts.answers.evictions.insert(pod("slow").uid, Eviction::Refused("a webhook timed out".into()));
    assert_eq!(first_action(&facts), "force");
}

#[test]
fn a_newly_seen_pod_starts_the_warning_again() {
    assert_eq!(first_action(&held(mins(999), warned(mins(999), "another"))), "warn_tenants");
}

#[test]
fn a_warning_stands_only_once_every_event_exists() {
    for (all_exist, next) in [(false, "none"), (true, "annotate")] {
        let mut facts = held(mins(999), |_| {});
        facts.answers.warned = Some((vec![pod("web").uid], all_exist));
        assert_eq!(first_action(&facts), next);
    }
}

#[test]
fn nothing_is_forced_past_a_webhook_or_a_sooner_deadline_or_while_karpenter_is_down() {
    let due = || held(mins(999), warned(mins(999), "web"));
    let mut refused = due();
    refused.answers.evictions.insert(pod("web").uid, Eviction::Refused("moving it".into()));
    let mut sooner = due();
    Arc::make_mut(sooner.observed.claim.as_mut().unwrap())
        .meta
        .annotate(&vec![Annotation::Deadline.at(NOW.plus(mins(4)))]);
    let mut expired = due();
    expired.observed.karpenter = Karpenter::Expired;
    for facts in [refused, sooner, expired] {
        let decision = decide(&facts, &forcing(), NOW).unwrap();
        assert!(!decision.actions().iter().any(|action| matches!(action, Action::Force(_) | Action::WarnTenants(_))));
    }
    let mut unasked = due();
    unasked.answers.evictions.clear();
    let assist = Policy { mode: Mode::Assist, ..forcing() };
    assert!(matches!(decide(&unasked, &assist, NOW).unwrap().actions(), [Action::TryEvict(_)]));
}

#[test]
fn a_forced_claim_counts_toward_the_limit_until_its_deadline() {
    let beside = |deadline: Timestamp| {
        let mut other = claim();
        other.meta.uid = "other".parse().unwrap();
        let marks = [Annotation::ForceTurn, Annotation::ForcedAt].map(|key| key.at(ago(mins(5))));
        other.meta.annotate(&[&marks[..], &[Annotation::Deadline.at(deadline)]].concat());
        let mut facts = held(mins(999), warned(mins(999), "web"));
        facts.observed.claims = Some([Arc::new(other)].into());
        first_action(&facts)
    };
    assert_ne!(beside(NOW.plus(secs(1))), "force");
    assert_eq!(beside(NOW), "force");
}

#[test]
fn a_post_that_a_crash_left_on_the_claim_is_queued_again_after_a_minute() {
    let posts = |age| {
        let post = Post::new(PostType::Blocked, "id".into(), ago(secs(age)));
        let facts = held(mins(1), |claim| claim.meta.annotate(&vec![Annotation::Unposted.json(&post)]));
        let decision = decide(&facts, &Policy { has_webhook: true, ..policy() }, NOW).unwrap();
        decision.actions().iter().any(|action| matches!(action, Action::Post(post) if post.id == "id"))
    };
    assert_eq!((posts(59), posts(60)), (false, true));
}

#[test]
fn a_pod_whose_grace_period_would_be_cut_is_warned_too_and_only_once() {
    let warned_with = |other: Pod| {
        let mut facts = held(mins(999), |_| {});
        facts.answers.evictions.insert(other.uid.clone(), Eviction::Accepted);
        facts.observed.pods.as_mut().unwrap().push(other);
        let decision = decide(&facts, &forcing(), NOW).unwrap();
        let [Action::WarnTenants(events)] = decision.actions() else { panic!("{:?}", decision.actions()) };
        assert!(events.iter().all(|(_, event)| event.gist.is_some()));
        events.len()
    };
    let slow = |grace| Pod { grace, ..pod("slow") };
    let leaving = |left| Pod { deleted: Some(NOW.plus(left)), ..slow(mins(999)) };
    assert_eq!([slow(mins(5)), slow(mins(6)), leaving(mins(5)), leaving(mins(600))].map(warned_with), [1, 2, 1, 2]);
}

#[test]
fn owners_count_as_told_only_once_their_events_exist_and_the_post_does_not_wait_for_that() {
    let policy = Policy { notify_after: secs(0), has_webhook: true, ..policy() };
    let next = |answer: Option<bool>| {
        let mut facts = held(mins(1), |_| {});
        facts.answers.notified.extend(answer.map(|exist| (pod("web").uid, exist)));
        match &decide(&facts, &policy, NOW).unwrap().actions()[0] {
            Action::Annotate(annotations) => Some(annotations[0].0),
            _ => None,
        }
    };
    let expected = [None, Some(Annotation::Told), Some(Annotation::ToldWebhook)];
    assert_eq!([None, Some(true), Some(false)].map(next), expected);
}

#[test]
fn a_pod_under_a_budget_that_is_newer_than_the_list_starts_the_warning_again() {
    let mut facts = held(mins(999), warned(mins(999), "web"));
    facts.observed.pods.as_mut().unwrap().push(pod("worker"));
    facts.answers.evictions.insert(pod("worker").uid, Eviction::Budget { name: "new".into(), retry_after: None });
    let decision = decide(&facts, &forcing(), NOW).unwrap();
    for action in decision.actions() {
        if let Action::Annotate(annotations) = action {
            Arc::make_mut(facts.observed.claim.as_mut().unwrap()).meta.annotate(annotations);
        } else if let Action::SetConditions(conditions) = action {
            Arc::make_mut(facts.observed.claim.as_mut().unwrap()).conditions = conditions.clone();
        }
    }
    assert_eq!(first_action(&facts), "warn_tenants");

    facts.forget_old_evidence(NOW.plus(secs(10)));
    assert!(facts.observed.budgets.is_none());
}

#[test]
fn a_force_is_not_sent_on_a_list_of_pods_from_before_a_freeze() {
    let mut facts = held(mins(60), |_| {});
    facts.observed.read_at.pods = Some(ago(secs(5)));
    assert!(facts.send_by(&[Action::Force(vec![])]).is_some_and(|send_by| send_by < NOW));
    facts.forget_old_evidence(NOW);
    assert!(facts.observed.pods.is_none());
}

#[test]
fn a_tenant_puts_a_force_off_only_to_a_time_within_max_delay_and_the_operators_window() {
    // It is Friday, at 8:00 UTC.
    let due = |window: &str, not_before: Option<&str>, wanted: Option<&str>| {
        let mut policy = Policy { window: window.parse().unwrap(), ..forcing() };
        policy.force.cluster.max_delay = mins(30 * 60);
        let mut facts = held(mins(121), warned(mins(61), "web"));
        let say = Say { not_before: not_before.map(Into::into), window: wanted.map(Into::into) };
        facts.observed.says = Some([("default".into(), say)].into());
        facts.answers.warned = Some((vec![pod("web").uid], true));
        facts.answers.notified.insert(pod("web").uid, true);
        match decide(&facts, &policy, NOW).unwrap().actions() {
            [Action::Force(_), ..] => "now".into(),
            [Action::Annotate(notes), ..] => {
                let warning: ForceWarning = serde_json::from_str(notes[0].1.as_ref().unwrap()).unwrap();
                warning.due.unwrap().strftime("%a %H:%M").to_string()
            }
            other => panic!("{other:?}"),
        }
    };
    assert_eq!(due("always", Some("2027-01-15 12:00"), None), "Fri 12:00");
    assert_eq!(due("always", Some("2027-01-01"), Some("7:00-9:00")), "now");
    assert_eq!(due("always", Some("2027-01-15T12:00:00+01:00"), Some("7:00-9:00")), "Sat 07:00");
    assert_eq!(due("always", None, Some("Sun")), "Sat 13:59");
    assert_eq!(due("always", Some("soon"), Some("20:00-20:02")), "now");
    assert_eq!(due("7:00-9:00", None, Some("8:30-12:00")), "Fri 08:30");
    assert_eq!(due("7:00-9:00", Some("2030-01-01"), None), "Sat 08:44");
    assert_eq!(due("Fri 7:00-9:00", None, Some("Sat")), "Fri 08:44");
}

#[test]
fn a_further_pod_at_stake_gets_its_warning_but_does_not_start_max_delay_again() {
    let mut policy = forcing();
    policy.force.cluster.max_delay = mins(600);
    let earlier =
        ForceWarning { delay_from: Some(ago(mins(510))), ..ForceWarning::new(ago(mins(570)), vec![pod("other").uid]) };
    let mut facts = held(mins(999), |claim| claim.meta.annotate(&vec![Annotation::ForceWarning.json(&earlier)]));
    facts.observed.says =
        Some([("default".into(), Say { not_before: Some("2099-01-01".into()), window: None })].into());
    facts.answers.warned = Some((vec![pod("web").uid], true));
    let decision = decide(&facts, &policy, NOW).unwrap();
    let [Action::Annotate(notes), ..] = decision.actions() else { panic!("{:?}", decision.actions()) };
    let warning: ForceWarning = serde_json::from_str(notes[0].1.as_ref().unwrap()).unwrap();
    assert_eq!((warning.at, warning.due, warning.delay_from), (NOW, Some(NOW.plus(mins(90))), earlier.delay_from));
}

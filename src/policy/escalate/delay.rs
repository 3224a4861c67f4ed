//! When a force may come, given the operator's window and what the tenants ask for within `max_delay`.

use super::{due::Due, events};
use crate::{
    model::{Claim, Pod, Say, TimeExt, Windows, Wish, mins},
    policy::{
        action::{Action, KubeEvent},
        facts::{Need, context::Context},
    },
};
use jiff::Timestamp;
use std::{collections::BTreeSet, time::Duration};

/// Windows that have not met by then are taken never to.
const MOST_STEPS: usize = 50;
const STEP_BACK: Duration = mins(15);

/// A time from which the claim may be forced.
#[derive(Clone, Copy)]
pub struct When {
    pub due: Timestamp,
    /// Whether it would be sooner but for a tenant.
    pub is_put_off: bool,
    /// Tenants can put it off to `max_delay` after this.
    pub delay_from: Timestamp,
}

/// The first, from then on and from now on, at which a force would end inside the window.
pub fn when(cx: Context, claim: &Claim, at_stake: &[&Pod], from: Timestamp) -> Result<Option<When>, Need> {
    let (rule, window) = (cx.policy.force.rule(claim), cx.policy.force_window(claim.nodepool.as_deref()));
    let next_room = |from: Timestamp| window.next_room_for(rule.grace, from);
    let (Some(first), Some(unasked)) = (next_room(from), next_room(from.max(cx.now))) else { return Ok(None) };
    let delay_from = claim.force_warning().and_then(|last| last.delay_from).map_or(first, |last| last.min(first));
    let limit = delay_from.plus(rule.max_delay);
    if limit <= unasked || at_stake.is_empty() {
        return Ok(Some(When { due: unasked, is_put_off: false, delay_from }));
    }
    let says = at_stake.iter().map(|pod| says_of(cx, pod)).collect::<Result<BTreeSet<_>, _>>()?;
    let wishes: Vec<_> = says.into_iter().map(|says| wish(says, rule.grace)).collect();
    let not_before = wishes.iter().filter_map(|wish| wish.not_before).fold(unasked, Ord::max);
    let windows: Vec<_> = wishes.iter().filter_map(|wish| wish.window.as_ref()).chain([window]).collect();
    let due = first_in_all(&windows, rule.grace, not_before, limit)
        .unwrap_or_else(|| last_room(window, rule.grace, limit, unasked));
    Ok(Some(When { due, is_put_off: due > unasked, delay_from }))
}

/// The pod's own, and its namespace's.
fn says_of<'a>(cx: Context<'a>, pod: &'a Pod) -> Result<(&'a Say, Option<&'a Say>), Need> {
    Ok((&pod.say, cx.facts.observed.says.as_ref().ok_or(Need::Says)?.get(&pod.namespace)))
}

/// Each value of the pod's that can be read takes the place of the namespace's.
fn wish((of_pod, of_namespace): (&Say, Option<&Say>), grace: Duration) -> Wish {
    let (own, shared) = (of_pod.read(grace), of_namespace.map(|say| say.read(grace)).unwrap_or_default());
    let ignored = own.ignored.into_iter().map(|why| format!("This pod's annotation {why}"));
    Wish {
        not_before: own.not_before.or(shared.not_before),
        window: own.window.or(shared.window),
        ignored: ignored
            .chain(shared.ignored.into_iter().map(|why| format!("Its namespace's annotation {why}")))
            .collect(),
    }
}

fn first_in_all(windows: &[&Windows], grace: Duration, mut time: Timestamp, latest: Timestamp) -> Option<Timestamp> {
    for _ in 0..MOST_STEPS {
        let next = windows.iter().try_fold(time, |time, window| window.next_room_for(grace, time));
        match next.filter(|next| *next <= latest)? {
            next if next == time => return Some(time),
            next => time = next,
        }
    }
    None
}

/// About the last time by `latest` that the window has room, with a minute in which to begin.
fn last_room(window: &Windows, grace: Duration, latest: Timestamp, earliest: Timestamp) -> Timestamp {
    let tries = std::iter::successors(Some(latest), |time| Some(time.minus(STEP_BACK)));
    let mut rooms =
        tries.take_while(|time| *time > earliest).filter_map(|time| window.next_room_for(grace + mins(1), time));
    rooms.find(|room| *room <= latest).unwrap_or(earliest)
}

/// An Event for each value that cannot be read. Its name makes a repeat in the same round a conflict.
pub fn tell_of_ignored(cx: Context, claim: &Claim, at_stake: &[&Pod]) -> Result<Option<Due>, Need> {
    let (rule, mut events) = (cx.policy.force.rule(claim), vec![]);
    for &pod in
        at_stake.iter().filter(|pod| !rule.max_delay.is_zero() && !cx.facts.answers.notified.contains_key(&pod.uid))
    {
        let event =
            |why| KubeEvent { round: events::round(claim, cx.now), ..KubeEvent::warning("AnnotationIgnored", why) };
        events.extend(wish(says_of(cx, pod)?, rule.grace).ignored.into_iter().map(|why| (pod.into(), event(why))));
    }
    Ok((!events.is_empty()).then(|| Due::Now(vec![Action::NotifyTenants(events)])))
}

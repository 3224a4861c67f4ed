//! `status` for a terminal.

use super::story::{Moment, Story};
use crate::{
    cli::blockers,
    cli::clusters::Keyed,
    cli::markdown,
    cli::output::{self, aligned, cell, count, distinct, fitted, relative, span, wrapped},
    cli::plugin::as_typed,
    model::{Block, Finding, MoveStatus, Reason, Remedy, TimeExt, secs},
};
use console::style;
use jiff::Timestamp;
use std::{cmp::Reverse, collections::BTreeMap};

pub fn table(stories: &[Keyed<Story>], now: Timestamp) -> String {
    let row = |story: &Keyed<Story>| [name(story), status(story), age(story), deadline(story, now), held_by(story)];
    fitted(["NAME", "STATUS", "AGE", "DEADLINE", "HELD BY"], stories.iter().map(row))
}

pub fn as_markdown(stories: &[Keyed<Story>], now: Timestamp) -> String {
    let cells = |story: &Keyed<Story>| [name(story), status(story), age(story), deadline(story, now)];
    let rows = stories.iter().map(|story| (cells(story), &story.blockers[..]));
    markdown::table_of_blockers(["NAME", "STATUS", "AGE", "DEADLINE"], rows)
}

/// With no age, so that it changes only when the termination does.
pub fn standing(story: &Story) -> String {
    let parts = [
        Some(status(story)),
        Some(held_by(story)).filter(|pods| pods != output::NONE).map(|pods| format!("held by {pods}")),
        story.force_at.map(|time| format!("force at {}", time.whole())),
        story.deadline.map(|time| format!("deadline at {time}")),
        story.error.as_ref().map(|error| format!("incomplete: {error}")),
    ];
    Vec::from_iter(parts.into_iter().flatten()).join(", ")
}

fn status(story: &Story) -> String {
    match &story.blocker {
        Some(_) => blocker(story),
        None if story.moves.is_empty() => cell(story.step),
        None => "Moving".into(),
    }
}

pub fn wide_table(stories: &[Keyed<Story>], now: Timestamp) -> String {
    let row = |story: &Keyed<Story>| {
        let owners = distinct(story.blockers.iter().filter_map(|blocker| blocker.owner.clone()));
        [
            name(story),
            cell(story.step),
            age(story),
            cell(story.instance_id.as_ref()),
            story.instance_state.clone().unwrap_or("<unknown>".into()),
            blocker(story),
            deadline(story, now),
            cell(story.node_pool.as_ref()),
            cell(story.node.as_ref()),
            owners,
            held_by(story),
        ]
    };
    let header =
        ["NAME", "STEP", "AGE", "INSTANCE", "STATE", "BLOCKER", "DEADLINE", "NODEPOOL", "NODE", "OWNERS", "HELD BY"];
    output::table(header, stories.iter().map(row))
}

fn name(story: &Keyed<Story>) -> String {
    story.qualified(&cell(story.name.as_ref()))
}

fn blocker(story: &Story) -> String {
    let more = if story.blockers.len() > 1 { format!("+{}", story.blockers.len() - 1) } else { String::new() };
    cell(story.blocker.as_ref().map(|block| format!("{}{more}", style(block.reason).red())))
}

fn age(story: &Story) -> String {
    cell(story.age_seconds.map(|age| span(secs(age))))
}

fn deadline(story: &Story, now: Timestamp) -> String {
    let force = story
        .force_at
        .map(|force| if force > now { format!("force {}", relative(force, now)) } else { "force due".into() });
    cell(force.or(story.deadline.map(|deadline| relative(deadline, now))))
}

fn held_by(story: &Story) -> String {
    let moving = story.moves.iter().map(|one| blockers::short_name(&one.namespace, &one.workload));
    distinct(story.blockers.iter().filter_map(blockers::workload).chain(moving))
}

pub fn summary(stories: &[Keyed<Story>]) -> String {
    let mut reasons = BTreeMap::new();
    for story in stories {
        for reason in Reason::distinct(story.blockers.iter().map(|blocker| blocker.reason)) {
            *reasons.entry(reason).or_insert(0) += 1;
        }
    }
    let mut reasons: Vec<_> = reasons.into_iter().collect();
    reasons.sort_by_key(|(_, claims)| Reverse(*claims));
    let reasons: Vec<_> = reasons.iter().map(|(reason, claims)| format!("{claims} by {reason}")).collect();
    let by = if reasons.is_empty() { String::new() } else { format!(" ({})", reasons.join(", ")) };
    let blocked = stories.iter().filter(|story| story.blocker.is_some()).count();
    let oldest = span(secs(stories.iter().filter_map(|story| story.age_seconds).max().unwrap_or(0)));
    let line =
        format!("{} terminating, the oldest for {oldest}; {blocked} blocked{by}.", count(stories.len(), "claim"));
    wrapped(&line, "").trim_end().into()
}

pub fn story(story: &Story, now: Timestamp) -> String {
    let state = story.instance_state.as_ref().map_or(String::new(), |state| format!(" ({state})"));
    let set_by = story.deadline_set_by.as_deref().unwrap_or_default();
    let fields = [
        ("NodeClaim", cell(story.name.as_ref())),
        ("NodePool", cell(story.node_pool.as_ref())),
        ("Node", cell(story.node.as_ref())),
        ("Instance", cell(story.instance_id.as_ref()) + &state),
        ("Step", cell(story.step)),
        (
            "Deadline",
            cell(story.deadline.map(|deadline| format!("{deadline} ({}), from {set_by}", relative(deadline, now)))),
        ),
    ];
    let mut text = aligned(&fields.map(|(name, value)| format!("{name}:\t{value}\n")).concat());
    if !story.timeline.is_empty() {
        text += "\nTimeline:\n";
        text.extend(story.timeline.iter().map(|moment| timeline_line(moment, now)));
    }
    text.extend(story.moves.iter().map(|one| move_lines(one, now)));
    text.extend(story.blockers.iter().map(|blocker| blocker_lines(blocker, story.move_command.as_ref())));
    // It may say more than the first blocker does, such as that a deadline is unreadable.
    let is_said = |block: &&Block| Finding::block(&story.blockers).is_some_and(|said| said.cause() == block.cause());
    if let Some(block) = story.blocker.as_ref().filter(|block| !is_said(block)) {
        text += &format!("\nAs the claim shows it:\n{}", wrapped(block.cause(), "  "));
    }
    if let (None, Some(note), []) = (&story.blocker, &story.note, &story.moves[..]) {
        let is_known = story.step.is_some() && story.error.is_none();
        let lead = if is_known { "No blocker was found" } else { "Note" };
        text += &format!("\n{}", wrapped(&format!("{lead}: {note}."), ""));
    }
    let is_a_remedy = |command: &&Remedy| story.blockers.iter().any(|blocker| blocker.remedy.as_ref() == Some(command));
    if let Some(command) = story.command.as_ref().filter(|command| !is_a_remedy(command)) {
        let has_pods = story.blockers.iter().any(|blocker| blocker.pod.is_some());
        let lead = if has_pods { "To override all of this, after a list of the pods at stake" } else { "Next, run" };
        text += &format!("\n{lead}:\n  {}\n", to_paste(command));
    }
    text
}

/// Named as typed first, since the name is not found again behind a colour code.
fn to_paste(command: &Remedy) -> String {
    style(as_typed(&command.to_string())).bold().to_string()
}

fn timeline_line(Moment { time, what }: &Moment, now: Timestamp) -> String {
    let lead = format!("  {}   {:<10}   ", time.whole(), relative(*time, now));
    lead.clone() + wrapped(what, &" ".repeat(lead.len())).trim_start()
}

fn move_lines(one: &MoveStatus, now: Timestamp) -> String {
    let timeout = one.until.map_or(String::new(), |until| format!(" The move times out {}.", relative(until, now)));
    let what = format!("Pod {}/{} ({}): {}.{timeout}", one.namespace, one.pod, one.workload, one.waits_for);
    format!("\n{}:\n{}", style("Moving").green().bold(), wrapped(&what, "  "))
}

fn blocker_lines(blocker: &Finding, move_command: Option<&Remedy>) -> String {
    let mut text =
        format!("\nBlocked by {}:\n{}", style(blocker.reason).red().bold(), wrapped(&(blocker.sentence() + "."), "  "));
    if let Some(why) = blocker.not_movable.as_ref().filter(|_| blocker.pod.is_some()) {
        text += &wrapped(&format!("It cannot be moved: {why}."), "  ");
    }
    if let Some(command) = move_command.filter(|_| blocker.movable == Some(true)) {
        text += &format!("  To move it, with no downtime:\n    {}\n", to_paste(command));
    }
    if let Some(remedy) = &blocker.remedy {
        text += &format!("  To lift it:\n    {}\n", to_paste(remedy));
    }
    text
}

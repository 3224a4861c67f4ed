//! A limit on how many claims undergo something at once, kept by replicas that share no lock.
//!
//! Each writes a turn on its claim and then lists all claims, so of two that race, at least one sees the other.

use crate::{
    model::{Annotation, Claim, TimeExt, mins, secs},
    policy::facts::{Need, context::Context},
};
use std::time::Duration;

/// The turn of a worker that died lapses. Its owner stops relying on it well before others do.
const TURN_LASTS: Duration = mins(2);
const TURN_USABLE: Duration = secs(30);

/// How far another claim is with the thing that is limited.
pub enum Progress {
    NotBegun,
    UnderWay,
    /// Finished, or under another limit.
    Irrelevant,
}

pub enum Turn {
    Go,
    /// Write the annotation, and ask again.
    Take,
    /// Keep it. The first in line do while the rest step back, so a race always has a winner.
    Wait,
    /// Remove the annotation, and ask again later.
    StepBack,
}

pub fn ask(
    cx: Context,
    claim: &Claim,
    key: Annotation,
    limit: usize,
    progress: impl Fn(&Claim) -> Progress,
) -> Result<Turn, Need> {
    let ours = claim.meta.time(key).filter(|taken| cx.now.after(*taken) < TURN_USABLE);
    let (mut others, mut ahead) = (0, 0);
    for other in cx.all_claims()?.iter().filter(|other| other.meta.uid != claim.meta.uid) {
        let Some(taken) = other.meta.time(key) else { continue };
        let is_ahead = match progress(other) {
            Progress::UnderWay => true,
            // The UID breaks a tie.
            Progress::NotBegun if cx.now.after(taken) < TURN_LASTS => {
                ours.is_none_or(|ours| (taken, &other.meta.uid) < (ours, &claim.meta.uid))
            }
            Progress::NotBegun | Progress::Irrelevant => continue,
        };
        others += 1;
        ahead += usize::from(is_ahead);
    }
    Ok(match ours {
        Some(_) if others < limit => Turn::Go,
        None if others < limit => Turn::Take,
        Some(_) if ahead < limit => Turn::Wait,
        Some(_) | None => Turn::StepBack,
    })
}

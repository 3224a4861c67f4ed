//! Whether a cluster that does not answer has gone. The verdict is only ever reported.

use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum InEks {
    Present,
    Absent,
    Unknown,
}

#[derive(Clone, Copy)]
pub enum Reached {
    ThroughEks,
    /// With how long its API server has given no answer at all. A refusal is an answer.
    ByKubeconfig {
        silent_for: Duration,
    },
}

/// What shows that it has gone, if anything does.
pub fn sign_of_departure(reached: Reached, eks: InEks, gone_after: Duration) -> Option<&'static str> {
    match (reached, eks) {
        (_, InEks::Present) | (Reached::ThroughEks, InEks::Unknown) => None,
        (Reached::ThroughEks, InEks::Absent) => Some("EKS does not have it"),
        // It may be self-managed, so that EKS lacks it says nothing.
        (Reached::ByKubeconfig { silent_for }, InEks::Absent | InEks::Unknown) => {
            (silent_for >= gone_after).then_some("its API server has stopped answering")
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::mins;

    #[test]
    fn silence_counts_only_when_it_has_lasted_and_eks_does_not_contradict_it() {
        let silent = |minutes| Reached::ByKubeconfig { silent_for: mins(minutes) };
        for (index, (reached, eks, has_gone)) in [
            (Reached::ThroughEks, InEks::Absent, true),
            (Reached::ThroughEks, InEks::Unknown, false),
            (Reached::ThroughEks, InEks::Present, false),
            (silent(14), InEks::Absent, false),
            (silent(15), InEks::Absent, true),
            (silent(15), InEks::Unknown, true),
            (silent(600), InEks::Present, false),
        ]
        .into_iter()
        .enumerate()
        {
            assert_eq!(sign_of_departure(reached, eks, mins(15)).is_some(), has_gone, "case {index}");
        }
    }
}

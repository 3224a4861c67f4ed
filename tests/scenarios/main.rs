//! The real binary against real servers. One test binary, because each takes seconds to link.

#[path = "../support/mod.rs"]
mod support;

mod access;
mod annotated;
mod assist;
mod audit;
mod aws_stacks;
mod blockers;
mod chart;
mod commands;
mod costs;
mod dead_letters;
mod drain;
mod drift;
mod fail_closed;
mod first_look;
mod fixes;
mod fleet;
mod forcing;
mod forecast;
mod guards;
mod interruptions;
mod leader;
mod leaks;
mod manifests;
mod manifests_agree;
mod many_clusters;
mod many_commands;
mod moves;
mod moves_refused;
mod moves_undone;
mod odd_values;
mod outages;
mod owners;
mod pipeline;
mod promises;
mod remedies;
mod roles;
mod rolls_by_hand;
mod rolls_by_policy;
mod selections;
mod settings;
mod shipping;
mod sizes;
mod teardown;
mod tenants;
mod verdicts;
mod volumes;
mod waiting;
mod wake_ups;
mod watching;
mod webhooks;
mod windows;

mod prelude {
    pub use crate::support::{
        ago,
        cluster::*,
        ec2::{FOREVER, Machine},
        eventually,
        objects::{self, *},
        secs, until,
        world::{Claim, World},
    };
    pub use serde_json::{Value, json};

    pub fn plain() -> Machine {
        Machine::default()
    }

    pub fn slow() -> Machine {
        Machine { shutdown: FOREVER, ..plain() }
    }

    pub async fn many(world: &World, count: usize, machine: Machine) -> Vec<Claim> {
        futures::future::join_all(
            (0..count).map(async |index| world.claim(&format!("claim-{index}"), machine.clone()).await),
        )
        .await
    }

    pub fn refs(claims: &[Claim]) -> Vec<&Claim> {
        claims.iter().collect()
    }
}

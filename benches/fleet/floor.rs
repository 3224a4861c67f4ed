//! The floor: a bare client that is told which claims to finish and makes only the unavoidable calls.

use crate::{
    meter::Cost,
    rig::{PARALLEL, Rig},
    support::{
        aws::config,
        objects::{condition, merged},
        world::Claim,
    },
};
use futures::future::join_all;
use serde_json::{Value, json};
use std::time::Duration;
use tokio::sync::Semaphore;

/// A cold API server would count against whatever is measured first.
pub async fn warm_up(rig: &Rig) {
    floor(rig, &rig.plain_claims(400).await).await;
}

pub async fn floor(rig: &Rig, claims: &[Claim]) -> Cost {
    let (ec2, slots) = (aws_sdk_ec2::Client::new(&config(&rig.world.ec2.url).await), Semaphore::new(PARALLEL));
    rig.world.ec2.enforce_buckets(true);
    rig.delete(claims).await;
    // As large a patch as ours: deletion has raised the generation, so every condition is restamped.
    let conditions = ["Launched", "Registered", "Initialized", "Ready", "InstanceTerminating"]
        .map(|kind| merged(condition(kind, "True", 3600), &json!({"observedGeneration": 2})));
    let (status, release) = (json!({"status": {"conditions": conditions}}), json!({"metadata": {"finalizers": null}}));
    let patch = async |path: String, body: &Value| {
        let _slot = slots.acquire().await;
        // Under the name of the claims' creator, it would be spared a `managedFields` entry that any other client adds.
        rig.world.cluster.patch(&format!("{path}?fieldManager=floor"), body.clone()).await;
    };
    let finish = async |batch: &[Claim]| {
        let ids = Some(batch.iter().map(|claim| claim.instance.clone()).collect::<Vec<_>>());
        ec2.describe_instances().set_instance_ids(ids.clone()).send().await.unwrap();
        ec2.terminate_instances().set_instance_ids(ids.clone()).send().await.unwrap();
        join_all(batch.iter().map(|claim| patch(format!("{}/status", claim.path()), &status))).await;
        // It is told when they have ended, so it spends no call on finding out.
        while batch.iter().any(|claim| rig.world.ec2.state(&claim.instance) != "terminated") {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        ec2.describe_instances().set_instance_ids(ids).send().await.unwrap();
        join_all(batch.iter().map(|claim| patch(claim.path(), &release))).await;
    };
    rig.measure(&[], claims, join_all(claims.chunks(200).map(finish))).await
}

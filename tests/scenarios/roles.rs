//! How a hub gets into its spokes: their roles, and their API servers.

use crate::{
    prelude::*,
    support::{
        cloud::{EXTERNAL_ID, OPT_IN, OTHER_ACCOUNT},
        estate::Estate,
    },
};

#[tokio::test]
async fn a_role_is_assumed_in_the_hubs_region() {
    let estate = Estate::start(&[("far", "blue", OPT_IN)]).await;
    let claim = estate.sites[0].plain_node("a").await;
    let _reaper = estate.run("--mode own").await;
    estate.sites[0].delete(&[&claim]).await;
    estate.sites[0].until_released(&[&claim]).await;
}

#[tokio::test]
async fn each_of_many_roles_is_assumed_once() {
    let mut estate = Estate::start(&[("far", "blue", OTHER_ACCOUNT)]).await;
    let entry = |index: usize| {
        let (role, kubeconfig) = (OTHER_ACCOUNT.role(), &estate.sites[0].env["KUBECONFIG"]);
        let access =
            format!("role_arn = '{role}-{}'\nexternal_id = '{EXTERNAL_ID}'\nkubeconfig = '{kubeconfig}'", index / 2);
        format!("[clusters.c{index}]\n{access}\n")
    };
    estate.list((0..140).map(entry).collect());
    estate.cli("sweep --all-clusters").await;
    assert_eq!(estate.cloud.accounts().sessions.len(), 70);
}

#[tokio::test]
async fn doctor_names_a_private_endpoint_and_a_mode_with_no_access_entries() {
    let mut estate = Estate::start(&[("far", "blue", OTHER_ACCOUNT)]).await;
    estate.cloud.manage(&mut estate.sites[0].world.cluster, OTHER_ACCOUNT, "blue").await;
    estate.list(estate.sites[0].entry_with("eks = true"));
    let describe_as = |estate: &Estate, patch: Value| {
        estate.cloud.accounts().eks.values_mut().for_each(|cluster| *cluster = merged(cluster.take(), &patch));
    };

    // Tokens are now checked for another name, so that ours is turned away like that of a role that is not mapped.
    estate.sites[0].world.cluster.authenticate_by(&format!("{}/authenticate/green", estate.cloud.url)).await;
    describe_as(&estate, json!({"accessConfig": {"authenticationMode": "CONFIG_MAP"}}));
    let report = estate.cli("doctor --all-clusters -o json").await.expect(1, &[]).stdout;
    assert!(report.contains("authentication mode is CONFIG_MAP"), "{report}");

    estate.sites[0].world.cluster.kill_api_server();
    describe_as(&estate, json!({"resourcesVpcConfig": {"endpointPublicAccess": false, "endpointPrivateAccess": true}}));
    let report = estate.cli("doctor --all-clusters -o json").await.expect(1, &[]).stdout;
    assert!(report.contains("Its endpoint is private"), "{report}");
}

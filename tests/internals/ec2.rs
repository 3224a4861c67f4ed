//! The EC2 client, through the real SDK.

use crate::{
    cloud::{Cloud, Sdk},
    support::{
        aws::{Moto, config},
        ec2::{Ec2, Machine},
    },
    termination::{Class, Code, InstanceId, Reason, Sighting, State},
};
use aws_sdk_ec2::types::{AttributeBooleanValue, ResourceType, Tag, TagSpecification};
use futures::future::join_all;
use std::sync::Arc;

async fn cloud(url: &str, share: f64) -> Cloud {
    Cloud::new(Arc::new(Sdk::new(&config(url).await)), share)
}

async fn scripted(machines: impl IntoIterator<Item = Machine>) -> (Ec2, Cloud, Vec<InstanceId>) {
    let ec2 = Ec2::start().await;
    let (ids, cloud) = (
        machines.into_iter().map(|machine| ec2.launch(machine).parse().unwrap()).collect(),
        cloud(&ec2.url, 1.0).await,
    );
    (ec2, cloud, ids)
}

#[tokio::test]
async fn on_moto_it_describes_terminates_and_tells_protection_and_absence() {
    let url = &Moto::shared().await.url;
    let (client, cloud) = (aws_sdk_ec2::Client::new(&config(url).await), cloud(url, 1.0).await);
    let launch = async |cluster: &str| -> InstanceId {
        let tag = |key: &str, value| Tag::builder().key(key).value(value).build();
        let tags = TagSpecification::builder().resource_type(ResourceType::Instance);
        let tags = tags
            .tags(tag(&format!("kubernetes.io/cluster/{cluster}"), "owned"))
            .tags(tag("karpenter.sh/nodepool", "pool"))
            .build();
        let request =
            client.run_instances().image_id("ami-12345678").min_count(1).max_count(1).tag_specifications(tags);
        request.send().await.unwrap().instances()[0].instance_id().unwrap().parse().unwrap()
    };
    let (plain, protected, _) = (launch("moto").await, launch("moto").await, launch("moto-2").await);
    let on = AttributeBooleanValue::builder().value(true).build();
    client
        .modify_instance_attribute()
        .instance_id(protected.as_str())
        .disable_api_termination(on)
        .send()
        .await
        .unwrap();
    let listed = cloud.instances_of(&"moto".parse().unwrap()).await.unwrap();
    assert_eq!(listed.len(), 2);
    assert!(
        listed.iter().all(|instance| instance.state == State::Running && instance.nodepool.as_deref() == Some("pool"))
    );
    assert_eq!(cloud.sight(&"i-0123456789abcdef0".parse().unwrap()).await, Ok(Sighting::NotFound));
    assert_eq!((cloud.is_protected(&plain).await, cloud.is_protected(&protected).await), (Ok(false), Ok(true)));

    let (ended, refused) =
        tokio::join!(cloud.terminate(&plain, false, false), cloud.terminate(&protected, false, false));
    assert_eq!((ended, refused.unwrap_err().class), (Ok(()), Class::Blocked(Reason::TerminationProtection)));
    assert_eq!(cloud.sight(&plain).await.unwrap().instance().unwrap().state, State::Terminated);
}

#[tokio::test]
async fn describes_are_batched_within_the_filter_limit_and_pages_are_followed() {
    let (ec2, cloud, ids) = scripted(vec![Machine::default(); 450]).await;
    assert!(
        join_all(ids.iter().map(|id| cloud.sight(id)))
            .await
            .iter()
            .all(|sighting| matches!(sighting, Ok(Sighting::Seen(_))))
    );
    let mut sizes: Vec<_> = ec2.calls("DescribeInstances").iter().map(|call| call.ids.len()).collect();
    sizes.sort();
    assert_eq!((sizes.iter().sum::<usize>(), sizes.last()), (450, Some(&200)));
    assert!(sizes.len() <= 5, "{sizes:?}");
    ec2.script().page_size = Some(100);
    assert_eq!(cloud.instances_of(&"blue".parse().unwrap()).await.unwrap().len(), 450);
}

#[tokio::test]
async fn a_disrupted_zone_is_an_error_and_does_not_hide_that_another_id_is_not_found() {
    let (_ec2, cloud, ids) = scripted([Machine { zone_is_down: true, ..Machine::default() }]).await;
    let absent = "i-0123456789abcdef0".parse().unwrap();
    let (dark, absent) = tokio::join!(cloud.sight(&ids[0]), cloud.sight(&absent));
    assert_eq!((dark.unwrap_err().class, absent), (Class::Retryable, Ok(Sighting::NotFound)));
}

#[tokio::test]
async fn bad_ids_do_not_hold_up_the_others() {
    let bad = [Machine { protected: true, ..Machine::default() }, Machine { denied: true, ..Machine::default() }];
    let (ec2, cloud, mut ids) = scripted(bad.into_iter().chain(vec![Machine::default(); 30])).await;
    ids.insert(0, "i-0123456789abcdef0".parse().unwrap());
    let results = join_all(ids.iter().map(|id| cloud.terminate(id, false, false))).await;
    let codes: Vec<_> = results.iter().filter_map(|result| Some(result.as_ref().err()?.code)).collect();
    assert_eq!(codes, [Code::NotFound, Code::Refused, Code::Denied]);
    assert!(ids[3..].iter().all(|id| ec2.state(id.as_str()) != "running"));
    assert!(
        ec2.script().calls.iter().all(|call| call.action == "TerminateInstances"),
        "protection is never switched off"
    );
}

#[tokio::test]
async fn a_throttled_batch_is_not_split_and_slows_the_next_call() {
    let (ec2, cloud, ids) = scripted(vec![Machine::default(); 20]).await;
    ec2.script().throttles = 2;
    for expected in [Some(Code::Throttled), Some(Code::Throttled), None] {
        let results = join_all(ids.iter().map(|id| cloud.terminate(id, false, false))).await;
        assert!(results.iter().all(|result| result.as_ref().err().map(|fault| fault.code) == expected));
    }
    let calls = ec2.calls("TerminateInstances");
    assert_eq!(calls.iter().map(|call| call.ids.len()).collect::<Vec<_>>(), [20; 3]);
    assert!((calls[2].at - calls[1].at).as_millis() >= 1000);
}

#[tokio::test]
async fn a_replica_keeps_to_its_share_of_the_buckets() {
    let (ec2, _, ids) = scripted(vec![Machine::default(); 208]).await;
    let (cloud, start) = (cloud(&ec2.url, 0.2).await, std::time::Instant::now());
    assert!(join_all(ids.iter().map(|id| cloud.terminate(id, false, false))).await.iter().all(Result::is_ok));
    let mut spent = 0.0;
    for call in ec2.calls("TerminateInstances") {
        spent += call.ids.len() as f64;
        assert!(spent <= 200.0 + 4.0 * (call.at - start).as_secs_f64());
    }
}

#[tokio::test]
async fn skipping_the_shutdown_falls_back_to_a_plain_call() {
    let machines = [
        Machine::default(),
        Machine { cannot_skip_shutdown: true, ..Machine::default() },
        Machine { protected: true, ..Machine::default() },
    ];
    let (ec2, cloud, ids) = scripted(machines).await;
    let results = join_all(ids.iter().map(|id| cloud.terminate(id, true, false))).await;
    assert_eq!(results.iter().map(Result::is_ok).collect::<Vec<_>>(), [true, true, false]);
    let accepted = |id: &InstanceId| {
        ec2.terminates_of(id.as_str()).into_iter().find(|call| call.error.is_none()).unwrap().skip_os_shutdown
    };
    assert_eq!((accepted(&ids[0]), accepted(&ids[1])), (true, false));
}

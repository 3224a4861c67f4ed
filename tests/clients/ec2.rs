//! The EC2 client, through the real SDK.

use crate::support::{
    aws::{Moto, config},
    ec2::{Ec2 as Scripted, Machine},
};
use aws_sdk_ec2::types::{AttributeBooleanValue, ResourceType, Tag, TagSpecification};
use futures::future::join_all;
use nodeclaim_reaper::{
    aws::{Buckets, Ec2, Ec2Api as _, Guard, OsShutdown, Query, Sdk, Share, Target, Urgency},
    model::{Class, Code, Description, Fault, InstanceId, InstanceState, Protection, secs},
    policy::{Allowance, Attempt},
};
use std::sync::Arc;
use tokio::{
    io::AsyncReadExt,
    net::{TcpSocket, TcpStream},
    time::{Instant, sleep, timeout},
};

/// Reasons that last 4 s, and hold again when they are checked unless they are `withdrawn`.
struct Reasons {
    send_by: Instant,
    withdrawn: bool,
}

#[async_trait::async_trait]
impl Guard for Reasons {
    fn send_by(&self) -> Instant {
        self.send_by
    }

    async fn recheck(&mut self) -> bool {
        self.send_by = Instant::now() + secs(4);
        !self.withdrawn
    }
}

fn first(id: &InstanceId) -> Target {
    Target { id: id.clone(), attempt: Attempt::First, allowance: Allowance::Share, nodepool: Default::default() }
}

async fn terminate(cloud: &Ec2, id: &InstanceId) -> Result<(), Fault> {
    cloud.terminate(&first(id), &mut Reasons { send_by: Instant::now() + secs(4), withdrawn: false }).await
}

async fn describe(cloud: &Ec2, id: &InstanceId) -> Result<Description, Fault> {
    cloud.describe(id, None, Urgency::Prompt).await.map(|(description, _)| description)
}

async fn cloud(url: &str, share: f64) -> Ec2 {
    Ec2::new(
        Arc::new(Sdk::new(&config(url).await)),
        Buckets::new(Share::AtMost(share)),
        OsShutdown::Graceful,
        Default::default(),
    )
}

async fn scripted(machines: impl IntoIterator<Item = Machine>) -> (Scripted, Ec2, Vec<InstanceId>) {
    let ec2 = Scripted::start().await;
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
        listed
            .iter()
            .all(|instance| instance.state == InstanceState::Running && instance.nodepool.as_deref() == Some("pool"))
    );
    assert_eq!(describe(&cloud, &"i-0123456789abcdef0".parse().unwrap()).await, Ok(Description::NotFound));
    assert_eq!(
        (cloud.protection(&plain).await, cloud.protection(&protected).await),
        (Ok(None), Ok(Some(Protection::Termination)))
    );

    let (ended, refused) = tokio::join!(terminate(&cloud, &plain), terminate(&cloud, &protected));
    assert_eq!((ended, refused.unwrap_err().class), (Ok(()), Class::Protected(Protection::Termination)));
    assert_eq!(describe(&cloud, &plain).await.unwrap().instance().unwrap().state, InstanceState::Terminated);
}

#[tokio::test]
async fn describes_are_batched_within_the_filter_limit_and_pages_are_followed() {
    let (ec2, cloud, ids) = scripted(vec![Machine::default(); 450]).await;
    assert!(
        join_all(ids.iter().map(|id| describe(&cloud, id)))
            .await
            .iter()
            .all(|description| matches!(description, Ok(Description::Found(_))))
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
    let (ec2, cloud, ids) = scripted([Machine::default()]).await;
    ec2.script().disrupted_zone = Some("us-west-2a");
    let absent = "i-0123456789abcdef0".parse().unwrap();
    let (dark, absent) = tokio::join!(describe(&cloud, &ids[0]), describe(&cloud, &absent));
    assert_eq!((dark.unwrap_err().class, absent), (Class::Retryable, Ok(Description::NotFound)));
}

#[tokio::test]
async fn an_answer_that_stops_short_is_an_error_by_filter_and_by_id() {
    let (ec2, cloud, ids) = scripted([Machine::default()]).await;
    let sdk = Sdk::new(&config(&ec2.url).await);
    for cut in
        ["<DescribeInstancesResponse>", "<reservationSet>", "<instancesSet>", "</instanceState>", "</reservationSet>"]
    {
        ec2.script().cut_after = Some(cut);
        assert_eq!(describe(&cloud, &ids[0]).await.unwrap_err().code, Code::Unavailable, "{cut}");
        assert!(sdk.describe(Query::Ids(&ids), None).await.is_err(), "{cut}");
    }
}

#[tokio::test]
async fn bad_ids_do_not_hold_up_the_others_although_the_first_call_empties_the_bucket() {
    let bad = [Machine { protected: true, ..Machine::default() }, Machine { denied: true, ..Machine::default() }];
    let (ec2, _, mut ids) = scripted(bad.into_iter().chain(vec![Machine::default(); 197])).await;
    ids.insert(0, "i-0123456789abcdef0".parse().unwrap());
    let cloud = cloud(&ec2.url, 0.2).await;
    let answered = async |id| (terminate(&cloud, id).await, ec2.calls("TerminateInstances").len());
    let (results, calls_by_then): (Vec<_>, Vec<_>) = join_all(ids.iter().map(answered)).await.into_iter().unzip();
    let codes: Vec<_> = results.iter().filter_map(|result| Some(result.as_ref().err()?.code)).collect();
    assert_eq!(codes, [Code::NotFound, Code::Refused, Code::Denied]);
    assert!(ids[3..].iter().all(|id| ec2.state(id.as_str()) != "running"));
    let calls = ec2.calls("TerminateInstances");
    assert!(calls[0].ids.len() == 200 && calls.len() <= 36, "{}", calls.len());
    assert!(calls_by_then[3..].iter().any(|count| *count < calls.len()), "each part is answered as it ends");
    assert!(ec2.calls("ModifyInstanceAttribute").is_empty(), "protection is never switched off");
}

#[tokio::test]
async fn nothing_is_sent_for_a_caller_that_has_gone_or_withdrawn_or_after_its_time() {
    let (ec2, _, ids) = scripted(vec![Machine::default(); 5]).await;
    // Two calls at once, and then one every 10 s.
    let cloud = cloud(&ec2.url, 0.02).await;
    for id in [&ids[0], &ids[0]] {
        terminate(&cloud, id).await.unwrap();
    }
    let mut withdrawn = Reasons { send_by: Instant::now() + secs(4), withdrawn: true };
    let (gone, withdrawn, kept) = tokio::join!(
        timeout(secs(1), terminate(&cloud, &ids[1])),
        async { cloud.terminate(&first(&ids[2]), &mut withdrawn).await },
        terminate(&cloud, &ids[3]),
    );
    assert_eq!((gone.is_err(), withdrawn, kept), (true, Err(Fault::stale()), Ok(())));
    assert_eq!(
        Sdk::new(&config(&ec2.url).await).terminate(&ids[4..], OsShutdown::Graceful, Instant::now()).await,
        Err(Fault::stale())
    );
    let sent = [1, 2, 3, 4].map(|index| ec2.terminates_of(ids[index].as_str()).len());
    assert_eq!(sent, [0, 0, 1, 0]);
}

#[tokio::test]
async fn a_terminate_whose_connection_comes_too_late_is_not_sent() {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let listener = socket.listen(1).unwrap();
    let address = listener.local_addr().unwrap();
    let sdk = Sdk::new(&config(&format!("http://{address}")).await);
    // With its backlog full, the kernel drops a SYN, which is sent again after 1 s and 3 s.
    let mut backlog = 0;
    while timeout(secs(1) / 2, TcpStream::connect(address)).await.is_ok() {
        backlog += 1;
    }
    let (ids, send_by) = (["i-0123456789abcdef0".parse().unwrap()], Instant::now() + secs(3) / 2);
    let serve = async {
        sleep(secs(2)).await;
        let mut received = vec![];
        for _ in 0..=backlog {
            let Ok(accepted) = timeout(secs(10), listener.accept()).await else { break };
            let _ = timeout(secs(5), accepted.unwrap().0.read_to_end(&mut received)).await;
        }
        String::from_utf8(received).unwrap()
    };
    let (result, received) = tokio::join!(sdk.terminate(&ids, OsShutdown::Graceful, send_by), serve);
    assert!(!received.contains(ids[0].as_str()), "{received}");
    assert_eq!(result, Err(Fault::stale()));
}

#[tokio::test]
async fn a_throttled_batch_is_not_split_and_slows_the_next_call() {
    let (ec2, cloud, ids) = scripted(vec![Machine::default(); 20]).await;
    ec2.script().throttles = 2;
    for expected in [Some(Code::Throttled), Some(Code::Throttled), None] {
        let results = join_all(ids.iter().map(|id| terminate(&cloud, id))).await;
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
    assert!(join_all(ids.iter().map(|id| terminate(&cloud, id))).await.iter().all(Result::is_ok));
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
    let (ec2, _, ids) = scripted(machines).await;
    let cloud = Ec2::new(
        Arc::new(Sdk::new(&config(&ec2.url).await)),
        Buckets::new(Share::AtMost(1.0)),
        OsShutdown::Skipped,
        Default::default(),
    );
    let results = join_all(ids.iter().map(|id| terminate(&cloud, id))).await;
    assert_eq!(results.iter().map(Result::is_ok).collect::<Vec<_>>(), [true, true, false]);
    let accepted = |id: &InstanceId| {
        ec2.terminates_of(id.as_str()).into_iter().find(|call| call.error.is_none()).unwrap().skip_os_shutdown
    };
    assert_eq!((accepted(&ids[0]), accepted(&ids[1])), (true, false));
}

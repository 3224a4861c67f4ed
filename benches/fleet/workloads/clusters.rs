//! One replica for ten clusters of one account, each with an API server of its own.

use crate::{
    meter::cpu_seconds,
    report::{Report, Target, quantile},
    rig::PARALLEL,
    support::{
        aws::SqsQueue,
        cloud::{Cloud, HOME},
        cluster::{ADMIN_TOKEN, Cluster},
        ec2::Machine,
        estate::{Estate, Site},
        fast_sqs::FastSqs,
        rabbitmq::queue_name,
        reaper::Replica,
        secs,
        world::{Claim, World},
    },
};
use futures::{StreamExt, future::join_all, stream};
use std::time::Duration;
use tokio::time::sleep;

const COUNT: usize = 10;
const IDLE: Duration = secs(40);

type Placed<'a> = (&'a Site, Claim);

pub async fn clusters(report: &mut Report) {
    let (cloud, sqs, mut sites) = (Cloud::start().await, FastSqs::start().await, vec![]);
    for index in 0..COUNT {
        let (cluster, name) = (Cluster::fresh().await, format!("cluster-{index}"));
        let mut world = World::around(cluster, false).await;
        world.aim_at(&world.cluster.url(), ADMIN_TOKEN);
        sites.push(Site::new(&cloud, world, (&name, &name, HOME)).await);
    }
    let mut estate = Estate::of(cloud, sites);
    let queue = SqsQueue::create(&sqs.url, "", &[]).await.name;
    estate.env.extend([("AWS_ENDPOINT_URL_SQS", sqs.url.clone()), ("REAPER_QUEUE", queue.clone())]);
    let (sender, mut events) = tokio::sync::mpsc::unbounded_channel();
    estate.sites[0].ec2.script().events = Some(sender);
    tokio::spawn(async move {
        while let Some(event) = events.recv().await {
            sqs.inject(&queue, event);
        }
    });

    let _replica = idle(&estate, report).await;
    estate.sites[0].ec2.enforce_buckets(true);
    shared_calls(&estate.sites, report).await;
    isolation(&estate.sites, report).await;
}

async fn idle(estate: &Estate, report: &mut Report) -> Replica {
    let resident = async |replica: &Replica| {
        replica.get("/metrics").await;
        replica.process.mebibytes("VmRSS")
    };
    let mut one = estate.run("--mode own --cluster-name cluster-0").await;
    sleep(secs(15)).await;
    let with_one = resident(&one).await;
    one.stop().await;

    let all = estate.run("--mode own").await;
    sleep(secs(10)).await;
    // An API server makes requests of its own, so it is the replica's count that is taken.
    let (calls, cpu) = (all.metric("api_calls_total").await, cpu_seconds(all.process.id()));
    sleep(IDLE).await;
    let each_second = |amount: f64| amount / IDLE.as_secs_f64() / COUNT as f64;
    let cpu = each_second(cpu_seconds(all.process.id()) - cpu);
    let rate = each_second(all.metric("api_calls_total").await - calls);
    let further = (resident(&all).await - with_one) / (COUNT - 1) as f64;
    report.add("10 clusters: each further idle one, MiB", further, Target::AtMost(3.0));
    report.add("10 clusters: API requests a second for each idle one", rate, Target::AtMost(1.0));
    report.add("10 clusters: CPU for each idle one, ms a second", cpu * 1000.0, Target::None);
    all
}

/// Claims without Nodes, dealt to the clusters in turn.
async fn claims(sites: &[Site], count: usize, shutdown_ms: std::ops::Range<u64>) -> Vec<Placed<'_>> {
    let prefix = queue_name();
    let create = async |index: usize| {
        let (site, shutdown) = (&sites[index % sites.len()], Duration::from_millis(fastrand::u64(shutdown_ms.clone())));
        (site, site.claim(&format!("{prefix}-{index}"), Machine { shutdown, ..site.machine() }).await)
    };
    stream::iter(0..count).map(create).buffered(PARALLEL).collect().await
}

async fn delete(claims: &[Placed<'_>]) {
    stream::iter(claims).for_each_concurrent(PARALLEL, async |(site, claim)| site.delete(&[claim]).await).await;
}

/// From each instance's end to its claim's release, in milliseconds.
async fn lags(claims: &[Placed<'_>]) -> Vec<f64> {
    let mut lags = vec![];
    for (site, claim) in claims {
        site.until_released(&[claim]).await;
        let ended = site.ec2.script().machines[&claim.instance].terminated_at.unwrap();
        lags.push((site.history(claim).released_at.unwrap() - ended).as_secs_f64() * 1000.0);
    }
    lags
}

async fn shared_calls(sites: &[Site], report: &mut Report) {
    let mut calls = vec![];
    for sites in [&sites[..1], sites] {
        let claims = claims(sites, 300, 1000..3000).await;
        // The buckets fill meanwhile.
        sleep(secs(16)).await;
        let before = sites[0].ec2.script().calls.len();
        delete(&claims).await;
        lags(&claims).await;
        calls.push((sites[0].ec2.script().calls.len() - before) as f64);
    }
    report.add("300 claims in one cluster: EC2 calls", calls[0], Target::None);
    report.add("300 claims in ten: EC2 calls over those", calls[1] / calls[0], Target::AtMost(1.5));
}

async fn isolation(sites: &[Site], report: &mut Report) {
    let (nine, tenth) = sites.split_at(COUNT - 1);
    let signal = |signal| {
        // SAFETY: kill takes no pointers, and the server is our child.
        unsafe { libc::kill(tenth[0].cluster.process_ids()[0] as i32, signal) };
    };
    let stage = async || {
        let staged = (claims(nine, 200, 200..5200).await, claims(tenth, 1000, 1000..3000).await);
        sleep(secs(16)).await;
        staged
    };

    let (steady, burst) = stage().await;
    let ((), lag) = tokio::join!(delete(&burst), steady_lag(&steady));
    report.add("Nine clusters beside a burst of 1,000: lag p99, ms", lag, Target::AtMost(1000.0));
    lags(&burst).await;

    // It hangs with its passes under way, and with the ends of its instances still to come.
    let (steady, burst) = stage().await;
    delete(&burst).await;
    signal(libc::SIGSTOP);
    report.add("Nine clusters beside one that hangs: lag p99, ms", steady_lag(&steady).await, Target::AtMost(1000.0));
    signal(libc::SIGCONT);
    lags(&burst).await;
}

/// At five claims a second.
async fn steady_lag(claims: &[Placed<'_>]) -> f64 {
    join_all(claims.iter().zip(0..).map(async |((site, claim), index)| {
        sleep(Duration::from_millis(200) * index).await;
        site.delete(&[claim]).await;
    }))
    .await;
    quantile(&lags(claims).await, 0.99)
}

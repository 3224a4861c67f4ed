//! An instance dies under a pod with a volume, beside the real controller-manager.

use crate::{
    arena::{Contender, Field},
    report::{Report, Target},
    rig::{Broker, Rig},
    support::{
        cluster::PODS,
        ec2::Machine,
        objects::state_change,
        real_karpenter::node,
        secs,
        world::{Claim, World},
    },
};
use futures::future::join_all;
use std::time::{Duration, Instant};
use tokio::time::{sleep, timeout};

const TRIALS: usize = 20;

struct Stateful {
    claim: Claim,
    attachment: String,
}

async fn stateful(world: &World, name: &str) -> Stateful {
    // It removes the pods of a Node that has gone, which is all that frees them without us.
    world.run_controllers_and(&["pod-garbage-collector-controller"]);
    let claim = node(world, name, Machine::default()).await;
    Stateful { claim, attachment: world.pod_with_mounted_volume(name, name).await }
}

/// The claim is deleted as Karpenter's interruption controller would on the event. That leaves it time to drain.
async fn begin_to_die(world: &World, claim: &Claim, goes_unready: bool) {
    world.ec2.set_state(&claim.instance, "shutting-down");
    world.cluster.call("DELETE", &claim.path(), &serde_json::Value::Null).await;
    if goes_unready {
        world.mark_unready(&claim.name).await;
    }
    sleep(Duration::from_millis(fastrand::u64(3000..8000))).await;
}

async fn until_going(world: &World, path: &str, is_enough: fn(&serde_json::Value) -> bool) -> Instant {
    while world.cluster.get(path).await.is_some_and(|object| !is_enough(&object)) {
        sleep(Duration::from_millis(50)).await;
    }
    Instant::now()
}

async fn until_detaching(world: &World, attachment: &str) -> Instant {
    until_going(world, attachment, |attachment| attachment["metadata"]["deletionTimestamp"].is_string()).await
}

pub async fn dead(field: &Field, report: &mut Report) {
    for contender in field.contenders_unless_quick() {
        let rig = field.rig().await;
        let world = &rig.world;
        let Stateful { claim, attachment } = stateful(world, "db").await;
        let _running = field.start(contender, &rig).await;
        begin_to_die(world, &claim, true).await;
        world.ec2.set_state(&claim.instance, "terminated");
        let (start, pod) = (Instant::now(), format!("{PODS}/db"));
        let both = async { tokio::join!(until_going(world, &pod, |_| false), until_detaching(world, &attachment)) };
        let (pod, volume) = timeout(secs(600), both).await.expect("the volume is never freed");
        for (what, at) in [("its pod is gone", pod), ("its volume detaches", volume)] {
            let name = format!("A dead instance: until {what}, s");
            contender.add(report, &name, (at - start).as_secs_f64(), Target::AtMost(2.0));
        }
    }
}

/// How often `assist` has the detach begun before Karpenter releases the Node.
pub async fn race(field: &Field, report: &mut Report) {
    if field.karpenter.is_none() {
        return;
    }
    let rig = field.rig().await;
    let all = join_all((0..3 * TRIALS).map(async |index| stateful(&rig.world, &format!("db-{index}")).await)).await;
    let _karpenter = field.start(Contender::Karpenter, &rig).await;
    let (flags, queue) = rig.queues(Broker::Sqs).await;
    let _replica = rig.world.run(&format!("{flags} --mode assist")).await;
    rig.world.ec2.script().events = None;
    let cases = [("still Ready", false, 0), ("not Ready", true, 0), ("not Ready, and the event takes 1 s", true, 1)];
    for ((case, goes_unready, delay), some) in cases.into_iter().zip(all.chunks(TRIALS)) {
        let trials = some.iter().map(|one| wins(&rig, &queue, one, goes_unready, secs(delay)));
        let won = join_all(trials).await.into_iter().filter(|won| *won).count();
        report.add(&format!("assist frees the volume, of {TRIALS} Nodes that are {case}"), won as f64, Target::None);
    }
}

async fn wins(rig: &Rig, queue: &str, stateful: &Stateful, goes_unready: bool, event_delay: Duration) -> bool {
    let (world, instance) = (&rig.world, &stateful.claim.instance);
    begin_to_die(world, &stateful.claim, goes_unready).await;
    world.ec2.set_state(instance, "terminated");
    sleep(event_delay).await;
    rig.sqs.inject(queue, state_change(instance, "terminated").to_string());
    sleep(secs(10)).await;
    timeout(secs(1), until_detaching(world, &stateful.attachment)).await.is_ok()
}

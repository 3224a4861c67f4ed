//! A scripted EC2 (and the least of STS, EKS and the Price List), for what moto cannot do: slow shutdowns, lost calls, stale reads and throttling.

mod answers;
pub mod catalogue;

use super::{ACCOUNT, CLUSTER, ago, cloud::Place, objects::state_change, serve};
use answers::{Form, numbered};
use axum::{
    Router,
    extract::State,
    http::{HeaderMap, StatusCode},
    routing::{get, post},
};
use parking_lot::{Mutex, MutexGuard};
use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};
use tokio::sync::mpsc::UnboundedSender;

#[derive(Clone)]
pub struct Machine {
    pub state: &'static str,
    pub tags: Vec<(String, String)>,
    pub launched: String,
    pub shutdown: Duration,
    /// Terminates that are acknowledged and have no effect.
    pub lost_terminates: u32,
    pub protected: bool,
    pub stop_protected: bool,
    pub cannot_skip_shutdown: bool,
    pub denied: bool,
    /// Terminating it is denied, and it is gone from then on.
    pub vanishes: bool,
    /// It ended so long ago that a lookup by its id succeeds without it.
    pub aged_out: bool,
    /// Karpenter's calls reach a server that does not know it.
    pub stale_for_karpenter: bool,
    pub zone: &'static str,
    pub image: &'static str,
    pub terminated_at: Option<Instant>,
}

impl Default for Machine {
    fn default() -> Self {
        Self::of(CLUSTER)
    }
}

impl Machine {
    /// With the tags of a launch. That with the claim's name comes only once the Node has registered.
    pub fn of(cluster: &str) -> Self {
        let tags = [
            (format!("kubernetes.io/cluster/{cluster}"), "owned".into()),
            ("karpenter.sh/nodepool".into(), "default".into()),
            ("karpenter.k8s.aws/ec2nodeclass".into(), "default".into()),
            ("eks:eks-cluster-name".into(), cluster.into()),
        ];
        Self {
            state: "running",
            tags: tags.into(),
            launched: ago(3600),
            shutdown: Duration::from_millis(500),
            lost_terminates: 0,
            protected: false,
            cannot_skip_shutdown: false,
            denied: false,
            vanishes: false,
            stop_protected: false,
            aged_out: false,
            stale_for_karpenter: false,
            zone: "us-west-2a",
            image: catalogue::IMAGE,
            terminated_at: None,
        }
    }

    pub fn ended_yesterday() -> Self {
        Self { state: "terminated", aged_out: true, terminated_at: Some(Instant::now()), ..Self::default() }
    }

    pub fn tag(&mut self, key: &str, value: &str) {
        self.tags.retain(|(old, _)| old != key);
        self.tags.push((key.into(), value.into()));
    }
}

/// A shutdown that only `set_state` ends.
pub const FOREVER: Duration = Duration::from_secs(86_400);

#[derive(Clone, Debug)]
pub struct Call {
    pub action: String,
    pub ids: Vec<String>,
    pub skip_os_shutdown: bool,
    pub by_karpenter: bool,
    pub error: Option<&'static str>,
    pub at: Instant,
}

#[derive(Default)]
pub struct Script {
    pub machines: BTreeMap<String, Machine>,
    pub calls: Vec<Call>,
    /// Terminate calls to throttle.
    pub throttles: u32,
    /// The status and code with which every call fails.
    pub denied_actions: Vec<&'static str>,
    /// What EKS says of the cluster, if it has one.
    pub eks: Option<serde_json::Value>,
    pub outage: Option<(u16, &'static str)>,
    /// Lookups by id fail for it, and filters are silent about it or fail as a whole.
    pub disrupted_zone: Option<&'static str>,
    pub disruption_fails_filters: bool,
    /// Every answer stops after this text.
    pub cut_after: Option<&'static str>,
    /// Answers the further calls that the real Karpenter makes.
    pub catalogue: Option<fn(&str) -> String>,
    pub page_size: Option<usize>,
    pub latency: Duration,
    /// Further XML in the description of every instance.
    pub details: String,
    /// The documented token buckets, once `enforce_buckets` is called.
    buckets: Option<[Bucket; 3]>,
    pub events: Option<UnboundedSender<String>>,
    /// The account and region that its events name, where they are not the usual ones.
    pub place: Option<Place>,
}

struct Bucket {
    size: f64,
    refill: f64,
    tokens: f64,
    at: Instant,
}

impl Bucket {
    fn take(&mut self, count: usize) -> bool {
        self.tokens = (self.tokens + self.at.elapsed().as_secs_f64() * self.refill).min(self.size);
        self.at = Instant::now();
        let enough = self.tokens >= count as f64;
        self.tokens -= if enough { count as f64 } else { 0.0 };
        enough
    }
}

#[derive(Clone)]
pub struct Ec2 {
    pub url: String,
    script: Arc<Mutex<Script>>,
}

impl Ec2 {
    pub async fn start() -> Self {
        let mut ec2 = Self { url: String::new(), script: Arc::default() };
        ec2.url = serve(
            Router::new()
                .route("/", post(Self::answer))
                .route("/clusters/{name}", get(Self::as_eks))
                .with_state(ec2.clone()),
        )
        .await;
        ec2
    }

    pub fn script(&self) -> MutexGuard<'_, Script> {
        self.script.lock()
    }

    pub fn enforce_buckets(&self, enforce: bool) {
        let bucket = |(size, refill)| Bucket { size, refill, tokens: size, at: Instant::now() };
        self.script().buckets = enforce.then(|| [(100.0, 20.0), (100.0, 5.0), (1000.0, 20.0)].map(bucket));
    }

    pub fn launch(&self, machine: Machine) -> String {
        let id = format!("i-0{:016x}", fastrand::u64(..));
        self.script().machines.insert(id.clone(), machine);
        id
    }

    pub fn edit(&self, id: &str, change: impl FnOnce(&mut Machine)) {
        change(self.script().machines.get_mut(id).unwrap());
    }

    pub fn state(&self, id: &str) -> &'static str {
        self.script().machines[id].state
    }

    pub fn set_state(&self, id: &str, state: &'static str) {
        self.script().set_state(id, state);
    }

    /// Those that are not Karpenter's.
    pub fn calls(&self, action: &str) -> Vec<Call> {
        self.script().calls.iter().filter(|call| call.action == action && !call.by_karpenter).cloned().collect()
    }

    pub fn terminates_of(&self, id: &str) -> Vec<Call> {
        self.calls("TerminateInstances").into_iter().filter(|call| call.ids.iter().any(|named| named == id)).collect()
    }

    /// Starts the shutdown, as an accepted call does.
    pub fn shut_down(&self, script: &mut Script, id: &str) {
        let machine = script.machines.get_mut(id).unwrap();
        if machine.lost_terminates > 0 {
            machine.lost_terminates -= 1;
        } else if !["shutting-down", "terminated"].contains(&machine.state) {
            let (ec2, id, shutdown) = (self.clone(), id.to_owned(), machine.shutdown);
            script.set_state(&id, "shutting-down");
            tokio::spawn(async move {
                tokio::time::sleep(shutdown).await;
                ec2.set_state(&id, "terminated");
            });
        }
    }

    async fn as_eks(State(ec2): State<Self>) -> (StatusCode, [(&'static str, &'static str); 1], String) {
        let latency = ec2.script().latency;
        tokio::time::sleep(latency).await;
        let script = ec2.script();
        let (status, error) = match &script.eks {
            _ if script.denied_actions.contains(&"DescribeCluster") => (StatusCode::FORBIDDEN, "AccessDeniedException"),
            Some(_) => (StatusCode::OK, ""),
            None => (StatusCode::NOT_FOUND, "ResourceNotFoundException"),
        };
        let header = if error.is_empty() { ("content-type", "application/json") } else { ("x-amzn-errortype", error) };
        (status, [header], serde_json::json!({"cluster": script.eks}).to_string())
    }

    pub async fn answer(State(ec2): State<Self>, headers: HeaderMap, body: String) -> (StatusCode, String) {
        let latency = ec2.script().latency;
        if !latency.is_zero() {
            tokio::time::sleep(latency).await;
        }
        // The Price List has nothing.
        if headers.contains_key("x-amz-target") {
            return (StatusCode::OK, "{}".into());
        }
        let form: Form = url::form_urlencoded::parse(body.as_bytes()).into_owned().collect();
        let mut action = form.get("Action").cloned().unwrap_or_default();
        if action == "GetCallerIdentity" {
            let result = format!(
                "<GetCallerIdentityResult><Account>{ACCOUNT}</Account><Arn>arn:aws:iam::{ACCOUNT}:user/operator</Arn></GetCallerIdentityResult>"
            );
            return (StatusCode::OK, format!("<GetCallerIdentityResponse>{result}</GetCallerIdentityResponse>"));
        }
        let script = &mut *ec2.script();
        let mut ids = numbered(&form, "InstanceId");
        let skip_os_shutdown = form.contains_key("SkipOsShutdown");
        let by_karpenter = headers.get("user-agent").is_some_and(|agent| agent.to_str().unwrap().contains("karpenter"));
        let dry_run = || Err((412, "DryRunOperation", "it would have succeeded".into()));
        let result = match (script.outage, action.as_str()) {
            (Some((status, code)), _) => Err((status, code, "scripted outage".into())),
            (_, action) if script.denied_actions.contains(&action) => {
                Err((403, "UnauthorizedOperation", "denied".into()))
            }
            (_, "TerminateInstances") if form.contains_key("DryRun") => {
                action = "DryRun".into();
                script.authorize(&ids, by_karpenter).and(dry_run())
            }
            _ if form.get("DryRun").is_some_and(|value| value == "true") => dry_run(),
            (_, "DescribeInstances") => script.describe(&form, &mut ids, by_karpenter),
            (_, "DescribeInstanceAttribute") => script.attribute(&form),
            (_, "TerminateInstances") => script.terminate(&ec2, &ids, skip_os_shutdown, by_karpenter),
            (_, "ModifyInstanceAttribute") => {
                let machine = script.machines.get_mut(&form["InstanceId"]).unwrap();
                let value = |name: &str| form.get(name).map(|value| value == "true");
                machine.protected = value("DisableApiTermination.Value").unwrap_or(machine.protected);
                machine.stop_protected = value("DisableApiStop.Value").unwrap_or(machine.stop_protected);
                Ok("<return>true</return>".into())
            }
            (_, "CreateTags") => script.create_tags(&form),
            _ => script.catalogue.map(|answer| answer(&action)).ok_or((400, "InvalidAction", action.clone())),
        };
        let error = result.as_ref().err().map(|(_, code, _)| *code);
        script.calls.push(Call {
            action: action.clone(),
            ids,
            skip_os_shutdown,
            by_karpenter,
            error,
            at: Instant::now(),
        });
        match result {
            Ok(xml) => {
                let mut xml = format!("<{action}Response>{xml}</{action}Response>");
                xml.truncate(script.cut_after.and_then(|text| Some(xml.find(text)? + text.len())).unwrap_or(xml.len()));
                (StatusCode::OK, xml)
            }
            Err((status, code, message)) => {
                let error = format!("<Error><Code>{code}</Code><Message>{message}</Message></Error>");
                (StatusCode::from_u16(status).unwrap(), format!("<Response><Errors>{error}</Errors></Response>"))
            }
        }
    }
}

impl Script {
    fn set_state(&mut self, id: &str, state: &'static str) {
        let Some(machine) = self.machines.get_mut(id).filter(|machine| machine.state != "terminated") else { return };
        machine.state = state;
        machine.terminated_at = (state == "terminated").then(Instant::now);
        let event = self.place.iter().fold(state_change(id, state), |event, place| place.stamp(event));
        self.events.iter().for_each(|events| _ = events.send(event.to_string()));
    }
}

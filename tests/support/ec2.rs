//! A scripted EC2 (and STS), for what moto cannot do: slow shutdowns, lost calls, stale reads and throttling.

use super::{ACCOUNT, CLUSTER, ago, objects::state_change, serve};
use axum::{Router, extract::State, http::StatusCode, routing::post};
use parking_lot::{Mutex, MutexGuard};
use std::{
    collections::{BTreeMap, HashMap},
    fmt::Write,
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
    pub cannot_skip_shutdown: bool,
    pub denied: bool,
    /// Terminating it is denied, and it is gone from then on.
    pub vanishes: bool,
    pub zone_is_down: bool,
    pub terminated_at: Option<Instant>,
}

impl Default for Machine {
    fn default() -> Self {
        Self::of(CLUSTER)
    }
}

impl Machine {
    pub fn of(cluster: &str) -> Self {
        let tags = [
            (format!("kubernetes.io/cluster/{cluster}"), "owned".into()),
            ("karpenter.sh/nodepool".into(), "default".into()),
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
            zone_is_down: false,
            terminated_at: None,
        }
    }
}

/// A shutdown that only `set_state` ends.
pub const FOREVER: Duration = Duration::from_secs(86_400);

#[derive(Clone, Debug)]
pub struct Call {
    pub action: String,
    pub ids: Vec<String>,
    pub skip_os_shutdown: bool,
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
    pub outage: Option<(u16, &'static str)>,
    pub page_size: Option<usize>,
    pub latency: Duration,
    /// Further XML in the description of every instance.
    pub details: String,
    /// The documented token buckets, once `enforce_buckets` is called.
    buckets: Option<[Bucket; 3]>,
    pub events: Option<UnboundedSender<String>>,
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

type Form = HashMap<String, String>;
type Refusal = (u16, &'static str, String);

fn numbered(form: &Form, prefix: &str) -> Vec<String> {
    (1..).map_while(|index| form.get(&format!("{prefix}.{index}")).cloned()).collect()
}

fn state_xml(state: &str) -> String {
    let code = ["pending", "running", "shutting-down", "terminated", "stopping", "stopped"]
        .iter()
        .position(|name| *name == state);
    // The high byte is internal to EC2, and may be anything.
    format!("<code>{}</code><name>{state}</name>", 256 + 16 * code.unwrap())
}

impl Ec2 {
    pub async fn start() -> Self {
        let mut ec2 = Self { url: String::new(), script: Arc::default() };
        ec2.url = serve(Router::new().route("/", post(Self::answer)).with_state(ec2.clone())).await;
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

    pub fn calls(&self, action: &str) -> Vec<Call> {
        self.script().calls.iter().filter(|call| call.action == action).cloned().collect()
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

    async fn answer(State(ec2): State<Self>, body: String) -> (StatusCode, String) {
        let latency = ec2.script().latency;
        if !latency.is_zero() {
            tokio::time::sleep(latency).await;
        }
        let form: Form = url::form_urlencoded::parse(body.as_bytes()).into_owned().collect();
        let mut action = form["Action"].clone();
        if action == "GetCallerIdentity" {
            let result = format!("<GetCallerIdentityResult><Account>{ACCOUNT}</Account></GetCallerIdentityResult>");
            return (StatusCode::OK, format!("<GetCallerIdentityResponse>{result}</GetCallerIdentityResponse>"));
        }
        let script = &mut *ec2.script();
        let mut ids = numbered(&form, "InstanceId");
        let skip_os_shutdown = form.contains_key("SkipOsShutdown");
        let result = match (script.outage, action.as_str()) {
            (Some((status, code)), _) => Err((status, code, "scripted outage".into())),
            (_, "DescribeInstances") => script.describe(&form, &mut ids),
            (_, "DescribeInstanceAttribute") => {
                let protected = script.machines.get(&form["InstanceId"]).is_some_and(|machine| machine.protected);
                Ok(format!("<disableApiTermination><value>{protected}</value></disableApiTermination>"))
            }
            (_, "TerminateInstances") if form.contains_key("DryRun") => {
                action = "DryRun".into();
                script.check(&ids, false).and(Err((412, "DryRunOperation", "it would have succeeded".into())))
            }
            (_, "TerminateInstances") => script.admit(&ids, skip_os_shutdown).map(|()| {
                ids.iter().for_each(|id| ec2.shut_down(script, id));
                "<instancesSet/>".into()
            }),
            _ => Err((400, "InvalidAction", action.clone())),
        };
        let error = result.as_ref().err().map(|(_, code, _)| *code);
        script.calls.push(Call { action: action.clone(), ids, skip_os_shutdown, error, at: Instant::now() });
        match result {
            Ok(xml) => (StatusCode::OK, format!("<{action}Response>{xml}</{action}Response>")),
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
        self.events.iter().for_each(|events| _ = events.send(state_change(id, state).to_string()));
    }

    fn throttle(&mut self, bucket: usize, count: usize) -> Result<(), Refusal> {
        let allowed = self.buckets.as_mut().is_none_or(|buckets| buckets[bucket].take(count));
        if allowed { Ok(()) } else { Err((503, "RequestLimitExceeded", "Request limit exceeded.".into())) }
    }

    fn exist(&self, ids: &[String]) -> Result<(), Refusal> {
        let missing: Vec<_> = ids.iter().filter(|id| !self.machines.contains_key(*id)).cloned().collect();
        if missing.is_empty() {
            Ok(())
        } else {
            Err((400, "InvalidInstanceID.NotFound", format!("The instance IDs '{}' do not exist", missing.join(", "))))
        }
    }

    fn admit(&mut self, ids: &[String], skip_os_shutdown: bool) -> Result<(), Refusal> {
        assert!((1..=1000).contains(&ids.len()), "TerminateInstances takes 1 to 1,000 ids");
        if let Some(left) = self.throttles.checked_sub(1) {
            self.throttles = left;
            return Err((503, "RequestLimitExceeded", "Request limit exceeded.".into()));
        }
        self.throttle(1, 1)?;
        self.throttle(2, ids.len())?;
        self.check(ids, skip_os_shutdown)
    }

    fn check(&mut self, ids: &[String], skip_os_shutdown: bool) -> Result<(), Refusal> {
        self.exist(ids)?;
        for id in ids {
            match self.machines[id] {
                Machine { denied, vanishes, .. } if denied || vanishes => {
                    self.machines.retain(|other, _| other != id || !vanishes);
                    return Err((
                        403,
                        "UnauthorizedOperation",
                        format!("Encoded authorization failure message: {}", fastrand::u64(..)),
                    ));
                }
                Machine { protected: true, .. } => {
                    return Err((400, "OperationNotPermitted", format!("The instance '{id}' may not be terminated.")));
                }
                Machine { cannot_skip_shutdown: true, .. } if skip_os_shutdown => {
                    return Err((400, "OperationNotPermitted", "This instance type cannot skip its shutdown.".into()));
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn describe(&mut self, form: &Form, ids: &mut Vec<String>) -> Result<String, Refusal> {
        self.throttle(0, 1)?;
        let mut tags = vec![];
        if !ids.is_empty() {
            assert!(!form.contains_key("MaxResults"), "MaxResults cannot accompany ids");
            if ids.iter().any(|id| self.machines.get(id).is_some_and(|machine| machine.zone_is_down)) {
                return Err((503, "Unavailable", "The zone is impaired.".into()));
            }
            self.exist(ids)?;
        }
        for (name, values) in (1..).map_while(|index| {
            Some((form.get(&format!("Filter.{index}.Name"))?, numbered(form, &format!("Filter.{index}.Value"))))
        }) {
            match (name.as_str(), name.strip_prefix("tag:")) {
                _ if values.len() > 200 => return Err((400, "FilterLimitExceeded", "too many values".into())),
                ("instance-id", _) => *ids = values,
                ("tag-key", _) => tags.push((values[0].clone(), None)),
                (_, Some(key)) => tags.push((key.into(), Some(values[0].clone()))),
                _ => return Err((400, "InvalidParameterValue", format!("unknown filter {name}"))),
            }
        }
        assert!(!ids.is_empty() || !tags.is_empty(), "a Describe with no filter lists every instance");
        let has = |machine: &Machine, (key, wanted): &(String, Option<String>)| {
            machine.tags.iter().any(|(name, value)| name == key && wanted.as_ref().is_none_or(|wanted| wanted == value))
        };
        let candidates: Vec<_> = if ids.is_empty() {
            self.machines.iter().collect()
        } else {
            ids.iter().filter_map(|id| self.machines.get_key_value(id)).collect()
        };
        let found: Vec<_> = candidates
            .into_iter()
            .filter(|(_, machine)| !machine.zone_is_down && tags.iter().all(|tag| has(machine, tag)))
            .collect();
        let start = form.get("NextToken").map_or(0, |token| token.parse().unwrap());
        let size = form.get("MaxResults").map_or(usize::MAX, |size| self.page_size.unwrap_or(size.parse().unwrap()));
        let mut xml = String::from("<reservationSet>");
        for (id, Machine { state, launched, tags, .. }) in found.iter().skip(start).take(size) {
            let tags: String = tags
                .iter()
                .map(|(key, value)| format!("<item><key>{key}</key><value>{value}</value></item>"))
                .collect();
            let _ = write!(
                xml,
                "<item><instancesSet><item><instanceId>{id}</instanceId><instanceState>{}</instanceState><instanceType>m5.large</instanceType>\
                 <launchTime>{launched}</launchTime><tagSet>{tags}</tagSet>{}</item></instancesSet></item>",
                state_xml(state),
                self.details
            );
        }
        let next = Some(start.saturating_add(size)).filter(|next| *next < found.len());
        Ok(xml + "</reservationSet>" + &next.map_or(String::new(), |next| format!("<nextToken>{next}</nextToken>")))
    }
}

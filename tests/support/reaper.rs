//! The real binary, as a service or as a command.

use super::{
    REGION, http_client, http_get,
    process::{Process, Scratch, free_port},
    until,
    world::Claim,
};
use serde_json::Value;
use std::{
    collections::BTreeMap,
    process::{Command, Stdio},
};

/// With nothing of the caller's environment, so that it can reach no real account, cluster or metadata service.
pub fn binary() -> Command {
    let built = env!("CARGO_BIN_EXE_nodeclaim-reaper");
    let mut command = Command::new(std::env::var("NODECLAIM_REAPER_BINARY").unwrap_or(built.into()));
    command.env_clear().current_dir(std::env::temp_dir()).envs([
        ("HOME", "/nonexistent"),
        ("AWS_EC2_METADATA_DISABLED", "true"),
        ("AWS_ACCESS_KEY_ID", "test"),
        ("AWS_SECRET_ACCESS_KEY", "test"),
        ("AWS_REGION", REGION),
        ("AWS_ENDPOINT_URL", "http://127.0.0.1:1"),
    ]);
    command
}

pub fn command_line(env: &BTreeMap<&'static str, String>, line: &str) -> Command {
    let mut command = binary();
    command.envs(env).args(line.split_whitespace());
    command
}

#[derive(Debug)]
pub struct Ran {
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    pub async fn of(command: Command) -> Self {
        Self::reading(command, Stdio::null()).await
    }

    /// Runs it on a pseudo-terminal, and types a line.
    pub async fn typing(command: Command, typed: &str) -> Self {
        let (mut keyboard, terminal) = super::terminal::open();
        std::io::Write::write_all(&mut keyboard, format!("{typed}\n").as_bytes()).unwrap();
        Self::reading(command, terminal.into()).await
    }

    pub async fn reading(command: Command, stdin: Stdio) -> Self {
        let mut command = tokio::process::Command::from(command);
        let output = command.stdin(stdin).kill_on_drop(true).output();
        let output = tokio::time::timeout(super::PATIENCE, output).await.expect("the command did not end").unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self { status: output.status.code().unwrap(), stdout: text(output.stdout), stderr: text(output.stderr) }
    }

    /// Checks the exit status, and that stderr has each phrase.
    #[track_caller]
    pub fn expect(self, status: i32, phrases: &[&str]) -> Self {
        assert!(
            self.status == status && phrases.iter().all(|phrase| self.stderr.contains(phrase)),
            "wanted {status} and {phrases:?}: {self:#?}"
        );
        self
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|_| panic!("stdout is not JSON: {self:#?}"))
    }
}

pub struct Replica {
    pub process: Process,
    pub port: u16,
    client: kube::Client,
}

/// Sums the samples whose name and labels hold every part of `selector`, such as `messages_total kind="claim"`.
pub fn sum(exposition: &str, selector: &str) -> f64 {
    let mut parts = selector.split(' ');
    let name = format!("reaper_{}{{", parts.next().unwrap());
    let samples: Vec<_> = exposition
        .lines()
        .filter(|line| line.starts_with(&name) && parts.clone().all(|part| line.contains(part)))
        .collect();
    assert!(!samples.is_empty(), "no series matches {selector}");
    samples.iter().map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
}

impl Replica {
    pub fn spawn(env: &BTreeMap<&'static str, String>, flags: &str, scratch: &Scratch) -> Self {
        Self::start(command_line(env, &format!("run {flags}")), &scratch.path(&format!("{}.log", fastrand::u64(..))))
    }

    pub fn start(mut command: Command, log: &str) -> Self {
        let port = free_port();
        let process = Process::start(command.args(["--listen", &format!("127.0.0.1:{port}")]), log);
        Self { process, port, client: http_client(&format!("http://127.0.0.1:{port}"), None) }
    }

    pub async fn ready(mut self) -> Self {
        let client = self.client.clone();
        self.process.until_ready(async || http_get(&client, "/readyz").await.0 == 200).await;
        self
    }

    pub async fn get(&self, path: &str) -> (u16, String) {
        http_get(&self.client, path).await
    }

    pub async fn metric(&self, selector: &str) -> f64 {
        sum(&self.get("/metrics").await.1, selector)
    }

    pub async fn until_metric(&self, selector: &str, at_least: usize) {
        until(&format!("{selector} reaches {at_least}"), async || self.metric(selector).await >= at_least as f64).await;
    }

    pub fn lines(&self) -> Vec<Value> {
        let log = self.process.log();
        let whole = log.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        whole
            .map(|line| serde_json::from_str(line).unwrap_or_else(|_| panic!("a log line is not JSON: {line}")))
            .collect()
    }

    /// Returns the whole answer of `/readyz`.
    pub async fn until_readyz_says(&self, phrase: &str) -> (u16, String) {
        let says = async || Some(self.get("/readyz").await).filter(|(_, text)| text.contains(phrase));
        super::eventually(&format!("/readyz says {phrase}"), says).await
    }

    pub async fn until_logged(&self, phrase: &str) {
        until(&format!("the log says {phrase}"), async || self.process.log().contains(phrase)).await;
    }

    pub fn records(&self) -> Vec<Value> {
        self.lines().iter().filter_map(|line| serde_json::from_str(line["record"].as_str()?).ok()).collect()
    }

    pub async fn record_of(&self, claim: &Claim) -> Value {
        let find = async || self.records().into_iter().find(|record| record["name"] == claim.name);
        super::eventually(&format!("{} has a record", claim.name), find).await
    }

    /// Sends SIGTERM, and returns the exit status.
    pub async fn stop(&mut self) -> i32 {
        self.process.signal(libc::SIGTERM);
        super::eventually("the replica exits", async || self.process.exit_status()).await.code().unwrap()
    }
}

impl Drop for Replica {
    fn drop(&mut self) {
        if std::thread::panicking() {
            println!("--- the end of the log of replica :{}\n{}", self.port, self.process.end_of_log());
        }
    }
}

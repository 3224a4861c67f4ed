//! A real etcd, and what only it lets anyone do: change a field that the API server keeps, and take back all that a test made.

use super::{
    exchange, http_client,
    process::{Process, Scratch, free_port, tool},
};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};
use std::collections::BTreeMap;

/// The API server keeps these in step with the definitions by itself.
const API_SERVICES: &str = "/registry/apiregistration.k8s.io/";

pub struct Etcd {
    pub url: String,
    pub process: Process,
}

/// Each value by its key.
pub type Contents = BTreeMap<String, Vec<u8>>;

fn encoded(bytes: impl AsRef<[u8]>) -> String {
    BASE64_STANDARD.encode(bytes)
}

impl Etcd {
    pub fn start(scratch: &Scratch) -> Self {
        let [url, peers] = [free_port(), free_port()].map(|port| format!("http://127.0.0.1:{port}"));
        let mut etcd = tool("kubernetes", "etcd");
        etcd.args(["--data-dir", &scratch.path("etcd"), "--unsafe-no-fsync", "--log-level=error"])
            .args(["--listen-client-urls", &url, "--advertise-client-urls", &url, "--listen-peer-urls", &peers])
            .args(["--initial-advertise-peer-urls", &peers, "--initial-cluster", &format!("default={peers}")]);
        Self { process: Process::start(&mut etcd, &scratch.path("etcd.log")), url }
    }

    async fn call(&self, verb: &str, request: Value) -> Value {
        let (client, path) = (http_client(&self.url, None), format!("/v3/kv/{verb}"));
        let (status, answer) = exchange(&client, "POST", &path, "application/json", request.to_string().into()).await;
        assert_eq!(status, 200, "{verb}: {answer}");
        serde_json::from_str(&answer).unwrap()
    }

    async fn range(&self, request: Value) -> Contents {
        let decoded = |text: &Value| BASE64_STANDARD.decode(text.as_str().unwrap()).unwrap();
        let pair = |entry: &Value| (String::from_utf8(decoded(&entry["key"])).unwrap(), decoded(&entry["value"]));
        self.call("range", request).await["kvs"].as_array().unwrap().iter().map(pair).collect()
    }

    pub async fn get(&self, key: &str) -> Vec<u8> {
        self.range(json!({"key": encoded(key)})).await.remove(key).unwrap()
    }

    pub async fn put(&self, key: &str, value: &[u8]) {
        self.call("put", json!({"key": encoded(key), "value": encoded(value)})).await;
    }

    pub async fn contents(&self) -> Contents {
        // `0` is the character after `/`.
        self.range(json!({"key": encoded("/registry/"), "range_end": encoded("/registry0")})).await
    }

    /// Makes the contents what they were, and returns the keys that it removed. No finalizer or webhook has a say.
    pub async fn rewind(&self, earlier: &Contents) -> Vec<String> {
        let now = self.contents().await;
        let is_new = |key: &String| !earlier.contains_key(key) && !key.starts_with(API_SERVICES);
        let keys: Vec<_> = now.keys().cloned().collect();
        let runs = || keys.split(|key| !is_new(key)).filter(|run| !run.is_empty());
        for run in runs() {
            let (first, past_last) = (&run[0], format!("{}\0", run[run.len() - 1]));
            self.call("deleterange", json!({"key": encoded(first), "range_end": encoded(past_last)})).await;
        }
        for (key, value) in earlier.iter().filter(|(key, value)| now.get(*key) != Some(value)) {
            self.put(key, value).await;
        }
        runs().flatten().cloned().collect()
    }
}

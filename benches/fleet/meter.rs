//! Readings taken from outside the product: from the kernel, and from the API server's own metrics.

use crate::support::{cluster::Api, http_get};
use std::collections::BTreeMap;

pub fn cpu_seconds(process: u32) -> f64 {
    let stat = std::fs::read_to_string(format!("/proc/{process}/stat")).unwrap();
    let fields = stat.rsplit(") ").next().unwrap().split(' ');
    fields.skip(11).take(2).map(|ticks| ticks.parse::<f64>().unwrap() / 100.0).sum()
}

/// The API server's metrics at one moment.
pub struct Served(String);

impl Served {
    pub async fn now(api: &Api) -> Self {
        Self(http_get(&api.0, "/metrics").await.1)
    }

    /// Over the series of `apiserver_<name>` that have one of these resources and, if any are given, of these verbs.
    pub fn sum(&self, name: &str, resources: &[&str], verbs: &[&str]) -> f64 {
        let name = format!("apiserver_{name}{{");
        assert!(self.0.contains(&name), "the API server exports no {name}");
        let has = |line: &str, label, values: &[&str]| {
            values.is_empty() || values.iter().any(|value| line.contains(&format!(",{label}=\"{value}\"")))
        };
        (self.0.lines())
            .filter(|line| line.starts_with(&name) && has(line, "resource", resources) && has(line, "verb", verbs))
            .map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap())
            .sum()
    }

    /// By verb, resource and status code, for finding what to save. The benchmark's own are among them.
    pub fn requests_since(&self, earlier: &Self) -> BTreeMap<String, f64> {
        let mut counts = BTreeMap::new();
        for (served, sign) in [(self, 1.0), (earlier, -1.0)] {
            for line in served.0.lines().filter(|line| line.starts_with("apiserver_request_total{")) {
                let label = |name| line.split(name).nth(1).unwrap().split('"').nth(1).unwrap();
                let kind = [",verb=", ",resource=", ",subresource=", "{code="].map(label).join(" ");
                *counts.entry(kind).or_default() += sign * line.rsplit(' ').next().unwrap().parse::<f64>().unwrap();
            }
        }
        counts.retain(|_, count| *count > 0.0);
        counts
    }
}

/// What a stretch of work took.
pub struct Cost {
    pub seconds: f64,
    pub cpu: Cpu,
    pub served: [Served; 2],
}

/// In seconds.
pub struct Cpu {
    pub fleet: f64,
    pub api_server: f64,
    /// etcd and this process, which is also EC2 and SQS.
    pub rest: f64,
}

impl Cost {
    /// Refused requests count too.
    pub fn requests(&self, resources: &[&str], verbs: &[&str]) -> f64 {
        let [before, after] = self.served.each_ref().map(|served| served.sum("request_total", resources, verbs));
        after - before
    }

    pub fn writes(&self, resources: &[&str]) -> f64 {
        self.requests(resources, &["POST", "PUT", "PATCH", "DELETE"])
    }

    pub fn reads(&self) -> f64 {
        self.requests(&["nodeclaims", "nodes", "pods", "poddisruptionbudgets"], &["GET", "LIST"])
    }

    pub fn percent_of_machine(&self, cpu_seconds: f64) -> f64 {
        100.0 * cpu_seconds / self.seconds / std::thread::available_parallelism().unwrap().get() as f64
    }
}

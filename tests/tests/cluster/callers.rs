//! A pod on each node that calls Consul at `status.hostIP` without end, and records who answers.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use lab::cluster::{BUSYBOX, Worker};
use lab::{Value, json, scratch, wait_until};

use crate::site::Site;

/// Prints one line: the list of members, which in development mode is the agent alone, or an error.
/// A call that meets an agent's network as it is torn down gets no answer, and times out.
const CALL: &str =
    r#"set -f; call() { echo $(timeout 5 wget -qO- "http://$1/v1/agent/members" 2>&1); }"#;

/// How a call ended.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Answer {
    /// The agent with this pod IP answered.
    Agent(IpAddr),
    Refused,
    Failed(String),
}

pub struct Callers<'a> {
    site: &'a Site,
    records: PathBuf,
    /// How many of each node's calls have been looked at.
    taken: RefCell<HashMap<IpAddr, usize>>,
}

impl<'a> Callers<'a> {
    pub fn start(site: &'a Site) -> Self {
        let records = scratch::directory("calls");
        let field =
            |name, path| json!({"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}});
        let script =
            format!("{CALL}; while usleep 20000; do call $HOST_IP:8500 >> /calls/$NODE; done");
        let labels = json!({"app": "caller"});
        let pod = json!({
            "containers": [{
                "name": "caller",
                "image": BUSYBOX,
                "command": ["sh", "-c", script],
                "env": [field("HOST_IP", "status.hostIP"), field("NODE", "spec.nodeName")],
                "volumeMounts": [{"name": "calls", "mountPath": "/calls"}],
            }],
            "volumes": [{"name": "calls", "hostPath": {"path": records}}],
        });
        let set = json!({"metadata": {"name": "caller"}, "spec": {
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": pod},
        }});
        site.api()
            .create("/apis/apps/v1/namespaces/default/daemonsets", &set);
        site.wait_for_rollout("default", "caller");
        Self {
            site,
            records,
            taken: RefCell::default(),
        }
    }

    /// Waits for a few more calls. Returns each distinct answer since the last time, in order.
    pub fn take(&self, node: &Worker) -> Vec<Answer> {
        let file = self.records.join(node.name());
        let read = || fs::read_to_string(&file).unwrap_or_default();
        let made = || read().matches('\n').count();
        let goal = made() + 5;
        wait_until("more calls", || made() >= goal);
        let taken = self.taken.borrow_mut().insert(node.ip(), goal);
        distinct(read().lines().take(goal).skip(taken.unwrap_or(0)))
    }

    /// Asserts that each node's agent has answered every call on that node since the last time.
    #[track_caller]
    pub fn assert_none_failed(&self) {
        for node in &self.site.nodes {
            assert_eq!(self.take(node), [Answer::Agent(self.site.agent(node))]);
        }
    }

    /// Waits until each node's new agent answers. Calls fail while there is none, as with hostPort,
    /// but must never reach another node.
    #[track_caller]
    pub fn wait_for_new_agents(&self) {
        for node in &self.site.nodes {
            let agent = Answer::Agent(self.site.agent(node));
            wait_until("the new agent to answer", || {
                let answers = self.take(node);
                let strayed = |answer: &Answer| matches!(answer, Answer::Agent(ip) if !node.pod_range().contains(ip));
                assert!(!answers.iter().any(strayed), "{answers:?}");
                answers == [agent.clone()]
            });
        }
    }

    /// Makes thirty calls to another address from the node's caller. Returns each distinct answer.
    pub fn call(&self, node: &Worker, address: SocketAddr) -> Vec<Answer> {
        let script = format!("{CALL}; for _ in $(seq 30); do call {address}; done");
        distinct(self.sh(node, &script).lines())
    }

    /// Runs a script in the node's caller, and returns stdout.
    pub fn sh(&self, node: &Worker, script: &str) -> String {
        let pod = self.site.pod(node, "app=caller");
        self.site.exec(&pod, &["sh", "-c", script]).ok()
    }
}

fn distinct<'a>(lines: impl Iterator<Item = &'a str>) -> Vec<Answer> {
    let mut seen = HashSet::new();
    let answers = lines.map(|line| match serde_json::from_str::<Value>(line) {
        Ok(members) => Answer::Agent(members[0]["Addr"].as_str().unwrap().parse().unwrap()),
        Err(_) if line.contains("Connection refused") => Answer::Refused,
        Err(_) => Answer::Failed(line.into()),
    });
    answers
        .filter(|answer| seen.insert(answer.clone()))
        .collect()
}

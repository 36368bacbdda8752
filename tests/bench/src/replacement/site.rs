//! A real node with a loader, an agent and a caller, and the ways to replace that agent.

use std::env;
use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use lab::cluster::{BUSYBOX, Cluster, Worker};
use lab::{Process, Status, Value, finish, json, scratch, tools, wait_for};

use super::caller::{DIALLING, NODE_SYSFS};
use super::tally::Tally;
use super::{AGENT_PORT, HOST_PORT, REDIRECTED_PORT, Race};
use crate::objects::PODS;

const DAEMON_SETS: &str = "/apis/apps/v1/namespaces/consul/daemonsets";
const CALLERS: &str = "/api/v1/namespaces/default/pods";

#[derive(Clone, Copy, Debug)]
pub enum Event {
    Rollout,
    Deletion,
    /// The pause container dies, and the kubelet makes a new sandbox for the same pod.
    KilledSandbox,
}

impl Event {
    pub const ALL: [Self; 3] = [Self::Rollout, Self::Deletion, Self::KilledSandbox];

    pub fn name(self) -> &'static str {
        match self {
            Self::Rollout => "rollout",
            Self::Deletion => "deletion",
            Self::KilledSandbox => "killed sandbox",
        }
    }
}

pub struct Site {
    loader: Process,
    cluster: Cluster<1>,
}

impl Site {
    pub fn start() -> Self {
        let cluster = Cluster::with_images(&[]);
        let (api, [node]) = (cluster.api(), &cluster.nodes);
        api.create(DAEMON_SETS, &agents());
        // A pod is refused until its namespace has a service account.
        wait_for("the caller to be admitted", || {
            let answer = api.try_request("POST", CALLERS, Some(&caller())).unwrap();
            (answer.status == 201).then_some(()).ok_or(answer.body)
        });
        ready_pod(&cluster, CALLERS);

        node.sh("mount -t bpf bpf /sys/fs/bpf");
        let mut command = node.command(tools::product());
        command.args(["run", "--node-name", node.name(), "--cgroup=/sys/fs/cgroup"]);
        command.arg(format!("--port={REDIRECTED_PORT}:{AGENT_PORT}"));
        command.arg("--kubeconfig");
        let loader = Process::spawn(command.arg(api.loader_user().kubeconfig()));
        Self { loader, cluster }
    }

    /// Replaces the agent while the caller dials.
    pub fn race(&self, event: Event) -> Race {
        let old = ready_pod(&self.cluster, PODS);
        // A call that hung leaves its translation behind, for the next call from that port.
        self.node().sh("conntrack -F");
        let before = self.counted();

        let mut kubectl = self.cluster.client("kubectl");
        kubectl.args(["exec", "caller", "--", "/bench", "--role=caller"]);
        let caller = Process::spawn(&mut kubectl);
        caller.wait_for_log(&[DIALLING]);
        // The kubelet looks at its containers once a second, and an event comes at any moment.
        sleep(Duration::from_millis(fastrand::u64(..1000)));
        self.cause(event, &old);
        assert!(caller.wait().success(), "the caller failed");

        let tallies: Value = caller.log().lines().last().unwrap().parse().unwrap();
        let race @ [_, ours] = [0, 1].map(|route| Tally::from_json(&tallies[route]));
        assert_eq!(
            self.counted() - before,
            ours.calls as u64,
            "the socket path must see each call to the redirect, and no other"
        );
        let same_pod = ready_pod(&self.cluster, PODS)["metadata"]["uid"] == old["metadata"]["uid"];
        assert_eq!(same_pod, matches!(event, Event::KilledSandbox), "{event:?}");
        race
    }

    fn node(&self) -> &Worker {
        &self.cluster.nodes[0]
    }

    fn cause(&self, event: Event, agent: &Value) {
        let api = self.cluster.api();
        let [name, uid] = ["name", "uid"].map(|field| agent["metadata"][field].as_str().unwrap());
        match event {
            Event::Rollout => {
                let metadata = json!({"annotations": {"version": scratch::unique("version")}});
                let patch = json!({"spec": {"template": {"metadata": metadata}}});
                api.patch(&format!("{DAEMON_SETS}/agent"), &patch);
            }
            // With its grace period, as `kubectl delete` does it.
            Event::Deletion => drop(api.request("DELETE", &format!("{PODS}/{name}"), None)),
            Event::KilledSandbox => {
                let filter = format!(
                    r#"labels."io.kubernetes.pod.uid"=={uid},labels."io.cri-containerd.kind"==sandbox"#
                );
                self.node().sh(&format!(
                    "sandbox=$(ctr -n k8s.io containers list --quiet '{filter}')
                     ctr -n k8s.io tasks kill --signal KILL $sandbox"
                ));
            }
        }
    }

    /// Waits until the socket path alone serves the redirect. Returns how many calls it has seen.
    fn counted(&self) -> u64 {
        let node = self.node();
        wait_for("the redirect", || {
            assert!(self.loader.is_running(), "the loader ended");
            let output = finish(node.command(tools::product()).args(["status", "--json"]));
            let status = Status(output.stdout.parse().map_err(|_| output.stderr)?);
            let frontend = status.frontend(node.ip(), REDIRECTED_PORT);
            let serves =
                frontend["state"] == "redirected" && frontend["paths"] == json!(["socket"]);
            let count = |outcome| frontend["counters"][outcome].as_u64().unwrap();
            (status.is_applied() && serves)
                .then(|| count("redirected") + count("refused"))
                .ok_or(output.stdout)
        })
    }
}

/// Waits until a collection holds one pod, which is Ready.
fn ready_pod(cluster: &Cluster<1>, collection: &str) -> Value {
    wait_for(&format!("one ready pod in {collection}"), || {
        let pods = cluster.api().get(collection)["items"].take();
        let ready =
            |condition: &Value| condition["type"] == "Ready" && condition["status"] == "True";
        let mut conditions = pods[0]["status"]["conditions"]
            .as_array()
            .into_iter()
            .flatten();
        (pods[1].is_null() && conditions.any(ready))
            .then(|| pods[0].clone())
            .ok_or_else(|| pods.to_string())
    })
}

/// A DaemonSet that the default rule selects.
fn agents() -> Value {
    // As a container's first process, the agent itself would ignore SIGTERM.
    let container = json!({
        "command": ["sh", "-c", "trap exit TERM; /bench --role=agent & wait"],
        "ports": [{"containerPort": AGENT_PORT, "hostPort": HOST_PORT}],
    });
    let labels = json!({"app": "consul", "component": "client"});
    json!({"metadata": {"name": "agent"}, "spec": {
        "selector": {"matchLabels": labels},
        "template": {"metadata": {"labels": labels}, "spec": pod_spec(container, &[])},
    }})
}

/// A pod that sleeps, and in which each race is started.
fn caller() -> Value {
    let host_ip = json!({"fieldRef": {"fieldPath": "status.hostIP"}});
    let container = json!({"env": [{"name": "HOST_IP", "valueFrom": host_ip}]});
    json!({"metadata": {"name": "caller"}, "spec": pod_spec(container, &[("/sys", NODE_SYSFS)])})
}

/// One container with this binary at `/bench`, its libraries, and `extra` paths of the node.
fn pod_spec(mut container: Value, extra: &[(&str, &str)]) -> Value {
    let binary = env::current_exe().unwrap();
    let libraries = ["/lib", "/lib64", "/usr/lib", "/usr/lib64"].into_iter();
    let paths = (libraries.filter(|path| Path::new(path).exists()))
        .map(|path| (path, path))
        .chain([(binary.to_str().unwrap(), "/bench")])
        .chain(extra.iter().copied());
    let (volumes, mounts): (Vec<_>, Vec<_>) = paths
        .map(|(on_node, in_pod)| {
            let name = scratch::unique("volume");
            (
                json!({"name": name, "hostPath": {"path": on_node}}),
                json!({"name": name, "mountPath": in_pod, "readOnly": true}),
            )
        })
        .unzip();
    container["name"] = json!("main");
    container["image"] = json!(BUSYBOX);
    container["volumeMounts"] = json!(mounts);
    json!({"containers": [container], "volumes": volumes})
}

//! Pods, for which the lab does a kubelet's work: it makes the sandbox and writes the status.

use std::fs;
use std::net::IpAddr;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::{Api, Id, Node, Sandbox, Server, Value, json, scratch, timestamp};

type Edit = Box<dyn FnOnce(&mut Value)>;

/// Describes a pod. It is running and ready unless told otherwise.
#[must_use = "call `start` or `create`"]
pub struct PodBuilder {
    node: Node,
    name: String,
    namespace: String,
    labels: Value,
    /// The container's `ports`. The stand-in listens on each.
    ports: Vec<Value>,
    ip: Option<IpAddr>,
    host_network: bool,
    ready: bool,
    terminating: bool,
    silent: bool,
    recorded: bool,
    edits: Vec<Edit>,
}

impl PodBuilder {
    pub(crate) fn new(node: &Node, prefix: &str) -> Self {
        Self {
            node: node.clone(),
            name: scratch::unique(prefix),
            namespace: "default".into(),
            labels: json!({}),
            ports: Vec::new(),
            ip: None,
            host_network: false,
            ready: true,
            terminating: false,
            silent: false,
            recorded: false,
            edits: Vec::new(),
        }
    }

    pub fn name(self, name: &str) -> Self {
        Self {
            name: name.into(),
            ..self
        }
    }

    /// The namespace must exist; see [`Api::namespace`].
    pub fn namespace(self, namespace: &str) -> Self {
        Self {
            namespace: namespace.into(),
            ..self
        }
    }

    /// Replaces all labels.
    pub fn labels(self, labels: &[(&str, &str)]) -> Self {
        Self {
            labels: labels.iter().copied().collect(),
            ..self
        }
    }

    /// Replaces all container ports. The stand-in serves each over TCP and UDP.
    pub fn ports(self, ports: &[u16]) -> Self {
        Self {
            ports: ports
                .iter()
                .map(|port| json!({"containerPort": port}))
                .collect(),
            ..self
        }
    }

    /// Adds a container port, written as in a manifest.
    pub fn port(mut self, port: Value) -> Self {
        let plain = json!({"containerPort": port["containerPort"]});
        if port["protocol"] != "UDP" {
            self.ports.retain(|other| *other != plain);
        }
        self.ports.push(port);
        self
    }

    /// Adds a named TCP port.
    pub fn named_port(self, name: &str, port: u16) -> Self {
        self.port(json!({"name": name, "containerPort": port}))
    }

    /// Declares a TCP hostPort. Nothing implements it.
    pub fn host_port(self, port: u16) -> Self {
        self.port(json!({"containerPort": port, "hostPort": port}))
    }

    /// Chooses its address, which must be free and in the node's pod range.
    pub fn ip(self, ip: IpAddr) -> Self {
        Self {
            ip: Some(ip),
            ..self
        }
    }

    pub fn host_network(self) -> Self {
        Self {
            host_network: true,
            ..self
        }
    }

    pub fn unready(self) -> Self {
        Self {
            ready: false,
            ..self
        }
    }

    pub fn terminating(self) -> Self {
        Self {
            terminating: true,
            ..self
        }
    }

    /// Runs no stand-in, so that a real program can take the ports.
    pub fn silent(self) -> Self {
        Self {
            silent: true,
            ..self
        }
    }

    /// Has the runtime record its sandbox. Otherwise only the API tells where the pod is.
    pub fn recorded(self) -> Self {
        Self {
            recorded: true,
            ..self
        }
    }

    /// Gives it the status of a pod whose sandbox the kubelet has not reported yet.
    pub fn unreported(self) -> Self {
        self.edit(|pod| pod["status"] = json!({"phase": "Pending", "conditions": no_sandbox()}))
    }

    /// Changes the Pod object, `status` included, before the API server sees it.
    pub fn edit(mut self, edit: impl FnOnce(&mut Value) + 'static) -> Self {
        self.edits.push(Box::new(edit));
        self
    }

    /// Creates a pod that is meant to take traffic. If a loader runs on the node, waits until the
    /// pod is the backend of some frontend.
    #[track_caller]
    pub fn start(self) -> Pod {
        let node = self.node.clone();
        let pod = self.create();
        if node.running_loader().is_some() {
            node.wait_for_backend(&pod);
        }
        pod
    }

    /// Creates the pod, and waits for no loader.
    #[track_caller]
    pub fn create(self) -> Pod {
        let sandbox = match self.ip {
            _ if self.host_network => self.node.host_network_sandbox(),
            Some(ip) => self.node.sandbox_at(ip),
            None => self.node.sandbox(),
        };
        let number = |port: &Value| u16::try_from(port["containerPort"].as_u64().unwrap()).unwrap();
        let mut ports: Vec<_> = self
            .ports
            .iter()
            .filter(|_| !self.silent)
            .map(number)
            .collect();
        ports.sort_unstable();
        ports.dedup();
        let server = sandbox.serve(&ports);

        let mut object = self.object(&sandbox);
        self.edits.into_iter().for_each(|edit| edit(&mut object));
        let api = self.node.api().clone();
        let created = api.create(
            &format!("/api/v1/namespaces/{}/pods", self.namespace),
            &object,
        );
        let pod = Pod(Arc::new(Inner {
            api,
            name: self.name,
            namespace: self.namespace,
            uid: created["metadata"]["uid"].as_str().unwrap().into(),
            sandbox,
            server,
            stopped: AtomicBool::new(false),
        }));
        if self.recorded {
            pod.write_record(pod.uid());
        }
        // Before it has an IP, so that no loader ever sees it usable and not terminating.
        if self.terminating {
            pod.terminate();
        }
        pod.patch_status(object["status"].take());
        self.node.keep(pod.clone());
        pod
    }

    fn object(&self, sandbox: &Sandbox) -> Value {
        let now = timestamp();
        let ips: Vec<_> = sandbox.ips().iter().map(|ip| json!({"ip": ip})).collect();
        json!({
            "metadata": {"name": self.name, "labels": self.labels},
            "spec": {
                "nodeName": self.node.name(),
                "hostNetwork": self.host_network,
                "containers": [{"name": "main", "image": "stand-in", "ports": self.ports}],
            },
            "status": {
                "phase": "Running",
                "hostIP": self.node.ip(),
                "podIP": sandbox.ip(),
                "podIPs": ips,
                "startTime": now,
                "conditions": conditions(self.ready),
                "containerStatuses": [{
                    "name": "main",
                    "image": "stand-in",
                    "imageID": "",
                    "ready": self.ready,
                    "restartCount": 0,
                    "state": {"running": {"startedAt": now}},
                }],
            },
        })
    }
}

fn conditions(ready: bool) -> Value {
    json!([{"type": "Ready", "status": if ready { "True" } else { "False" }}])
}

fn no_sandbox() -> Value {
    json!([{"type": "PodReadyToStartContainers", "status": "False"}])
}

/// Clones are the same pod. No method waits for a loader.
#[derive(Clone)]
pub struct Pod(Arc<Inner>);

struct Inner {
    api: Api,
    name: String,
    namespace: String,
    uid: String,
    server: Server,
    sandbox: Sandbox,
    stopped: AtomicBool,
}

impl Pod {
    /// What its stand-in answers with.
    pub fn id(&self) -> Id {
        self.0.server.id()
    }

    pub fn server(&self) -> &Server {
        &self.0.server
    }

    pub fn name(&self) -> &str {
        &self.0.name
    }

    pub fn uid(&self) -> &str {
        &self.0.uid
    }

    /// The Pod object's path in the API.
    pub fn path(&self) -> String {
        format!(
            "/api/v1/namespaces/{}/pods/{}",
            self.0.namespace, self.0.name
        )
    }

    /// Applies a JSON merge patch to the Pod object.
    #[track_caller]
    pub fn patch(&self, patch: Value) {
        self.0.api.patch(&self.path(), &patch);
    }

    /// Applies a JSON merge patch to its `status`.
    #[track_caller]
    pub fn patch_status(&self, status: Value) {
        self.0.api.patch(
            &format!("{}/status", self.path()),
            &json!({"status": status}),
        );
    }

    pub fn set_ready(&self, ready: bool) {
        self.patch_status(json!({"conditions": conditions(ready)}));
    }

    /// Reports its sandbox gone. As with a kubelet, the status keeps its addresses.
    pub fn report_sandbox_gone(&self) {
        self.patch_status(json!({"conditions": no_sandbox()}));
    }

    /// Reports its container restarted in `sandbox`.
    pub fn report_restart_in(&self, sandbox: &Sandbox) {
        let mut containers = self.0.api.get(&self.path())["status"]["containerStatuses"].take();
        containers[0]["restartCount"] = json!(containers[0]["restartCount"].as_u64().unwrap() + 1);
        let ips: Vec<_> = sandbox.ips().iter().map(|ip| json!({"ip": ip})).collect();
        self.patch_status(json!({
            "podIP": sandbox.ip(),
            "podIPs": ips,
            "conditions": conditions(true),
            "containerStatuses": containers,
        }));
    }

    /// Starts a graceful deletion that never ends. The pod goes on serving.
    pub fn terminate(&self) {
        self.0.api.request(
            "DELETE",
            &self.path(),
            Some(&json!({"gracePeriodSeconds": 3600})),
        );
    }

    /// Has the runtime record its sandbox with a hostPort, over TCP and UDP, and maps that.
    pub fn map_recorded_host_port(&self, port: u16) {
        self.machine().map_host_port(self, port);
        let mut record = self.record(self.uid());
        record["cniArgs"].as_array_mut().unwrap().extend([
            json!(["K8S_POD_NAMESPACE", self.0.namespace]),
            json!(["K8S_POD_NAME", self.0.name]),
        ]);
        // As containerd spells them.
        let mapping = |protocol| json!({"HostPort": port, "ContainerPort": port, "Protocol": protocol, "HostIP": ""});
        record["capabilityArgs"]["portMappings"] = json!(["tcp", "udp"].map(mapping));
        fs::write(self.record_path(), record.to_string()).unwrap();
    }

    /// Stops the stand-in and removes the interface. The API server is not told.
    pub fn stop(&self) {
        if !self.0.stopped.swap(true, Ordering::SeqCst) {
            self.0.server.stop();
            self.0.sandbox.unplug();
        }
    }

    /// Deletes the Pod object. The stand-in goes on serving.
    pub fn delete_object(&self) {
        self.0.api.delete(&self.path());
    }

    /// Stops the pod and then deletes its object, in a kubelet's order.
    pub fn delete(&self) {
        self.stop();
        self.delete_object();
    }
}

impl Deref for Pod {
    type Target = Sandbox;

    fn deref(&self) -> &Sandbox {
        &self.0.sandbox
    }
}

//! Writes API objects that have no process behind them, at the API server's own pace.

use std::net::IpAddr;
use std::thread;

use lab::{Api, Value, json, timestamp};

pub const PODS: &str = "/api/v1/namespaces/consul/pods";

/// For a thread that stays in the hub. [`Api`] moves a new thread there for each request, which can
/// take longer than the request.
pub struct Writer {
    client: ureq::Agent,
}

impl Writer {
    pub fn with<T: Send>(api: &Api, work: impl FnOnce(&Self) -> T + Send) -> T {
        let writer = Self {
            client: api.authority().client(),
        };
        api.hub().run(|| work(&writer))
    }

    /// Calls `work` with each number below `count`, on a few connections at once.
    pub fn each(api: &Api, count: usize, work: impl Fn(&Self, usize) + Sync) {
        const CONNECTIONS: usize = 8;
        thread::scope(|scope| {
            for first in 0..CONNECTIONS {
                let (numbers, work) = ((first..count).step_by(CONNECTIONS), &work);
                scope.spawn(move || {
                    Self::with(api, |writer| {
                        numbers.for_each(|number| work(writer, number))
                    });
                });
            }
        });
    }

    /// Returns the stored object as text, which few callers need to parse.
    pub fn create(&self, collection: &str, object: &Value) -> String {
        self.send("POST", collection, object)
    }

    /// Gives a pod its address and makes it ready, in one change.
    pub fn start_pod(&self, name: &str, ip: IpAddr) {
        self.start_pod_in(PODS, name, ip);
    }

    pub fn start_pod_in(&self, collection: &str, name: &str, ip: IpAddr) {
        let now = timestamp();
        let status = json!({"status": {
            "phase": "Running",
            "podIP": ip,
            "podIPs": [{"ip": ip}],
            "startTime": now,
            "conditions": [{"type": "Ready", "status": "True"}],
            "containerStatuses": [{
                "name": "main",
                "image": "stand-in",
                "imageID": "",
                "ready": true,
                "restartCount": 0,
                "state": {"running": {"startedAt": now}},
            }],
        }});
        self.send("PATCH", &format!("{collection}/{name}/status"), &status);
    }

    pub fn delete_pod(&self, name: &str) {
        let at_once = json!({"gracePeriodSeconds": 0});
        self.send("DELETE", &format!("{PODS}/{name}"), &at_once);
    }

    pub fn send(&self, method: &str, path: &str, body: &Value) -> String {
        let request = Api::admin_request(method, path, Some(body));
        let mut response = self.client.run(request).unwrap();
        let answer = response.body_mut().read_to_string().unwrap();
        assert!(response.status().is_success(), "{method} {path}: {answer}");
        answer
    }
}

/// A pod in the namespace `consul`. The default rule selects it if `component` is `client`.
pub fn pod(name: &str, node: &str, component: &str) -> Value {
    json!({
        "metadata": {"name": name, "labels": {"app": "consul", "component": component, "node": node}},
        "spec": {"nodeName": node, "containers": [{"name": "main", "image": "stand-in"}]},
    })
}

/// Like [`pod`], with a command line and variables that bring it to the size of a real one.
pub fn full_size_pod(name: &str, node: &str, component: &str) -> Value {
    let mut pod = pod(name, node, component);
    let container = &mut pod["spec"]["containers"][0];
    let variable = |number| json!({"name": format!("SETTING_{number}"), "value": "v".repeat(40)});
    container["env"] = (0..15).map(variable).collect();
    container["args"] = json!(["-flag=value ".repeat(150)]);
    pod
}

/// A Node of the size that a kubelet's status gives it, most of which is its list of images.
pub fn full_size_node(name: &str, ip: IpAddr) -> Value {
    let image = |number| {
        let name = format!("registry.example.com/team/image-{number}");
        let names = [
            format!("{name}@sha256:{number:064}"),
            format!("{name}:v1.2.3"),
        ];
        json!({"names": names, "sizeBytes": 100_000_000})
    };
    let condition = |kind| {
        json!({
            "type": kind, "status": "False", "reason": "r".repeat(25), "message": "m".repeat(40),
            "lastHeartbeatTime": timestamp(), "lastTransitionTime": timestamp(),
        })
    };
    let label = |number| (format!("example.com/label-{number}"), "value");
    json!({
        "metadata": {"name": name, "labels": Value::from_iter((0..20).map(label))},
        "status": {
            "addresses": [{"type": "InternalIP", "address": ip}, {"type": "Hostname", "address": name}],
            "conditions": (["MemoryPressure", "DiskPressure", "PIDPressure", "NetworkUnavailable"].map(condition)),
            "images": Value::from_iter((0..30).map(image)),
        },
    })
}

//! The alternative to compare with: a NodePort Service, the EndpointSlice controller and kube-proxy.

use lab::{API_V4, Api, Node, Process, json, scratch, wait_until};

/// The agent's port behind the node port.
pub const AGENT_PORT: u16 = 8501;
pub const NODE_PORT: u16 = 30501;

const SERVICES: &str = "/api/v1/namespaces/consul/services";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Iptables,
    Nftables,
}

impl Mode {
    pub fn name(self) -> &'static str {
        match self {
            Self::Iptables => "iptables",
            Self::Nftables => "nftables",
        }
    }
}

/// Leads [`NODE_PORT`] to the agent of one node, over TCP and UDP. Deleted on drop.
pub struct NodePort {
    api: Api,
    name: String,
    _controller: Process,
}

impl NodePort {
    /// Selects the pods that are labelled as agents of `node`.
    pub fn create(node: &Node) -> Self {
        let (api, name) = (node.api().clone(), scratch::unique("agent"));
        let ports = ["TCP", "UDP"].map(|protocol| {
            json!({
                "name": protocol.to_lowercase(),
                "protocol": protocol,
                "port": AGENT_PORT,
                "nodePort": NODE_PORT,
            })
        });
        // `Local` keeps calls on the node, and spares them masquerading: kube-proxy's cheapest way.
        let spec = json!({
            "type": "NodePort",
            "externalTrafficPolicy": "Local",
            "internalTrafficPolicy": "Local",
            "selector": {"component": "client", "node": node.name()},
            "ports": ports,
        });
        api.create(SERVICES, &json!({"metadata": {"name": name}, "spec": spec}));

        let mut command = api.hub().command("kube-controller-manager");
        command.arg("--kubeconfig").arg(api.admin().kubeconfig());
        let controller = Process::spawn(command.args([
            "--controllers=endpointslice",
            "--leader-elect=false",
            "--secure-port=0",
            // At the default of 20 a second, changes in quick succession would queue.
            "--kube-api-qps=1000",
        ]));
        wait_until("an EndpointSlice", || {
            assert!(controller.is_running(), "kube-controller-manager ended");
            let slices = api.get("/apis/discovery.k8s.io/v1/namespaces/consul/endpointslices");
            let mut slices = slices["items"].as_array().unwrap().iter();
            slices.any(|slice| slice["metadata"]["labels"]["kubernetes.io/service-name"] == name)
        });
        Self {
            api,
            name,
            _controller: controller,
        }
    }
}

impl Drop for NodePort {
    fn drop(&mut self) {
        let path = format!("{SERVICES}/{}", self.name);
        let _ = self.api.try_request("DELETE", &path, None);
    }
}

/// Starts kube-proxy, and waits for its first rules. Unless `rate_limited`, as it is by default to
/// one update a second, it acts on each change at once.
pub fn kube_proxy(node: &Node, mode: Mode, rate_limited: bool) -> Process {
    // In this file, zero would mean the default.
    let period = if rate_limited { "1s" } else { "1ns" };
    let config = json!({
        "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
        "kind": "KubeProxyConfiguration",
        "clientConnection": {"kubeconfig": node.api().admin().kubeconfig_at(API_V4)},
        "hostnameOverride": node.name(),
        "healthzBindAddress": "127.0.0.1:10256",
        "mode": mode.name(),
        "iptables": {"minSyncPeriod": period, "localhostNodePorts": false},
        "nftables": {"minSyncPeriod": period},
        // These keep it from changing settings of the machine.
        "oomScoreAdj": 0,
        "conntrack": {"maxPerCore": 0, "tcpEstablishedTimeout": "0s", "tcpCloseWaitTimeout": "0s"},
    });
    let config = scratch::file("kube-proxy", config.to_string());
    let process = Process::spawn(node.command("kube-proxy").arg("--config").arg(config));
    wait_until("kube-proxy's rules", || {
        assert!(process.is_running(), "kube-proxy ended");
        let rules = match mode {
            Mode::Iptables => node.sh("iptables-save"),
            Mode::Nftables => node.sh("nft list ruleset"),
        };
        rules.contains(&NODE_PORT.to_string())
    });
    process
}

//! Settings that let a node's programs run without cgroup controllers, and keep them in the lab.

use std::net::IpAddr;
use std::path::{Path, PathBuf};

use ipnet::IpNet;

use super::image::BUSYBOX;
use crate::{json, scratch, tools};

pub(super) fn containerd(pods: IpNet) -> PathBuf {
    let networks = scratch::directory("cni");
    let ipam = json!({"type": "host-local", "ranges": [[{"subnet": pods.to_string()}]]});
    let network = json!({"cniVersion": "1.0.0", "name": "lab", "plugins": [
        {"type": "bridge", "isDefaultGateway": true, "hairpinMode": true, "ipam": ipam},
        {"type": "portmap", "capabilities": {"portMappings": true}},
    ]});
    std::fs::write(networks.join("lab.conflist"), network.to_string()).unwrap();

    let portmap = tools::find("portmap");
    let (plugins, networks) = (portmap.parent().unwrap().display(), networks.display());
    let config = format!(
        r#"
        version = 2
        disabled_plugins = [
            "io.containerd.internal.v1.opt",
            "io.containerd.snapshotter.v1.aufs",
        ]

        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = "{BUSYBOX}"
        disable_apparmor = true
        disable_cgroup = true
        restrict_oom_score_adj = true
        cni = {{ bin_dir = "{plugins}", conf_dir = "{networks}" }}

        [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
        runtime_type = "io.containerd.runc.v2"
        privileged_without_host_devices = true
        "#
    );
    scratch::file("containerd", config)
}

pub(super) fn kubelet(ip: IpAddr) -> PathBuf {
    let config = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "address": ip,
        "authentication": {"anonymous": {"enabled": true}, "webhook": {"enabled": false}},
        "authorization": {"mode": "AlwaysAllow"},
        "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
        "cgroupsPerQOS": false,
        "enforceNodeAllocatable": [],
        "protectKernelDefaults": true,
        "oomScoreAdj": 0,
        "maxOpenFiles": 20000,
        "failSwapOn": false,
        "localStorageCapacityIsolation": false,
        "evictionHard": {"memory.available": "0%", "nodefs.available": "0%"},
        "imageGCHighThresholdPercent": 100,
        "resolvConf": "",
        "volumePluginDir": "/var/lib/kubelet/volume-plugins",
        // How soon a node turns Ready, and a changed ConfigMap reaches a pod.
        "nodeStatusUpdateFrequency": "2s",
        "syncFrequency": "3s",
    });
    scratch::file("kubelet", config.to_string())
}

pub(super) fn kube_proxy(kubeconfig: &Path) -> PathBuf {
    let config = json!({
        "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
        "kind": "KubeProxyConfiguration",
        "clientConnection": {"kubeconfig": kubeconfig},
        "mode": "iptables",
        "oomScoreAdj": 0,
        // Zeros leave the kernel's settings alone. The table's size is the whole machine's.
        "conntrack": {"maxPerCore": 0, "tcpEstablishedTimeout": "0s", "tcpCloseWaitTimeout": "0s"},
    });
    scratch::file("kube-proxy", config.to_string())
}

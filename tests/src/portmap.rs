//! The real portmap plugin: what hostPort is on most clusters.

use std::fs::File;

use crate::{Machine, Sandbox, Shape, finish, json, scratch};

impl Machine {
    /// Calls the plugin as a container runtime does for a pod with a hostPort, over TCP and UDP.
    pub fn map_host_port(&self, pod: &Sandbox, port: u16) {
        let mappings = ["tcp", "udp"]
            .map(|protocol| json!({"hostPort": port, "containerPort": port, "protocol": protocol}));
        let ips = pod.ips().iter().zip(self.pod_ranges()).map(|(ip, range)| {
            let prefix = match self.shape() {
                Shape::Bridged => range.prefix_len(),
                Shape::Routed => range.max_prefix_len(),
            };
            json!({"interface": 0, "address": format!("{ip}/{prefix}")})
        });
        let config = json!({
            "cniVersion": "1.0.0",
            "name": "lab",
            "type": "portmap",
            "runtimeConfig": {"portMappings": mappings},
            "prevResult": {
                "cniVersion": "1.0.0",
                "interfaces": [{"name": "eth0", "sandbox": pod.netns_path()}],
                "ips": Vec::from_iter(ips),
            },
        });
        let mut command = self.command("portmap");
        command.stdin(File::open(scratch::file("cni", config.to_string())).unwrap());
        command.envs([
            ("CNI_COMMAND", "ADD"),
            ("CNI_CONTAINERID", pod.interface()),
            ("CNI_NETNS", &pod.netns_path()),
            ("CNI_IFNAME", "eth0"),
            ("CNI_PATH", "/nonexistent"),
        ]);
        finish(&mut command).ok();
    }
}

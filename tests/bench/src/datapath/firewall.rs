//! A node's netfilter rules, saved and put back whole.

use std::path::PathBuf;

use lab::{Node, scratch};

/// Gives a node what a CNI would: masquerading for traffic that leaves it, and so conntrack.
pub fn prepare(node: &Node) {
    node.sysctl("net/bridge/bridge-nf-call-iptables", "1");
    let pods = node.pod_ranges()[0];
    node.sh(&format!(
        "iptables -t nat -A POSTROUTING -s {pods} ! -d {pods} -j MASQUERADE"
    ));
}

pub struct Firewall {
    node: Node,
    iptables: PathBuf,
    nftables: PathBuf,
}

impl Firewall {
    pub fn save(node: &Node) -> Self {
        // Naming a table makes a restore empty it, also with the legacy iptables.
        let iptables = node.sh("for table in filter mangle nat; do iptables-save -t $table; done");
        let mut nftables = String::from("flush ruleset\n");
        if node.sh("nft list tables").contains("table ip kube-proxy") {
            nftables += &node.sh("nft list table ip kube-proxy");
        }
        Self {
            node: node.clone(),
            iptables: scratch::file("iptables", iptables),
            nftables: scratch::file("nftables", nftables),
        }
    }

    /// Replaces all rules, and forgets all connections.
    pub fn restore(&self) {
        self.node.sh(&format!(
            "nft -f {}; iptables-restore {}; conntrack -F",
            self.nftables.display(),
            self.iptables.display(),
        ));
    }
}

//! Which of the addresses that the Node lists are the node's own.
//!
//! Without `--node-ip`, AWS lists every address of every network card as an InternalIP. Most of
//! those are its pods', now or later.

use std::net::IpAddr;

use super::backend::some_of;
use crate::model::{
    plan::Note,
    sandbox::{Local, Sandbox},
    view::Node,
};

/// An address on one of the node's interfaces is its own. So is one that may stand for the node
/// behind a NAT, unless a pod has it: an ExternalIP, or the first InternalIP of a family, which is
/// what pods are told as `status.hostIP`.
pub fn own(node: &Node, local: &Local, warnings: &mut Vec<Note>) -> Vec<IpAddr> {
    let listed = || node.internal.iter().chain(&node.external);
    // A node in a container has a veth for its uplink.
    let is_uplink = |sandbox: &Sandbox| listed().any(|ip| sandbox.gateways.contains(ip));
    let is_a_pods = |ip: &IpAddr| {
        (local.sandboxes.iter()).any(|sandbox| sandbox.ips.contains(ip) && !is_uplink(sandbox))
    };
    let may_stand_for_node = |ip: &IpAddr| {
        let mut family = node
            .internal
            .iter()
            .filter(|it| it.is_ipv4() == ip.is_ipv4());
        node.external.contains(ip) || family.next() == Some(ip)
    };
    let (own, others): (Vec<IpAddr>, Vec<IpAddr>) = listed()
        .partition(|ip| local.addresses.contains(ip) || (may_stand_for_node(ip) && !is_a_pods(ip)));

    if !others.is_empty() {
        let message = format!(
            "the Node lists addresses that are a pod's or on none of its interfaces, and they are not frontends: {}; \
             give the kubelet --node-ip to have it list only the node's",
            some_of(others.iter().map(IpAddr::to_string).collect())
        );
        warnings.push(Note::new("not_node_address", message));
    }
    own
}

//! Pods that come and go.

use std::fs;

use lab::{Node, Shape, Value, eventually};

use crate::kernel::entries;
use crate::site::{Attach, STATS, on_every_site};
use crate::traffic::Traffic;

/// All that could grow with each pod.
#[derive(Debug, PartialEq)]
struct Footprint {
    pins: usize,
    interfaces: usize,
    listed: Value,
    connections: usize,
    descriptors: usize,
}

impl Footprint {
    fn of(node: &Node) -> Self {
        let descriptors = fs::read_dir(format!("/proc/{}/fd", node.loader().pid())).unwrap();
        // Its sockets come and go with requests.
        let targets = descriptors.filter_map(|entry| fs::read_link(entry.ok()?.path()).ok());
        Self {
            descriptors: targets
                .filter(|target| target.to_string_lossy().contains("bpf"))
                .count(),
            pins: node.pins().len(),
            interfaces: entries(node, "roles"),
            listed: node.status()["interfaces"].clone(),
            connections: entries(node, "connections"),
        }
    }
}

#[test]
fn two_hundred_and_fifty_pods_come_and_go_under_traffic_and_leave_nothing() {
    on_every_site(|site| {
        let agent = site.serve();
        let before = Footprint::of(&site.node);
        let traffic = Traffic::start(site, &agent);

        // The full number with each shape and with each attachment, since pods are slow to make.
        let is_full = (site.node.shape() == Shape::Bridged) == (site.attach == Attach::Tcx);
        let count = if is_full { 250 } else { 20 };
        let pods: Vec<_> = (0..count).map(|_| site.node.sandbox()).collect();
        let mut connections = Vec::new();
        for (pod, family) in pods.iter().zip([0, 1].into_iter().cycle()) {
            let call = &site.calls_from(pod, STATS)[family];
            call.wait_for_udp(agent.id());
            connections.push(call.connect());
        }
        assert_eq!(entries(&site.node, "roles"), before.interfaces + pods.len());

        // Their connections end with no FIN. Most go at once, as one `ip` call deletes a group.
        let (singly, together) = pods.split_at(10);
        singly.iter().for_each(|pod| pod.unplug());
        let group: String = together
            .iter()
            .map(|pod| format!("link set {} group 1\n", pod.interface()))
            .collect();
        site.node.ip_batch(&(group + "link delete group 1"));

        traffic.assert_unbroken();
        drop(traffic);
        eventually(|| Footprint::of(&site.node), before);
    });
}

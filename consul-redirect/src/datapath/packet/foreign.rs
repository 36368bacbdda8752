//! Detects the tc programs of CNIs that the packet path cannot work beside.

use aya::programs::{SchedClassifier, TcAttachType};

use super::{clsact, hooks::Direction, netlink::Netlink};

/// Cilium and Calico's eBPF mode hand packets straight to the pod, past the egress hook. AWS's
/// policy agent would see replies that it never tracked.
const PREFIXES: [&str; 6] = [
    "cil_",
    "bpf_lxc",
    "cali_",
    "calico_",
    "handle_ingress",
    "handle_egress",
];

/// The name of one such program on the interface.
pub fn find(netlink: &mut Netlink, ifindex: u32, name: &str, has_qdisc: bool) -> Option<String> {
    let mut names = Vec::new();
    for attach_type in [TcAttachType::Ingress, TcAttachType::Egress] {
        // This fails without tcx, or without CAP_SYS_ADMIN.
        let (_, programs) = SchedClassifier::query_tcx(name, attach_type).unwrap_or_default();
        names.extend(
            programs
                .iter()
                .filter_map(|program| program.name_as_str().map(str::to_owned)),
        );
    }
    for direction in Direction::BOTH.into_iter().filter(|_| has_qdisc) {
        names.extend(
            clsact::filters(netlink, ifindex, direction)
                .into_iter()
                .flatten()
                .map(|filter| filter.name),
        );
    }
    names
        .into_iter()
        .find(|name| PREFIXES.iter().any(|prefix| name.starts_with(prefix)))
}

//! Detects the tc programs of CNIs that the packet path cannot work beside.

use std::{cell::OnceCell, collections::BTreeMap};

use aya::programs::{SchedClassifier, TcAttachType, loaded_programs};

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

/// One search through a number of interfaces.
#[derive(Default)]
pub struct Search {
    /// The name of each loaded program, read when the first filter of another's turns up.
    names: OnceCell<BTreeMap<u32, String>>,
}

impl Search {
    /// The name of one such program on the interface.
    pub fn find(
        &self,
        netlink: &mut Netlink,
        ifindex: u32,
        name: &str,
        has_qdisc: bool,
    ) -> Option<String> {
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
            let filters = clsact::filters(netlink, ifindex, direction).unwrap_or_default();
            for filter in filters
                .into_iter()
                .filter(|filter| filter.name != direction.program())
            {
                // A filter's own name is free text. `tc` puts a file name there.
                names.extend(filter.program_id.and_then(|id| self.program_name(id)));
                names.push(filter.name);
            }
        }
        names
            .into_iter()
            .find(|name| PREFIXES.iter().any(|prefix| name.starts_with(prefix)))
    }

    fn program_name(&self, id: u32) -> Option<String> {
        let read = || {
            (loaded_programs().flatten())
                .filter_map(|program| Some((program.id(), program.name_as_str()?.to_owned())))
                .collect()
        };
        self.names.get_or_init(read).get(&id).cloned()
    }
}

//! Detects the tc programs of CNIs that the packet path cannot work beside.

use std::{
    cell::OnceCell,
    collections::{BTreeMap, BTreeSet},
};

use anyhow::{Context as _, Result};
use aya::programs::{SchedClassifier, TcAttachType, loaded_programs};

use super::{clsact, devices::Devices, hooks::Direction, netlink::Netlink};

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

/// The interfaces that were searched, and what was found.
#[derive(Default)]
pub struct Survey {
    searched: BTreeSet<u32>,
    found: BTreeMap<u32, String>,
}

impl Survey {
    /// Searches those of `interfaces` that are new, and forgets all others.
    pub fn update(
        &mut self,
        netlink: &mut Netlink,
        devices: &Devices,
        interfaces: &BTreeSet<u32>,
    ) -> Result<()> {
        if self.searched == *interfaces {
            return Ok(());
        }
        let qdiscs = clsact::qdiscs(netlink).context("cannot list qdiscs")?;
        self.found
            .retain(|ifindex, _| interfaces.contains(ifindex) && self.searched.contains(ifindex));
        let search = Search::default();
        for &ifindex in interfaces.difference(&self.searched) {
            let (name, has_qdisc) = (&devices[&ifindex].name, qdiscs.contains_key(&ifindex));
            if let Some(program) = search.find(netlink, ifindex, name, has_qdisc) {
                self.found.insert(ifindex, program);
            }
        }
        self.searched.clone_from(interfaces);
        Ok(())
    }

    /// Has the next update search every interface.
    pub fn expire(&mut self) {
        self.searched.clear();
    }

    pub fn program_on(&self, ifindex: u32) -> Option<&str> {
        self.found.get(&ifindex).map(String::as_str)
    }
}

/// One search through a number of interfaces.
#[derive(Default)]
struct Search {
    /// The name of each loaded program, read when the first filter of another's turns up.
    names: OnceCell<BTreeMap<u32, String>>,
}

impl Search {
    /// The name of one such program on the interface.
    fn find(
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

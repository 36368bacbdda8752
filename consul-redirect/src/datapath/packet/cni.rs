//! Detects the tc programs of CNIs that the packet path cannot work beside.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context as _, Result};
use aya::programs::{SchedClassifier, TcAttachType, loaded_programs};

use crate::{
    datapath::hooks::{clsact, tc::Direction},
    node::{devices::Devices, netlink::Netlink},
};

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
pub(super) struct Survey {
    searched: BTreeSet<u32>,
    found: BTreeMap<u32, String>,
}

impl Survey {
    /// Searches those of `interfaces` that are new, and forgets all others.
    pub(super) fn update(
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
        let suspects = Suspects::read();
        for &ifindex in interfaces.difference(&self.searched) {
            let mut program = suspects.in_tcx(&devices[&ifindex].name);
            if program.is_none() && qdiscs.contains_key(&ifindex) {
                program = suspects.in_filters(netlink, ifindex);
            }
            self.found.extend(program.map(|name| (ifindex, name)));
        }
        self.searched.clone_from(interfaces);
        Ok(())
    }

    /// Has the next update search every interface.
    pub(super) fn expire(&mut self) {
        self.searched.clear();
    }

    pub(super) fn program_on(&self, ifindex: u32) -> Option<&str> {
        self.found.get(&ifindex).map(String::as_str)
    }
}

fn is_incompatible(name: &str) -> bool {
    PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}

/// The loaded programs that have such a name, by ID. Listing them takes CAP_SYS_ADMIN.
struct Suspects(BTreeMap<u32, String>);

impl Suspects {
    fn read() -> Self {
        let suspects = loaded_programs().flatten().filter_map(|program| {
            let name = program.name_as_str().filter(|name| is_incompatible(name))?;
            Some((program.id(), name.to_owned()))
        });
        Self(suspects.collect())
    }

    /// On most nodes there is no suspect, and no interface is asked.
    fn in_tcx(&self, interface: &str) -> Option<String> {
        [TcAttachType::Ingress, TcAttachType::Egress]
            .into_iter()
            .filter(|_| !self.0.is_empty())
            .flat_map(|attach_type| {
                SchedClassifier::query_tcx(interface, attach_type)
                    .unwrap_or_default()
                    .1
            })
            .find_map(|program| self.0.get(&program.id()).cloned())
    }

    /// A filter's own name is free text: a CNI puts its program's there, and `tc` a file's.
    fn in_filters(&self, netlink: &mut Netlink, ifindex: u32) -> Option<String> {
        Direction::BOTH
            .into_iter()
            .flat_map(|direction| clsact::filters(netlink, ifindex, direction).unwrap_or_default())
            .find_map(|filter| {
                let program = filter.program_id.and_then(|id| self.0.get(&id).cloned());
                program.or(Some(filter.name).filter(|name| is_incompatible(name)))
            })
    }
}

//! The maps that only the packet path reads: roles, ports and allowed ranges.

use std::collections::BTreeMap;

use anyhow::{Context as _, Result};
use aya::maps::{Array, HashMap, LpmTrie, MapData};
use consul_redirect_ebpf::{AllowedKey, Interface, PortSet};

use crate::{
    bpf::{
        object::Object,
        repairs::{Repair, Repairs},
        synced::SyncedMap,
    },
    datapath::Redirect,
};

pub(super) struct Maps {
    pub interfaces: SyncedMap<HashMap<MapData, u32, Interface>>,
    pub allowed: SyncedMap<LpmTrie<MapData, AllowedKey, u8>>,
    ports: Array<MapData, PortSet>,
    written_ports: Option<PortSet>,
}

impl Maps {
    pub(super) fn new(object: &Object) -> Result<Self> {
        Ok(Self {
            interfaces: SyncedMap::new("interfaces", object.map("interfaces")?)?,
            allowed: SyncedMap::new("allowed", object.map("allowed")?)?,
            ports: object.map("ports")?,
            written_ports: None,
        })
    }

    /// Ports are never taken out: a connection may outlive its rule.
    pub(super) fn add_ports(&mut self, served: &[&Redirect], repairs: &mut Repairs) -> Result<()> {
        let known = self.ports.get(&0, 0).context("cannot read map ports")?;
        let mut ports = known;
        for endpoint in served
            .iter()
            .flat_map(|it| it.backend.into_iter().chain([it.frontend]))
        {
            ports.insert(endpoint.port);
        }
        if ports != known {
            (self.ports.set(0, ports, 0)).context("cannot write to map ports")?;
        }
        if (self.written_ports.replace(ports)).is_some_and(|written| written != known) {
            repairs.note(Repair::Entry, format_args!("map ports was altered"));
        }
        Ok(())
    }

    /// Other ranges stay until [`Self::prune_ranges`], so that a change leaves no gap, unless the
    /// map is full.
    pub(super) fn add_ranges(&mut self, served: &[&Redirect]) -> Result<()> {
        let wanted = ranges(served);
        self.allowed.write(&wanted).or_else(|_| {
            self.allowed.prune(&wanted)?;
            self.allowed.write(&wanted)
        })
    }

    pub(super) fn prune_ranges(&mut self, served: &[&Redirect]) -> Result<()> {
        self.allowed.prune(&ranges(served))
    }
}

/// Each key, with its length in bits.
fn ranges(served: &[&Redirect]) -> BTreeMap<(AllowedKey, u32), ()> {
    let keys = served.iter().flat_map(|redirect| {
        redirect.allow_from.iter().map(|net| {
            let key = AllowedKey {
                frontend: redirect.frontend,
                caller: net.network().into(),
            };
            let host_bits = u32::from(net.max_prefix_len() - net.prefix_len());
            (key, AllowedKey::BITS - host_bits)
        })
    });
    keys.map(|key| (key, ())).collect()
}

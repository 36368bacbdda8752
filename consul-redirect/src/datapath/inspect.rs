//! Reads what is in the kernel through the pins, with or without a loader.

use std::{os::fd::AsFd as _, path::Path};

use anyhow::Result;
use aya::maps::{Array, DevMapHash, HashMap, Map, MapData, MapError, PerCpuHashMap};
use consul_redirect_ebpf::{Counters, Endpoint, Flags, FrontendValue, Heartbeat};

use super::{
    Redirect,
    checkpoint::CheckpointMap,
    frontends::is_beating,
    hooks::cgroup,
    object::typed,
    pins::{Pinned, Pins},
};
use crate::{model::checkpoint::Stored, node::CgroupRef};

/// What the kernel does by itself, in place of what the plan says.
#[derive(Clone, Copy, PartialEq)]
pub enum Lapse {
    /// The backend's veth is gone, and calls are refused.
    InterfaceGone,
    /// There is no agent and no loader, and calls are left alone.
    StandsAside,
}

pub struct CounterMap(pub(super) PerCpuHashMap<MapData, Endpoint, Counters>);

impl CounterMap {
    /// Summed over all CPUs. Zero for a frontend that is not in the kernel.
    pub fn of(&self, frontend: &Endpoint) -> Counters {
        let mut total = Counters::default();
        for cpu in self
            .0
            .get(frontend, 0)
            .iter()
            .flat_map(|values| values.iter())
        {
            for (sum, count) in total.0.iter_mut().zip(cpu.0) {
                *sum = sum.wrapping_add(count);
            }
        }
        total
    }
}

pub struct Inspector {
    pins: Pins,
    frontends: Option<HashMap<MapData, Endpoint, FrontendValue>>,
    counters: Option<CounterMap>,
    guards: Option<DevMapHash<MapData>>,
    heartbeat: Option<Array<MapData, Heartbeat>>,
}

impl Inspector {
    pub fn open(pin_dir: &Path) -> Result<Self> {
        let pins = Pins::new(pin_dir)?;
        Ok(Self {
            frontends: open(&pins, "frontends")?,
            counters: open(&pins, "counters")?.map(CounterMap),
            guards: open(&pins, "guards")?,
            heartbeat: open(&pins, "heartbeat")?,
            pins,
        })
    }

    pub fn loader_is_running(&self) -> bool {
        self.pins.is_locked()
    }

    /// The ID of the root cgroup under which the socket path is attached. `root` is the checkpoint's.
    pub fn attached_cgroup(&self, root: Option<&CgroupRef>) -> Option<u64> {
        let is_attached = |root: &&CgroupRef| cgroup::is_attached(&self.pins, root.open().as_ref());
        (root.filter(is_attached).map(|root| root.id)).or_else(|| cgroup::released_root(&self.pins))
    }

    /// What the loader last stored.
    pub fn stored(&self) -> Result<Stored> {
        Ok(open(&self.pins, "report")?.map_or(Stored::Absent, |map| CheckpointMap(map).read()))
    }

    /// As the programs decide it.
    pub fn lapse(&self, frontend: &Endpoint) -> Option<Lapse> {
        let FrontendValue { backend, flags, .. } =
            self.frontends.as_ref()?.get(frontend, 0).ok()?;
        let is_gone = backend.guarded != 0
            && flags.contains(Flags::CHILD_HOOKS)
            && self.guards.as_ref()?.get(backend.veth, 0).is_err();
        let is_orphan = (is_gone || !backend.exists())
            && flags.contains(Flags::YIELDS)
            && !is_beating(self.heartbeat.as_ref()?.get(&0, 0).ok()?);
        (is_orphan.then_some(Lapse::StandsAside)).or(is_gone.then_some(Lapse::InterfaceGone))
    }

    pub fn counters(&self, frontend: &Endpoint) -> Counters {
        self.counters
            .as_ref()
            .map(|map| map.of(frontend))
            .unwrap_or_default()
    }

    /// Whether the kernel treats `frontend` as `wanted` says, or leaves it alone for `None`.
    pub fn agrees(&self, frontend: &Endpoint, wanted: Option<&Redirect>) -> bool {
        let found = self
            .frontends
            .as_ref()
            .and_then(|map| map.get(frontend, 0).ok());
        let essence = |target: FrontendValue| {
            (
                target.backend.endpoint,
                [Flags::OBSERVE, Flags::PACKETS].map(|flag| target.flags.contains(flag)),
            )
        };
        found.map(essence)
            == wanted.map(|wanted| {
                (
                    wanted.backend.unwrap_or_default(),
                    [wanted.observe, wanted.packets],
                )
            })
    }
}

fn open<T: TryFrom<Map, Error = MapError>>(pins: &Pins, name: &str) -> Result<Option<T>> {
    let map = Pinned::open(&pins.maps().join(name))?;
    map.map(|map| typed(map.as_fd().try_clone_to_owned()?))
        .transpose()
}

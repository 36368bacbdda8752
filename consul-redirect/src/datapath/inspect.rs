//! Reads what is in the kernel through the pins, with or without a loader.

use std::{os::fd::AsFd as _, path::Path};

use anyhow::Result;
use aya::maps::{HashMap, Map, MapData, MapError, PerCpuHashMap};
use consul_redirect_ebpf::{Counters, Endpoint, Flags, Target};

use super::{
    Redirect,
    object::typed,
    pins::{Pinned, Pins},
    report::Report,
    socket::HOOKS,
    sys::{self, Anchor},
};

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
    frontends: Option<HashMap<MapData, Endpoint, Target>>,
    counters: Option<CounterMap>,
}

impl Inspector {
    pub fn open(pin_dir: &Path) -> Result<Self> {
        let pins = Pins::new(pin_dir)?;
        Ok(Self {
            frontends: open(&pins, "frontends")?,
            counters: open(&pins, "counters")?.map(CounterMap),
            pins,
        })
    }

    pub fn loader_is_running(&self) -> bool {
        self.pins.is_locked()
    }

    /// The ID of the cgroup that all of the socket path's links are attached to.
    pub fn attached_cgroup(&self) -> Option<u64> {
        let [first, rest @ ..] = HOOKS.map(|(name, _)| {
            let link = Pinned::open(&self.pins.links().join(name)).ok()??;
            match sys::link_info(link.as_fd()).ok()?.anchor? {
                Anchor::Cgroup { id } => Some(id),
                Anchor::Interface { .. } => None,
            }
        });
        first.filter(|_| rest.iter().all(|&other| other == first))
    }

    /// What the loader last stored.
    pub fn report(&self) -> Result<Option<Vec<u8>>> {
        Ok(open(&self.pins, "report")?.and_then(|map| Report(map).read()))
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
        let essence = |target: Target| {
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

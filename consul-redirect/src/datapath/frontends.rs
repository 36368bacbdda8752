//! Writes the plan to the maps that both paths read.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::ErrorKind,
    time::Duration,
};

use anyhow::{Context as _, Result};
use aya::maps::{Array, DevMapHash, HashMap, MapData, MapError, PerCpuHashMap, xdp::XdpMapError};
use consul_redirect_ebpf::{BackendValue, Counters, Endpoint, Flags, FrontendValue, Heartbeat};
use ipnet::IpNet;
use rustix::time::ClockId;

use super::{Repairs, mirror::Mirror, object::Object, packet::PacketPath, sys};
use crate::{
    model::{plan::Entry, sandbox::Veth},
    node::devices::Devices,
    rules::Datapath,
    system::read_clock,
};

/// How long after its last heartbeat a loader is taken to be gone. A restart takes less.
const PATIENCE: Duration = Duration::from_secs(10);

/// What the kernel is to do with calls to one frontend.
#[derive(Clone, Debug, PartialEq)]
pub struct Redirect {
    pub frontend: Endpoint,
    /// `None` refuses them.
    pub backend: Option<Endpoint>,
    /// The interface without which they are refused.
    pub veth: Option<Veth>,
    pub observe: bool,
    /// Whether the packet path serves the frontend.
    pub packets: bool,
    /// Whether pods' sockets are left to the packet path.
    pub node_sockets_only: bool,
    /// Whether it stands aside when it has no agent and no loader.
    pub yields: bool,
    pub allow_from: Vec<IpNet>,
}

impl Redirect {
    /// `None` if the frontend is left alone.
    pub fn of(entry: &Entry) -> Option<Self> {
        let (frontend, backend) = (entry.frontend.endpoint(), entry.backend());
        entry.is_claimed().then(|| Self {
            frontend,
            backend: backend.map(|it| Endpoint::from_socket(it.address, frontend.protocol)),
            veth: backend.and_then(|backend| backend.veth.clone()),
            observe: entry.observe,
            packets: entry.needs_packet_path(),
            node_sockets_only: entry.datapath == Datapath::Packet,
            yields: entry.yields,
            allow_from: entry.allow_from.clone(),
        })
    }
}

pub fn is_beating(heartbeat: Heartbeat) -> bool {
    read_clock(ClockId::Monotonic) <= Duration::from_nanos(heartbeat.deadline)
}

pub struct Frontends {
    values: Mirror<HashMap<MapData, Endpoint, FrontendValue>>,
    counters: Mirror<PerCpuHashMap<MapData, Endpoint, Counters>>,
    /// Only the kernel deletes from it: a former agent's connections go on while its veth is there.
    guards: DevMapHash<MapData>,
    heartbeat: Array<MapData, Heartbeat>,
    installation: u32,
    node_netns: u64,
}

impl Frontends {
    pub fn new(object: &Object, installation: u32) -> Result<Self> {
        Ok(Self {
            values: Mirror::new("frontends", object.map("frontends")?)?,
            counters: Mirror::new("counters", object.map("counters")?)?,
            guards: object.map("guards")?,
            heartbeat: object.map("heartbeat")?,
            installation,
            node_netns: sys::netns_cookie()?,
        })
    }

    /// Tells the programs whose they are and, if `is_following`, that a new agent would be served.
    pub fn beat(&mut self, is_following: bool) -> Result<()> {
        let deadline = if is_following {
            (read_clock(ClockId::Monotonic) + PATIENCE).as_nanos() as u64
        } else {
            self.heartbeat.get(&0, 0)?.deadline
        };
        let heartbeat = Heartbeat {
            deadline,
            installation: self.installation,
            ..Heartbeat::default()
        };
        (self.heartbeat.set(0, heartbeat, 0)).context("cannot write to map heartbeat")
    }

    pub fn audit(&mut self, repairs: &mut Repairs) -> Result<()> {
        self.values.audit(repairs)?;
        self.counters.audit(repairs)
    }

    pub fn write(
        &mut self,
        redirects: &[Redirect],
        devices: &Devices,
        packet: Option<&PacketPath>,
    ) -> Result<()> {
        let mut targets = BTreeMap::new();
        for redirect in redirects {
            let mut target = self.target(redirect, packet);
            if let Some(Veth { index, name }) = &redirect.veth {
                // The index may be another device's by now. None has the index 0.
                let is_there = devices.get(index).is_some_and(|it| it.name == *name);
                target.backend.veth = if is_there { *index } else { 0 };
            }
            target.backend.guarded = redirect.veth.is_some().into();
            targets.insert(redirect.frontend, target);
        }
        let backends = targets.values().map(|target| target.backend);
        let guarded = backends.filter(|backend| backend.guarded != 0 && backend.veth != 0);
        for index in guarded.map(|backend| backend.veth).collect::<BTreeSet<_>>() {
            self.guard(index)?;
        }
        // Pruning first makes room, and the plan never wants a pruned frontend back.
        self.values.prune(&targets)?;
        self.counters.prune(&targets)?;
        (self.counters).write(&targets.keys().map(|&frontend| (frontend, ())).collect())?;
        self.values.write(&targets)
    }

    fn guard(&mut self, index: u32) -> Result<()> {
        if self.guards.get(index, 0).is_ok() {
            return Ok(());
        }
        match self.guards.insert(index, index, None, 0) {
            // The veth has just gone, and its calls are rightly refused.
            Err(XdpMapError::MapError(MapError::SyscallError(call)))
                if call.io_error.kind() == ErrorKind::InvalidInput =>
            {
                Ok(())
            }
            other => other.context("cannot write to map guards"),
        }
    }

    fn target(&self, redirect: &Redirect, packet: Option<&PacketPath>) -> FrontendValue {
        let mut backend = BackendValue {
            endpoint: redirect.backend.unwrap_or_default(),
            ..BackendValue::default()
        };
        let current = self.values.get(&redirect.frontend);
        if redirect.packets {
            // If the packet path failed to load, an earlier loader's programs still need the way.
            backend = current
                .map(|now| now.backend)
                .filter(|now| now.endpoint == backend.endpoint)
                .unwrap_or(backend);
            packet.inspect(|packet| packet.locate(&mut backend));
        }
        // The socket path lets go of pods only once their interfaces are hooked.
        let pods_are_hooked = packet.is_some_and(PacketPath::is_settled)
            || current.is_some_and(|now| now.flags.contains(Flags::NODE_SOCKETS_ONLY));
        let flags = Flags::CHILD_HOOKS
            .with(Flags::OBSERVE, redirect.observe)
            .with(Flags::PACKETS, redirect.packets)
            .with(Flags::YIELDS, redirect.yields)
            .with(
                Flags::NODE_SOCKETS_ONLY,
                redirect.node_sockets_only && pods_are_hooked,
            );
        FrontendValue {
            backend,
            flags,
            node_netns: self.node_netns,
        }
    }
}

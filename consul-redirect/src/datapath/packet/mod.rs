//! Loads the packet path, and follows the node's interfaces and the way to each backend.

mod allowed;
mod clsact;
mod foreign;
mod hooks;
mod location;
mod roles;
mod sweep;

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    net::IpAddr,
};

use anyhow::{Context as _, Result};
use aya::maps::{Array, HashMap, MapData};
pub use clsact::handle;
use consul_redirect_ebpf::{BackendValue, Interface, PortSet};
pub use hooks::{attached_programs, remove_filters};
pub use roles::{InterfaceOptions, InterfaceRole};
use serde::{Deserialize, Serialize};

use self::{
    allowed::Allowed,
    foreign::Survey,
    hooks::{Direction, Hooks},
    location::Location,
};
use super::{
    Redirect, Repair, Repairs,
    mirror::Mirror,
    object::{Object, PACKET, Program},
    pins::{self, Pins},
};

use crate::node::{
    Topology,
    devices::{Devices, Kind},
    netlink::Netlink,
};

/// Every so many rounds of checks on the interfaces, look for other programs again.
const ROUNDS_PER_SURVEY: u32 = 5;
const AUDITS_PER_SWEEP: u32 = 150;

/// An interface that has, or should have, the packet path's hooks.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hooked {
    pub name: String,
    pub role: InterfaceRole,
    /// Why the hooks could not be attached.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fault: Option<String>,
    /// A program there that the packet path cannot work beside.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub incompatible_program: Option<String>,
}

pub struct PacketPath {
    object: Object,
    options: InterfaceOptions,
    netlink: Netlink,
    hooks: Hooks,

    ports: Array<MapData, PortSet>,
    allowed: Allowed,
    interfaces: Mirror<HashMap<MapData, u32, Interface>>,
    connections: sweep::Connections,

    roles: BTreeMap<u32, Interface>,
    locations: BTreeMap<IpAddr, Location>,
    written_ports: Option<PortSet>,
    survey: Survey,
    /// Of the topology that `locations` were found in.
    located_in: Option<u64>,
    needs_sweep: bool,
    audits: u32,
    rounds: u32,
    is_settled: bool,
}

pub const PROGRAMS: [&str; 2] = [Direction::Egress.program(), Direction::Ingress.program()];

fn load(pins: &Pins) -> Result<(Object, [Program; 2])> {
    Object::load(&PACKET, pins, PROGRAMS, &[])
}

pub fn try_programs(pins: &Pins) -> Result<()> {
    load(pins).map(drop)
}

pub fn is_pinned(pins: &Pins) -> bool {
    PACKET
        .maps
        .last()
        .is_some_and(|name| pins.maps().join(name).exists())
}

/// The maps go last, so that [`is_pinned`] holds until all else is gone.
pub fn remove(pins: &Pins) -> Result<()> {
    hooks::remove_all(pins)?;
    PACKET
        .maps
        .iter()
        .try_for_each(|name| pins::remove_file(&pins.maps().join(name)))
}

impl PacketPath {
    pub fn load(pins: &Pins, options: &InterfaceOptions, repairs: &mut Repairs) -> Result<Self> {
        let (mut object, programs) = load(pins)?;
        let hooks = Hooks::new(pins, programs, options.tc_attach)?;
        object.ensure_pins(repairs)?;
        Ok(Self {
            options: options.clone(),
            netlink: Netlink::new().context("cannot open a netlink socket")?,
            hooks,
            ports: object.map("ports")?,
            allowed: Allowed::new(object.map("allowed")?)?,
            interfaces: Mirror::new("interfaces", object.map("interfaces")?)?,
            connections: object.map("connections")?,
            object,
            roles: BTreeMap::new(),
            locations: BTreeMap::new(),
            written_ports: None,
            survey: Survey::default(),
            located_in: None,
            needs_sweep: true,
            audits: 0,
            rounds: 0,
            is_settled: false,
        })
    }

    /// Puts in place all that the frontends' new values will rely on.
    pub fn prepare(
        &mut self,
        redirects: &[Redirect],
        topology: &mut Topology,
        repairs: &mut Repairs,
    ) -> Result<()> {
        let served = || redirects.iter().filter(|redirect| redirect.packets);
        let backends: BTreeSet<IpAddr> = served()
            .filter_map(|redirect| Some(redirect.backend?.address.into()))
            .collect();

        let has_new_backend = backends.iter().any(|ip| !self.locations.contains_key(ip));
        topology.follow_routes(backends.clone())?;
        let (devices, version) = (topology.devices(), topology.version());
        if self.located_in.replace(version) != Some(version) || has_new_backend {
            let last = mem::take(&mut self.locations);
            let find = |&ip: &IpAddr| {
                (
                    ip,
                    location::find(&mut self.netlink, devices, ip, last.get(&ip).copied()),
                )
            };
            self.locations = backends.iter().map(find).collect();
        }
        self.locations.retain(|ip, _| backends.contains(ip));

        let node = redirects
            .iter()
            .map(|redirect| redirect.frontend.address.into())
            .collect();
        self.needs_sweep |= self.roles.keys().any(|index| !devices.contains_key(index));
        self.roles = roles::assign(devices, &node, &self.options);
        self.interfaces.prune(&self.roles)?;
        self.interfaces.write(&self.roles)?;

        // Ports are never taken out: a connection may outlive its rule.
        let known = self.ports.get(&0, 0).context("cannot read map ports")?;
        let mut ports = known;
        for endpoint in
            served().flat_map(|redirect| redirect.backend.into_iter().chain([redirect.frontend]))
        {
            ports.insert(endpoint.port);
        }
        if ports != known {
            self.ports
                .set(0, ports, 0)
                .context("cannot write to map ports")?;
        }
        if self
            .written_ports
            .replace(ports)
            .is_some_and(|written| written != known)
        {
            repairs.note(Repair::Entry, format_args!("map ports was altered"));
        }

        self.allowed.write(served())
    }

    /// Fills in the way to the backend's address.
    pub fn locate(&self, backend: &mut BackendValue) {
        if let Some(&Location {
            route,
            veth,
            mtu,
            mac,
        }) = self.locations.get(&backend.endpoint.address.into())
        {
            *backend = BackendValue {
                route,
                veth,
                mtu,
                mac,
                ..*backend
            };
        }
    }

    /// The slower work, which comes after the frontends are written.
    pub fn finish(&mut self, devices: &Devices, repairs: &mut Repairs) -> Result<()> {
        self.allowed.prune()?;
        let wanted = self.hooked(devices).collect();
        // A pod has an IP in the API only once its CNI is done.
        let cni_may_be_busy = |ifindex| {
            self.is_settled
                && devices[&ifindex].kind == Kind::Pair
                && self
                    .locations
                    .values()
                    .all(|backend| backend.veth != ifindex)
        };
        self.hooks
            .want(&mut self.netlink, &wanted, cni_may_be_busy)?;
        self.hooks.work(&mut self.netlink, repairs)?;
        if !self.hooks.has_pending() {
            self.survey.update(&mut self.netlink, devices, &wanted)?;
            self.is_settled = true;
        }
        Ok(())
    }

    pub fn audit(&mut self, devices: &Devices, repairs: &mut Repairs) -> Result<()> {
        self.object.ensure_pins(repairs)?;
        self.located_in = None;
        self.audits = self.audits.wrapping_add(1);
        self.allowed.audit(repairs)?;
        if self.hooks.check_some() {
            self.interfaces.audit(repairs)?;
            self.rounds = self.rounds.wrapping_add(1);
            if self.rounds.is_multiple_of(ROUNDS_PER_SURVEY) {
                self.survey.expire();
            }
        }

        if mem::take(&mut self.needs_sweep) || self.audits.is_multiple_of(AUDITS_PER_SWEEP) {
            sweep::sweep(
                &mut self.connections,
                devices,
                &self.locations.keys().copied().collect(),
            );
        }
        Ok(())
    }

    /// Has every hook checked at once, and not in its turn.
    pub fn check_all(&mut self) {
        self.hooks.check_all();
    }

    /// Completes when interfaces wait for [`Self::finish`].
    pub async fn has_work(&self) {
        match self.hooks.next_due() {
            _ if self.hooks.has_pending() => tokio::task::yield_now().await,
            Some(due) => tokio::time::sleep_until(due.into()).await,
            None => std::future::pending().await,
        }
    }

    /// Whether every interface that was there at the start has been hooked.
    pub fn is_settled(&self) -> bool {
        self.is_settled
    }

    pub fn interfaces(&self, devices: &Devices) -> Vec<Hooked> {
        let describe = |ifindex| Hooked {
            name: devices[&ifindex].name.clone(),
            role: self.roles[&ifindex].role.into(),
            fault: self.hooks.fault(ifindex).map(str::to_owned),
            incompatible_program: self.survey.program_on(ifindex).map(str::to_owned),
        };
        self.hooked(devices)
            .filter(|&ifindex| !self.hooks.is_waiting(ifindex))
            .map(describe)
            .collect()
    }

    fn hooked(&self, devices: &Devices) -> impl Iterator<Item = u32> {
        self.roles.keys().copied().filter(|index| {
            devices
                .get(index)
                .is_some_and(|device| device.kind != Kind::Bridge)
        })
    }
}

//! The packet path once it is loaded: the order in which its maps and hooks follow the node.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    net::IpAddr,
};

use anyhow::Result;
use consul_redirect_ebpf::{BackendValue, Interface, Role};
use tracing::info;

use super::{
    cni::Survey,
    conntrack::{self, Connections},
    maps::Maps,
    roles::{self, InterfaceOptions},
};
use crate::{
    bpf::{object::Object, pins::Pins, repairs::Repairs},
    datapath::{
        Redirect,
        hooks::{
            HookSet, State,
            tc::{self, Interfaces},
        },
    },
    model::{
        checkpoint::InterfaceStatus,
        reason::{Code, Reason},
    },
    node::{
        NextHop, NextHops, Topology,
        devices::{Devices, Kind},
        netlink::Netlink,
    },
};

/// Keeps an idle loader's cost from growing with the pods. A round of 250 takes 16 s.
const CHECKS_PER_AUDIT: usize = 32;
/// Every so many rounds of checks on the interfaces, look for other programs again.
const ROUNDS_PER_SURVEY: u32 = 5;
const AUDITS_PER_COLLECTION: u32 = 150;

/// Whether pods' TCP can be left to the packet path.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum PodHooks {
    /// Some have not had their turn.
    Pending,
    Attached,
    /// Some pod would go unserved: its hooks are missing or bypassed, or no interface is known as a
    /// pod's.
    Failed,
}

pub(crate) struct Loaded {
    object: Object,
    options: InterfaceOptions,
    netlink: Netlink,
    hooks: HookSet<Interfaces>,
    maps: Maps,
    roles: BTreeMap<u32, Interface>,
    next_hops: NextHops,
    survey: Survey,
    connections: Connections,
    conntrack_fault: Option<Reason>,
    has_garbage: bool,
    audits: u32,
    rounds: u32,
    /// Whether every interface that was there at the start has had its turn.
    is_settled: bool,
}

impl Loaded {
    pub(crate) fn new(
        (mut object, interfaces): (Object, Interfaces),
        pins: &Pins,
        options: &InterfaceOptions,
        repairs: &mut Repairs,
    ) -> Result<Self> {
        object.ensure_pins(repairs)?;
        Ok(Self {
            options: options.clone(),
            netlink: Netlink::new()?,
            hooks: HookSet::new(interfaces, tc::pinned_interfaces(pins)?),
            maps: Maps::new(&object)?,
            roles: BTreeMap::new(),
            next_hops: NextHops::new()?,
            survey: Survey::default(),
            connections: object.map("connections")?,
            conntrack_fault: None,
            has_garbage: true,
            audits: 0,
            rounds: 0,
            is_settled: false,
            object,
        })
    }

    /// Puts in place all that the frontends' new values will rely on.
    pub(crate) fn prepare(
        &mut self,
        redirects: &[Redirect],
        topology: &mut Topology,
        repairs: &mut Repairs,
    ) -> Result<()> {
        let served = served(redirects);
        let backends: BTreeSet<IpAddr> = (served.iter())
            .filter_map(|redirect| Some(redirect.backend?.address.into()))
            .collect();
        topology.follow_routes(backends.clone())?;
        self.next_hops.update(&backends, topology);

        let devices = topology.devices();
        let node = redirects.iter().map(|it| it.frontend.address.into());
        self.has_garbage |= self.roles.keys().any(|index| !devices.contains_key(index));
        self.roles = roles::assign(devices, &node.collect(), &self.options);
        self.maps.interfaces.prune(&self.roles)?;
        self.maps.interfaces.write(&self.roles)?;
        self.maps.add_ports(&served, repairs)?;
        self.maps.add_ranges(&served)
    }

    /// Fills in the way to the backend's address.
    pub(crate) fn locate(&self, backend: &mut BackendValue) {
        let ip = backend.endpoint.address.into();
        if let Some(&NextHop {
            route,
            veth,
            mtu,
            mac,
        }) = self.next_hops.known().get(&ip)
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
    pub(crate) fn finish(
        &mut self,
        redirects: &[Redirect],
        devices: &Devices,
        repairs: &mut Repairs,
    ) -> Result<()> {
        self.maps.prune_ranges(&served(redirects))?;
        let is_hookable =
            |index: &u32| devices.get(index).is_some_and(|it| it.kind != Kind::Bridge);
        let wanted: BTreeSet<_> = self.roles.keys().copied().filter(is_hookable).collect();
        let deferred = self.left_to_cni(&wanted, devices)?;
        let set_up_time = self.hooks.attach.set_up_time();
        (self.hooks).want(&wanted, |index| {
            set_up_time.filter(|_| deferred.contains(&index))
        })?;
        self.hooks.work(repairs);
        if self.hooks.is_idle() {
            self.survey.update(&mut self.netlink, devices, &wanted)?;
            if !mem::replace(&mut self.is_settled, true) {
                let attached = self
                    .hooks
                    .states()
                    .filter(|(_, state)| **state == State::Attached);
                info!("packet path attached to {} interfaces", attached.count());
            }
        }
        Ok(())
    }

    /// The new veths whose CNI may still add a qdisc. An agent's is done, as it has an address.
    fn left_to_cni(&mut self, wanted: &BTreeSet<u32>, devices: &Devices) -> Result<BTreeSet<u32>> {
        self.hooks.attach.forget_qdiscs();
        let mut veths = BTreeSet::new();
        if self.is_settled && self.hooks.attach.set_up_time().is_some() {
            for &index in wanted {
                if matches!(self.hooks.state(index), None | Some(State::Deferred(_)))
                    && devices[&index].kind == Kind::Pair
                    && self.next_hops.known().values().all(|hop| hop.veth != index)
                    && self.hooks.attach.qdisc(index)?.is_none()
                {
                    veths.insert(index);
                }
            }
        }
        Ok(veths)
    }

    pub(crate) fn audit(&mut self, devices: &Devices, repairs: &mut Repairs) -> Result<()> {
        self.object.ensure_pins(repairs)?;
        self.next_hops.expire();
        self.maps.allowed.audit(repairs)?;
        if self.hooks.check_some(CHECKS_PER_AUDIT) {
            self.maps.interfaces.audit(repairs)?;
            self.rounds = self.rounds.wrapping_add(1);
            if self.rounds.is_multiple_of(ROUNDS_PER_SURVEY) {
                self.survey.expire();
            }
        }
        self.audits = self.audits.wrapping_add(1);
        if mem::take(&mut self.has_garbage) || self.audits.is_multiple_of(AUDITS_PER_COLLECTION) {
            let backends = self.next_hops.known().keys().copied().collect();
            conntrack::collect_garbage(&mut self.connections, devices, &backends);
        }
        self.conntrack_fault = conntrack::check_room(&mut self.connections);
        Ok(())
    }

    /// Has every hook checked at once, and not in its turn.
    pub(crate) fn check_all(&mut self) {
        self.hooks.check_all();
    }

    /// Completes when interfaces wait for [`Self::finish`].
    pub(crate) async fn has_work(&self) {
        self.hooks.has_work().await;
    }

    pub(crate) fn is_settled(&self) -> bool {
        self.is_settled
    }

    pub(crate) fn pod_hooks(&self) -> PodHooks {
        let is_pods = |index| {
            self.roles
                .get(&index)
                .is_some_and(|it| it.role == Role::POD)
        };
        let states = || self.hooks.states().filter(|&(index, _)| is_pods(index));
        let is_useless = |(index, state): (u32, &State)| {
            matches!(state, State::Failed(_)) || self.survey.program_on(index).is_some()
        };
        if states().any(is_useless) || (self.is_settled && states().next().is_none()) {
            PodHooks::Failed
        } else if self.is_settled && states().all(|(_, state)| *state == State::Attached) {
            PodHooks::Attached
        } else {
            PodHooks::Pending
        }
    }

    pub(crate) fn faults(&self, devices: &Devices) -> Vec<Reason> {
        let unsettled = (!self.is_settled).then(|| {
            let message = "the packet path is not on every interface yet";
            Reason::new(Code::NotAttached, message, "give the loader a few seconds")
        });
        let unhooked = self.hooks.states().filter_map(|(index, state)| {
            let State::Failed(reason) = state else {
                return None;
            };
            let name = &devices.get(&index)?.name;
            Some(
                reason
                    .clone()
                    .within(format_args!("the packet path is not on {name}")),
            )
        });
        (unsettled
            .into_iter()
            .chain(unhooked)
            .chain(self.conntrack_fault.clone()))
        .collect()
    }

    /// Those that have had their turn.
    pub(crate) fn interfaces(&self, devices: &Devices) -> Vec<InterfaceStatus> {
        let describe = |(index, state): (u32, &State)| {
            Some(InterfaceStatus {
                fault: match state {
                    State::Deferred(_) | State::Queued => return None,
                    State::Attached => None,
                    State::Failed(reason) => Some(reason.to_string()),
                },
                name: devices.get(&index)?.name.clone(),
                role: self.roles.get(&index)?.role.into(),
                incompatible_program: self.survey.program_on(index).map(str::to_owned),
            })
        };
        self.hooks.states().filter_map(describe).collect()
    }
}

fn served(redirects: &[Redirect]) -> Vec<&Redirect> {
    redirects
        .iter()
        .filter(|it| it.paths.has_packets())
        .collect()
}

//! Finds the way to a backend: its route, and on a bridge its MAC and port.

use std::{
    collections::{BTreeMap, BTreeSet},
    io, mem,
    net::IpAddr,
    thread,
    time::Duration,
};

use anyhow::Result;
use consul_redirect_ebpf::Mac;
use netlink_packet_core::NLM_F_CREATE;
use netlink_packet_route::{
    AddressFamily, RouteNetlinkMessage as Message,
    neighbour::{
        NeighbourAddress, NeighbourAttribute, NeighbourFlags, NeighbourMessage, NeighbourState,
    },
    route::{RouteAddress, RouteAttribute, RouteMessage},
};

use super::{
    devices::{Devices, Kind},
    netlink::{Netlink, Notifications},
};

/// A pod on the bridge answers within microseconds. A later answer comes as a notification.
const POLLS: u32 = 20;
const POLL_INTERVAL: Duration = Duration::from_micros(500);

/// The fields of the same names in a `BackendValue`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct NextHop {
    pub route: u32,
    pub veth: u32,
    pub mtu: u32,
    pub mac: Mac,
}

/// The next hop of each backend.
pub(crate) struct NextHops {
    netlink: Netlink,
    notifications: Notifications,
    known: BTreeMap<IpAddr, NextHop>,
    is_stale: bool,
}

impl NextHops {
    pub(crate) fn new() -> Result<Self> {
        let groups = [
            libc::RTNLGRP_NEIGH,
            libc::RTNLGRP_IPV4_ROUTE,
            libc::RTNLGRP_IPV6_ROUTE,
        ];
        Ok(Self {
            netlink: Netlink::new()?,
            notifications: Notifications::subscribe(&groups)?,
            known: BTreeMap::new(),
            is_stale: false,
        })
    }

    pub(crate) fn known(&self) -> &BTreeMap<IpAddr, NextHop> {
        &self.known
    }

    /// Has the next update look again, which also keeps the neighbour entries fresh.
    pub(crate) fn expire(&mut self) {
        self.is_stale = true;
    }

    /// Completes when the route to a backend, or its neighbour entry, has changed.
    pub(crate) async fn changed(&mut self) {
        loop {
            self.notifications.ready().await;
            if self.take_notifications() {
                return;
            }
        }
    }

    /// Returns whether any mattered.
    fn take_notifications(&mut self) -> bool {
        let matters = |it: &Option<Message>| {
            it.as_ref()
                .is_none_or(|it| subject(it).is_some_and(|ip| self.known.contains_key(&ip)))
        };
        let has_mattered = self.notifications.receive().filter(matters).count() > 0;
        self.is_stale |= has_mattered;
        has_mattered
    }

    /// `changed` has the interfaces that may have changed since the last update.
    pub(crate) fn update(
        &mut self,
        backends: &BTreeSet<IpAddr>,
        devices: &Devices,
        changed: &BTreeSet<u32>,
    ) {
        self.take_notifications();
        let is_touched = |hop: &NextHop| {
            changed.contains(&hop.route)
                || changed.contains(&hop.veth)
                || (hop.veth == 0 && !changed.is_empty())
        };
        if mem::take(&mut self.is_stale)
            || !self.known.keys().eq(backends)
            || self.known.values().any(is_touched)
        {
            let last = mem::take(&mut self.known);
            for &ip in backends {
                let hop = find(&mut self.netlink, devices, ip, last.get(&ip).copied());
                self.known.insert(ip, hop);
            }
        }
    }
}

/// The address that a route or a neighbour entry is for.
fn subject(notification: &Message) -> Option<IpAddr> {
    match notification {
        Message::NewRoute(route) | Message::DelRoute(route) => destination(route),
        Message::NewNeighbour(entry) | Message::DelNeighbour(entry) => {
            entry.attributes.iter().find_map(|it| match *it {
                NeighbourAttribute::Destination(NeighbourAddress::Inet(ip)) => Some(ip.into()),
                NeighbourAttribute::Destination(NeighbourAddress::Inet6(ip)) => Some(ip.into()),
                _ => None,
            })
        }
        _ => None,
    }
}

/// All zeros if the node has no route to `ip`.
fn find(netlink: &mut Netlink, devices: &Devices, ip: IpAddr, last: Option<NextHop>) -> NextHop {
    let Some((route, device)) =
        route(netlink, ip).and_then(|index| Some((index, devices.get(&index)?)))
    else {
        return NextHop::default();
    };
    let (mac, veth) = match device.kind {
        Kind::Bridge => Neighbour {
            netlink,
            bridge: route,
            ip,
        }
        .resolve(last),
        Kind::Pair => (Mac::default(), route),
        _ => (Mac::default(), 0),
    };
    NextHop {
        route,
        veth,
        mac,
        mtu: device.mtu,
    }
}

fn family(ip: IpAddr) -> AddressFamily {
    if ip.is_ipv4() {
        AddressFamily::Inet
    } else {
        AddressFamily::Inet6
    }
}

/// The interface by which the node reaches `ip`.
pub(crate) fn route(netlink: &mut Netlink, ip: IpAddr) -> Option<u32> {
    let mut request = RouteMessage::default();
    request.header.address_family = family(ip);
    request.header.destination_prefix_length = if ip.is_ipv4() { 32 } else { 128 };
    request
        .attributes
        .push(RouteAttribute::Destination(ip.into()));
    let Message::NewRoute(route) = netlink.request(Message::GetRoute(request), 0).ok()?? else {
        return None;
    };
    interface(&route)
}

pub(super) fn destination(route: &RouteMessage) -> Option<IpAddr> {
    route
        .attributes
        .iter()
        .find_map(|attribute| match *attribute {
            RouteAttribute::Destination(RouteAddress::Inet(ip)) => Some(ip.into()),
            RouteAttribute::Destination(RouteAddress::Inet6(ip)) => Some(ip.into()),
            _ => None,
        })
}

pub(super) fn interface(route: &RouteMessage) -> Option<u32> {
    route
        .attributes
        .iter()
        .find_map(|attribute| match *attribute {
            RouteAttribute::Oif(index) => Some(index),
            _ => None,
        })
}

/// The node's neighbour entry for a pod. Bridged traffic never uses it, so we keep it fresh.
struct Neighbour<'a> {
    netlink: &'a mut Netlink,
    bridge: u32,
    ip: IpAddr,
}

impl Neighbour<'_> {
    /// The pod's MAC and its port on the bridge.
    fn resolve(&mut self, last: Option<NextHop>) -> (Mac, u32) {
        let (state, cached) = self.read();
        let is_fixed = matches!(state, NeighbourState::Permanent | NeighbourState::Noarp);
        if let Some(mac) = cached {
            let port = self.port_of(mac);
            let was_confirmed = last.is_some_and(|last| (last.mac, last.veth) == (mac, 0));
            if port.is_some() || is_fixed || was_confirmed {
                if state == NeighbourState::Stale {
                    let _ = self.ask();
                }
                return (mac, port.unwrap_or(0));
            }
            // No port has that MAC: it was an earlier pod's. The kernel would take seconds to notice.
            let _ = self
                .netlink
                .request(Message::DelNeighbour(self.message()), 0);
        }

        let _ = self.ask();
        // Do not wait again and again for a pod that has never answered.
        let polls = if last.is_none_or(|last| last.mac.is_known()) {
            POLLS
        } else {
            1
        };
        let answer = (0..polls).find_map(|_| {
            self.read().1.or_else(|| {
                thread::sleep(POLL_INTERVAL);
                None
            })
        });
        match answer {
            Some(mac) => (mac, self.port_of(mac).unwrap_or(0)),
            None => last
                .and_then(|last| Some((last.mac, self.port_of(last.mac)?)))
                .unwrap_or_default(),
        }
    }

    fn message(&self) -> NeighbourMessage {
        let mut message = NeighbourMessage::default();
        message.header.family = family(self.ip);
        message.header.ifindex = self.bridge;
        message
            .attributes
            .push(NeighbourAttribute::Destination(self.ip.into()));
        message
    }

    fn get(&mut self, request: NeighbourMessage) -> Option<NeighbourMessage> {
        match self
            .netlink
            .request(Message::GetNeighbour(request), 0)
            .ok()??
        {
            Message::NewNeighbour(found) => Some(found),
            _ => None,
        }
    }

    fn read(&mut self) -> (NeighbourState, Option<Mac>) {
        let Some(entry) = self.get(self.message()) else {
            return (NeighbourState::None, None);
        };
        let mac = entry
            .attributes
            .into_iter()
            .find_map(|attribute| match attribute {
                NeighbourAttribute::LinkLayerAddress(bytes) => bytes.try_into().ok().map(Mac),
                _ => None,
            });
        (entry.header.state, mac)
    }

    /// Has the kernel resolve the address, as if it had a packet to send there.
    fn ask(&mut self) -> io::Result<()> {
        let mut message = self.message();
        message.header.flags = NeighbourFlags::Use;
        self.netlink
            .request(Message::NewNeighbour(message), NLM_F_CREATE)
            .map(drop)
    }

    fn port_of(&mut self, mac: Mac) -> Option<u32> {
        let mut request = NeighbourMessage::default();
        request.header.family = AddressFamily::Bridge;
        request.attributes = vec![
            NeighbourAttribute::LinkLayerAddress(mac.0.into()),
            NeighbourAttribute::Controller(self.bridge),
        ];
        self.get(request).map(|entry| entry.header.ifindex)
    }
}

//! The node's interfaces: read whole now and then, and kept up from notifications in between.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    net::IpAddr,
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result};
use netlink_packet_route::{
    AddressFamily, RouteNetlinkMessage as Message,
    address::AddressMessage,
    neighbour::{NeighbourAddress, NeighbourAttribute},
};

use super::{
    devices::{self, Device, Devices},
    netlink::{Groups, Netlink, Notifications},
};

/// The kernel says when it has dropped a notification, and all is then read at once. These periods
/// are for changes that it never tells of, which routes are known to have.
const READ_WHOLE_EVERY: Duration = Duration::from_mins(10);
const READ_ROUTES_EVERY: Duration = Duration::from_secs(56);
/// Longer than a CNI takes to set up a pod.
const SET_UP_TIME: Duration = Duration::from_secs(5);

pub(crate) struct Topology {
    netlink: Netlink,
    notifications: Notifications,
    devices: Devices,
    /// When the devices were read whole. `None` if that is due.
    read_at: Option<Instant>,
    /// The links that have just appeared, and when.
    new: BTreeMap<u32, Instant>,
    routes: Option<Routes>,
    version: u64,
}

/// What only the packet path needs. A node of a large cluster has thousands of routes.
struct Routes {
    /// `None` if reading them is due.
    read_at: Option<Instant>,
    /// The addresses whose neighbour entries matter.
    neighbours: BTreeSet<IpAddr>,
}

impl Topology {
    /// It is empty until the first [`Self::refresh`].
    pub(crate) fn new() -> Result<Self> {
        Ok(Self {
            netlink: Netlink::strict()?,
            notifications: Notifications::subscribe().context("cannot subscribe to netlink")?,
            devices: Devices::new(),
            read_at: None,
            new: BTreeMap::new(),
            routes: None,
            version: 0,
        })
    }

    pub(crate) fn devices(&self) -> &Devices {
        &self.devices
    }

    /// Grows whenever something may have changed.
    pub(crate) fn version(&self) -> u64 {
        self.version
    }

    /// From now on, follows what routes say of each device, and the entries of `neighbours`.
    pub(crate) fn follow_routes(&mut self, neighbours: BTreeSet<IpAddr>) -> Result<()> {
        if self.routes.is_none() {
            (self.notifications.join(Groups::ROUTES)).context("cannot subscribe to routes")?;
        }
        self.routes = Some(Routes {
            read_at: self.routes.as_ref().and_then(|last| last.read_at),
            neighbours,
        });
        self.refresh_routes()
    }

    pub(crate) fn ignore_routes(&mut self) {
        if self.routes.take().is_some() {
            self.notifications.leave(Groups::ROUTES);
        }
    }

    /// Completes when a notification that matters has come.
    pub(crate) async fn changed(&mut self) {
        let version = self.version;
        while self.version == version {
            self.notifications.ready().await;
            self.take_notifications();
        }
    }

    /// Brings the devices up to date. If it fails, they cannot be relied on.
    pub(crate) fn refresh(&mut self) -> Result<()> {
        self.take_notifications();
        match self.read_at {
            None => self.read_whole()?,
            // Nothing is known to be missing, so a failure can wait for the next turn.
            Some(time) if time.elapsed() >= READ_WHOLE_EVERY => drop(self.read_whole()),
            Some(_) => {}
        }
        if (self.routes.as_ref())
            .and_then(|routes| routes.read_at)
            .is_some_and(|time| time.elapsed() >= READ_ROUTES_EVERY)
        {
            self.note_change();
        }
        self.read_far_ends();
        Ok(())
    }

    fn read_whole(&mut self) -> Result<()> {
        let mut devices =
            devices::read(&mut self.netlink).context("cannot list the node's interfaces")?;
        for (index, device) in &mut devices {
            if let Some(last) = self.devices.remove(index) {
                device.inherit(last);
            }
        }
        (self.devices, self.read_at) = (devices, Some(Instant::now()));
        self.note_change();
        Ok(())
    }

    fn refresh_routes(&mut self) -> Result<()> {
        if let Some(routes) = self
            .routes
            .as_mut()
            .filter(|routes| routes.read_at.is_none())
        {
            devices::read_routes(&mut self.netlink, &mut self.devices)
                .context("cannot list the node's routes")?;
            routes.read_at = Some(Instant::now());
        }
        Ok(())
    }

    /// A CNI gives a pod its addresses one by one after it has made the veth, and no notification
    /// of that comes to this namespace. So a veth is asked at each turn while it is new or has none.
    fn read_far_ends(&mut self) {
        let mut found = BTreeMap::new();
        for index in
            self.veths(|index, veth| veth.far_ips.is_empty() || self.new.contains_key(&index))
        {
            if self.devices[&index].far_end.is_none()
                && let Some(device) = devices::read_link(&mut self.netlink, index)
            {
                self.update_link(index, device);
            }
            found.extend(self.read_far_end(index).into_iter().map(|ip| (ip, index)));
        }
        self.new.retain(|_, since| since.elapsed() < SET_UP_TIME);

        // An address that has turned up may have left another veth.
        let is_elsewhere = |index, ip| found.get(&ip).is_some_and(|&holder| holder != index);
        let shares = |index, veth: &Device| veth.far_ips.iter().any(|ip| is_elsewhere(index, *ip));
        for index in self.veths(shares) {
            self.read_far_end(index);
        }
    }

    fn veths(&self, condition: impl Fn(u32, &Device) -> bool) -> Vec<u32> {
        let veths = self
            .devices
            .iter()
            .filter(|&(&index, it)| it.is_veth && condition(index, it));
        veths.map(|(&index, _)| index).collect()
    }

    fn read_far_end(&mut self, index: u32) -> Vec<IpAddr> {
        let Some(device) = self.devices.get_mut(&index) else {
            return Vec::new();
        };
        // This fails while the namespace is being torn down, and the veth is then about to go.
        let ips = (device.far_end)
            .and_then(|end| devices::read_far_ips(&mut self.netlink, end).ok())
            .unwrap_or_default();
        self.version += u64::from(mem::replace(&mut device.far_ips, ips.clone()) != ips);
        ips
    }

    fn take_notifications(&mut self) {
        for notification in self.notifications.take() {
            match notification {
                Some(message) => self.apply(message),
                None => {
                    self.read_at = None;
                    self.version += 1;
                }
            }
        }
    }

    fn apply(&mut self, notification: Message) {
        match notification {
            // A bridge also tells of its ports. One that joins or leaves is announced as a link too.
            Message::NewLink(link) | Message::DelLink(link)
                if link.header.interface_family == AddressFamily::Bridge => {}
            Message::NewLink(link) => {
                self.update_link(link.header.index, link.into());
            }
            Message::DelLink(link) => {
                self.devices.remove(&link.header.index);
                self.note_change();
            }
            Message::NewAddress(address) => self.update_address(&address, true),
            Message::DelAddress(address) => self.update_address(&address, false),
            Message::NewRoute(route) if !devices::is_news(&route, &self.devices) => {}
            Message::DelRoute(route) if !devices::is_evidence(&route) => {}
            Message::NewRoute(_) | Message::DelRoute(_) => self.note_change(),
            Message::NewNeighbour(entry) | Message::DelNeighbour(entry) => {
                let mut ips = entry.attributes.iter().filter_map(neighbour_ip);
                let matters = |routes: &Routes| ips.any(|ip| routes.neighbours.contains(&ip));
                self.version += u64::from(self.routes.as_ref().is_some_and(matters));
            }
            _ => {}
        }
    }

    fn update_link(&mut self, index: u32, mut device: Device) {
        let last = self.devices.remove(&index);
        if let Some(last) = &last {
            device.addresses.clone_from(&last.addresses);
            device.inherit(last.clone());
        } else {
            self.new.insert(index, Instant::now());
        }
        if last.as_ref() != Some(&device) {
            self.note_change();
        }
        self.devices.insert(index, device);
    }

    fn update_address(&mut self, message: &AddressMessage, is_there: bool) {
        // Each router advertisement renews an address, and changes nothing.
        if let Some(device) = self.devices.get_mut(&message.header.index)
            && let Some(ip) = devices::own_ip(message)
            && device.addresses.contains(&ip) != is_there
        {
            device.addresses.retain(|other| *other != ip);
            device.addresses.extend(is_there.then_some(ip));
            self.note_change();
        }
    }

    /// The kernel removes the IPv4 routes of a link or an address without a notification.
    fn note_change(&mut self) {
        self.version += 1;
        if let Some(routes) = &mut self.routes {
            routes.read_at = None;
        }
    }
}

fn neighbour_ip(attribute: &NeighbourAttribute) -> Option<IpAddr> {
    match *attribute {
        NeighbourAttribute::Destination(NeighbourAddress::Inet(ip)) => Some(ip.into()),
        NeighbourAttribute::Destination(NeighbourAddress::Inet6(ip)) => Some(ip.into()),
        _ => None,
    }
}

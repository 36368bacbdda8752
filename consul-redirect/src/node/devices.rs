//! Reads the node's interfaces, and what its routes and addresses say of each.

use std::{collections::BTreeMap, io, net::IpAddr};

use netlink_packet_route::{
    AddressFamily, RouteNetlinkMessage as Message,
    address::{AddressAttribute, AddressMessage, AddressScope},
    link::{
        InfoKind, InfoPortKind, LinkAttribute, LinkExtentMask, LinkFlags, LinkInfo, LinkLayerType,
        LinkMessage,
    },
    route::{RouteAttribute, RouteMessage, RouteProtocol, RouteType},
};

use super::netlink::Netlink;

const ETHERNET_HEADER: u8 = 14;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Kind {
    Loopback,
    /// One end of a veth or netkit pair whose other end is in another namespace.
    Pair,
    Bridge,
    /// Its packets also pass another interface, or it carries none.
    Shadow,
    #[default]
    Other,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Device {
    pub name: String,
    pub kind: Kind,
    pub mtu: u32,
    pub is_up: bool,
    /// Bytes before the IP header. `None` if that is not known for this type of link.
    pub link_header: Option<u8>,
    pub bridge: Option<u32>,
    pub addresses: Vec<IpAddr>,
    /// Whether it is one end of a veth or netkit pair, wherever the other is.
    pub is_veth: bool,
    pub far_end: Option<FarEnd>,
    /// The addresses of its far end, less the link-local ones.
    pub far_ips: Vec<IpAddr>,
    /// Whether it has a route to one address, as a CNI makes for a pod.
    pub leads_to_host: bool,
    /// Whether it has a default route, or any route through a gateway.
    pub leads_away: bool,
}

/// An interface in another network namespace.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct FarEnd {
    /// The ID by which this namespace knows the other.
    netns: i32,
    index: u32,
}

pub(crate) type Devices = BTreeMap<u32, Device>;

impl Device {
    /// Keeps what was learnt of the same device from elsewhere than its link and its addresses.
    pub(crate) fn inherit(&mut self, last: Self) {
        (self.leads_to_host, self.leads_away) = (last.leads_to_host, last.leads_away);
        if (self.far_end, &self.name) == (last.far_end, &last.name) {
            self.far_ips = last.far_ips;
        }
    }
}

fn link_request(index: u32) -> Message {
    let mut request = LinkMessage::default();
    request.header.index = index;
    (request.attributes).push(LinkAttribute::ExtMask(vec![LinkExtentMask::SkipStats]));
    Message::GetLink(request)
}

/// `None` if the link has gone.
pub(crate) fn read_link(netlink: &mut Netlink, index: u32) -> Option<Device> {
    match netlink.request(link_request(index), 0).ok()?? {
        Message::NewLink(link) => Some(link.into()),
        _ => None,
    }
}

/// Every link, with its addresses.
pub(crate) fn read(netlink: &mut Netlink) -> io::Result<Devices> {
    let links = netlink.dump(&link_request(0), |message| match message {
        Message::NewLink(link) => Some((link.header.index, Device::from(link))),
        _ => None,
    })?;
    let mut devices: Devices = links.into_iter().collect();
    for address in addresses(netlink, AddressMessage::default())? {
        if let Some(device) = devices.get_mut(&address.header.index) {
            device.addresses.extend(own_ip(&address));
        }
    }
    Ok(devices)
}

/// Needs `CAP_NET_ADMIN`, and a socket with strict checking, without which the kernel would answer
/// for this namespace.
pub(crate) fn read_far_ips(netlink: &mut Netlink, end: FarEnd) -> io::Result<Vec<IpAddr>> {
    let mut request = AddressMessage::default();
    request.header.index = end.index;
    (request.attributes).push(AddressAttribute::TargetNetNsId(end.netns));
    let mut ips = Vec::new();
    for family in [AddressFamily::Inet, AddressFamily::Inet6] {
        request.header.family = family;
        let found = addresses(netlink, request.clone())?;
        // A kernel without IPv6 answers for every family that it has.
        let global = found.iter().filter(|address| {
            (address.header.family, address.header.scope) == (family, AddressScope::Universe)
        });
        ips.extend(global.filter_map(own_ip));
    }
    Ok(ips)
}

pub(crate) fn read_far_mac(netlink: &mut Netlink, end: FarEnd) -> io::Result<Option<[u8; 6]>> {
    let mut request = LinkMessage::default();
    request.header.index = end.index;
    (request.attributes).push(LinkAttribute::IfNetnsId(end.netns));
    let Some(Message::NewLink(link)) = netlink.request(Message::GetLink(request), 0)? else {
        return Ok(None);
    };
    Ok(link
        .attributes
        .into_iter()
        .find_map(|attribute| match attribute {
            LinkAttribute::Address(bytes) => bytes.try_into().ok(),
            _ => None,
        }))
}

fn addresses(netlink: &mut Netlink, request: AddressMessage) -> io::Result<Vec<AddressMessage>> {
    netlink.dump(&Message::GetAddress(request), |message| match message {
        Message::NewAddress(address) => Some(address),
        _ => None,
    })
}

/// On a point-to-point link, `Address` is the peer's and `Local` the interface's own.
pub(crate) fn own_ip(address: &AddressMessage) -> Option<IpAddr> {
    (address.attributes.iter()).fold(None, |found, attribute| match *attribute {
        AddressAttribute::Local(ip) => Some(ip),
        AddressAttribute::Address(ip) => found.or(Some(ip)),
        _ => found,
    })
}

/// Notes in each device what the routes say of it.
pub(crate) fn read_routes(netlink: &mut Netlink, devices: &mut Devices) -> io::Result<()> {
    let request = Message::GetRoute(RouteMessage::default());
    let routes = netlink.dump(&request, |message| match message {
        Message::NewRoute(route) => Some(evidence(&route)),
        _ => None,
    })?;
    for device in devices.values_mut() {
        (device.leads_away, device.leads_to_host) = (false, false);
    }
    for (index, leads) in routes.into_iter().flatten() {
        if let Some(device) = devices.get_mut(&index) {
            device.leads_away |= leads == Leads::Away;
            device.leads_to_host |= leads == Leads::ToHost;
        }
    }
    Ok(())
}

impl From<LinkMessage> for Device {
    fn from(link: LinkMessage) -> Self {
        device(link)
    }
}

fn device(link: LinkMessage) -> Device {
    use LinkLayerType as Type;

    let link_header = match link.header.link_layer_type {
        Type::Ether | Type::Loopback => Some(ETHERNET_HEADER),
        Type::None
        | Type::Void
        | Type::Rawip
        | Type::Ppp
        | Type::Tunnel
        | Type::Tunnel6
        | Type::Sit
        | Type::Ipgre
        | Type::Ip6gre => Some(0),
        _ => None,
    };
    let mut device = Device {
        link_header,
        is_up: link.header.flags.contains(LinkFlags::Up),
        ..Device::default()
    };
    let (mut kind, mut port_kind, mut controller) = (None, None, None);
    let (mut netns, mut linked) = (None, link.header.index);
    for attribute in link.attributes {
        match attribute {
            LinkAttribute::IfName(name) => device.name = name,
            LinkAttribute::Mtu(mtu) => device.mtu = mtu,
            LinkAttribute::Controller(index) => controller = Some(index),
            LinkAttribute::LinkNetNsId(id) => netns = Some(id),
            LinkAttribute::Link(index) => linked = index,
            LinkAttribute::LinkInfo(infos) => {
                for info in infos {
                    match info {
                        LinkInfo::Kind(found) => kind = Some(found),
                        LinkInfo::PortKind(found) => port_kind = Some(found),
                        _ => {}
                    }
                }
            }
            _ => {}
        }
    }
    device.bridge = controller.filter(|_| port_kind == Some(InfoPortKind::Bridge));
    device.is_veth = matches!(kind, Some(InfoKind::Veth | InfoKind::Netkit));
    device.far_end = (netns.filter(|_| device.is_veth)).map(|netns| FarEnd {
        netns,
        index: linked,
    });
    device.kind = match kind {
        _ if link.header.link_layer_type == Type::Loopback => Kind::Loopback,
        _ if matches!(port_kind, Some(InfoPortKind::Bond | InfoPortKind::Team)) => Kind::Shadow,
        _ if device.far_end.is_some() => Kind::Pair,
        Some(InfoKind::Bridge) => Kind::Bridge,
        Some(InfoKind::Dummy | InfoKind::Ifb | InfoKind::Vrf) => Kind::Shadow,
        Some(InfoKind::MacVlan | InfoKind::IpVlan) if netns.is_none() => Kind::Shadow,
        _ => Kind::Other,
    };
    device
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Leads {
    Away,
    ToHost,
}

/// What a route says of the interfaces that it uses.
fn evidence(route: &RouteMessage) -> Vec<(u32, Leads)> {
    let header = &route.header;
    let host_prefix = match header.address_family {
        AddressFamily::Inet if header.kind == RouteType::Unicast => 32,
        AddressFamily::Inet6 if header.kind == RouteType::Unicast => 128,
        _ => return Vec::new(),
    };
    let mut has_gateway = false;
    let mut interfaces = Vec::new();
    for attribute in &route.attributes {
        match attribute {
            RouteAttribute::Oif(index) => interfaces.push(*index),
            RouteAttribute::Gateway(_) | RouteAttribute::Via(_) => has_gateway = true,
            RouteAttribute::MultiPath(hops) => {
                has_gateway = true;
                interfaces.extend(hops.iter().map(|hop| hop.interface_index));
            }
            _ => {}
        }
    }
    let leads = if has_gateway || header.destination_prefix_length == 0 {
        Leads::Away
    } else if header.destination_prefix_length == host_prefix
        && header.protocol != RouteProtocol::Kernel
    {
        Leads::ToHost
    } else {
        return Vec::new();
    };
    interfaces.into_iter().map(|index| (index, leads)).collect()
}

/// Whether a route says anything of an interface.
pub(crate) fn is_evidence(route: &RouteMessage) -> bool {
    !evidence(route).is_empty()
}

/// Whether a new route says anything that is not known. Most routes of a large cluster lead to
/// other nodes, through an interface that already has many such.
pub(crate) fn is_news(route: &RouteMessage, devices: &Devices) -> bool {
    evidence(route).iter().any(|(index, leads)| {
        *leads == Leads::ToHost || devices.get(index).is_none_or(|device| !device.leads_away)
    })
}

//! Reads the node's interfaces, and what its routes and addresses say of each.

use std::{collections::BTreeMap, io, net::IpAddr};

use netlink_packet_route::{
    AddressFamily, RouteNetlinkMessage as Message,
    address::{AddressAttribute, AddressMessage},
    link::{
        InfoKind, InfoPortKind, LinkAttribute, LinkExtentMask, LinkInfo, LinkLayerType, LinkMessage,
    },
    route::{RouteAttribute, RouteMessage, RouteProtocol, RouteType},
};

use super::netlink::Netlink;

const ETHERNET_HEADER: u8 = 14;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Kind {
    Loopback,
    /// One end of a veth or netkit pair whose other end is in another namespace.
    Pair,
    Bridge,
    /// Its packets also pass another interface, or it carries none.
    Shadow,
    #[default]
    Other,
}

#[derive(Clone, Debug, Default)]
pub struct Device {
    pub name: String,
    pub kind: Kind,
    pub mtu: u32,
    /// Bytes before the IP header. `None` if that is not known for this type of link.
    pub link_header: Option<u8>,
    pub bridge: Option<u32>,
    pub addresses: Vec<IpAddr>,
    /// Whether it has a route to one address, as a CNI makes for a pod.
    pub leads_to_host: bool,
    /// Whether it has a default route, or any route through a gateway.
    pub leads_away: bool,
}

pub type Devices = BTreeMap<u32, Device>;

fn links(netlink: &mut Netlink) -> io::Result<Devices> {
    let mut request = LinkMessage::default();
    request
        .attributes
        .push(LinkAttribute::ExtMask(vec![LinkExtentMask::SkipStats]));
    let links = netlink.dump(&Message::GetLink(request), |message| match message {
        Message::NewLink(link) => Some((link.header.index, device(link))),
        _ => None,
    })?;
    Ok(links.into_iter().collect())
}

pub fn read(netlink: &mut Netlink) -> io::Result<Devices> {
    let mut devices = links(netlink)?;
    let addresses =
        netlink.dump(
            &Message::GetAddress(AddressMessage::default()),
            |message| match message {
                Message::NewAddress(address) => Some(address),
                _ => None,
            },
        )?;
    for address in addresses {
        if let Some(device) = devices.get_mut(&address.header.index) {
            device.addresses.extend(ips(&address));
        }
    }
    let routes = netlink.dump(
        &Message::GetRoute(RouteMessage::default()),
        |message| match message {
            Message::NewRoute(route) => Some(evidence(&route)),
            _ => None,
        },
    )?;
    for (index, leads) in routes.into_iter().flatten() {
        if let Some(device) = devices.get_mut(&index) {
            device.leads_away |= leads == Leads::Away;
            device.leads_to_host |= leads == Leads::ToHost;
        }
    }
    Ok(devices)
}

fn ips(address: &AddressMessage) -> impl Iterator<Item = &IpAddr> {
    (address.attributes.iter()).filter_map(|attribute| match attribute {
        AddressAttribute::Address(ip) | AddressAttribute::Local(ip) => Some(ip),
        _ => None,
    })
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
        ..Device::default()
    };
    let (mut kind, mut port_kind, mut controller, mut links_elsewhere) = (None, None, None, false);
    for attribute in link.attributes {
        match attribute {
            LinkAttribute::IfName(name) => device.name = name,
            LinkAttribute::Mtu(mtu) => device.mtu = mtu,
            LinkAttribute::Controller(index) => controller = Some(index),
            LinkAttribute::LinkNetNsId(_) => links_elsewhere = true,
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
    device.kind = match kind {
        _ if link.header.link_layer_type == Type::Loopback => Kind::Loopback,
        _ if matches!(port_kind, Some(InfoPortKind::Bond | InfoPortKind::Team)) => Kind::Shadow,
        Some(InfoKind::Veth | InfoKind::Netkit) if links_elsewhere => Kind::Pair,
        Some(InfoKind::Bridge) => Kind::Bridge,
        Some(InfoKind::Dummy | InfoKind::Ifb | InfoKind::Vrf) => Kind::Shadow,
        Some(InfoKind::MacVlan | InfoKind::IpVlan) if !links_elsewhere => Kind::Shadow,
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

/// Whether a notification could change what [`read`] gives, which takes milliseconds on a full node.
pub fn matters(notification: &Message, devices: &Devices) -> bool {
    match notification {
        // Most routes of a large cluster lead to other nodes, through an interface that is already
        // known to lead away.
        Message::NewRoute(route) | Message::DelRoute(route) => {
            evidence(route).iter().any(|(index, leads)| {
                *leads == Leads::ToHost
                    || devices.get(index).is_none_or(|device| !device.leads_away)
            })
        }
        // A bridge repeats a port's state when its timers fire. A port that joins or leaves is
        // also announced as a plain link.
        Message::NewLink(link) => link.header.interface_family != AddressFamily::Bridge,
        // Each router advertisement renews an address.
        Message::NewAddress(address) => devices
            .get(&address.header.index)
            .is_none_or(|device| ips(address).any(|ip| !device.addresses.contains(ip))),
        _ => true,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_address_that_comes_or_goes_matters() {
        let (known, new) = (IpAddr::from([10, 0, 0, 1]), IpAddr::from([10, 0, 0, 2]));
        let uplink = Device {
            addresses: vec![known],
            ..Device::default()
        };
        let devices = Devices::from([(2, uplink)]);
        let address = |index, ip| {
            let mut message = AddressMessage::default();
            message.header.index = index;
            message.attributes.push(AddressAttribute::Address(ip));
            message
        };

        assert!(!matters(&Message::NewAddress(address(2, known)), &devices));
        assert!(matters(&Message::NewAddress(address(2, new)), &devices));
        assert!(matters(&Message::NewAddress(address(3, known)), &devices));
        assert!(matters(&Message::DelAddress(address(2, known)), &devices));
    }

    #[test]
    fn a_link_matters_and_its_state_as_a_bridge_port_does_not() {
        let mut link = LinkMessage::default();
        assert!(matters(&Message::NewLink(link.clone()), &Devices::new()));

        link.header.interface_family = AddressFamily::Bridge;
        assert!(!matters(&Message::NewLink(link), &Devices::new()));
    }
}

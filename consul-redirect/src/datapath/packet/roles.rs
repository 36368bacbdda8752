//! Decides who sends the packets that arrive on each interface. In doubt, it is the outside.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use consul_redirect_ebpf::{Interface, Role};
use glob::Pattern;

use crate::{
    datapath::hooks::tc::Attachment,
    model::checkpoint::InterfaceRole,
    node::devices::{Device, Devices, Kind},
};

#[derive(Clone, Debug, Default)]
pub(crate) struct InterfaceOptions {
    /// If empty, they are found.
    pub pod_interfaces: Vec<Pattern>,
    /// Beside those that are found.
    pub uplinks: Vec<Pattern>,
    pub attachment: Attachment,
}

impl From<Role> for InterfaceRole {
    fn from(role: Role) -> Self {
        match role {
            Role::POD => Self::Pod,
            Role::NODE => Self::Node,
            _ => Self::Outside,
        }
    }
}

/// The interfaces to hook, and the bridges, which are not hooked but are where pods are routed to.
pub(super) fn assign(
    devices: &Devices,
    node: &BTreeSet<IpAddr>,
    options: &InterfaceOptions,
) -> BTreeMap<u32, Interface> {
    let named =
        |globs: &[Pattern], device: &Device| globs.iter().any(|glob| glob.matches(&device.name));
    let is_uplink =
        |device: &Device| device.leads_away || device.addresses.iter().any(|ip| node.contains(ip));
    let is_pod = |device: &Device| {
        let bridge = device.bridge.and_then(|index| devices.get(&index));
        if named(&options.uplinks, device) {
            false
        } else if !options.pod_interfaces.is_empty() {
            named(&options.pod_interfaces, device)
        } else {
            let inward = bridge.map_or(device.leads_to_host, |bridge| {
                !is_uplink(bridge) && !named(&options.uplinks, bridge)
            });
            device.kind == Kind::Pair && !is_uplink(device) && inward
        }
    };
    let interface = |(&index, device): (&u32, &Device)| {
        let holds_pods = match device.kind {
            Kind::Shadow => return None,
            Kind::Bridge => {
                !is_uplink(device)
                    && devices
                        .values()
                        .filter(|port| port.bridge == Some(index))
                        .all(is_pod)
            }
            _ => is_pod(device),
        };
        let role = match device.kind {
            Kind::Loopback => Role::NODE,
            _ if holds_pods => Role::POD,
            _ => Role::OUTSIDE,
        };
        let bridge = device.bridge.unwrap_or(0);
        Some((
            index,
            Interface {
                bridge,
                role,
                link_header: device.link_header?,
                zero: [0; 2],
            },
        ))
    };
    devices.iter().filter_map(interface).collect()
}

#[cfg(test)]
mod tests {
    use InterfaceRole::{Node, Outside, Pod};

    use super::*;

    const NODE_IP: [u8; 4] = [10, 0, 0, 1];

    fn device(name: &str, kind: Kind) -> Device {
        Device {
            name: name.into(),
            kind,
            link_header: Some(14),
            ..Device::default()
        }
    }

    fn roles(devices: Vec<Device>, options: &InterfaceOptions) -> Vec<InterfaceRole> {
        let assigned = assign(
            &(1..).zip(devices).collect(),
            &[NODE_IP.into()].into(),
            options,
        );
        assigned
            .values()
            .map(|interface| interface.role.into())
            .collect()
    }

    #[test]
    fn a_veth_is_a_pods_only_with_evidence() {
        let devices = vec![
            device("lo", Kind::Loopback),
            Device {
                leads_to_host: true,
                ..device("cali1", Kind::Pair)
            },
            Device {
                leads_to_host: true,
                leads_away: true,
                ..device("eth0", Kind::Pair)
            },
            device("eth1", Kind::Pair),
            Device {
                leads_to_host: true,
                ..device("tunl0", Kind::Other)
            },
        ];
        assert_eq!(
            roles(devices, &InterfaceOptions::default()),
            [Node, Pod, Outside, Outside, Outside]
        );
    }

    #[test]
    fn a_bridge_with_the_nodes_address_holds_no_known_pod() {
        let port = |bridge| Device {
            bridge: Some(bridge),
            ..device("veth", Kind::Pair)
        };
        let devices = vec![
            device("cni0", Kind::Bridge),
            port(1),
            Device {
                addresses: vec![NODE_IP.into()],
                ..device("br0", Kind::Bridge)
            },
            port(3),
        ];
        assert_eq!(
            roles(devices, &InterfaceOptions::default()),
            [Pod, Pod, Outside, Outside]
        );
    }

    #[test]
    fn globs_overrule_the_evidence() {
        let options = InterfaceOptions {
            pod_interfaces: vec![Pattern::new("tap*").unwrap()],
            uplinks: vec![Pattern::new("tap9").unwrap()],
            ..InterfaceOptions::default()
        };
        let devices = vec![
            device("tap1", Kind::Other),
            device("tap9", Kind::Other),
            Device {
                leads_to_host: true,
                ..device("cali1", Kind::Pair)
            },
        ];
        assert_eq!(roles(devices, &options), [Pod, Outside, Outside]);
    }
}

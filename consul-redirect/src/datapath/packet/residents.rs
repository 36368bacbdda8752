//! Says which callers are the node's pods, by the roles that the packet path gives the interfaces,
//! or would give them if a rule needed it.

use std::{collections::BTreeSet, net::IpAddr};

use consul_redirect_ebpf::Role;

use super::{
    placement::Node,
    roles::{Evidence, InterfaceOptions, Roles},
};
use crate::{
    model::callers::Residents,
    node::{Namespaces, Sandboxes, devices::FarEnd},
};

/// `listed` has the Node's addresses, and `agents` the backends' veths.
pub(crate) fn residents(
    sandboxes: &Sandboxes,
    listed: &[IpAddr],
    agents: &BTreeSet<u32>,
    options: &InterfaceOptions,
) -> Residents {
    let devices = sandboxes.topology.devices();
    // Few nodes have a veth that only its mount tells from an uplink.
    let mut namespaces = None;
    let is_mounted = |end: FarEnd| {
        let opened = namespaces.get_or_insert_with(|| Namespaces::new(&options.netns_dir));
        opened
            .as_mut()
            .is_ok_and(|mounted| mounted.path(end.netns).is_some())
    };
    let evidence = Evidence {
        listed,
        local: sandboxes.local(),
        agents,
        is_mounted,
    };
    let (mut roles, mut all) = (Roles::default(), devices.keys().copied().collect());
    roles.update(&mut all, devices, evidence, options);

    let node = Node {
        devices,
        roles: &roles.all,
    };
    let (mut residents, mut names) = (Residents::default(), BTreeSet::new());
    for (&index, device) in devices {
        if node.pod(index).is_some() {
            residents.pods.extend(device.far_ips());
            names.insert(&device.name);
        } else {
            residents.outsiders.extend(device.far_ips());
        }
    }
    let recorded = sandboxes.recorded_ips(|name| names.contains(name));
    residents
        .pods
        .extend(recorded.filter(|ip| !residents.outsiders.contains(ip)));
    let of_pods = roles
        .all
        .iter()
        .filter(|(_, interface)| interface.role == Role::POD);
    residents.interfaces = of_pods.map(|(&index, _)| index).collect();
    residents
}

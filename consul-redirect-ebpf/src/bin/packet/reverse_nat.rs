//! Gives an agent's reply the address that its caller dialled, and the port that it dialled from.
//!
//! As in `dnat`, each function fills in a [`Rewrite`], or returns `None` to leave the packet alone.

use consul_redirect_ebpf::{ConntrackEntry, Exit, Medium, Rewrite, Role, sys::stack::copy};

use crate::{
    conntrack::{self, Entry},
    hook::Hook,
    maps,
    parse::Packet,
};

/// A reply on its way out of the node, or into the pod that called.
#[inline(never)]
pub(crate) fn to_caller(hook: &Hook, packet: &Packet, rewrite: &mut Rewrite) -> Option<()> {
    let entry = conntrack::by_backend(&packet.destination, (&packet.source).into())?;
    if !hook.reverses(entry) {
        return None;
    }
    restore(entry, rewrite);
    if entry.arrival().get() != hook.ifindex && entry.role().get().is_outside() {
        return_by_arrival(hook, entry.arrival().get(), rewrite);
    }
    conntrack::track_agent(entry, packet, &rewrite.destination).then_some(())
}

/// A reply to the node or to the agent itself, as it comes in. Neither would pass an egress hook.
#[inline(never)]
pub(crate) fn within_node(hook: &Hook, packet: &Packet, rewrite: &mut Rewrite) -> Option<()> {
    let destination = &packet.destination.address;
    let is_hidden = *destination == ConntrackEntry::hairpin_address(destination);
    if packet.is_tcp() && !is_hidden {
        return None;
    }
    let entry = conntrack::by_backend(&packet.destination, (&packet.source).into())?;
    rewrite.exit = if entry.role().get() == Role::NODE {
        let exit = match hook.role() {
            Role::NODE => Exit::STACK,
            Role::POD if hook.interface.medium != Medium::SWITCH => Exit::NODE,
            // The node's own port on that switch.
            Role::POD | Role::OUTSIDE if hook.ifindex == entry.backend().route().get() => {
                Exit::NODE
            }
            _ => return None,
        };
        if is_hidden {
            rewrite.destination.address = destination.localhost();
        }
        exit
    } else if is_hidden && hook.role() == entry.role().get() && hook.is_arrival_of(entry) {
        copy(&mut rewrite.destination.address, &packet.source.address);
        Exit::BACK
    } else {
        return None;
    };
    restore(entry, rewrite);
    if conntrack::track_agent(entry, packet, &rewrite.destination) {
        return Some(());
    }
    rewrite.exit = Exit::STACK;
    None
}

#[inline(always)]
fn restore(entry: Entry, rewrite: &mut Rewrite) {
    copy(&mut rewrite.source, entry.frontend());
    let caller = &mut rewrite.destination;
    caller.port = caller.port.masked(entry.backend().port_mask().get());
}

/// The node has routed the reply by the agent's address. Where each pod has an uplink of its own, as
/// on AWS, the network drops a packet that leaves by it with the node's address.
///
/// A reply that is routed into a tunnel stays there. So does one for which `arrival` has no route,
/// which is then a device beneath this one.
#[inline(never)]
fn return_by_arrival(hook: &Hook, arrival: u32, rewrite: &mut Rewrite) {
    let Some(interface) = maps::interface(arrival) else {
        return;
    };
    let uplink = match interface.bridge {
        0 => arrival,
        bridge => bridge,
    };
    if hook.interface.medium == Medium::WIRE && uplink != hook.interface.bridge {
        (rewrite.exit, rewrite.ifindex) = (Exit::UPLINK, uplink);
    }
}

//! Decides what becomes of a TCP or UDP packet. `None` leaves it untouched.

use consul_redirect_ebpf::{
    Backend, Flags, Flow, Interface, LOOPBACK_INDEX, Outcome, Phase, Role, Target,
    kernel::{self, now},
};

use crate::{
    admission,
    flows::{self, Arrival},
    parse::{Packet, TcpFlags},
    rewrite::{Exit, Rewrite},
    skb::Skb,
    stack::copy,
};

#[inline(always)]
pub fn arriving(
    skb: Skb,
    interface: &Interface,
    packet: &Packet,
    rewrite: &mut Rewrite,
) -> Option<()> {
    // The node's own TCP is the socket path's.
    if interface.role == Role::NODE && packet.is_tcp() {
        return None;
    }
    if !packet.is_opening() {
        if segment(skb, interface, packet, rewrite).is_some() {
            return Some(());
        }
    } else {
        if let Some(target) = kernel::target(&packet.destination)
            && target.flags.contains(Flags::PACKETS)
            && call(skb, interface, packet, target, rewrite).is_some()
        {
            return Some(());
        }
        if !skb.is_marked_translated() {
            flows::yield_to_untranslated(packet, interface.role);
        }
    }
    reply_within_node(interface, packet, rewrite)
}

#[inline(always)]
pub fn leaving(
    skb: Skb,
    interface: &Interface,
    packet: &Packet,
    rewrite: &mut Rewrite,
) -> Option<()> {
    if let Some(flow) = flows::by_backend(&packet.destination, &packet.source) {
        copy(&mut rewrite.source, &flow.frontend);
        if flows::track_agent(flow, packet, &packet.destination) {
            return Some(());
        }
    }
    if !packet.is_tcp() {
        if interface.role == Role::OUTSIDE {
            admission::note_bystander(packet);
        } else if skb.is_from_node() {
            flows::yield_to_untranslated(packet, Role::NODE);
        }
    }
    None
}

/// A SYN or a datagram for a frontend. Both go to the backend of this moment.
#[inline(never)]
fn call(
    skb: Skb,
    interface: &Interface,
    packet: &Packet,
    target: &Target,
    rewrite: &mut Rewrite,
) -> Option<()> {
    if interface.role == Role::OUTSIDE && !admission::admits(skb, packet, target) {
        return None;
    }
    let mut outcome = decide(target)?;
    if outcome == Outcome::Redirected {
        flows::see_caller(
            &mut rewrite.source,
            &target.backend.endpoint,
            interface.role,
        );
        aim(skb, interface, packet, &target.backend, rewrite);
        outcome = if rewrite.exit == Exit::Drop {
            Outcome::Failed
        } else {
            let arrival = Arrival {
                ifindex: skb.ifindex(),
                role: interface.role,
            };
            flows::open(packet, &rewrite.source, &target.backend, &arrival)
        };
    }
    kernel::count(&packet.destination, outcome);
    match outcome {
        Outcome::Redirected => {}
        Outcome::WouldRedirect | Outcome::WouldRefuse => return None,
        _ => {
            rewrite.keep(packet);
            // After a failure the caller's next SYN may well get through.
            let is_final = packet.is_tcp() && outcome != Outcome::Failed;
            rewrite.exit = if is_final { Exit::Reset } else { Exit::Drop };
        }
    }
    Some(())
}

/// A function of its own, so that the keys of its lookups are not on its caller's stack.
#[inline(never)]
fn decide(target: &Target) -> Option<Outcome> {
    kernel::decide(target)
}

/// A later TCP segment from a caller. It stays with its backend, whatever the plan is by now. Once
/// that backend is gone, the segment goes on to the node, which resets the connection.
#[inline(never)]
fn segment(skb: Skb, interface: &Interface, packet: &Packet, rewrite: &mut Rewrite) -> Option<()> {
    let entry = flows::by_frontend(&packet.source, &packet.destination)?;
    let arrival = Arrival {
        ifindex: skb.ifindex(),
        role: interface.role,
    };
    if !arrival.matches(entry) {
        kernel::count(&packet.destination, Outcome::Spoofed);
        return None;
    }
    if !kernel::is_present(&entry.backend) {
        return None;
    }
    flows::see_caller(&mut rewrite.source, &entry.backend.endpoint, entry.role);
    aim(skb, interface, packet, latest(entry, interface), rewrite);
    // Most segments change nothing in their flow, and need no second lookup.
    if entry.phase != Phase::ESTABLISHED || !packet.flags.are(TcpFlags::ACK) {
        let flow = flows::by_backend(&rewrite.source, &entry.backend.endpoint).filter(|flow| {
            flow.frontend == packet.destination && !flows::has_lapsed(flow, now())
        })?;
        flows::track_caller(flow, packet);
    }
    Some(())
}

/// A connection's backend. On a bridge its MAC matters, which the loader follows while it is current.
#[inline(never)]
fn latest<'a>(entry: &'a Flow, interface: &Interface) -> &'a Backend {
    let current = (interface.bridge != 0)
        .then(|| kernel::target(&entry.frontend))
        .flatten();
    match current {
        Some(target) if target.backend.endpoint == entry.backend.endpoint => &target.backend,
        _ => &entry.backend,
    }
}

/// Addresses a caller's packet to `backend`, by the way that a direct call would take.
#[inline(never)]
fn aim(skb: Skb, interface: &Interface, packet: &Packet, backend: &Backend, rewrite: &mut Rewrite) {
    copy(&mut rewrite.destination, &backend.endpoint);
    rewrite.mac = backend.mac;
    rewrite.ifindex = backend.route;
    rewrite.exit = if interface.role == Role::NODE {
        // The packet is already routed to `lo`, and was cut to the large MTU of `lo`.
        if backend.route == LOOPBACK_INDEX {
            Exit::Stack
        } else if packet.end - packet.network > backend.mtu && !skb.is_aggregate() {
            rewrite.ifindex = backend.veth;
            Exit::Peer
        } else {
            Exit::Neighbour
        }
    } else if rewrite.source.address != packet.source.address {
        Exit::Back
    } else if interface.bridge == 0 || interface.bridge != backend.route {
        Exit::Stack
    } else if backend.mac.is_known() {
        Exit::Bridge
    } else {
        // Routed, it would escape the policy rules that match on bridge ports.
        Exit::Drop
    };
}

/// An agent's reply to the node or to itself. Neither would pass an egress hook.
#[inline(never)]
pub fn reply_within_node(
    interface: &Interface,
    packet: &Packet,
    rewrite: &mut Rewrite,
) -> Option<()> {
    let to_itself = packet.destination.address == Flow::hairpin(&packet.destination.address);
    if interface.role == Role::OUTSIDE || (packet.is_tcp() && !to_itself) {
        return None;
    }
    let flow = flows::by_backend(&packet.destination, &packet.source)?;
    if to_itself {
        copy(&mut rewrite.destination.address, &packet.source.address);
        rewrite.exit = Exit::Back;
    } else if flow.role != Role::NODE {
        return None;
    } else if interface.role == Role::POD {
        rewrite.exit = Exit::Node;
    }
    copy(&mut rewrite.source, &flow.frontend);
    flows::track_agent(flow, packet, &rewrite.destination).then_some(())
}

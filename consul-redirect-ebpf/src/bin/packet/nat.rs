//! Decides on DNAT, reverse NAT and hairpin SNAT for a TCP or UDP packet.
//!
//! Nothing here changes the packet. Each function fills in a [`Rewrite`], or returns `None` to
//! leave the packet alone.

use consul_redirect_ebpf::{
    BackendValue, ConntrackEntry, Exit, Flags, FrontendValue, Interface, LOOPBACK_INDEX, Outcome,
    Rewrite, Role, frontends,
    sys::{skb::Skb, stack::copy, time::now, volatile::ReadOnly},
    tcp,
};

use crate::{
    admission,
    conntrack::{self, Arrival, Entry},
    parse::Packet,
    rewrite::keep_endpoints,
};

/// What a packet that has a rewrite is.
#[derive(Clone, Copy)]
pub(crate) enum Translated {
    /// A SYN or a datagram for a frontend. It has this outcome if its rewrite succeeds.
    Call(Outcome),
    /// A reply or a later segment, which is not counted.
    Tracked,
}

/// At tc ingress, a packet whose destination port may be a frontend's.
#[inline(always)]
pub(crate) fn ingress(
    skb: Skb,
    interface: &Interface,
    packet: &Packet,
    rewrite: &mut Rewrite,
) -> Option<Translated> {
    // The node's own TCP is the socket path's.
    if interface.role == Role::NODE && packet.is_tcp() {
        return None;
    }
    if !packet.is_opening() {
        if dnat_segment(skb, interface, packet, rewrite).is_some() {
            return Some(Translated::Tracked);
        }
    } else {
        if let Some(value) = frontends::find(&packet.destination)
            && value.flags.contains(Flags::PACKETS)
            && let Some(outcome) = dnat_call(skb, interface, packet, value, rewrite)
        {
            return Some(Translated::Call(outcome));
        }
        if !skb.is_marked_translated() {
            conntrack::yield_to_untranslated(packet, interface.role);
        }
    }
    reverse_nat_within_node(interface, packet, rewrite).map(|()| Translated::Tracked)
}

/// At tc egress: gives an agent's reply the address of the frontend that was dialled.
#[inline(always)]
pub(crate) fn egress(
    skb: Skb,
    interface: &Interface,
    packet: &Packet,
    rewrite: &mut Rewrite,
) -> Option<Translated> {
    if let Some(entry) = conntrack::by_backend(&packet.destination, (&packet.source).into()) {
        copy(&mut rewrite.source, entry.frontend());
        if conntrack::track_agent(entry, packet, &packet.destination) {
            return Some(Translated::Tracked);
        }
    }
    if !packet.is_tcp() {
        if interface.role == Role::OUTSIDE {
            admission::note_masqueraded_peer(packet);
        } else if skb.is_from_node() {
            conntrack::yield_to_untranslated(packet, Role::NODE);
        }
    }
    None
}

/// A SYN or a datagram for a frontend. Both go to the backend of this moment.
///
/// A call that is left alone is counted here. Any other is counted after its rewrite.
#[inline(never)]
fn dnat_call(
    skb: Skb,
    interface: &Interface,
    packet: &Packet,
    value: &FrontendValue,
    rewrite: &mut Rewrite,
) -> Option<Outcome> {
    if interface.role == Role::OUTSIDE && !admission::admits(skb, packet, value) {
        return None;
    }
    let mut outcome = decide(value)?;
    if outcome == Outcome::Redirected {
        let backend = ReadOnly::from(&value.backend);
        conntrack::hairpin_snat(&mut rewrite.source, backend.endpoint(), interface.role);
        dnat(skb, interface, packet, backend, rewrite);
        outcome = if rewrite.exit == Exit::DROP {
            Outcome::Failed
        } else {
            let arrival = Arrival {
                ifindex: skb.ifindex(),
                role: interface.role,
            };
            conntrack::open(packet, &rewrite.source, &value.backend, &arrival)
        };
    }
    match outcome {
        Outcome::Redirected => {}
        Outcome::WouldRedirect | Outcome::WouldRefuse => {
            frontends::count(&packet.destination, outcome);
            return None;
        }
        _ => {
            keep_endpoints(rewrite, packet);
            // After a failure the caller's next SYN may well get through.
            let is_final = packet.is_tcp() && outcome != Outcome::Failed;
            rewrite.exit = if is_final { Exit::RESET } else { Exit::DROP };
        }
    }
    Some(outcome)
}

/// A function of its own, so that the keys of its lookups are not on its caller's stack.
#[inline(never)]
fn decide(value: &FrontendValue) -> Option<Outcome> {
    frontends::decide(value)
}

/// A later TCP segment from a caller. It stays with its backend, whatever the plan is by now. Once
/// that backend is gone, the segment goes on to the node, which resets the connection.
#[inline(never)]
fn dnat_segment(
    skb: Skb,
    interface: &Interface,
    packet: &Packet,
    rewrite: &mut Rewrite,
) -> Option<()> {
    let entry = conntrack::by_frontend(&packet.source, &packet.destination)?;
    let arrival = Arrival {
        ifindex: skb.ifindex(),
        role: interface.role,
    };
    if !arrival.matches(entry) {
        frontends::count(&packet.destination, Outcome::Spoofed);
        return None;
    }
    let backend = ReadOnly::from(entry.backend());
    if !frontends::is_present(backend) {
        return None;
    }
    conntrack::hairpin_snat(&mut rewrite.source, backend.endpoint(), entry.role().get());
    let latest = latest_backend(entry, packet, interface);
    dnat(skb, interface, packet, latest, rewrite);
    // Most segments change nothing in their connection, and need no second lookup.
    if !tcp::is_steady(entry.state().get(), packet.tcp.flags) {
        let tracked = conntrack::by_backend(&rewrite.source, backend.endpoint())?;
        if tracked.frontend() != packet.destination || conntrack::has_expired(tracked, now()) {
            return None;
        }
        conntrack::track_caller(tracked, packet);
    }
    Some(())
}

/// A connection's backend. On a bridge its MAC matters, which the loader follows while it is current.
#[inline(never)]
fn latest_backend(
    entry: Entry,
    packet: &Packet,
    interface: &Interface,
) -> ReadOnly<'static, BackendValue> {
    if interface.bridge != 0
        && let Some(current) = frontends::find(&packet.destination)
        && entry.backend().endpoint() == current.backend.endpoint
    {
        return (&current.backend).into();
    }
    entry.backend().into()
}

/// Addresses a caller's packet to `backend`, by the way that a direct call would take.
#[inline(never)]
fn dnat(
    skb: Skb,
    interface: &Interface,
    packet: &Packet,
    backend: ReadOnly<BackendValue>,
    rewrite: &mut Rewrite,
) {
    copy(&mut rewrite.destination, backend.endpoint());
    let route = backend.route().get();
    rewrite.ifindex = route;
    rewrite.exit = if interface.role == Role::NODE {
        // The packet is already routed to `lo`, and was cut to the large MTU of `lo`.
        if route == LOOPBACK_INDEX {
            Exit::STACK
        } else if packet.end - packet.network > backend.mtu().get() && !skb.is_aggregate() {
            rewrite.ifindex = backend.veth().get();
            Exit::PEER
        } else {
            Exit::NEIGHBOUR
        }
    } else if rewrite.source.address != packet.source.address {
        // Hairpin SNAT has changed the source.
        Exit::BACK
    } else if interface.bridge == 0 || interface.bridge != route {
        Exit::STACK
    } else {
        rewrite.mac = backend.mac().get();
        if rewrite.mac.is_known() {
            Exit::BRIDGE
        } else {
            // Routed, it would escape the policy rules that match on bridge ports.
            Exit::DROP
        }
    };
}

/// At tc ingress: an agent's reply to the node or to itself. Neither would pass an egress hook.
#[inline(never)]
pub(crate) fn reverse_nat_within_node(
    interface: &Interface,
    packet: &Packet,
    rewrite: &mut Rewrite,
) -> Option<()> {
    let destination = &packet.destination.address;
    let is_hairpin = *destination == ConntrackEntry::hairpin_address(destination);
    if interface.role == Role::OUTSIDE || (packet.is_tcp() && !is_hairpin) {
        return None;
    }
    let entry = conntrack::by_backend(&packet.destination, (&packet.source).into())?;
    if is_hairpin {
        copy(&mut rewrite.destination.address, &packet.source.address);
        rewrite.exit = Exit::BACK;
    } else if entry.role().get() != Role::NODE {
        return None;
    } else if interface.role == Role::POD {
        rewrite.exit = Exit::NODE;
    }
    copy(&mut rewrite.source, entry.frontend());
    conntrack::track_agent(entry, packet, &rewrite.destination).then_some(())
}

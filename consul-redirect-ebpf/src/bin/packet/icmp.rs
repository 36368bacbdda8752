//! Translates ICMP errors about a flow, so that path MTU discovery and rejections work.
//!
//! An error quotes the start of the packet that caused it, and its receiver finds the socket by
//! that quote. So the quote gets the opposite of the translation that its packet had.

use consul_redirect_ebpf::{
    Endpoint, Protocol, Role, frontends,
    sys::{
        skb::{Skb, Verdict},
        volatile::ReadOnly,
    },
};
use network_types::icmp::Icmpv4Hdr;

use crate::{
    Direction, conntrack,
    parse::{Fragment, Packet},
    rewrite::{Checksum, Side, checksum_change, set_address, set_port, store_address},
};

#[inline(always)]
pub(crate) fn translate(skb: Skb, error: &Packet, direction: Direction) -> Option<Verdict> {
    let verdict = translate_error(skb, error, direction);
    (verdict != Verdict::Next).then_some(verdict)
}

#[inline(never)]
fn translate_error(skb: Skb, error: &Packet, direction: Direction) -> Verdict {
    let quoted = &mut Packet::blank();
    if read_quote(skb, error, quoted).is_none() {
        return Verdict::Next;
    }
    // An error travels against the packet that it quotes.
    let (quoted_side, outer_side, new) = match direction {
        Direction::Ingress => (Side::Source, Side::Destination, backend_of_reply(quoted)),
        Direction::Egress => (Side::Destination, Side::Source, frontend_of_call(quoted)),
    };
    let Some(new) = new.map(ReadOnly::get) else {
        return Verdict::Next;
    };
    let is_party = error.side(outer_side).address == quoted.side(quoted_side).address;
    // A router may report an error, but only the sender of the quoted packet may be sent one.
    if !is_party && direction == Direction::Ingress {
        return Verdict::Next;
    }
    let written = rewrite_quote(skb, error, quoted, quoted_side, &new).and_then(|()| {
        if is_party {
            set_address(skb, error, outer_side, &new.address)
        } else {
            Some(())
        }
    });
    written.map_or(Verdict::Drop, |()| Verdict::Next)
}

/// Reads the packet that an error quotes, if it is an error that the sender should hear of.
#[inline(always)]
fn read_quote(skb: Skb, error: &Packet, quoted: &mut Packet) -> Option<()> {
    let header = skb.load::<Icmpv4Hdr>(error.transport)?;
    let is_too_big = match (error.is_v4, error.protocol(), header.type_, header.code) {
        (true, Protocol::ICMP, 3, 4) | (false, Protocol::ICMPV6, 2, _) => true,
        // Destination unreachable, and time exceeded.
        (true, Protocol::ICMP, 3 | 11, _) | (false, Protocol::ICMPV6, 1 | 3, _) => false,
        _ => return None,
    };
    quoted.read_network(skb, error.transport + size_of::<Icmpv4Hdr>() as u32)?;
    quoted.read_ports(skb)?;
    // Any other error would fail the next send on a connected UDP socket.
    let matters = quoted.is_tcp() || (is_too_big && quoted.protocol() == Protocol::UDP);
    let is_sound = error.fragment == Fragment::Whole
        && quoted.fragment != Fragment::Later
        && quoted.transport + 4 <= error.end;
    (matters && is_sound).then_some(())
}

/// The backend that sent the quoted reply, before it was given the frontend's address.
#[inline(always)]
fn backend_of_reply(reply: &Packet) -> Option<ReadOnly<'static, Endpoint>> {
    let (frontend, caller) = (&reply.source, &reply.destination);
    let backend = match conntrack::by_frontend(caller, frontend) {
        Some(entry) => entry.backend().endpoint().into(),
        None => (&frontends::find(frontend)?.backend.endpoint).into(),
    };
    let entry = conntrack::by_backend(caller, backend)?;
    (entry.frontend() == *frontend && entry.role().get() != Role::NODE).then_some(backend)
}

/// The frontend that the quoted packet was sent to, before it was given the backend's address.
#[inline(always)]
fn frontend_of_call(call: &Packet) -> Option<ReadOnly<'static, Endpoint>> {
    conntrack::by_backend(&call.source, (&call.destination).into())
        .map(|entry| entry.frontend().into())
}

/// The quote's own transport checksum is left: it may be cut off, and no stack checks it.
#[inline(never)]
fn rewrite_quote(
    skb: Skb,
    error: &Packet,
    quoted: &Packet,
    side: Side,
    new: &Endpoint,
) -> Option<()> {
    let checksum = Checksum::of(error);
    let change = checksum_change(&quoted.side(side).address.0, &new.address.0);
    store_address(skb, quoted, side, &new.address, 0)?;
    if quoted.is_v4 {
        // This cancels the change, as far as the error's checksum can see.
        quoted.update_header_checksum(skb, change)?;
    } else {
        skb.update_transport_checksum(checksum.offset, change, 0)?;
    }
    set_port(skb, quoted, side, new.port, checksum)
}

//! Carries out a rewrite, and sends the packet on.

use consul_redirect_ebpf::{
    Exit, LOOPBACK_INDEX, Mac, Rewrite,
    sys::skb::{Skb, Verdict},
};

use crate::{
    parse::Packet,
    reset,
    rewrite::{Side, set_endpoint},
};

/// `None` if a write failed, as one does when memory is short. The packet is then half changed, and
/// must be dropped.
#[inline(never)]
pub(crate) fn apply(skb: Skb, packet: &Packet, rewrite: &Rewrite) -> Option<Verdict> {
    set_endpoint(skb, packet, Side::Source, &rewrite.source)?;
    set_endpoint(skb, packet, Side::Destination, &rewrite.destination)?;
    match rewrite.exit {
        Exit::STACK => Some(Verdict::Next),
        Exit::BRIDGE => skb.store(0, &rewrite.mac, 0).map(|()| Verdict::Next),
        Exit::BACK => turn_around(skb, packet),
        Exit::NEIGHBOUR => Some(skb.send_to_neighbour(rewrite.ifindex)),
        Exit::PEER => Some(skb.send_to_peer(rewrite.ifindex)),
        Exit::NODE => Some(skb.send_to_neighbour(LOOPBACK_INDEX)),
        Exit::RESET => reset::make(skb, packet).and_then(|()| turn_around(skb, packet)),
        // `Exit::DROP`, or a value that another release left in the map `fragments`.
        _ => Some(Verdict::Drop),
    }
}

#[inline(always)]
fn turn_around(skb: Skb, packet: &Packet) -> Option<Verdict> {
    if packet.network != 0 {
        let [destination, source] = skb.load::<[Mac; 2]>(0)?;
        skb.store(0, &[source, destination], 0)?;
    }
    Some(skb.send_back())
}

//! Turns a SYN into the reset that refuses it.

use core::mem::offset_of;

use consul_redirect_ebpf::{sys::skb::Skb, tcp::TcpFlags};
use network_types::ip::{Ipv4Hdr, Ipv6Hdr};

use crate::{
    parse::Packet,
    rewrite::{Checksum, Side, checksum_change, store_address},
};

const HOP_LIMIT: u8 = 64;

/// Options and data stay where they are: the caller ignores both in a reset.
#[inline(always)]
pub(crate) fn make(skb: Skb, syn: &Packet) -> Option<()> {
    // Swapping two fields changes no checksum.
    store_address(skb, syn, Side::Source, &syn.destination.address, 0)?;
    store_address(skb, syn, Side::Destination, &syn.source.address, 0)?;

    // The first four words: ports, sequence, acknowledgement, then length, flags and window.
    let old = skb.load::<[u32; 4]>(syn.transport)?;
    let [length, ..] = old[3].to_ne_bytes();
    let new = [
        old[0].rotate_left(16),
        0,
        syn.tcp.sequence.wrapping_add(1).to_be(),
        u32::from_ne_bytes([length & 0xf0, TcpFlags::RST | TcpFlags::ACK, 0, 0]),
    ];
    skb.store(syn.transport, &new, 0)?;
    skb.update_transport_checksum(Checksum::of(syn).offset, checksum_change(&old, &new), 0)?;
    renew_hop_limit(skb, syn)
}

/// What the SYN had left may not last the way back.
#[inline(always)]
fn renew_hop_limit(skb: Skb, packet: &Packet) -> Option<()> {
    if !packet.is_v4 {
        return skb.store(
            packet.network + offset_of!(Ipv6Hdr, hop_limit) as u32,
            &HOP_LIMIT,
            0,
        );
    }
    let offset = packet.network + offset_of!(Ipv4Hdr, ttl) as u32;
    let old = skb.load::<u16>(offset)?;
    let new = u16::from_ne_bytes([HOP_LIMIT, packet.protocol().0]);
    skb.store(offset, &new, 0)?;
    packet.update_header_checksum(skb, u32::from(!old) + u32::from(new))
}

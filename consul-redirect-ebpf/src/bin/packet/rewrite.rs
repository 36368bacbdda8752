//! Writes addresses and ports into a packet, and updates its checksums.

use core::mem::offset_of;

use aya_ebpf::bindings::{BPF_F_MARK_MANGLED_0, BPF_F_PSEUDO_HDR, BPF_F_RECOMPUTE_CSUM};
use consul_redirect_ebpf::{
    Address, Endpoint, Port, Protocol, Rewrite,
    sys::{skb::Skb, stack::copy},
};
use network_types::{
    icmp::Icmpv4Hdr,
    ip::{Ipv4Hdr, Ipv6Hdr},
    tcp::TcpHdr,
    udp::UdpHdr,
};

use crate::parse::{Fragment, Packet};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Side {
    Source,
    Destination,
}

/// A transport checksum, and the flags that updating it needs.
#[derive(Clone, Copy)]
pub(crate) struct Checksum {
    pub(crate) offset: u32,
    pub(crate) flags: u32,
}

impl Checksum {
    #[inline(always)]
    pub(crate) fn of(packet: &Packet) -> Self {
        let (field, flags) = match packet.protocol() {
            Protocol::TCP => (offset_of!(TcpHdr, check), 0),
            // A UDP checksum of zero means "none", and must stay zero.
            Protocol::UDP => (offset_of!(UdpHdr, check), BPF_F_MARK_MANGLED_0),
            _ => (offset_of!(Icmpv4Hdr, check), 0),
        };
        Self {
            offset: packet.transport + field as u32,
            flags,
        }
    }
}

/// What replacing `old` with `new` adds to a checksum.
#[inline(always)]
pub(crate) fn checksum_change(old: &[u32; 4], new: &[u32; 4]) -> u32 {
    let sum: u64 = (0..4)
        .map(|word| u64::from(!old[word]) + u64::from(new[word]))
        .sum();
    let fold = |sum: u64| (sum & u64::from(u32::MAX)) + (sum >> 32);
    fold(fold(sum)) as u32
}

/// Has `rewrite` leave both ends of the packet as they are.
#[inline(always)]
pub(crate) fn keep_endpoints(rewrite: &mut Rewrite, packet: &Packet) {
    copy(&mut rewrite.source, &packet.source);
    copy(&mut rewrite.destination, &packet.destination);
}

#[inline(always)]
pub(crate) fn set_endpoint(skb: Skb, packet: &Packet, side: Side, new: &Endpoint) -> Option<()> {
    set_address(skb, packet, side, &new.address)?;
    if packet.fragment == Fragment::Later {
        return Some(());
    }
    set_port(skb, packet, side, new.port, Checksum::of(packet))
}

/// Replaces an address in the packet's own IP header.
#[inline(never)]
pub(crate) fn set_address(skb: Skb, packet: &Packet, side: Side, new: &Address) -> Option<()> {
    let old = &packet.side(side).address;
    if old == new {
        return Some(());
    }
    let change = checksum_change(&old.0, &new.0);
    let has_pseudo_header =
        packet.fragment != Fragment::Later && packet.protocol() != Protocol::ICMP;
    if has_pseudo_header {
        let Checksum { offset, flags } = Checksum::of(packet);
        skb.update_transport_checksum(offset, change, flags | BPF_F_PSEUDO_HDR)?;
    }
    // A NIC may have summed the whole packet (CHECKSUM_COMPLETE). The call above took the change
    // out of that sum, as is right where an IPv4 header checksum absorbs it. IPv6 has none.
    store_address(skb, packet, side, new, BPF_F_RECOMPUTE_CSUM)?;
    packet.update_header_checksum(skb, change)
}

/// Writes an address and no checksum. `v6_flags` go to the helper for IPv6 only.
#[inline(always)]
pub(crate) fn store_address(
    skb: Skb,
    packet: &Packet,
    side: Side,
    new: &Address,
    v6_flags: u32,
) -> Option<()> {
    let second = u32::from(side == Side::Destination);
    if packet.is_v4 {
        let offset = packet.network + offset_of!(Ipv4Hdr, src_addr) as u32 + 4 * second;
        skb.store(offset, &new.v4_word(), 0)
    } else {
        let offset = packet.network + offset_of!(Ipv6Hdr, src_addr) as u32 + 16 * second;
        skb.store(offset, new, v6_flags)
    }
}

#[inline(always)]
pub(crate) fn set_port(
    skb: Skb,
    packet: &Packet,
    side: Side,
    new: Port,
    checksum: Checksum,
) -> Option<()> {
    let old = packet.side(side).port;
    if old == new {
        return Some(());
    }
    let change = u32::from(!old.wire()) + u32::from(new.wire());
    skb.update_transport_checksum(checksum.offset, change, checksum.flags)?;
    skb.store(
        packet.transport + 2 * u32::from(side == Side::Destination),
        &new,
        0,
    )
}

impl Packet {
    #[inline(always)]
    pub(crate) fn side(&self, side: Side) -> &Endpoint {
        match side {
            Side::Source => &self.source,
            Side::Destination => &self.destination,
        }
    }

    /// Adds `change` to the checksum of the IP header, if it has one.
    #[inline(always)]
    pub(crate) fn update_header_checksum(&self, skb: Skb, change: u32) -> Option<()> {
        if !self.is_v4 {
            return Some(());
        }
        skb.update_ip_checksum(self.network + offset_of!(Ipv4Hdr, check) as u32, change)
    }
}

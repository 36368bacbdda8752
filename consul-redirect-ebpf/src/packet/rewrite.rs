//! Writes a decision into the packet, mends its checksums, and sends it on.

use core::mem::{MaybeUninit, offset_of};

use aya_ebpf::bindings::{BPF_F_MARK_MANGLED_0, BPF_F_PSEUDO_HDR, BPF_F_RECOMPUTE_CSUM};
use consul_redirect_ebpf::{Address, Endpoint, LOOPBACK_INDEX, Mac, Port, Protocol};
use network_types::{
    icmp::Icmpv4Hdr,
    ip::{Ipv4Hdr, Ipv6Hdr},
    tcp::TcpHdr,
    udp::UdpHdr,
};

use crate::{
    Verdict,
    parse::{Packet, Piece},
    reset,
    skb::{Skb, checksum_change},
    stack::{self, copy},
};

/// How a packet goes on once it is rewritten.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u16)]
pub enum Exit {
    /// To the next program, and then through netfilter and routing.
    Stack,
    /// The same, but addressed to `mac`, so that it is bridged like a direct call.
    Bridge,
    /// Out of the interface that it arrived on.
    Back,
    /// Out of `ifindex`.
    Neighbour,
    /// Into the far end of the veth `ifindex`.
    Peer,
    /// To the node's own sockets. Passed up, it would be dropped for having a local source.
    Node,
    Drop,
    /// Back to the caller, as a TCP reset.
    Reset,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Rewrite {
    pub source: Endpoint,
    pub destination: Endpoint,
    pub ifindex: u32,
    pub mac: Mac,
    pub exit: Exit,
    /// Zero, so that the type has no padding.
    zero: u32,
    /// When a first fragment was rewritten so.
    pub time: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Source,
    Destination,
}

/// A transport checksum, and the flags that mending it needs.
#[derive(Clone, Copy)]
pub struct Checksum {
    pub offset: u32,
    pub flags: u32,
}

impl Checksum {
    #[inline(always)]
    pub fn of(packet: &Packet) -> Self {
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

impl Rewrite {
    /// The rewrite that changes nothing.
    #[inline(always)]
    pub fn keeping<'a>(packet: &Packet, slot: &'a mut MaybeUninit<Self>) -> &'a mut Self {
        // SAFETY: the fields are integers, and an enum that starts at zero, with `Exit::Stack`.
        let rewrite = unsafe { stack::zeroed(slot) };
        rewrite.keep(packet);
        rewrite
    }

    /// Leaves both ends of the packet as they are.
    #[inline(always)]
    pub fn keep(&mut self, packet: &Packet) {
        copy(&mut self.source, &packet.source);
        copy(&mut self.destination, &packet.destination);
    }

    /// A write fails only when memory is short. The packet is then half changed, so it is dropped.
    #[inline(never)]
    pub fn apply(&self, skb: Skb, packet: &Packet) -> Verdict {
        self.write(skb, packet).unwrap_or(Verdict::Drop)
    }

    #[inline(always)]
    fn write(&self, skb: Skb, packet: &Packet) -> Option<Verdict> {
        set_endpoint(skb, packet, Side::Source, &self.source)?;
        set_endpoint(skb, packet, Side::Destination, &self.destination)?;
        Some(match self.exit {
            Exit::Stack => Verdict::Next,
            Exit::Bridge => skb.store(0, &self.mac, 0).map(|()| Verdict::Next)?,
            Exit::Back => turn_around(skb, packet)?,
            Exit::Neighbour => skb.send_to_neighbour(self.ifindex),
            Exit::Peer => skb.send_to_peer(self.ifindex),
            Exit::Node => skb.send_to_neighbour(LOOPBACK_INDEX),
            Exit::Drop => Verdict::Drop,
            Exit::Reset => reset::make(skb, packet).and_then(|()| turn_around(skb, packet))?,
        })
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

#[inline(always)]
fn set_endpoint(skb: Skb, packet: &Packet, side: Side, new: &Endpoint) -> Option<()> {
    set_address(skb, packet, side, &new.address)?;
    if packet.piece == Piece::Later {
        return Some(());
    }
    set_port(skb, packet, side, new.port, Checksum::of(packet))
}

/// Replaces an address in the packet's own IP header.
#[inline(never)]
pub fn set_address(skb: Skb, packet: &Packet, side: Side, new: &Address) -> Option<()> {
    let old = &packet.side(side).address;
    if old == new {
        return Some(());
    }
    let change = checksum_change(&old.0, &new.0);
    let has_pseudo_header = packet.piece != Piece::Later && packet.protocol() != Protocol::ICMP;
    if has_pseudo_header {
        let Checksum { offset, flags } = Checksum::of(packet);
        skb.mend_transport_checksum(offset, change, flags | BPF_F_PSEUDO_HDR)?;
    }
    // A NIC may have summed the whole packet (CHECKSUM_COMPLETE). The call above took the change
    // out of that sum, as is right where an IPv4 header checksum absorbs it. IPv6 has none.
    store_address(skb, packet, side, new, BPF_F_RECOMPUTE_CSUM)?;
    packet.mend_header(skb, change)
}

/// Writes an address and no checksum. `v6_flags` go to the helper for IPv6 only.
#[inline(always)]
pub fn store_address(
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
pub fn set_port(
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
    skb.mend_transport_checksum(checksum.offset, change, checksum.flags)?;
    skb.store(
        packet.transport + 2 * u32::from(side == Side::Destination),
        &new,
        0,
    )
}

impl Packet {
    #[inline(always)]
    pub fn side(&self, side: Side) -> &Endpoint {
        match side {
            Side::Source => &self.source,
            Side::Destination => &self.destination,
        }
    }

    /// Adds `change` to the checksum of the IP header, if it has one.
    #[inline(always)]
    pub fn mend_header(&self, skb: Skb, change: u32) -> Option<()> {
        if !self.is_v4 {
            return Some(());
        }
        skb.mend_ip_checksum(self.network + offset_of!(Ipv4Hdr, check) as u32, change)
    }
}

//! Reads headers. This is the only place, with `rewrite`, that tells IPv4 from IPv6.

use consul_redirect_ebpf::{
    Address, Endpoint, Port, Protocol,
    sys::{plain::Aligned, skb::Skb, stack},
    tcp::{Segment, TcpFlags},
};
use network_types::{
    eth::EtherType,
    ip::{IpProto, Ipv4Hdr, Ipv6Hdr},
    tcp::TcpHdr,
    udp::UdpHdr,
};

/// A packet with more IPv6 extension headers is left alone.
const MAX_EXTENSION_HEADERS: usize = 3;

/// Which part of a datagram a packet carries.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum Fragment {
    Whole,
    First,
    /// A fragment with no transport header.
    Later,
}

impl Fragment {
    #[inline(always)]
    fn of(offset: u16, more: bool) -> Self {
        match (offset, more) {
            (0, false) => Self::Whole,
            (0, true) => Self::First,
            _ => Self::Later,
        }
    }
}

/// The headers as they were read. Numbers are in host byte order.
pub(crate) struct Packet {
    pub(crate) source: Endpoint,
    pub(crate) destination: Endpoint,
    /// The offsets of the IP header, of the transport header, and of the end by the IP header.
    pub(crate) network: u32,
    pub(crate) transport: u32,
    pub(crate) end: u32,
    pub(crate) fragment_id: u32,
    pub(crate) tcp: Segment,
    pub(crate) fragment: Fragment,
    pub(crate) is_v4: bool,
}

impl Packet {
    #[inline(always)]
    pub(crate) fn blank() -> Self {
        let zero = stack::opaque_zero();
        let nowhere = Endpoint::new(Address([zero; 4]), Port::new(0), Protocol(0));
        Self {
            source: nowhere,
            destination: nowhere,
            network: zero,
            transport: zero,
            end: zero,
            fragment_id: zero,
            tcp: Segment {
                sequence: zero,
                acknowledged: zero,
                flags: TcpFlags(0),
            },
            fragment: Fragment::Whole,
            is_v4: false,
        }
    }

    #[inline(always)]
    pub(crate) fn protocol(&self) -> Protocol {
        self.destination.protocol
    }

    #[inline(always)]
    pub(crate) fn is_tcp(&self) -> bool {
        self.protocol() == Protocol::TCP
    }

    /// Whether this may begin a flow: a SYN, or any datagram.
    #[inline(always)]
    pub(crate) fn is_opening(&self) -> bool {
        !self.is_tcp() || self.tcp.flags.are(TcpFlags::SYN)
    }

    /// Whether the packet is as long as its IP header says.
    #[inline(always)]
    pub(crate) fn fits(&self, skb: Skb) -> bool {
        self.transport <= self.end && self.end <= skb.length()
    }

    /// Reads the IP header at `offset`.
    #[inline(never)]
    pub(crate) fn read_network(&mut self, skb: Skb, offset: u32) -> Option<()> {
        const IPV4: u16 = EtherType::Ipv4 as u16;
        const IPV6: u16 = EtherType::Ipv6 as u16;

        self.network = offset;
        match skb.ether_type() {
            IPV4 => self.read_v4(skb),
            IPV6 => self.read_v6(skb),
            _ => None,
        }
    }

    #[inline(always)]
    fn read_v4(&mut self, skb: Skb) -> Option<()> {
        const MORE_FRAGMENTS: u8 = 1;

        let Aligned(header) = skb.load::<Aligned<Ipv4Hdr>>(self.network)?;
        if header.version() != 4 || usize::from(header.ihl()) < Ipv4Hdr::LEN {
            return None;
        }
        self.is_v4 = true;
        self.source.address = Address::from_v4_word(u32::from_ne_bytes(header.src_addr));
        self.destination.address = Address::from_v4_word(u32::from_ne_bytes(header.dst_addr));
        self.transport = self.network + u32::from(header.ihl());
        self.set_end(skb, self.network, header.tot_len());
        self.fragment_id = header.id().into();
        self.fragment = Fragment::of(
            header.frag_offset(),
            header.frag_flags() & MORE_FRAGMENTS != 0,
        );
        self.set_protocol(header.proto);
        Some(())
    }

    #[inline(always)]
    fn read_v6(&mut self, skb: Skb) -> Option<()> {
        const HOP_BY_HOP: u8 = IpProto::HopOpt as u8;
        const DESTINATION: u8 = IpProto::Ipv6Opts as u8;
        const FRAGMENT: u8 = IpProto::Ipv6Frag as u8;

        let Aligned(header) = skb.load::<Aligned<Ipv6Hdr>>(self.network)?;
        self.source.address = Address::from_octets(header.src_addr);
        self.destination.address = Address::from_octets(header.dst_addr);
        // A mapped address on the wire must not pass for an IPv4 frontend or caller.
        if header.version() != 6 || self.source.address.is_v4() || self.destination.address.is_v4()
        {
            return None;
        }
        self.transport = self.network + Ipv6Hdr::LEN as u32;
        self.set_end(skb, self.transport, header.payload_len());

        let mut next = header.next_hdr;
        for _ in 0..MAX_EXTENSION_HEADERS {
            if !matches!(next, HOP_BY_HOP | DESTINATION | FRAGMENT)
                || self.fragment == Fragment::Later
            {
                break;
            }
            let [following, length, high, low, id @ ..] = skb.load::<[u8; 8]>(self.transport)?;
            if next == FRAGMENT {
                self.fragment_id = u32::from_ne_bytes(id);
                self.fragment = Fragment::of(u16::from_be_bytes([high, low]) >> 3, low & 1 != 0);
                self.transport += 8;
            } else {
                self.transport += 8 * (u32::from(length) + 1);
            }
            next = following;
        }
        self.set_protocol(next);
        Some(())
    }

    /// An aggregate of more than 64 KiB (BIG TCP) has a length of 0.
    #[inline(always)]
    fn set_end(&mut self, skb: Skb, start: u32, length: u16) {
        let is_big = length == 0 && skb.is_aggregate();
        self.end = if is_big {
            skb.length()
        } else {
            start + u32::from(length)
        };
    }

    #[inline(always)]
    fn set_protocol(&mut self, number: u8) {
        self.source.protocol = Protocol(number);
        self.destination.protocol = Protocol(number);
    }

    #[inline(always)]
    pub(crate) fn read_ports(&mut self, skb: Skb) -> Option<()> {
        let [source, destination] = skb.load::<[u16; 2]>(self.transport)?;
        self.source.port = Port::from_wire(source);
        self.destination.port = Port::from_wire(destination);
        Some(())
    }

    /// Reads the rest of the TCP or UDP header, which must be whole and sound.
    #[inline(always)]
    pub(crate) fn read_transport(&mut self, skb: Skb) -> Option<()> {
        let room = self.end - self.transport;
        let (least, claimed) = if self.is_tcp() {
            let Aligned(header) = skb.load::<Aligned<TcpHdr>>(self.transport)?;
            self.tcp.sequence = u32::from_be_bytes(header.seq);
            self.tcp.acknowledged = u32::from_be_bytes(header.ack_seq);
            self.tcp.flags = TcpFlags(
                (header.fin() as u8 * TcpFlags::FIN)
                    | (header.syn() as u8 * TcpFlags::SYN)
                    | (header.rst() as u8 * TcpFlags::RST)
                    | (header.ack() as u8 * TcpFlags::ACK),
            );
            (TcpHdr::LEN as u32, 4 * u32::from(header.doff()))
        } else if self.fragment == Fragment::First || skb.is_aggregate() {
            (UdpHdr::LEN as u32, UdpHdr::LEN as u32)
        } else {
            let header = skb.load::<UdpHdr>(self.transport)?;
            (UdpHdr::LEN as u32, u16::from_be_bytes(header.len).into())
        };
        (least <= claimed && claimed <= room).then_some(())
    }
}

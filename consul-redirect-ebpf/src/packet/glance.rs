//! Lets ordinary packets go after a look at their ports, with no helper call and no hash lookup.
//!
//! Every packet on the node comes here, once for each hook. In any doubt, `parse` decides.

use core::mem::offset_of;

use consul_redirect_ebpf::{Address, Flow, Port, Protocol};
use network_types::{
    eth::{EthHdr, EtherType},
    ip::{Ipv4Hdr, Ipv6Hdr},
};

use crate::{Direction, maps, skb::Skb};

const NETWORK: usize = EthHdr::LEN;
const V4_PORTS: usize = NETWORK + Ipv4Hdr::LEN;
const V6_PORTS: usize = NETWORK + Ipv6Hdr::LEN;

/// An Ethernet frame with whole TCP or UDP, and no IP option or extension header.
struct Ordinary {
    protocol: Protocol,
    ports: [Port; 2],
    /// Whether the destination ends like the address that an agent's own calls come from.
    may_be_for_hairpin: bool,
}

/// Whether `translate` is sure to have nothing to do with the packet.
#[inline(always)]
pub fn is_unrelated(skb: Skb, direction: Direction) -> bool {
    if direction == Direction::Out && skb.is_marked_translated() {
        return true;
    }
    let (Some(packet), Some(ours)) = (read(skb), maps::ports()) else {
        return false;
    };
    let [source, destination] = packet.ports;
    let (from_ours, to_ours) = (ours.contains(source), ours.contains(destination));
    match (packet.protocol, direction) {
        (Protocol::TCP, Direction::In) => !(to_ours || (from_ours && packet.may_be_for_hairpin)),
        (Protocol::TCP, Direction::Out) => !from_ours,
        (Protocol::UDP, _) => !(from_ours || to_ours),
        _ => false,
    }
}

/// The interface may have no link header, and its packet may resemble an Ethernet frame by chance.
/// Such a packet has its own length near the start, so one that does is not taken for a frame.
#[inline(always)]
fn read(skb: Skb) -> Option<Ordinary> {
    const IPV4: u16 = EtherType::Ipv4 as u16;
    const IPV6: u16 = EtherType::Ipv6 as u16;
    const VERSION_4_WITH_NO_OPTIONS: u8 = 0x45;
    const FRAGMENT_BITS: u16 = 0x3fff;
    const ETHER_TYPE: usize = offset_of!(EthHdr, ether_type);

    let length = |field: u16| u32::from(u16::from_be(field));
    match skb.ether_type() {
        IPV4 => {
            let head = skb.head::<{ V4_PORTS + 4 }>()?;
            let hairpin = Flow::hairpin(&Address::from_v4_word(0));
            let fragment = u16::from_be(head.get(NETWORK + offset_of!(Ipv4Hdr, frags)));
            let is_ordinary = head.get::<u16>(ETHER_TYPE) == IPV4
                && length(head.get(offset_of!(Ipv4Hdr, tot_len))) != skb.len()
                && head.get::<u8>(NETWORK) == VERSION_4_WITH_NO_OPTIONS
                && fragment & FRAGMENT_BITS == 0;
            is_ordinary.then(|| Ordinary {
                protocol: Protocol(head.get(NETWORK + offset_of!(Ipv4Hdr, proto))),
                ports: [head.get(V4_PORTS), head.get(V4_PORTS + 2)],
                may_be_for_hairpin: head.get::<u32>(V4_PORTS - 4) == hairpin.0[3],
            })
        }
        IPV6 => {
            let head = skb.head::<{ V6_PORTS + 4 }>()?;
            let hairpin = Flow::hairpin(&Address::default());
            let payload = length(head.get(offset_of!(Ipv6Hdr, payload_len)));
            let is_ordinary =
                head.get::<u16>(ETHER_TYPE) == IPV6 && Ipv6Hdr::LEN as u32 + payload != skb.len();
            is_ordinary.then(|| Ordinary {
                protocol: Protocol(head.get(NETWORK + offset_of!(Ipv6Hdr, next_hdr))),
                ports: [head.get(V6_PORTS), head.get(V6_PORTS + 2)],
                may_be_for_hairpin: head.get::<u32>(V6_PORTS - 4) == hairpin.0[3],
            })
        }
        _ => None,
    }
}

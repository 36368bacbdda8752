//! Gives the later fragments of a datagram, which have no ports, the rewrite of its first.

use aya_ebpf::{btf_maps::LruHashMap, macros::btf_map};
use consul_redirect_ebpf::{
    Address, Protocol,
    kernel::{SECOND, now},
};

use crate::{Direction, Verdict, parse::Packet, rewrite::Rewrite, skb::Skb};

/// The fragments of one datagram are sent back to back.
const LIFETIME: u64 = 2 * SECOND;

#[btf_map(name = "fragments")]
static FRAGMENTS: LruHashMap<Datagram, Rewrite, 4096> = LruHashMap::new();

#[repr(C)]
struct Datagram {
    source: Address,
    destination: Address,
    id: u32,
    ifindex: u32,
    protocol: Protocol,
    direction: Direction,
    zero: [u8; 2],
}

impl Datagram {
    #[inline(always)]
    fn of(skb: Skb, packet: &Packet, direction: Direction) -> Self {
        Self {
            source: packet.source.address,
            destination: packet.destination.address,
            id: packet.fragment_id,
            ifindex: skb.ifindex(),
            protocol: packet.protocol(),
            direction,
            zero: [0; 2],
        }
    }
}

#[inline(never)]
pub fn remember(skb: Skb, first: &Packet, direction: Direction, rewrite: &mut Rewrite) {
    rewrite.time = now();
    // On failure the datagram is lost, as any may be.
    let _ = FRAGMENTS.insert(Datagram::of(skb, first, direction), &*rewrite, 0);
}

#[inline(never)]
pub fn forget(skb: Skb, first: &Packet, direction: Direction) {
    let _ = FRAGMENTS.remove(Datagram::of(skb, first, direction));
}

#[inline(always)]
pub fn follow(skb: Skb, later: &Packet, direction: Direction) -> Option<Verdict> {
    // SAFETY: the entry was just used, so it is the last that the map would evict and reuse.
    let rewrite = unsafe { FRAGMENTS.get(Datagram::of(skb, later, direction)) }?;
    (now() < rewrite.time + LIFETIME).then(|| rewrite.apply(skb, later))
}

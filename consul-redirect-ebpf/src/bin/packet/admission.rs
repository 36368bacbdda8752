//! Which packets from outside the node are calls that a frontend accepts.
//!
//! A call must come from an `allowFrom` range, and pass a reverse-path check. A datagram must also
//! not be a reply. When a pod sends from port 8301 and is masqueraded, its datagram can leave as
//! `node:8301`, which is a frontend. The answer looks like a call, but belongs to netfilter's
//! conntrack, which takes it back to that pod. So each such peer is noted on the way out.

use aya_ebpf::btf_maps::lpm_trie::Key;
use consul_redirect_ebpf::{
    AllowedKey, FrontendValue, MasqueradedPeer, Outcome, Role, Tuple, frontends,
    sys::{
        map::{InPlace as _, Replaced as _},
        skb::Skb,
        time::{SECOND, now},
    },
};

use crate::{
    maps::{ALLOWED, INTERFACES, MASQUERADED_PEERS},
    parse::Packet,
};

/// No longer than netfilter keeps an unanswered UDP flow, since it is netfilter that we defer to.
const PEER_LIFETIME: u64 = 30 * SECOND;

/// Notes the destination of a datagram that leaves the node untranslated, if it is from a frontend.
#[inline(never)]
pub(crate) fn note_masqueraded_peer(packet: &Packet) {
    if let Some(value) = frontends::find(&packet.source) {
        let tuple = Tuple {
            caller: packet.destination,
            peer: packet.source,
        };
        let peer = MasqueradedPeer {
            backend: value.backend.endpoint,
            zero: 0,
            time: now(),
        };
        let _ = MASQUERADED_PEERS.insert(tuple, peer, 0);
    }
}

/// Whether to treat a packet from outside as a call. If not, it goes on untouched.
#[inline(always)]
pub(crate) fn admits(skb: Skb, packet: &Packet, value: &FrontendValue) -> bool {
    if !packet.is_tcp() && is_from_masqueraded_peer(packet, value) {
        return false;
    }
    let refusal = if !is_allowed(packet) {
        Outcome::Denied
    } else if !passes_reverse_path(skb, packet) {
        Outcome::Spoofed
    } else {
        return true;
    };
    frontends::count(&packet.destination, refusal);
    false
}

#[inline(never)]
fn is_from_masqueraded_peer(packet: &Packet, value: &FrontendValue) -> bool {
    let tuple = Tuple {
        caller: packet.source,
        peer: packet.destination,
    };
    MASQUERADED_PEERS.entry(&tuple).is_some_and(|peer| {
        peer.backend() == value.backend.endpoint && now() < peer.time().get() + PEER_LIFETIME
    })
}

#[inline(never)]
fn is_allowed(packet: &Packet) -> bool {
    let key = AllowedKey {
        frontend: packet.destination,
        caller: packet.source.address,
    };
    ALLOWED.get(&Key::new(AllowedKey::BITS, key)).is_some()
}

/// Whether a reply to the packet's source would leave the node. It would not for the node's own
/// addresses, for its pods, or for the unused part of its pod range.
#[inline(never)]
fn passes_reverse_path(skb: Skb, packet: &Packet) -> bool {
    skb.route_to(&packet.source.address, packet.is_v4)
        .is_some_and(|ifindex| {
            (INTERFACES.value(&ifindex)).is_none_or(|found| found.role == Role::OUTSIDE)
        })
}

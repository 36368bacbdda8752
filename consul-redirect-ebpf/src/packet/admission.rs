//! Which packets from outside the node are calls that a frontend accepts.

use core::mem::MaybeUninit;

use aya_ebpf::{
    bindings::{
        BPF_FIB_LKUP_RET_BLACKHOLE, BPF_FIB_LKUP_RET_NOT_FWDED, BPF_FIB_LKUP_RET_PROHIBIT,
        BPF_FIB_LKUP_RET_UNREACHABLE, bpf_fib_lookup as FibLookup,
    },
    btf_maps::{LpmTrie, LruHashMap, lpm_trie::Key},
    helpers::bpf_fib_lookup,
    macros::btf_map,
};
use consul_redirect_ebpf::{
    AllowedKey, Endpoint, FlowKey, Outcome, Role, Target,
    kernel::{self, SECOND, now},
};

use crate::{maps, parse::Packet, skb::Skb, stack};

/// No longer than conntrack keeps an unanswered UDP flow, since it is conntrack that we defer to.
const BYSTANDER_LIFETIME: u64 = 30 * SECOND;

#[btf_map(name = "allowed")]
static ALLOWED: LpmTrie<AllowedKey, u8, 262_144> = LpmTrie::new();

/// Peers that were just sent a datagram from a frontend's address by something other than us,
/// such as a pod that was masqueraded onto that port. What they send back is not a call.
#[btf_map(name = "bystanders")]
static BYSTANDERS: LruHashMap<FlowKey, Bystander, 8192> = LruHashMap::new();

#[repr(C)]
struct Bystander {
    /// The sender may have been the agent itself. Its successor must not be cut off.
    backend: Endpoint,
    zero: u32,
    time: u64,
}

/// Notes a datagram that leaves the node untranslated.
#[inline(never)]
pub fn note_bystander(packet: &Packet) {
    if let Some(target) = kernel::target(&packet.source) {
        let key = FlowKey {
            caller: packet.destination,
            peer: packet.source,
        };
        let entry = Bystander {
            backend: target.backend.endpoint,
            zero: 0,
            time: now(),
        };
        let _ = BYSTANDERS.insert(key, entry, 0);
    }
}

/// Whether to treat a packet from outside as a call. If not, it goes on untouched.
#[inline(always)]
pub fn admits(skb: Skb, packet: &Packet, target: &Target) -> bool {
    if !packet.is_tcp() && is_bystander(packet, target) {
        return false;
    }
    let refusal = if !is_allowed(packet) {
        Outcome::Denied
    } else if !comes_from_elsewhere(skb, packet) {
        Outcome::Spoofed
    } else {
        return true;
    };
    kernel::count(&packet.destination, refusal);
    false
}

#[inline(never)]
fn is_bystander(packet: &Packet, target: &Target) -> bool {
    // SAFETY: the entry was just used, so it is the last that the map would evict and reuse.
    unsafe {
        BYSTANDERS.get(FlowKey {
            caller: packet.source,
            peer: packet.destination,
        })
    }
    .is_some_and(|entry| {
        entry.backend == target.backend.endpoint && now() < entry.time + BYSTANDER_LIFETIME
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

/// Whether a reply to the packet's source would leave the node.
#[inline(never)]
fn comes_from_elsewhere(skb: Skb, packet: &Packet) -> bool {
    const AF_INET: u8 = 2;
    const AF_INET6: u8 = 10;

    let mut slot = MaybeUninit::<FibLookup>::uninit();
    // SAFETY: the struct is made of integers.
    let route = unsafe { stack::zeroed(&mut slot) };
    route.ifindex = skb.ifindex();
    let caller = &packet.source.address;
    if packet.is_v4 {
        route.family = AF_INET;
        route.__bindgen_anon_4.ipv4_dst = caller.v4_word();
    } else {
        route.family = AF_INET6;
        route.__bindgen_anon_4.ipv6_dst = caller.0;
    }
    let size = size_of::<FibLookup>() as i32;
    // SAFETY: `route` has `size` bytes.
    match unsafe { bpf_fib_lookup(skb.context().cast(), route, size, 0) } as u32 {
        // The node's own addresses, and the unused part of its pod range.
        BPF_FIB_LKUP_RET_NOT_FWDED
        | BPF_FIB_LKUP_RET_BLACKHOLE
        | BPF_FIB_LKUP_RET_UNREACHABLE
        | BPF_FIB_LKUP_RET_PROHIBIT => false,
        _ => maps::interface(route.ifindex).is_none_or(|found| found.role == Role::OUTSIDE),
    }
}

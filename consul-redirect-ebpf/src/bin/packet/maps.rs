//! The maps of the packet path. Those that the socket path uses too are in `frontends`.
//!
//! A map's name is the name of its pin, so it cannot change.

use aya_ebpf::{
    btf_maps::{Array, HashMap, LpmTrie, LruHashMap, ProgramArray, lpm_trie::Key},
    macros::btf_map,
};
use consul_redirect_ebpf::{
    Address, AllowedKey, ConntrackEntry, FragmentKey, Interface, MAX_ALLOWED, MasqueradedPeer,
    PodAddressKey, PortSet, Rewrite, Tuple,
    sys::map::{ON_DEMAND, Replaced as _},
};

/// The hooked interfaces, by ifindex. The loader writes it.
#[btf_map(name = "roles")]
static ROLES: LpmTrie<u32, Interface, 4097> = LpmTrie::new();

/// What the loader says of an interface. `None` if it has given it no role.
#[inline(never)]
pub(crate) fn interface(ifindex: u32) -> Option<&'static Interface> {
    ROLES.value(&ifindex)
}

/// The ports that are, or were, a frontend's or a backend's. The loader writes it.
#[btf_map(name = "ports")]
pub(crate) static PORTS: Array<PortSet, 1> = Array::new();

/// Each frontend's `allowFrom` ranges. The loader writes it.
#[btf_map(name = "allowed")]
pub(crate) static ALLOWED: LpmTrie<AllowedKey, u8, MAX_ALLOWED> = LpmTrie::new();

/// The pods' addresses and subnets. The loader writes it.
#[btf_map(name = "pod_addresses")]
static POD_ADDRESSES: LpmTrie<PodAddressKey, u8, 32_768> = LpmTrie::new();

/// Whether that map has a prefix for `address` under `veth`.
#[inline(never)]
pub(crate) fn is_pod_address(veth: u32, address: &Address) -> bool {
    let key = PodAddressKey {
        veth,
        address: *address,
    };
    POD_ADDRESSES
        .get(&Key::new(PodAddressKey::BITS, key))
        .is_some()
}

/// Hosts whose datagrams to a frontend are replies to a masqueraded pod.
#[btf_map(name = "bystanders")]
pub(crate) static MASQUERADED_PEERS: LruHashMap<Tuple, MasqueradedPeer, 8192> = LruHashMap::new();

/// UDP, and TCP that is opening or closed. Losing one of these costs a retransmission at most.
#[btf_map(name = "flows")]
pub(crate) static FLOWS: LruHashMap<Tuple, ConntrackEntry, 32_768> = LruHashMap::new();

/// Established TCP. Nothing is evicted; the loader removes connections whose ends have vanished.
#[btf_map(name = "connections")]
pub(crate) static CONNECTIONS: HashMap<Tuple, ConntrackEntry, 131_072, ON_DEMAND> = HashMap::new();

/// What was done to the first fragment of each datagram.
#[btf_map(name = "fragments")]
pub(crate) static FRAGMENTS: LruHashMap<FragmentKey, Rewrite, 4096> = LruHashMap::new();

/// `pod_ingress` and `pod_egress`, for the programs inside pods to jump to. One update replaces a
/// program in every pod, and the kernel empties the array when its pin goes.
#[btf_map(name = "pod_programs")]
static POD_PROGRAMS: ProgramArray<2> = ProgramArray::new();

//! What the loader tells the packet path about the node.

use aya_ebpf::{
    btf_maps::{Array, HashMap},
    macros::btf_map,
};
use consul_redirect_ebpf::{Interface, PortSet, kernel::ON_DEMAND};

#[btf_map(name = "interfaces")]
static INTERFACES: HashMap<u32, Interface, 4096, ON_DEMAND> = HashMap::new();

#[btf_map(name = "ports")]
static PORTS: Array<PortSet, 1> = Array::new();

#[inline(always)]
pub fn interface(ifindex: u32) -> Option<&'static Interface> {
    // SAFETY: values are replaced and never written in place; see `ON_DEMAND`.
    unsafe { INTERFACES.get(ifindex) }
}

/// The ports that are, or were, a frontend's or a backend's.
#[inline(always)]
pub fn ports() -> Option<&'static PortSet> {
    PORTS.get(0)
}

//! The map types that the eBPF programs and the loader share.
//!
//! These Rust items are internal to consul-redirect and may change in any release. Their memory
//! layout may not: it is pinned in the kernel, so a change to it needs a new pin layout version.

#![no_std]
#![cfg_attr(feature = "programs", feature(asm_experimental_arch))]

#[cfg(feature = "programs")]
pub mod context;
mod endpoint;
mod flow;
#[cfg(feature = "programs")]
pub mod kernel;
mod target;

pub use endpoint::{Address, Endpoint, Mac, Port, Protocol};
pub use flow::{AllowedKey, Flow, FlowKey, Interface, LOOPBACK_INDEX, Phase, PortSet, Role};
pub use target::{Backend, Counters, Dial, Flags, Heartbeat, MAX_FRONTENDS, Outcome, Target};

/// The size of a value in the map `report`. With the kernel's overhead, it fills 2 KiB.
pub const REPORT_PIECE: usize = 1920;

/// Pins the size of each type. Each size is the sum of the fields, so no type has padding.
macro_rules! plain_data {
    ($($name:ty = $size:literal,)*) => {$(
        const _: () = assert!(size_of::<$name>() == $size);

        #[cfg(feature = "loader")]
        // SAFETY: the type is `repr(C)`, has no padding, and is made of integers only.
        unsafe impl aya::Pod for $name {}
    )*};
}

plain_data! {
    Endpoint = 20,
    Target = 56,
    Counters = 64,
    Heartbeat = 24,
    Dial = 40,
    Interface = 8,
    AllowedKey = 36,
    FlowKey = 40,
    Flow = 80,
    PortSet = 8192,
}

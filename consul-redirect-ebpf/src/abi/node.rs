//! What the loader tells the packet path about the node.

use super::{Port, layout};

/// `lo` has this index in every network namespace.
pub const LOOPBACK_INDEX: u32 = 1;

/// Who sends the packets that arrive on an interface.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Role(u8);

layout!(Role = 1 { 0: 0 });

impl Role {
    pub const OUTSIDE: Self = Self(0);
    pub const POD: Self = Self(1);
    pub const NODE: Self = Self(2);
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Interface {
    /// The bridge that this is a port of, or 0.
    pub bridge: u32,
    pub role: Role,
    /// Bytes before the IP header: 14 for Ethernet, 0 for a tunnel that has no link header.
    pub link_header: u8,
    pub zero: [u8; 2],
}

layout!(Interface = 8 { bridge: 0, role: 4, link_header: 5, zero: 6 });

/// Every port that a frontend or a backend has had. The prefilter passes all other traffic.
#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct PortSet([u8; 8192]);

layout!(PortSet = 8192 { 0: 0 });

impl PortSet {
    /// The index of a port's byte, and the mask of its bit.
    #[inline(always)]
    pub(crate) const fn position(port: Port) -> (usize, u8) {
        ((port.wire() >> 3) as usize, 1 << (port.wire() & 7))
    }

    pub const fn contains(&self, port: Port) -> bool {
        let (index, mask) = Self::position(port);
        self.0[index] & mask != 0
    }

    pub const fn insert(&mut self, port: Port) {
        let (index, mask) = Self::position(port);
        self.0[index] |= mask;
    }
}

//! The state of the packet path.

use crate::{Address, Backend, Endpoint, Port};

/// `lo` has this index in every network namespace.
pub const LOOPBACK_INDEX: u32 = 1;

/// Who sends the packets that arrive on an interface.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Role(u8);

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

/// The data of a key in the trie of allowed ranges: a whole frontend, then a prefix of callers.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct AllowedKey {
    pub frontend: Endpoint,
    pub caller: Address,
}

impl AllowedKey {
    pub const BITS: u32 = 8 * size_of::<Self>() as u32;
}

/// Every port that a frontend or a backend has had. Other traffic is let go after two bit tests.
#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct PortSet([u8; 8192]);

impl PortSet {
    pub const fn contains(&self, port: Port) -> bool {
        self.0[(port.wire() >> 3) as usize] & (1 << (port.wire() & 7)) != 0
    }

    pub const fn insert(&mut self, port: Port) {
        self.0[(port.wire() >> 3) as usize] |= 1 << (port.wire() & 7);
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FlowKey {
    pub caller: Endpoint,
    /// The backend in the entry that replies find. TCP has a second entry under the frontend, which
    /// keeps a connection on the backend that it began with.
    pub peer: Endpoint,
}

/// How far a TCP flow has come. UDP stays at `OPENING`.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Phase(u8);

impl Phase {
    pub const OPENING: Self = Self(0);
    pub const ANSWERED: Self = Self(1);
    pub const ESTABLISHED: Self = Self(2);
    /// Established, and then the caller sent another SYN to the same frontend.
    pub const REOPENING: Self = Self(3);
    pub const CLOSED: Self = Self(4);
    /// Opening, from the port of a closed connection that the agent may still remember.
    pub const REUSING: Self = Self(5);

    pub fn is_established(self) -> bool {
        self == Self::ESTABLISHED || self == Self::REOPENING
    }
}

/// A translated call. The fields from `last_seen` on are kept up in the backend's entry only.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Flow {
    pub backend: Backend,
    pub frontend: Endpoint,
    /// The interface that the caller's packets arrive on.
    pub arrival: u32,
    /// `CLOCK_MONOTONIC`, in nanoseconds.
    pub last_seen: u64,
    /// The sequence number of the agent's SYN, in host byte order.
    pub agent_syn: u32,
    pub role: Role,
    pub phase: Phase,
    pub caller_fin: u8,
    pub agent_fin: u8,
}

impl Flow {
    /// The caller as the agent sees it. An agent that calls itself must see another address, or it
    /// would answer over its own loopback, where nothing undoes the translation.
    pub fn seen_as(caller: &Endpoint, backend: &Endpoint, role: Role) -> Endpoint {
        let mut seen = *caller;
        if Self::is_hairpin(caller, backend, role) {
            seen.address = Self::hairpin(&caller.address);
        }
        seen
    }

    #[inline(always)]
    pub fn is_hairpin(caller: &Endpoint, backend: &Endpoint, role: Role) -> bool {
        role == Role::POD && caller.address == backend.address
    }

    /// The reserved address, in the family of `like`, that an agent's calls to itself come from.
    pub const fn hairpin(like: &Address) -> Address {
        if like.is_v4() {
            Address::from_v4(core::net::Ipv4Addr::new(169, 254, 85, 1))
        } else {
            Address::from_v6(core::net::Ipv6Addr::new(0x100, 0, 0, 0, 0, 0, 0, 0x8501))
        }
    }
}

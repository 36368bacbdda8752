//! Where a frontend leads, and what became of the calls to it.

use crate::{Endpoint, Mac};

pub const MAX_FRONTENDS: usize = 8192;

/// The value of a frontend. It holds all that a call needs, so one map update switches it whole.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Target {
    pub backend: Backend,
    pub flags: Flags,
    /// The cookie of the node's network namespace, or 0 for the initial namespace.
    pub node_netns: u64,
}

/// An agent's port, and how the packet path gets there.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Backend {
    /// Port 0 means that there is no agent.
    pub endpoint: Endpoint,
    /// The interface that the node routes the agent's address to: its veth or its bridge.
    pub route: u32,
    /// The node's end of the agent's veth, or 0.
    pub veth: u32,
    pub mtu: u32,
    /// Known only on a bridge.
    pub mac: Mac,
    pub zero: [u8; 2],
}

impl Backend {
    pub const fn exists(&self) -> bool {
        self.endpoint.port.wire() != 0
    }
}

#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Flags(u64);

impl Flags {
    /// Count calls, and change none.
    pub const OBSERVE: Self = Self(1);
    /// The packet path serves this frontend.
    pub const PACKETS: Self = Self(2);
    /// The socket path serves the node's own network namespace only.
    pub const NODE_SOCKETS_ONLY: Self = Self(4);

    pub const fn contains(self, flag: Self) -> bool {
        self.0 & flag.0 != 0
    }

    #[must_use]
    pub const fn with(self, flag: Self, set: bool) -> Self {
        if set { Self(self.0 | flag.0) } else { self }
    }
}

/// What became of a call: a TCP connection attempt or a UDP datagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Redirected,
    /// There is no agent.
    Refused,
    WouldRedirect,
    WouldRefuse,
    /// The caller is outside the node and in no allowed range.
    Denied,
    /// The packet came from outside with the address of a local pod.
    Spoofed,
    /// The caller's port is in use by an established connection to the same backend.
    Collision,
    /// The kernel had no room for the call's state, or the agent's MAC is unknown.
    Failed,
}

impl Outcome {
    pub const ALL: [Self; 8] = [
        Self::Redirected,
        Self::Refused,
        Self::WouldRedirect,
        Self::WouldRefuse,
        Self::Denied,
        Self::Spoofed,
        Self::Collision,
        Self::Failed,
    ];

    /// The outcome of an admitted call to `target`.
    pub const fn of(target: &Target) -> Self {
        match (
            target.flags.contains(Flags::OBSERVE),
            target.backend.exists(),
        ) {
            (false, true) => Self::Redirected,
            (false, false) => Self::Refused,
            (true, true) => Self::WouldRedirect,
            (true, false) => Self::WouldRefuse,
        }
    }

    /// The name in `status` and in metrics.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Redirected => "redirected",
            Self::Refused => "refused",
            Self::WouldRedirect => "would_redirect",
            Self::WouldRefuse => "would_refuse",
            Self::Denied => "denied",
            Self::Spoofed => "spoofed",
            Self::Collision => "collision",
            Self::Failed => "failed",
        }
    }
}

/// One CPU's calls to one frontend, indexed by [`Outcome`].
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters(pub [u64; Outcome::ALL.len()]);

//! Loads the socket path and keeps it attached to the node's cgroup.

use std::os::fd::AsFd as _;

use anyhow::Result;
use tracing::info;

use super::{
    Repairs,
    cgroup::Cgroup,
    link::Link,
    object::{Object, Program, SOCKET},
    pins::Pins,
    sys::{self, Anchor, AttachType},
};

/// In the order of attachment, so that no socket is redirected before its peer can be restored.
pub const HOOKS: [(&str, AttachType); 4] = [
    ("getpeername4", AttachType::BPF_CGROUP_INET4_GETPEERNAME),
    ("getpeername6", AttachType::BPF_CGROUP_INET6_GETPEERNAME),
    ("connect4", AttachType::BPF_CGROUP_INET4_CONNECT),
    ("connect6", AttachType::BPF_CGROUP_INET6_CONNECT),
];

pub struct SocketPath {
    pub object: Object,
    programs: [Program; HOOKS.len()],
    links: [Link; HOOKS.len()],
}

impl SocketPath {
    pub fn load(pins: &Pins) -> Result<Self> {
        let names = HOOKS.map(|(name, _)| name);
        // Loading is the probe: the helper depends on the kernel's version, options and BTF.
        let (object, programs) = Object::load(&SOCKET, pins, names, &["HAS_MPTCP_HELPER"]).or_else(|_| {
            Object::load(&SOCKET, pins, names, &[])
                .inspect(|_| info!("this kernel has no MPTCP helper, so getpeername on an MPTCP socket shows the backend"))
        })?;
        let links =
            HOOKS.map(|(name, attach_type)| Link::new(pins.links().join(name), attach_type));
        Ok(Self {
            object,
            programs,
            links,
        })
    }

    pub fn attach(&mut self, cgroup: &Cgroup, repairs: &mut Repairs) -> Result<()> {
        for (link, program) in self.links.iter_mut().zip(&self.programs) {
            let create =
                |attach_type| sys::link_to_cgroup(program.as_fd(), cgroup.as_fd(), attach_type);
            link.ensure(Anchor::Cgroup { id: cgroup.id }, program, repairs, create)?;
        }
        Ok(())
    }
}

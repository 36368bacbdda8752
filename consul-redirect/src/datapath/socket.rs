//! Loads the socket path, and keeps it first among the programs that see a `connect`.

use std::{collections::BTreeSet, net::SocketAddr, os::fd::AsFd as _};

use anyhow::{Context as _, Result};
use aya::maps::{MapData, SkStorage};
use consul_redirect_ebpf::{Dial, Endpoint, Protocol};
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use tracing::info;

use super::{
    Repair, Repairs,
    hooks::cgroup::CgroupHooks,
    object::{Object, Program, SOCKET},
    pins::Pins,
    strays, sys,
};
use crate::node::Cgroup;

pub const PROGRAMS: [&str; 6] = [
    "getpeername4",
    "getpeername6",
    "connect4",
    "connect6",
    "root_connect4",
    "root_connect6",
];

/// The verified programs and their maps.
pub fn load(pins: &Pins) -> Result<(Object, [Program; PROGRAMS.len()])> {
    // Loading is the probe: the helper depends on the kernel's version, options and BTF.
    Object::load(&SOCKET, pins, PROGRAMS, &["HAS_MPTCP_HELPER"]).or_else(|_| {
        Object::load(&SOCKET, pins, PROGRAMS, &[]).inspect(|_| {
            info!("this kernel has no MPTCP helper, so getpeername on an MPTCP socket shows the backend")
        })
    })
}

pub struct SocketPath {
    pub object: Object,
    pub hooks: CgroupHooks,
    /// The program arrays through which the root's programs reach `connect4` and `connect6`.
    jumps: [(&'static str, Program); 2],
    dials: SkStorage<MapData, Dial>,
}

impl SocketPath {
    pub fn new(
        (object, programs): (Object, [Program; PROGRAMS.len()]),
        pins: &Pins,
        root: Cgroup,
        former_root: Option<Cgroup>,
    ) -> Result<Self> {
        let [name4, name6, connect4, connect6, root4, root6] = programs;
        let on_root = [name4.try_clone()?, name6.try_clone()?, root4, root6];
        let on_children = [name4, name6, connect4.try_clone()?, connect6.try_clone()?];
        Ok(Self {
            hooks: CgroupHooks::new(pins, root, former_root, on_root, on_children),
            jumps: [("jump4", connect4), ("jump6", connect6)],
            dials: object.map("dials")?,
            object,
        })
    }

    /// Attaches the programs, or puts back what has been detached.
    pub fn attach(&mut self, repairs: &mut Repairs) -> Result<()> {
        for (name, program) in &self.jumps {
            let array = self.object.map_fd(name)?;
            if sys::program_in_slot(array) != Some(program.id) {
                sys::put_in_slot(array, program.as_fd())
                    .with_context(|| format!("cannot write to map {name}"))?;
                if self.hooks.is_attached() {
                    repairs.note(Repair::Entry, format_args!("map {name} was altered"));
                }
            }
        }
        self.hooks.ensure(repairs)
    }

    /// Takes `frontends` from the programs of loaders that are gone. Needs `CAP_SYS_ADMIN`, and does
    /// nothing without it.
    pub fn displace_strays(&self, frontends: &BTreeSet<Endpoint>, installation: u32) -> Result<()> {
        let Some(strays) = strays::among(&self.hooks.others()?) else {
            return Ok(());
        };
        let own_maps = self.object.map_ids()?;
        for mut stray in strays {
            // With one of our maps, it is a program of this directory whose pin was removed.
            let is_spent = stray.uses_any(&own_maps)
                || ((stray.is_of(installation) || !stray.has_loader()) && stray.give_up(frontends));
            if is_spent {
                stray.detach(Some(self.hooks.root()));
            }
        }
        Ok(())
    }

    /// The first of `frontends` that another program rewrites before ours sees it, and to what.
    pub fn find_shadowed(&mut self, frontends: &BTreeSet<Endpoint>) -> Option<[SocketAddr; 2]> {
        if !self.hooks.is_preceded() {
            return None;
        }
        let mut tcp = frontends.iter().filter(|it| it.protocol == Protocol::TCP);
        tcp.find_map(|&frontend| {
            let seen = self.probe(frontend.into()).ok()?;
            (!seen.is_none() && seen != frontend).then(|| [frontend.into(), seen.into()])
        })
    }

    /// The address that our program sees when this process dials `frontend`. No packet is sent.
    fn probe(&mut self, frontend: SocketAddr) -> Result<Endpoint> {
        let family = match frontend {
            SocketAddr::V4(_) => AddressFamily::INET,
            SocketAddr::V6(_) => AddressFamily::INET6,
        };
        let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
        let socket = rustix::net::socket_with(family, SocketType::STREAM, flags, None)?;
        self.dials.insert(&socket, Dial::PROBE, 0)?;
        let _denied = rustix::net::connect(&socket, &frontend);
        Ok(self.dials.get(&socket, 0)?.destination)
    }
}

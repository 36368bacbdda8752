//! What this machine says: its interfaces, its pods' sandboxes, its cgroups, its listeners and
//! its connections.

mod cgroup;
pub(crate) mod conntrack;
mod containers;
pub(crate) mod devices;
mod inotify;
pub(crate) mod listeners;
mod local_routes;
mod namespaces;
pub(crate) mod netlink;
mod next_hop;
mod records;
mod sandboxes;
mod topology;

pub(crate) use cgroup::Cgroup;
pub(crate) use inotify::DirectoryWatch;
pub(crate) use namespaces::Namespaces;
pub(crate) use next_hop::{NextHop, NextHops, route};
pub(crate) use sandboxes::Sandboxes;
pub(crate) use topology::Topology;

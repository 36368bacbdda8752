//! What this machine says: its interfaces, its pods' sandboxes, its cgroups and its listeners.

mod cgroup;
pub mod devices;
mod inotify;
mod listeners;
pub mod netlink;
mod records;
mod sandboxes;
mod topology;

pub use cgroup::{Cgroup, CgroupRef};
pub use inotify::DirectoryWatch;
pub use listeners::Listeners;
pub use sandboxes::Sandboxes;
pub use topology::Topology;

//! Where the programs are attached.

pub mod cgroup;

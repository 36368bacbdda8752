//! tcx links, from Linux 6.6.

use std::{os::fd::AsFd as _, path::PathBuf};

use anyhow::Result;

use super::tc::Direction;
use crate::bpf::{
    link::{self, Link},
    object::Program,
    pins::Pins,
    repairs::Repairs,
    sys::{self, Anchor, AttachType},
};

pub(super) fn is_supported(program: &Program) -> bool {
    // No interface has index 0. A kernel without tcx objects to the attach type first.
    sys::link_to_interface(program.as_fd(), 0, AttachType::BPF_TCX_EGRESS)
        .is_err_and(|error| error.raw_os_error() == Some(libc::ENODEV))
}

pub(super) fn link(pins: &Pins, ifindex: u32, direction: Direction) -> Link {
    Link::new(pin(pins, ifindex, direction), attach_type(direction))
}

pub(super) fn ensure(
    link: &mut Link,
    index: u32,
    program: &Program,
    repairs: &mut Repairs,
) -> Result<()> {
    let create = |attach_type| sys::link_to_interface(program.as_fd(), index, attach_type);
    link.ensure(Anchor::Interface { index }, program, repairs, create)
}

pub(super) fn is_attached(pins: &Pins, index: u32, direction: Direction) -> bool {
    link::anchor(&pin(pins, index, direction)) == Some(Anchor::Interface { index })
}

pub(super) fn remove(pins: &Pins, ifindex: u32, direction: Direction) -> Result<()> {
    link::remove(&pin(pins, ifindex, direction))
}

/// The IDs of an interface's programs, whoever put them there.
pub(super) fn programs(ifindex: u32) -> impl Iterator<Item = u32> {
    (Direction::BOTH.into_iter())
        .flat_map(move |direction| sys::programs_on_interface(ifindex, attach_type(direction)))
}

fn attach_type(direction: Direction) -> AttachType {
    match direction {
        Direction::Egress => AttachType::BPF_TCX_EGRESS,
        Direction::Ingress => AttachType::BPF_TCX_INGRESS,
    }
}

fn pin(pins: &Pins, ifindex: u32, direction: Direction) -> PathBuf {
    pins.tcx().join(match direction {
        Direction::Egress => format!("{ifindex}-egress"),
        Direction::Ingress => format!("{ifindex}-ingress"),
    })
}

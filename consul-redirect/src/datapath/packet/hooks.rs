//! Keeps the two programs on every interface that is to have them, by tcx or by clsact.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    os::fd::AsFd as _,
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result, ensure};
use consul_redirect_ebpf::LOOPBACK_INDEX;

use super::clsact::{self, Filter};
use crate::datapath::{
    Repair, Repairs,
    link::{self, Link},
    object::Program,
    pins::{self, Pins},
    sys::{self, Anchor, AttachType},
};
use crate::node::{devices, netlink::Netlink};

/// Each attachment waits for an RCU grace period. A change of backend must not queue behind 500.
const TIME_SLICE: Duration = Duration::from_millis(10);
/// Keeps an idle loader's cost from growing with the pods. A round of 250 takes 16 s.
const CHECKS_PER_AUDIT: usize = 32;
/// The `bandwidth` CNI plugin adds an `ingress` qdisc to a new veth. If clsact is there first, it
/// fails, and the pod never starts.
const SET_UP_TIME: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Attachment {
    /// tcx if the kernel has it, and otherwise clsact
    #[default]
    Auto,
    /// Links, from Linux 6.6
    Tcx,
    /// Filters on a clsact qdisc
    Clsact,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Egress,
    Ingress,
}

impl Direction {
    /// In the order of attachment, so that no call is translated before its reply can be.
    pub const BOTH: [Self; 2] = [Self::Egress, Self::Ingress];

    pub const fn program(self) -> &'static str {
        match self {
            Self::Egress => "redirect_out",
            Self::Ingress => "redirect_in",
        }
    }

    fn attach_type(self) -> AttachType {
        match self {
            Self::Egress => AttachType::BPF_TCX_EGRESS,
            Self::Ingress => AttachType::BPF_TCX_INGRESS,
        }
    }

    fn pin(self, pins: &Pins, ifindex: u32) -> PathBuf {
        pins.tcx().join(match self {
            Self::Egress => format!("{ifindex}-egress"),
            Self::Ingress => format!("{ifindex}-ingress"),
        })
    }
}

/// One interface's hooks, in the order of [`Direction::BOTH`].
struct Hook {
    links: [Link; 2],
    is_new: bool,
    /// Until then, no qdisc is added.
    set_up_by: Option<Instant>,
    fault: Option<String>,
}

pub struct Hooks {
    pins: Pins,
    programs: [Program; 2],
    uses_tcx: bool,
    hooks: BTreeMap<u32, Hook>,
    /// Interfaces whose hooks are still to be attached or checked.
    pending: BTreeSet<u32>,
    next_to_check: u32,
    /// Interfaces that an earlier loader left pins for.
    inherited: BTreeSet<u32>,
}

impl Hooks {
    pub fn new(pins: &Pins, programs: [Program; 2], attachment: Attachment) -> Result<Self> {
        // No interface has index 0. A kernel without tcx objects to the attach type first.
        let has_tcx = sys::link_to_interface(programs[0].as_fd(), 0, AttachType::BPF_TCX_EGRESS)
            .is_err_and(|error| error.raw_os_error() == Some(libc::ENODEV));
        ensure!(
            has_tcx || attachment != Attachment::Tcx,
            "this kernel has no tcx; leave out --tc-attach, or use Linux 6.6"
        );
        Ok(Self {
            pins: pins.clone(),
            programs,
            uses_tcx: has_tcx && attachment != Attachment::Clsact,
            hooks: BTreeMap::new(),
            pending: BTreeSet::new(),
            next_to_check: 0,
            inherited: pinned_interfaces(pins)?,
        })
    }

    /// Unhooks the interfaces that are not in `wanted`, and queues those that are new or due.
    pub fn want(
        &mut self,
        netlink: &mut Netlink,
        wanted: &BTreeSet<u32>,
        cni_may_be_busy: impl Fn(u32) -> bool,
    ) -> Result<()> {
        let known: BTreeSet<_> = self.hooks.keys().chain(&self.inherited).copied().collect();
        for &ifindex in known.difference(wanted) {
            unhook(netlink, &self.pins, ifindex)?;
            self.hooks.remove(&ifindex);
            self.pending.remove(&ifindex);
        }
        self.inherited.clear();
        let now = Instant::now();
        for &ifindex in wanted {
            let hook = self.hooks.entry(ifindex).or_insert_with(|| {
                self.pending.insert(ifindex);
                let links = Direction::BOTH.map(|direction| {
                    Link::new(direction.pin(&self.pins, ifindex), direction.attach_type())
                });
                Hook {
                    links,
                    is_new: true,
                    set_up_by: (!self.uses_tcx).then_some(now + SET_UP_TIME),
                    fault: None,
                }
            });
            if hook
                .set_up_by
                .take_if(|time| *time <= now || !cni_may_be_busy(ifindex))
                .is_some()
            {
                self.pending.insert(ifindex);
            }
        }
        Ok(())
    }

    /// Queues the next few interfaces for a check. Returns whether that completes a round.
    pub fn check_some(&mut self) -> bool {
        let mut rest = self
            .hooks
            .range(self.next_to_check..)
            .map(|(&ifindex, _)| ifindex);
        self.pending.extend(rest.by_ref().take(CHECKS_PER_AUDIT));
        self.next_to_check = rest.next().unwrap_or(0);
        self.next_to_check == 0
    }

    pub fn check_all(&mut self) {
        self.pending.extend(self.hooks.keys());
    }

    pub fn has_pending(&self) -> bool {
        !self.pending.is_empty()
    }

    /// When the next interface that is left to its CNI falls due.
    pub fn next_due(&self) -> Option<Instant> {
        self.hooks.values().filter_map(|hook| hook.set_up_by).min()
    }

    /// Whether the interface has not had its turn yet.
    pub fn is_waiting(&self, ifindex: u32) -> bool {
        self.hooks
            .get(&ifindex)
            .is_none_or(|hook| hook.is_new && hook.fault.is_none())
    }

    pub fn fault(&self, ifindex: u32) -> Option<&str> {
        self.hooks.get(&ifindex)?.fault.as_deref()
    }

    /// Works on the queue for one time slice. An interface that fails does not stop the others.
    pub fn work(&mut self, netlink: &mut Netlink, repairs: &mut Repairs) -> Result<()> {
        if self.pending.is_empty() {
            return Ok(());
        }
        // Checking a link needs no qdisc, and the list costs more than the checks.
        let only_links = self.uses_tcx
            && self
                .pending
                .iter()
                .all(|ifindex| !self.hooks[ifindex].is_new);
        let qdiscs = if only_links {
            BTreeMap::new()
        } else {
            clsact::qdiscs(netlink).context("cannot list qdiscs")?
        };
        let start = Instant::now();
        // The newest first: it is a pod that is about to start.
        while start.elapsed() < TIME_SLICE
            && let Some(ifindex) = self.pending.pop_last()
            && let Some(mut hook) = self.hooks.remove(&ifindex)
        {
            let qdisc = qdiscs.get(&ifindex);
            if qdisc.is_some() || hook.set_up_by.is_none() {
                let result = self.attach(netlink, ifindex, &mut hook, qdisc, repairs);
                hook.set_up_by = None;
                hook.is_new &= result.is_err();
                hook.fault = result
                    .err()
                    .filter(|error| !is_gone(error))
                    .map(|error| format!("{error:#}"));
            }
            self.hooks.insert(ifindex, hook);
        }
        Ok(())
    }

    fn attach(
        &self,
        netlink: &mut Netlink,
        ifindex: u32,
        hook: &mut Hook,
        qdisc: Option<&String>,
        repairs: &mut Repairs,
    ) -> Result<()> {
        let handle = clsact::handle(self.pins.root());
        if !self.uses_tcx {
            clsact::ensure_qdisc(netlink, &self.pins, ifindex, qdisc)?;
        }
        for ((direction, link), program) in Direction::BOTH
            .into_iter()
            .zip(&mut hook.links)
            .zip(&self.programs)
        {
            // What leaves `lo` arrives on it next.
            if ifindex == LOOPBACK_INDEX && direction == Direction::Egress {
                continue;
            }
            // An earlier loader may have used the other attachment, which then goes.
            if self.uses_tcx {
                let create =
                    |attach_type| sys::link_to_interface(program.as_fd(), ifindex, attach_type);
                link.ensure(
                    Anchor::Interface { index: ifindex },
                    program,
                    repairs,
                    create,
                )?;
                if hook.is_new && qdisc.is_some() {
                    clsact::remove_filter(netlink, handle, ifindex, direction)?;
                }
            } else {
                let was_wrong = clsact::ensure_filter(netlink, handle, ifindex, direction, program)
                    .context("cannot add a tc filter")?;
                if hook.is_new {
                    link::remove(&direction.pin(&self.pins, ifindex))?;
                } else if was_wrong {
                    repairs.note(
                        Repair::Link,
                        format_args!("a tc filter of interface {ifindex} was removed or replaced"),
                    );
                }
            }
        }
        if self.uses_tcx && hook.is_new {
            clsact::release_qdisc(netlink, &self.pins, ifindex)?;
        }
        Ok(())
    }
}

/// An interface can vanish at any moment, and its notification is then on the way.
fn is_gone(error: &anyhow::Error) -> bool {
    error
        .downcast_ref::<std::io::Error>()
        .is_some_and(|error| error.raw_os_error() == Some(libc::ENODEV))
}

fn pinned_interfaces(pins: &Pins) -> Result<BTreeSet<u32>> {
    Ok(&pins::numbers_in(&pins.tcx())? | &pins::numbers_in(&pins.qdiscs())?)
}

fn unhook(netlink: &mut Netlink, pins: &Pins, ifindex: u32) -> Result<()> {
    for direction in Direction::BOTH.into_iter().rev() {
        link::remove(&direction.pin(pins, ifindex))?;
        clsact::remove_filter(netlink, clsact::handle(pins.root()), ifindex, direction)
            .context("cannot remove a tc filter")?;
    }
    clsact::release_qdisc(netlink, pins, ifindex).context("cannot remove a clsact qdisc")
}

/// Every filter on the node, with its interface and direction.
fn all_filters(netlink: &mut Netlink) -> Result<Vec<(u32, Direction, Filter)>> {
    let mut found = Vec::new();
    for ifindex in clsact::qdiscs(netlink)
        .context("cannot list qdiscs")?
        .into_keys()
    {
        for direction in Direction::BOTH.into_iter().rev() {
            let filters =
                clsact::filters(netlink, ifindex, direction).context("cannot list filters")?;
            found.extend(
                filters
                    .into_iter()
                    .map(|filter| (ifindex, direction, filter)),
            );
        }
    }
    Ok(found)
}

pub fn remove_filters(is_doomed: impl Fn(&Filter) -> bool) -> Result<()> {
    let mut netlink = Netlink::new()?;
    for (ifindex, direction, filter) in all_filters(&mut netlink)? {
        if is_doomed(&filter) {
            clsact::remove_filter(&mut netlink, filter.handle, ifindex, direction)
                .context("cannot remove a tc filter")?;
        }
    }
    Ok(())
}

/// The IDs of all programs on the node's interfaces, whoever put them there.
pub fn attached_programs() -> Result<BTreeSet<u32>> {
    let mut netlink = Netlink::new()?;
    let interfaces = devices::read(&mut netlink).context("cannot list the node's interfaces")?;
    let tcx = interfaces.into_keys().flat_map(|ifindex| {
        Direction::BOTH
            .map(|direction| sys::programs_on_interface(ifindex, direction.attach_type()))
    });
    let filters = all_filters(&mut netlink)?.into_iter();
    Ok((tcx
        .flatten()
        .chain(filters.filter_map(|(.., filter)| filter.program_id)))
    .collect())
}

pub fn remove_all(pins: &Pins) -> Result<()> {
    remove_filters(|filter| filter.handle == clsact::handle(pins.root()))?;
    let mut netlink = Netlink::new()?;
    for ifindex in pinned_interfaces(pins)? {
        unhook(&mut netlink, pins, ifindex)?;
    }
    for directory in [pins.tcx(), pins.qdiscs()] {
        let _ = fs::remove_dir(directory);
    }
    Ok(())
}

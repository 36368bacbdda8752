//! Loads the packet path when a rule needs it, and removes it when none does.

mod conntrack;
mod coverage;
mod loaded;
mod maps;
mod netfilter;
mod placement;
mod probe;
mod residents;
mod roles;
mod statuses;

use std::{
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
pub(super) use coverage::PodHooks;
pub(super) use loaded::Loaded;
pub(super) use netfilter::{Change, Sweeper};
pub(crate) use probe::Prober;
pub(super) use residents::residents;
pub(crate) use roles::InterfaceOptions;
use tracing::{info, warn};

use super::hooks::{
    pod_programs, pods,
    tc::{self, Direction, Interfaces},
};
use crate::{
    bpf::{
        object::{Lent, Object, PACKET},
        pins::{self, Pins},
        repairs::Repairs,
    },
    model::reason::{Code, Reason},
};

pub(super) const PROGRAMS: [&str; 2] = [Direction::Egress.program(), Direction::Ingress.program()];

/// A try runs the verifier, and takes a tenth of a second of the loop's time.
const FIRST_DELAY: Duration = Duration::from_secs(2);
const LONGEST_DELAY: Duration = Duration::from_mins(5);

pub(super) enum PacketPath {
    Off,
    /// Ahead of the first plan, which is likely to need it.
    Verified(Box<Verified>),
    /// What an earlier loader attached is left working.
    Failed {
        reason: Reason,
        retry_at: Instant,
        delay: Duration,
    },
    On(Box<Loaded>),
}

impl PacketPath {
    pub(super) fn loaded(&self) -> Option<&Loaded> {
        match self {
            Self::On(loaded) => Some(loaded),
            _ => None,
        }
    }

    pub(super) fn loaded_mut(&mut self) -> Option<&mut Loaded> {
        match self {
            Self::On(loaded) => Some(loaded),
            _ => None,
        }
    }

    /// Loads the programs, unless they are loaded or the last try is too recent.
    pub(super) fn turn_on(
        &mut self,
        socket: &Object,
        pins: &Pins,
        options: &InterfaceOptions,
        repairs: &mut Repairs,
    ) -> Result<&mut Loaded> {
        let delay = match *self {
            Self::Off | Self::Verified(_) => Some(FIRST_DELAY),
            Self::Failed {
                retry_at, delay, ..
            } if retry_at <= Instant::now() => Some(LONGEST_DELAY.min(delay * 2)),
            Self::Failed { .. } | Self::On(_) => None,
        };
        if let Some(delay) = delay {
            ensure!(
                pins::is_on_bpffs(pins.root()),
                Reason::set_up(
                    "the packet path cannot be loaded while bpffs is away",
                    "mount it again"
                )
            );
            let verified = match std::mem::replace(self, Self::Off) {
                Self::Verified(verified) => Ok(*verified),
                _ => socket
                    .lend(&PACKET)
                    .and_then(|maps| verify(maps, pins, options)),
            };
            *self = match verified.and_then(|it| Loaded::new(it, pins, options, repairs)) {
                Ok(loaded) => Self::On(Box::new(loaded)),
                Err(error) => {
                    warn!(
                        "the packet path cannot be loaded; next try in {} s",
                        delay.as_secs()
                    );
                    Self::Failed {
                        reason: Reason::from_error(
                            Code::ApplyFailed,
                            &error,
                            "run `consul-redirect doctor`",
                        ),
                        retry_at: Instant::now() + delay,
                        delay,
                    }
                }
            };
        }
        match self {
            Self::On(loaded) => Ok(loaded),
            Self::Failed { reason, .. } => Err(reason.clone().into()),
            _ => unreachable!("a path that is off is tried at once"),
        }
    }

    /// Removes it, also if an earlier loader attached it. That may take many calls.
    pub(super) fn turn_off(&mut self, pins: &Pins, netns_dir: &Path) -> Result<()> {
        if self.loaded_mut().map_or(Ok(false), Loaded::withdraw)? {
            return Ok(());
        }
        let is_pinned = || {
            PACKET
                .pins()
                .last()
                .is_some_and(|name| pins.maps().join(name).exists())
        };
        if matches!(std::mem::replace(self, Self::Off), Self::On(_)) || is_pinned() {
            remove(pins, netns_dir)?;
            info!("packet path detached, as no rule needs it");
        }
        Ok(())
    }
}

/// The programs for the node's interfaces, and their maps. Nothing is pinned or attached.
pub(crate) struct Verified(Object, Interfaces);

pub(super) fn verify(maps: Lent, pins: &Pins, options: &InterfaceOptions) -> Result<Verified> {
    let (object, programs) = Object::load_onto(maps, &PACKET, pins, PROGRAMS, &[])?;
    Ok(Verified(
        object,
        Interfaces::new(pins, programs, options.attachment)?,
    ))
}

/// Has the kernel verify all programs, and keeps none of them.
pub(super) fn try_programs(pins: &Pins, options: &InterfaceOptions) -> Result<()> {
    verify(Lent::new(), pins, options)?;
    Object::load(&PACKET, pins, pod_programs::NAMES, &[]).map(drop)
}

/// Returns the number of pods that keep filters which do nothing. The maps go last, so that a
/// removal that was cut short is noticed.
pub(super) fn remove(pins: &Pins, netns_dir: &Path) -> Result<usize> {
    let left = pods::remove_all(pins, netns_dir)?;
    tc::remove_all(pins)?;
    PACKET
        .pins()
        .try_for_each(|name| pins::remove_file(&pins.maps().join(name)))?;
    Ok(left)
}

//! The clock, the limits and the privileges of this process.

use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use k8s_openapi::jiff::Timestamp;
use rustix::{
    process::{Resource, Rlimit, getrlimit, setrlimit},
    thread::{CapabilitySet, capabilities},
    time::{ClockId, clock_gettime},
};
use serde::{Deserialize, Serialize};

/// A moment, as the time since boot. Unlike an `Instant`, it means the same to another process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Uptime(Duration);

impl Uptime {
    pub fn now() -> Self {
        Self(read_clock(ClockId::Boottime))
    }

    pub fn elapsed(self) -> Duration {
        Self::now().0.saturating_sub(self.0)
    }
}

pub fn read_clock(clock: ClockId) -> Duration {
    clock_gettime(clock).try_into().unwrap_or_default()
}

/// When the node booted, by the clock as it is set now.
pub fn boot_time() -> Timestamp {
    Timestamp::now()
        .checked_sub(Uptime::now().0)
        .unwrap_or(Timestamp::UNIX_EPOCH)
}

pub fn check_privileges() -> Result<()> {
    let held = capabilities(None).context("capget failed")?.effective;
    let may_load = held.contains(CapabilitySet::SYS_ADMIN)
        || held.contains(CapabilitySet::BPF | CapabilitySet::PERFMON);
    ensure!(
        may_load && held.contains(CapabilitySet::NET_ADMIN),
        "not enough privileges for eBPF; run as root or in a privileged container, \
         or with CAP_BPF, CAP_PERFMON and CAP_NET_ADMIN"
    );
    Ok(())
}

/// Kernels before 5.11 charge maps to locked memory, and each hooked interface takes two files.
/// Failing is fine: the limits are usually high enough.
pub fn raise_limits() {
    let _ = setrlimit(
        Resource::Memlock,
        Rlimit {
            current: None,
            maximum: None,
        },
    );
    for resource in [Resource::Memlock, Resource::Nofile] {
        let maximum = getrlimit(resource).maximum;
        let _ = setrlimit(
            resource,
            Rlimit {
                current: maximum,
                maximum,
            },
        );
    }
}

/// Returns to the kernel what a list or the kernel's BTF took while it was parsed.
pub fn release_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call has no preconditions.
    unsafe {
        libc::malloc_trim(0);
    }
}

//! What both eBPF objects hold: the frontends, what decides a call to one, and the licence.

use aya_ebpf::{
    bindings::BPF_F_NO_PREALLOC,
    btf_maps::{Array, DevMapHash, HashMap, PerCpuHashMap},
    helpers::bpf_ktime_get_ns,
    macros::btf_map,
};
use aya_log_ebpf::{debug, macro_support::AYA_LOG_LEVEL};

use crate::{
    Address, Backend, Counters, Endpoint, Flags, Heartbeat, MAX_FRONTENDS, Outcome, Target,
};

pub const SECOND: u64 = 1_000_000_000;

/// A preallocated map reuses a replaced element at once, under a program that may still read it.
/// Without preallocation the element stays whole until the program has returned.
pub const ON_DEMAND: usize = BPF_F_NO_PREALLOC as usize;

#[btf_map(name = "frontends")]
static FRONTENDS: HashMap<Endpoint, Target, MAX_FRONTENDS, ON_DEMAND> = HashMap::new();

#[btf_map(name = "counters")]
static COUNTERS: PerCpuHashMap<Endpoint, Counters, MAX_FRONTENDS, ON_DEMAND> = PerCpuHashMap::new();

/// The agents' veths, by ifindex. Nothing is ever redirected through this map. It is a device map
/// because the kernel takes a device out of one as the device goes, with or without a loader.
#[btf_map(name = "guards")]
static GUARDS: DevMapHash<1024> = DevMapHash::new();

#[btf_map(name = "heartbeat")]
pub static HEARTBEAT: Array<Heartbeat, 1> = Array::new();

/// `CLOCK_MONOTONIC`, in nanoseconds.
#[inline(always)]
pub fn now() -> u64 {
    // SAFETY: the helper has no arguments.
    unsafe { bpf_ktime_get_ns() }
}

/// Whether there is an agent, and its interface has not gone. Its address may be another pod's then.
#[inline(always)]
pub fn is_present(backend: &Backend) -> bool {
    backend.exists() && (backend.guarded == 0 || GUARDS.get_ifindex(backend.veth).is_some())
}

/// What becomes of an admitted call. `None` if the frontend stands aside.
///
/// Only a loader can lead a frontend to the next agent. Without one, refusing would go on for ever,
/// and would override a hostPort that the operator has put back.
#[inline(always)]
pub fn decide(target: &Target) -> Option<Outcome> {
    let has_agent = is_present(&target.backend);
    let is_orphan = !has_agent
        && target.flags.contains(Flags::YIELDS)
        && HEARTBEAT.get(0).is_some_and(|beat| now() > beat.deadline);
    (!is_orphan).then(|| Outcome::of(target, has_agent))
}

#[inline(always)]
pub fn target(frontend: &Endpoint) -> Option<&'static Target> {
    // SAFETY: values are replaced and never written in place; see `ON_DEMAND`.
    unsafe { FRONTENDS.get(frontend) }
}

/// Counts a call, and reports it if the loader was started at debug level.
#[inline(never)]
pub fn count(frontend: &Endpoint, outcome: Outcome) {
    if let Some(counters) = COUNTERS.get_ptr_mut(frontend) {
        // The barrier keeps the mask, from which the verifier learns the bound.
        let index = core::hint::black_box(outcome as usize) % Outcome::ALL.len();
        // SAFETY: the value belongs to this CPU.
        unsafe { (*counters).0[index] += 1 };
    }
    if AYA_LOG_LEVEL.load() != 0 {
        let [a, b, c, d] = frontend.address.0.map(u64::from);
        let (protocol, port) = (frontend.protocol.0.into(), frontend.port.number().into());
        log_call(outcome as u32, protocol, a << 32 | b, c << 32 | d, port);
    }
}

/// A global function, which the verifier checks once and not on each path that reaches it. Such a
/// function takes numbers only; the loader turns them into words.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn log_call(outcome: u32, protocol: u32, high: u64, low: u64, port: u32) -> u32 {
    let address = Address([
        (high >> 32) as u32,
        high as u32,
        (low >> 32) as u32,
        low as u32,
    ]);
    debug!(
        (),
        "{} {} {:i} {}",
        outcome,
        protocol,
        address.octets(),
        port
    );
    core::hint::black_box(0)
}

#[unsafe(no_mangle)]
#[unsafe(link_section = "license")]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier rejects any program that can get here.
    loop {}
}

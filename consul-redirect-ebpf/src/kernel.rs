//! What both eBPF objects hold: the frontends, their counters, and the licence.

use aya_ebpf::{
    bindings::BPF_F_NO_PREALLOC,
    btf_maps::{HashMap, PerCpuHashMap},
    macros::btf_map,
};
use aya_log_ebpf::{debug, macro_support::AYA_LOG_LEVEL};

use crate::{Address, Counters, Endpoint, MAX_FRONTENDS, Outcome, Target};

/// A preallocated map reuses a replaced element at once, under a program that may still read it.
/// Without preallocation the element stays whole until the program has returned.
pub const ON_DEMAND: usize = BPF_F_NO_PREALLOC as usize;

#[btf_map(name = "frontends")]
static FRONTENDS: HashMap<Endpoint, Target, MAX_FRONTENDS, ON_DEMAND> = HashMap::new();

#[btf_map(name = "counters")]
static COUNTERS: PerCpuHashMap<Endpoint, Counters, MAX_FRONTENDS, ON_DEMAND> = PerCpuHashMap::new();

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

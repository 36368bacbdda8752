//! Reports calls to the loader, if it was started at debug level.

use aya_log_ebpf::{debug, macro_support::AYA_LOG_LEVEL};

use crate::{Address, Endpoint, Outcome};

#[inline(always)]
pub(crate) fn call(frontend: &Endpoint, outcome: Outcome) {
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
extern "C" fn log_call(outcome: u32, protocol: u32, high: u64, low: u64, port: u32) -> u32 {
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

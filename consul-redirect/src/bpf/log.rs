//! Relays the programs' decisions from aya-log to the loader's log.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context as _, Result};
use aya::Ebpf;
use aya_log::EbpfLogger;
use consul_redirect_ebpf::{Outcome, Protocol};
use tokio::{
    io::{Interest, unix::AsyncFd},
    task::JoinHandle,
};
use tracing::debug;

/// Stops when it is dropped.
pub(super) struct Relay(JoinHandle<()>);

impl Relay {
    pub(super) fn start(ebpf: &mut Ebpf) -> Result<Self> {
        let logger = EbpfLogger::init_with_logger(ebpf, Decisions)
            .context("cannot read the programs' log")?;
        // SAFETY: the logger owns its descriptor, and never replaces it.
        let mut logger = unsafe { AsyncFd::register_with_interest(logger, Interest::READABLE) }
            .map_err(std::io::Error::from)?;
        Ok(Self(tokio::spawn(async move {
            while let Ok(mut ready) = logger.readable_mut().await {
                ready.get_inner_mut().flush();
                ready.clear_ready();
            }
        })))
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.0.abort();
    }
}

struct Decisions;

impl log::Log for Decisions {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        let line = record.args().to_string();
        debug!("{}", in_words(&line).unwrap_or(line));
    }

    fn flush(&self) {}
}

/// The programs write `<outcome> <protocol> <address> <port>`, with numbers for the first two.
fn in_words(line: &str) -> Option<String> {
    let [outcome, protocol, ip, port] = line.split(' ').collect::<Vec<_>>()[..] else {
        return None;
    };
    let outcome = Outcome::ALL.get(outcome.parse::<usize>().ok()?)?.name();
    let protocol = if Protocol(protocol.parse().ok()?) == Protocol::TCP {
        "tcp"
    } else {
        "udp"
    };
    let frontend = SocketAddr::new(
        ip.parse::<IpAddr>().ok()?.to_canonical(),
        port.parse().ok()?,
    );
    Some(format!("call to {frontend}/{protocol}: {outcome}"))
}

//! Finds the node's own sockets that a frontend takes calls from.

mod diag;

use std::{
    fs::File,
    io::{BufRead as _, BufReader},
    net::SocketAddr,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use procfs::{
    FromBufReadSI as _, current_system_info,
    net::{self, TcpNetEntries, UdpState},
};

use crate::model::{rules::Protocol, status::Listeners};

/// Those of this process's network namespace.
pub(crate) fn read() -> Listeners {
    read_quickly().unwrap_or_else(|| {
        // For these files the kernel walks its whole table of connections.
        let tables = ["/proc/net/tcp", "/proc/net/tcp6"].map(listening);
        let sockets = tables.into_iter().flatten().flat_map(|table| table.0);
        with_udp(sockets.map(|socket| socket.local_address).collect())
    })
}

/// The same, or `None` on a kernel without `tcp_diag`.
pub(crate) fn read_quickly() -> Option<Listeners> {
    // At each request that it cannot serve, the kernel would run modprobe.
    static IS_MISSING: AtomicBool = AtomicBool::new(false);

    if IS_MISSING.load(Relaxed) {
        return None;
    }
    let listeners = diag::tcp_listeners().inspect_err(|error| {
        let code = error.raw_os_error();
        IS_MISSING.store(
            matches!(code, Some(libc::ENOENT | libc::EPROTONOSUPPORT)),
            Relaxed,
        );
    });
    listeners.ok().map(with_udp)
}

/// Adds the UDP sockets that are not connected to the TCP listeners.
fn with_udp(tcp: Vec<SocketAddr>) -> Listeners {
    let tcp = tcp.into_iter().map(|address| (Protocol::Tcp, address));
    let udp = [net::udp(), net::udp6()].into_iter().flatten().flatten();
    let udp = (udp.filter(|socket| socket.state == UdpState::Close))
        .map(|socket| (Protocol::Udp, socket.local_address));
    Listeners(tcp.chain(udp).collect())
}

/// The kernel lists the listeners first. After them, a busy node has a line for every connection.
fn listening(path: &str) -> Option<TcpNetEntries> {
    const HEADER: &str = "st";
    const LISTEN: &str = "0A";

    let lines = BufReader::new(File::open(path).ok()?).lines();
    let head: Vec<_> = (lines.map_while(Result::ok))
        .take_while(|line| matches!(line.split_whitespace().nth(3), Some(HEADER | LISTEN)))
        .collect();
    TcpNetEntries::from_buf_read(head.join("\n").as_bytes(), current_system_info()).ok()
}

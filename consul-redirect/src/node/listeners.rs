//! Finds the node's own sockets that a frontend takes calls from.

use std::{
    fs::File,
    io::{BufRead as _, BufReader},
};

use procfs::{
    FromBufReadSI as _, current_system_info,
    net::{self, TcpNetEntries, UdpState},
};

use crate::model::{rules::Protocol, status::Listeners};

/// Those of this process's network namespace.
pub(crate) fn read() -> Listeners {
    let tcp = ["/proc/net/tcp", "/proc/net/tcp6"]
        .into_iter()
        .flat_map(listening);
    let udp = [net::udp(), net::udp6()].into_iter().flatten().flatten();
    let tcp =
        (tcp.flat_map(|sockets| sockets.0)).map(|socket| (Protocol::Tcp, socket.local_address));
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

//! Finds the node's own sockets that a frontend takes calls from.

use std::net::SocketAddr;

use procfs::net::{self, TcpState, UdpState};

use crate::{plan::Frontend, rules::Protocol};

pub struct Listeners(Vec<(Protocol, SocketAddr)>);

impl Listeners {
    /// Those of this process's network namespace.
    pub fn read() -> Self {
        let tcp = [net::tcp(), net::tcp6()].into_iter().flatten().flatten();
        let udp = [net::udp(), net::udp6()].into_iter().flatten().flatten();
        let tcp = tcp
            .filter(|socket| socket.state == TcpState::Listen)
            .map(|socket| (Protocol::Tcp, socket.local_address));
        let udp = udp
            .filter(|socket| socket.state == UdpState::Close)
            .map(|socket| (Protocol::Udp, socket.local_address));
        Self(tcp.chain(udp).collect())
    }

    pub fn shadowed_by(&self, Frontend { address, protocol }: Frontend) -> Option<SocketAddr> {
        let covers = |bound: &SocketAddr| {
            let ip = bound.ip().to_canonical();
            // `[::]` takes IPv4 calls too, unless the socket has opted out.
            ip == address.ip() || (ip.is_unspecified() && (ip.is_ipv6() || address.is_ipv4()))
        };
        let same_port = self
            .0
            .iter()
            .filter(|(own, bound)| (*own, bound.port()) == (protocol, address.port()));
        same_port.map(|&(_, bound)| bound).find(covers)
    }
}

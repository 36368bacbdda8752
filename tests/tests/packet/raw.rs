//! Packets that no ordinary socket would send.

use std::net::{IpAddr, SocketAddr};

use etherparse::PacketBuilder;
use lab::Host;
use socket2::{Domain, Type};

const HOP_LIMIT: u8 = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Syn,
    Datagram,
}

/// An IP packet with right lengths and checksums.
pub fn packet(kind: Kind, from: SocketAddr, to: SocketAddr, payload: &[u8]) -> Vec<u8> {
    let network = match (from.ip(), to.ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => {
            PacketBuilder::ipv4(from.octets(), to.octets(), HOP_LIMIT)
        }
        (IpAddr::V6(from), IpAddr::V6(to)) => {
            PacketBuilder::ipv6(from.octets(), to.octets(), HOP_LIMIT)
        }
        _ => panic!("{from} and {to} are of two families"),
    };
    let mut bytes = Vec::new();
    match kind {
        Kind::Syn => network
            .tcp(from.port(), to.port(), 1, 1024)
            .syn()
            .write(&mut bytes, payload),
        Kind::Datagram => network
            .udp(from.port(), to.port())
            .write(&mut bytes, payload),
    }
    .unwrap();
    bytes
}

/// Sends whole IP packets from a host of the lab.
pub struct Socket(socket2::Socket);

impl Socket {
    pub fn open(host: &Host, like: IpAddr) -> Self {
        let domain = Domain::for_address((like, 0).into());
        let open = || {
            socket2::Socket::new(
                domain,
                Type::from(libc::SOCK_RAW),
                Some(libc::IPPROTO_RAW.into()),
            )
        };
        Self(host.run(open).unwrap())
    }

    pub fn send(&self, kind: Kind, from: SocketAddr, to: SocketAddr) {
        let next_hop = SocketAddr::new(to.ip(), 0).into();
        self.0
            .send_to(&packet(kind, from, to, &[]), &next_hop)
            .unwrap();
    }
}

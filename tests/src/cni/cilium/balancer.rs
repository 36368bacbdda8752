//! A stand-in for Cilium's socket load balancer, for IPv4.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;

use crate::Machine;
use crate::bpf::code::{Code, Register::*, Size};
use crate::bpf::{Kind, Program};

/// Offsets in `struct bpf_sock_addr`.
const USER_IP4: i16 = 4;
const USER_PORT: i16 = 24;
const PROCEED: i32 = 1;

impl Machine {
    /// Sends each `connect` and `sendmsg` for one of `frontends` to `backend`, from the node's root
    /// cgroup, for as long as the returned links are open.
    #[must_use]
    pub fn balance_sockets(&self, frontends: &[SocketAddr], backend: SocketAddr) -> [OwnedFd; 2] {
        let mut code = Code::default();
        code.load(Size::Word, R2, R1, USER_IP4);
        code.load(Size::Word, R3, R1, USER_PORT);
        for &frontend in frontends {
            let [ip, port] = fields(frontend);
            code.when(R2, ip, |code| {
                code.when(R3, port, |code| {
                    for (offset, value) in [USER_IP4, USER_PORT].into_iter().zip(fields(backend)) {
                        code.set(R4, value);
                        code.store(Size::Word, R1, offset, R4);
                    }
                });
            });
        }
        code.exit(PROCEED);
        [Kind::CONNECT4, Kind::SENDMSG4]
            .map(|kind| Program::load(kind, "cil_sock4", &code).attach_to(self.root_cgroup(), kind))
    }
}

/// The address and the port, in network order.
fn fields(address: SocketAddr) -> [i32; 2] {
    let IpAddr::V4(ip) = address.ip() else {
        panic!("{address} is not IPv4");
    };
    [
        i32::from_ne_bytes(ip.octets()),
        address.port().to_be().into(),
    ]
}

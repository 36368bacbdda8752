//! The program in the agent's pod.

use std::io::Write;
use std::net::{Ipv4Addr, SocketAddr};

use socket2::{Domain, Socket, Type};

use super::{AGENT_PORT, now};

/// Tells each caller when it began to listen, which also tells one agent from the next.
pub fn serve() {
    let listener = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    let address = SocketAddr::from((Ipv4Addr::UNSPECIFIED, AGENT_PORT));
    listener.bind(&address.into()).unwrap();
    let since = now();
    listener.listen(4096).unwrap();
    loop {
        if let Ok((mut socket, _)) = listener.accept() {
            // The caller may have given up.
            let _ = socket.write_all(&since.to_be_bytes());
        }
    }
}

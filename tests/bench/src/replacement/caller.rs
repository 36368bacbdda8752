//! The program in the caller's pod: it dials both routes for the length of one replacement.

use std::io::{ErrorKind, Read};
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::thread::sleep;
use std::time::{Duration, Instant};
use std::{env, fs};

use lab::json;
use socket2::{Domain, Socket, Type};

use super::tally::{Call, End, Tally};
use super::{HOST_PORT, REDIRECTED_PORT, now};

/// Where the pod has the node's `/sys`.
pub const NODE_SYSFS: &str = "/node-sys";
/// Printed once both routes have reached the old agent.
pub const DIALLING: &str = "dialling";

const BETWEEN_CALLS: Duration = Duration::from_millis(2);
/// Within a node, the kernel accepts or refuses a SYN in microseconds, with no help from the agent.
const HANDSHAKE: Duration = Duration::from_millis(100);
const GREETING: Duration = Duration::from_secs(1);
/// Calls go on for this long at the new agent, while the kubelet's news of it reaches the loader.
const AFTERWARDS: Duration = Duration::from_millis(1500);

/// Ends with a line of JSON: the [`Tally`] of each route.
pub fn race() {
    let node: IpAddr = env::var("HOST_IP").unwrap().parse().unwrap();
    let mut caller = Caller {
        routes: [HOST_PORT, REDIRECTED_PORT].map(|port| Route::to((node, port).into())),
        veths: veths(),
    };
    caller.dial_until(|caller| caller.agent().is_some());
    let old = caller.agent().unwrap();
    println!("{DIALLING}");

    caller.dial_until(|caller| caller.agent() > Some(old) && caller.veth_is_gone());
    let (new, back) = (caller.agent().unwrap(), Instant::now());
    caller.dial_until(|_| back.elapsed() > AFTERWARDS);
    let tallies = caller.routes.map(|route| Tally::of(&route.finish(), new));
    println!("{}", json!(tallies.map(Tally::json)));
}

/// The node's veths: this pod's and the agent's.
fn veths() -> [PathBuf; 2] {
    let interfaces = fs::read_dir(format!("{NODE_SYSFS}/class/net")).unwrap();
    let veths = (interfaces.map(Result::unwrap))
        .filter(|entry| entry.file_name().to_string_lossy().starts_with("veth"));
    let veths = Vec::from_iter(veths.map(|entry| entry.path()));
    veths.try_into().expect("a veth for each of two pods")
}

struct Caller {
    routes: [Route; 2],
    veths: [PathBuf; 2],
}

impl Caller {
    fn dial_until(&mut self, done: impl Fn(&Self) -> bool) {
        while !done(self) {
            let veth_gone = self.veth_is_gone();
            // Neither route always has the head start.
            let first = fastrand::usize(..2);
            for route in [first, 1 - first] {
                self.routes[route].dial(veth_gone);
            }
            sleep(BETWEEN_CALLS);
            self.routes.iter_mut().for_each(Route::collect);
        }
    }

    /// The newest agent that both routes have reached.
    fn agent(&self) -> Option<u64> {
        self.routes[0].agent.min(self.routes[1].agent)
    }

    fn veth_is_gone(&self) -> bool {
        !self.veths.iter().all(|veth| veth.exists())
    }
}

/// Each call has a socket of its own that never blocks, so one that hangs holds up no other.
struct Route {
    address: SocketAddr,
    pending: Vec<Pending>,
    calls: Vec<Call>,
    /// The newest agent that it has reached.
    agent: Option<u64>,
}

impl Route {
    fn to(address: SocketAddr) -> Self {
        Self {
            address,
            pending: Vec::new(),
            calls: Vec::new(),
            agent: None,
        }
    }

    fn dial(&mut self, veth_gone: bool) {
        let socket = Socket::new(Domain::IPV4, Type::STREAM.nonblocking(), None).unwrap();
        // Close with a reset, or TIME_WAIT would use up the ports.
        socket.set_linger(Some(Duration::ZERO)).unwrap();
        let (began, result) = (now(), socket.connect(&self.address.into()));
        let mut pending = Pending {
            socket,
            began,
            veth_gone,
            connected: None,
        };
        match result {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => {
                self.calls.push(pending.ended(End::Failed));
            }
            _ => {
                pending.note_handshake();
                self.pending.push(pending);
            }
        }
    }

    fn collect(&mut self) {
        self.pending.retain_mut(|pending| {
            let Some(end) = pending.poll() else {
                return true;
            };
            if let End::Reached { agent, .. } = end {
                self.agent = self.agent.max(Some(agent));
            }
            self.calls.push(pending.ended(end));
            false
        });
    }

    fn finish(mut self) -> Vec<Call> {
        while !self.pending.is_empty() {
            sleep(BETWEEN_CALLS);
            self.collect();
        }
        self.calls
    }
}

struct Pending {
    socket: Socket,
    began: u64,
    veth_gone: bool,
    connected: Option<u64>,
}

impl Pending {
    fn note_handshake(&mut self) {
        if self.connected.is_none() && self.socket.peer_addr().is_ok() {
            self.connected = Some(now());
        }
    }

    fn poll(&mut self) -> Option<End> {
        // The age is taken first, so that a pause of this process cannot pass for a hang.
        let age = Duration::from_micros(now().saturating_sub(self.began));
        self.note_handshake();
        let mut greeting = [0; 8];
        match self.socket.read_exact(&mut greeting) {
            Ok(()) => Some(End::Reached {
                agent: u64::from_be_bytes(greeting),
                at: self.connected.unwrap_or_else(now),
            }),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                let limit = self.connected.map_or(HANDSHAKE, |_| GREETING);
                (age > limit).then_some(End::Hung)
            }
            Err(_) => Some(End::Failed),
        }
    }

    fn ended(&self, end: End) -> Call {
        Call {
            began: self.began,
            veth_gone: self.veth_gone,
            end,
        }
    }
}

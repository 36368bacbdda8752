//! Agents that change as fast as the kernel takes it, with a caller on another core.
//!
//! A turn of the loader's loop takes a hundred times as long as its updates of the map. So the loader
//! writes the frontends once for each pair of agents, and the scenario repeats those updates.

use std::collections::BTreeSet;
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::mpsc::{self, TrySendError};
use std::time::Duration;
use std::{io, iter, thread};

use lab::{Lab, PATIENCE, Pod, json, scratch};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use socket2::SockRef;

const SWITCHES: usize = 100_000;
/// After so many the writer waits for the caller, so that a busy machine cannot run them apart. It is
/// odd, so that the caller meets both agents even on one core.
const SWITCHES_IN_A_ROW: usize = 125;
/// The loader writes frontends in the order of their ports, so it takes the two rules in turn.
const PORTS: [[u16; 2]; 2] = [[8301, 8303], [8302, 8304]];
/// Each rule is named for the path that its TCP takes.
const DATAPATHS: [&str; 2] = ["socket", "packet"];
/// Datagrams go in bursts, so that the caller spends most of its time in the kernel.
const BURST: usize = 24;

#[test]
fn no_call_reaches_another_frontends_agent_however_fast_agents_change() {
    let lab = Lab::start();
    let node = lab.node();
    let caller = node.pod();
    let agents = DATAPATHS
        .map(|name| [(); 2].map(|()| node.agent().labels(&[("rule", name)]).silent().create()));
    let rules = [0, 1].map(|rule| {
        let ports = PORTS[rule].map(|port| [format!("{port}"), format!("{port}/udp")]);
        let name = DATAPATHS[rule];
        json!({"name": name, "selector": {"rule": name}, "ports": ports.concat(), "datapath": name})
    });
    let config = scratch::file("rules", json!(rules).to_string());
    let launch = node.launch().args(["--config"]).args([config]);
    let states = [0, 1].map(|chosen| {
        for pair in &agents {
            pair[chosen].set_ready(true);
            pair[1 - chosen].set_ready(false);
        }
        let loader = launch.start();
        for pair in &agents {
            node.wait_for_backend(&pair[chosen]);
        }
        loader.terminate();
        node.save_frontends()
    });
    let mut listeners = Listeners::open(&agents);
    let [callers_core, writers_core] = two_cores();
    let (calling, is_calling) = mpsc::sync_channel(0);

    let reached = thread::scope(|scope| {
        scope.spawn(move || {
            move_to(writers_core);
            for switch in 0..SWITCHES {
                if switch % SWITCHES_IN_A_ROW == 0 && is_calling.recv().is_err() {
                    return;
                }
                states[switch % 2].restore();
            }
        });
        let ip = node.ip();
        caller.run(move || {
            move_to(callers_core);
            let (socket, mut reached) = (UdpSocket::bind("0.0.0.0:0").unwrap(), BTreeSet::new());
            while calling.try_send(()) != Err(TrySendError::Disconnected(())) {
                for &port in PORTS.as_flattened() {
                    for call in [Call::Connection, Call::Datagrams(BURST)] {
                        match listeners.call(&socket, (ip, port).into(), call) {
                            Ok(agent) => reached.insert((port, call, agent)),
                            Err(fault) => panic!("{call:?} to port {port}: {fault}"),
                        };
                    }
                }
            }
            reached
        })
    });

    // Each port, over both protocols, has led to both of its rule's agents.
    assert_eq!(reached.len(), 4 * 2 * 2, "{reached:?}");
}

/// The first and the last core that this process may use.
fn two_cores() -> [usize; 2] {
    let allowed = sched_getaffinity(None).unwrap();
    let cores: Vec<_> = (0..CpuSet::MAX_CPU)
        .filter(|&core| allowed.is_set(core))
        .collect();
    [cores[0], cores[cores.len() - 1]]
}

/// Keeps the calling thread on one core.
fn move_to(core: usize) {
    let mut cores = CpuSet::new();
    cores.set(core);
    sched_setaffinity(None, &cores).unwrap();
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Call {
    Connection,
    Datagrams(usize),
}

/// One port of one agent. No two rules share a port, so the port tells whose agent it is.
struct Listener {
    /// Which of its rule's two agents.
    agent: usize,
    port: u16,
    tcp: TcpListener,
    udp: UdpSocket,
}

/// The ports of all agents, served by the caller's thread so that no call waits for the scheduler.
struct Listeners {
    all: Vec<Listener>,
    /// TCP and then UDP, for each of `all`.
    polled: Vec<libc::pollfd>,
}

impl Listeners {
    fn open(agents: &[[Pod; 2]; 2]) -> Self {
        let mut all = Vec::new();
        for (pair, ports) in agents.iter().zip(PORTS) {
            for (agent, pod) in pair.iter().enumerate() {
                all.extend(pod.run(|| {
                    ports.map(|port| Listener {
                        agent,
                        port,
                        tcp: TcpListener::bind((pod.ip(), port)).unwrap(),
                        udp: UdpSocket::bind((pod.ip(), port)).unwrap(),
                    })
                }));
            }
        }
        let readable = |fd: RawFd| libc::pollfd {
            fd,
            events: libc::POLLIN,
            revents: 0,
        };
        let polled = all
            .iter()
            .flat_map(|listener| [listener.tcp.as_raw_fd(), listener.udp.as_raw_fd()])
            .map(readable)
            .collect();
        Self { all, polled }
    }

    /// Calls a frontend, and returns which of its rule's agents got the call, or a part of it.
    fn call(&mut self, socket: &UdpSocket, frontend: SocketAddr, call: Call) -> io::Result<usize> {
        match call {
            Call::Connection => {
                let stream = TcpStream::connect(frontend)?;
                // A reset leaves nothing in TIME_WAIT.
                SockRef::from(&stream).set_linger(Some(Duration::ZERO))?;
                let listener = self.wait_for_call(frontend.port())?;
                let _accepted = listener.tcp.accept()?;
                drop(stream);
                Ok(listener.agent)
            }
            Call::Datagrams(mut left) => {
                for _ in 0..left {
                    socket.send_to(&[0], frontend)?;
                }
                loop {
                    let listener = self.wait_for_call(frontend.port())?;
                    let receive = || {
                        SockRef::from(&listener.udp)
                            .recv_with_flags(&mut [], libc::MSG_DONTWAIT)
                            .ok()
                    };
                    left -= iter::from_fn(receive).take(left).count();
                    if left == 0 {
                        return Ok(listener.agent);
                    }
                }
            }
        }
    }

    /// Waits until some listener has a call. Fails unless it is one for `port`.
    fn wait_for_call(&mut self, port: u16) -> io::Result<&Listener> {
        let (count, timeout) = (self.polled.len() as _, PATIENCE.as_millis() as _);
        // SAFETY: the count is that of the entries.
        while unsafe { libc::poll(self.polled.as_mut_ptr(), count, timeout) } < 0 {}
        let ready = self.polled.iter().position(|entry| entry.revents != 0);
        let listener = &self.all[ready.ok_or(io::ErrorKind::TimedOut)? / 2];
        if listener.port != port {
            let reached = listener.udp.local_addr()?;
            return Err(io::Error::other(format!("it reached {reached}")));
        }
        Ok(listener)
    }
}

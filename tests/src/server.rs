//! A stand-in for an agent, which says who it is and whom it sees.
//!
//! A TCP connection gets the line `<id> <peer address>`, and then an echo of all that it sends.
//! A datagram is answered by one that holds that line and then the datagram itself.

use std::io::{self, Write};
use std::net::{Ipv6Addr, Shutdown, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, Weak};
use std::thread::{self, JoinHandle};

use socket2::{Domain, SockRef, Socket, Type};

use crate::Host;

/// Names a [`Server`]; unique in this process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id(pub u32);

impl Id {
    fn next() -> Self {
        static NEXT: AtomicU32 = AtomicU32::new(1);
        Self(NEXT.fetch_add(1, SeqCst))
    }
}

/// Listens on every address of its host. Stopping it closes its connections, as a process's end does.
#[must_use = "the server stops when this is dropped"]
pub struct Server {
    shared: Arc<Shared>,
    listeners: Mutex<Vec<(Socket, JoinHandle<()>)>>,
}

struct Shared {
    id: Id,
    stopped: AtomicBool,
    connections: AtomicUsize,
    datagrams: AtomicUsize,
    open: Mutex<Vec<Weak<TcpStream>>>,
}

impl Host {
    /// Starts a stand-in here, on TCP and UDP at each of `ports`.
    pub fn serve(&self, ports: &[u16]) -> Server {
        let shared = Arc::new(Shared {
            id: Id::next(),
            stopped: AtomicBool::new(false),
            connections: AtomicUsize::new(0),
            datagrams: AtomicUsize::new(0),
            open: Mutex::default(),
        });
        let listen = |port, kind| {
            let socket = bind(port, kind).unwrap_or_else(|error| panic!("bind {port}: {error}"));
            let (handle, shared) = (socket.try_clone().unwrap(), shared.clone());
            let thread = thread::spawn(move || match kind {
                Type::STREAM => shared.accept(&socket.into()),
                _ => shared.answer(&socket.into()),
            });
            (handle, thread)
        };
        let listeners = self.run(|| {
            let both = |&port| [listen(port, Type::STREAM), listen(port, Type::DGRAM)];
            ports.iter().flat_map(both).collect()
        });
        Server {
            shared,
            listeners: Mutex::new(listeners),
        }
    }
}

impl Server {
    pub fn id(&self) -> Id {
        self.shared.id
    }

    /// How many TCP connections it has accepted.
    pub fn connections(&self) -> usize {
        self.shared.connections.load(SeqCst)
    }

    /// How many datagrams it has received.
    pub fn datagrams(&self) -> usize {
        self.shared.datagrams.load(SeqCst)
    }

    pub fn stop(&self) {
        self.shared.stopped.store(true, SeqCst);
        for (socket, thread) in self.listeners.lock().unwrap().drain(..) {
            // This wakes a blocked `accept` or `recv`, although it reports ENOTCONN for UDP.
            let _ = socket.shutdown(Shutdown::Both);
            let _ = thread.join();
        }
        for stream in self
            .shared
            .open
            .lock()
            .unwrap()
            .iter()
            .filter_map(Weak::upgrade)
        {
            let _ = stream.shutdown(Shutdown::Both);
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.stop();
    }
}

impl Shared {
    fn greeting(&self, peer: SocketAddr) -> Vec<u8> {
        let peer = SocketAddr::new(peer.ip().to_canonical(), peer.port());
        format!("{} {peer}\n", self.id.0).into_bytes()
    }

    fn accept(&self, listener: &TcpListener) {
        while !self.stopped.load(SeqCst) {
            let Ok((stream, peer)) = listener.accept() else {
                continue;
            };
            self.connections.fetch_add(1, SeqCst);
            let (stream, greeting) = (Arc::new(stream), self.greeting(peer));
            let mut open = self.open.lock().unwrap();
            open.retain(|stream| stream.strong_count() > 0);
            open.push(Arc::downgrade(&stream));
            thread::spawn(move || {
                stream.set_nodelay(true)?;
                (&*stream).write_all(&greeting)?;
                io::copy(&mut &*stream, &mut &*stream)
            });
        }
    }

    fn answer(&self, socket: &UdpSocket) {
        let mut buffer = vec![0; 1 << 16];
        while !self.stopped.load(SeqCst) {
            // After a shutdown there is no sender's address, which only socket2 tolerates.
            if !SockRef::from(socket)
                .peek_sender()
                .is_ok_and(|peer| peer.is_ipv6())
            {
                continue;
            }
            let Ok((length, peer)) = socket.recv_from(&mut buffer) else {
                continue;
            };
            self.datagrams.fetch_add(1, SeqCst);
            let _ = socket.send_to(&[&self.greeting(peer), &buffer[..length]].concat(), peer);
        }
    }
}

fn bind(port: u16, kind: Type) -> io::Result<Socket> {
    let socket = Socket::new(Domain::IPV6, kind, None)?;
    socket.set_only_v6(false)?;
    socket.set_reuse_address(kind == Type::STREAM)?;
    socket.bind(&SocketAddr::from((Ipv6Addr::UNSPECIFIED, port)).into())?;
    if kind == Type::STREAM {
        socket.listen(1024)?;
    }
    Ok(socket)
}

//! Calls from a host: to a stand-in over TCP or UDP, and over HTTP.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream, UdpSocket};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use ureq::tls::{RootCerts, TlsConfig};

use crate::{Host, Id, PATIENCE};

const TCP_TIMEOUT: Duration = Duration::from_secs(10);
/// Shorter, because silence is the right answer to some datagrams.
const UDP_TIMEOUT: Duration = Duration::from_secs(2);

/// How a call ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Outcome {
    Reached(Id),
    /// ECONNREFUSED.
    Refused,
    /// No answer came.
    TimedOut,
    Failed(ErrorKind),
}

impl From<io::Result<Greeting>> for Outcome {
    fn from(result: io::Result<Greeting>) -> Self {
        match result.map_err(|error| error.kind()) {
            Ok(greeting) => Self::Reached(greeting.id),
            Err(ErrorKind::ConnectionRefused) => Self::Refused,
            Err(ErrorKind::TimedOut | ErrorKind::WouldBlock) => Self::TimedOut,
            Err(kind) => Self::Failed(kind),
        }
    }
}

/// The first line from a stand-in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Greeting {
    pub id: Id,
    /// The caller's address, as the stand-in saw it.
    pub peer: SocketAddr,
}

impl Greeting {
    /// Reads the line, and nothing after it.
    pub fn read(mut source: impl Read) -> io::Result<Self> {
        let (mut line, mut byte) = (String::new(), [0]);
        while !line.ends_with('\n') {
            source.read_exact(&mut byte)?;
            line.push(byte[0].into());
        }
        let parse = |(id, peer): (&str, &str)| {
            Some(Self {
                id: Id(id.parse().ok()?),
                peer: peer.parse().ok()?,
            })
        };
        let greeting = line.trim_end().split_once(' ').and_then(parse);
        greeting.ok_or_else(|| io::Error::new(ErrorKind::InvalidData, line))
    }
}

/// An open TCP connection to a stand-in.
#[derive(Debug)]
pub struct Connection {
    pub stream: TcpStream,
    pub greeting: Greeting,
}

impl Connection {
    /// Connects from the calling thread's host.
    pub fn open(address: SocketAddr) -> io::Result<Self> {
        Self::greet(TcpStream::connect_timeout(&address, TCP_TIMEOUT)?)
    }

    /// Reads the greeting from a socket that is connected already.
    pub fn greet(stream: impl Into<TcpStream>) -> io::Result<Self> {
        let stream = stream.into();
        stream.set_read_timeout(Some(TCP_TIMEOUT))?;
        stream.set_write_timeout(Some(TCP_TIMEOUT))?;
        Ok(Self {
            greeting: Greeting::read(&stream)?,
            stream,
        })
    }

    /// Sends `length` random bytes, and fails unless the same come back.
    pub fn echo(&self, length: usize) -> io::Result<()> {
        let (mut sent, mut received) = (vec![0; length], vec![0; length]);
        fastrand::fill(&mut sent);
        thread::scope(|scope| {
            let writer = scope.spawn(|| (&self.stream).write_all(&sent));
            (&self.stream).read_exact(&mut received)?;
            writer.join().unwrap()
        })?;
        (sent == received)
            .then_some(())
            .ok_or_else(|| io::Error::other("the echo differs"))
    }
}

/// Sends one datagram to a stand-in and checks the echo. Also returns where the answer came from.
pub fn ask(
    socket: &UdpSocket,
    to: SocketAddr,
    payload: &[u8],
) -> io::Result<(Greeting, SocketAddr)> {
    socket.send_to(payload, to)?;
    let mut buffer = vec![0; 1 << 16];
    let (length, from) = socket.recv_from(&mut buffer)?;
    let mut answer = &buffer[..length];
    let greeting = Greeting::read(&mut answer)?;
    (answer == payload)
        .then_some((greeting, from))
        .ok_or_else(|| io::Error::other("the echo differs"))
}

/// `setsockopt`, for the options that socket2 lacks.
pub fn set_option(socket: &impl AsRawFd, level: libc::c_int, name: libc::c_int, value: &[u8]) {
    let length = value.len() as libc::socklen_t;
    // SAFETY: the kernel reads `length` bytes of `value`.
    let result = unsafe {
        libc::setsockopt(
            socket.as_raw_fd(),
            level,
            name,
            value.as_ptr().cast(),
            length,
        )
    };
    assert_eq!(result, 0, "setsockopt: {}", io::Error::last_os_error());
}

/// An HTTP response.
#[derive(Debug)]
pub struct Response {
    pub status: u16,
    pub body: String,
}

impl Response {
    pub(crate) fn read(
        response: Result<ureq::http::Response<ureq::Body>, ureq::Error>,
    ) -> io::Result<Self> {
        let mut response = response.map_err(ureq::Error::into_io)?;
        let mut body = String::new();
        response.body_mut().as_reader().read_to_string(&mut body)?;
        Ok(Self {
            status: response.status().as_u16(),
            body,
        })
    }

    #[track_caller]
    pub fn json(&self) -> crate::Value {
        serde_json::from_str(&self.body).unwrap_or_else(|error| panic!("{error} in {self:?}"))
    }
}

/// An HTTP client that ignores proxy settings and takes any status as an answer.
pub(crate) fn http_client(roots: RootCerts) -> ureq::Agent {
    #[expect(
        deprecated,
        reason = "ring builds in seconds, and the lab has no secrets"
    )]
    let ring = Arc::new(rustls::crypto::ring::default_provider());
    let tls = TlsConfig::builder()
        .root_certs(roots)
        .unversioned_rustls_crypto_provider(ring)
        .build();
    let config = ureq::Agent::config_builder()
        .proxy(None)
        .http_status_as_error(false);
    config
        .timeout_global(Some(PATIENCE))
        .tls_config(tls)
        .build()
        .into()
}

impl Host {
    /// Makes one TCP call to a stand-in.
    pub fn dial(&self, ip: impl Into<IpAddr>, port: u16) -> Outcome {
        self.connect(ip, port)
            .map(|connection| connection.greeting)
            .into()
    }

    /// Opens a TCP connection to a stand-in.
    pub fn connect(&self, ip: impl Into<IpAddr>, port: u16) -> io::Result<Connection> {
        let address = SocketAddr::new(ip.into(), port);
        self.run(|| Connection::open(address))
    }

    /// Sends one datagram from a new, connected socket, so that only the address dialled can answer.
    pub fn dial_udp(&self, ip: impl Into<IpAddr>, port: u16) -> Outcome {
        let address = SocketAddr::new(ip.into(), port);
        let socket = self.udp_socket(address.ip());
        let answer = socket
            .connect(address)
            .and_then(|()| ask(&socket, address, b"hello"));
        answer.map(|(greeting, _)| greeting).into()
    }

    /// An unconnected UDP socket of the family of `like`, with a read timeout.
    pub fn udp_socket(&self, like: IpAddr) -> UdpSocket {
        let any: IpAddr = match like {
            IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
            IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        };
        let socket = self.run(|| UdpSocket::bind((any, 0))).unwrap();
        socket.set_read_timeout(Some(UDP_TIMEOUT)).unwrap();
        socket
    }

    /// Makes a plain HTTP GET on a new connection.
    pub fn http_get(&self, url: &str) -> io::Result<Response> {
        self.run(|| Response::read(http_client(RootCerts::WebPki).get(url).call()))
    }

    /// Makes a plain HTTP PUT on a new connection.
    pub fn http_put(&self, url: &str, body: &str) -> io::Result<Response> {
        self.run(|| Response::read(http_client(RootCerts::WebPki).put(url).send(body)))
    }
}

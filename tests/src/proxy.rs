//! A proxy in front of the API server, which fails on demand and records what passes.
//!
//! The loader speaks plain HTTP to it, one GET a connection, and its token is passed on.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;
use std::time::{Duration, Instant};

use socket2::SockRef;

use crate::{API_PORT, API_V4, Api, Lab, Value, json, wait_until};

/// What the proxy does to a new request.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Fault {
    /// Closes the connection.
    Down,
    /// Never answers.
    Hang,
    /// Waits before each piece of the answer.
    Slow(Duration),
    /// Answers with this HTTP status.
    Status(u16),
    /// Answers 429, with `Retry-After` and this many seconds.
    Throttled(u64),
    /// Answers 200 with something that is not JSON.
    Garbage,
    /// Answers a watch with an event that says 410, as the API server does after a compaction.
    Expired,
    /// Expires watches, and drops the connection halfway through a list of pods.
    TruncatedList,
    /// Expires watches, lists pods one to a page, and answers 500 for each page after the first.
    FirstPageOnly,
    /// Answers 401 to this token.
    Revoked(String),
}

/// A request that the proxy received.
#[derive(Clone, Debug)]
pub struct Request {
    pub at: Instant,
    /// The path and the query.
    pub target: String,
    pub token: String,
    pub fault: Option<Fault>,
}

impl Request {
    pub fn is_watch(&self) -> bool {
        self.target.contains("watch=")
    }

    /// Whether it asks for all objects of its kind on the node, and not just whether a version holds.
    pub fn is_list(&self) -> bool {
        let selects_nothing = ["metadata.name%3D-", "metadata.name%21%3D"];
        !self.is_watch()
            && !selects_nothing
                .iter()
                .any(|part| self.target.contains(part))
    }

    /// Whether it is a list that the API server's cache answers as it is.
    pub fn is_comparison(&self) -> bool {
        self.is_list()
            && self
                .target
                .split(['?', '&'])
                .any(|pair| pair == "resourceVersion=0")
    }

    pub fn is_for_pods(&self) -> bool {
        self.target.contains("/pods")
    }
}

/// Stops on drop.
pub struct FaultProxy {
    listener: TcpListener,
    shared: Arc<Shared>,
}

struct Shared {
    api: Api,
    client: ureq::Agent,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    fault: Option<Fault>,
    open: Vec<Arc<Downstream>>,
    requests: Vec<Request>,
    relayed: Vec<u8>,
}

struct Downstream {
    stream: TcpStream,
    silent: AtomicBool,
}

impl FaultProxy {
    /// Listens in the hub, at the lab's IPv4 gateway.
    pub fn start(lab: &Lab) -> Self {
        let listener = lab
            .hub()
            .run(|| TcpListener::bind((lab.gateway()[0], 0)))
            .unwrap();
        let (api, client) = (lab.api().clone(), lab.api().authority().client());
        let shared = Arc::new(Shared {
            api,
            client,
            state: Mutex::default(),
        });
        let (accepting, serving) = (listener.try_clone().unwrap(), shared.clone());
        lab.hub().thread(move || {
            while let Ok((stream, _)) = accepting.accept() {
                let shared = serving.clone();
                thread::spawn(move || shared.handle(stream));
            }
        });
        Self { listener, shared }
    }

    pub fn address(&self) -> SocketAddr {
        self.listener.local_addr().unwrap()
    }

    /// Writes a kubeconfig that leads [`Api::loader_user`] through the proxy.
    pub fn kubeconfig(&self) -> PathBuf {
        self.kubeconfig_with(json!({"token": self.shared.api.loader_user().token}))
    }

    pub fn kubeconfig_with(&self, credentials: Value) -> PathBuf {
        self.shared
            .api
            .kubeconfig(&format!("http://{}", self.address()), credentials)
    }

    /// Cuts the open connections, and applies `fault` to every new request.
    pub fn fail(&self, fault: Fault) {
        self.shared.state().fault = Some(fault);
        self.cut();
    }

    /// Lets new requests through again.
    pub fn heal(&self) {
        self.shared.state().fault = None;
    }

    /// Closes the open connections.
    pub fn cut(&self) {
        for downstream in self.shared.state().open.drain(..) {
            let _ = downstream.stream.shutdown(Shutdown::Both);
        }
    }

    /// Leaves the open connections open for ever, and sends nothing more on them.
    pub fn silence(&self) {
        for downstream in &self.shared.state().open {
            downstream.silent.store(true, SeqCst);
        }
    }

    pub fn requests(&self) -> Vec<Request> {
        self.shared.state().requests.clone()
    }

    /// Waits for `count` requests that arrived after `since` and meet `condition`.
    #[track_caller]
    pub fn wait_for_requests(
        &self,
        since: Instant,
        count: usize,
        condition: impl Fn(&Request) -> bool,
    ) {
        wait_until("requests at the proxy", || {
            let requests = self.requests();
            requests
                .iter()
                .filter(|request| request.at >= since && condition(request))
                .count()
                >= count
        });
    }

    /// The bodies of the API server's answers so far.
    pub fn relayed(&self) -> String {
        String::from_utf8_lossy(&self.shared.state().relayed).into_owned()
    }
}

impl Drop for FaultProxy {
    fn drop(&mut self) {
        let _ = SockRef::from(&self.listener).shutdown(Shutdown::Both);
        self.cut();
    }
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    fn handle(&self, stream: TcpStream) -> io::Result<()> {
        stream.set_nodelay(true)?;
        let downstream = Arc::new(Downstream {
            stream,
            silent: AtomicBool::new(false),
        });
        let mut request = downstream.read_request()?;
        {
            let mut state = self.state();
            request.fault = state.fault.clone();
            state.requests.push(request.clone());
            state.open.push(downstream.clone());
        }
        let result = self.answer(&request, &downstream);
        if !downstream.silent.load(SeqCst) {
            self.state()
                .open
                .retain(|open| !Arc::ptr_eq(open, &downstream));
        }
        result
    }

    fn answer(&self, request: &Request, to: &Downstream) -> io::Result<()> {
        use Fault::*;

        let mut target = request.target.clone();
        let (mut delay, mut truncate) = (Duration::ZERO, false);
        match &request.fault {
            Some(Down) => return Ok(()),
            Some(Hang) => return (&to.stream).read(&mut [0]).map(drop),
            Some(Slow(pause)) => delay = *pause,
            Some(Status(code)) => return to.reply(*code, &status(*code)),
            Some(Throttled(seconds)) => {
                to.begin(429, &format!("Retry-After: {seconds}\r\n"))?;
                return to.end_with(&status(429));
            }
            Some(Garbage) => return to.reply(200, &"<html>Sign in to this network</html>"),
            Some(Revoked(token)) if *token == request.token => return to.reply(401, &status(401)),
            Some(Expired | TruncatedList | FirstPageOnly) if request.is_watch() => {
                return to.reply(200, &json!({"type": "ERROR", "object": status(410)}));
            }
            Some(TruncatedList) => truncate = request.is_for_pods(),
            Some(FirstPageOnly) if target.contains("continue=") => {
                return to.reply(500, &status(500));
            }
            Some(FirstPageOnly) if request.is_for_pods() => target = one_to_a_page(&target),
            Some(Expired | FirstPageOnly | Revoked(_)) | None => {}
        }

        let upstream = (self
            .client
            .get(format!("https://{API_V4}:{API_PORT}{target}")))
        .header("Authorization", format!("Bearer {}", request.token));
        let upstream = upstream.config().timeout_global(None).build();
        let mut response = upstream.call().map_err(ureq::Error::into_io)?;
        to.begin(response.status().as_u16(), "")?;
        let mut body = response.body_mut().as_reader();
        let mut piece = Vec::new();
        if truncate {
            body.read_to_end(&mut piece)?;
            return to.chunk(&piece[..piece.len() / 2]);
        }
        piece.resize(1 << 16, 0);
        loop {
            let length = body.read(&mut piece)?;
            thread::sleep(delay);
            to.chunk(&piece[..length])?;
            self.state().relayed.extend(&piece[..length]);
            if length == 0 {
                return Ok(());
            }
        }
    }
}

impl Downstream {
    fn read_request(&self) -> io::Result<Request> {
        let lines = BufReader::new(&self.stream).lines();
        let head = lines.take_while(|line| !line.as_ref().is_ok_and(String::is_empty));
        let head = head.collect::<io::Result<Vec<_>>>()?;
        let target = head
            .first()
            .and_then(|line| line.strip_prefix("GET ")?.split(' ').next());
        let token = head
            .iter()
            .find_map(|line| Some(line.split_once(": Bearer ")?.1));
        Ok(Request {
            at: Instant::now(),
            target: target.ok_or(io::ErrorKind::InvalidData)?.into(),
            token: token.unwrap_or_default().into(),
            fault: None,
        })
    }

    fn send(&self, bytes: &[u8]) -> io::Result<()> {
        if self.silent.load(SeqCst) {
            Ok(())
        } else {
            (&self.stream).write_all(bytes)
        }
    }

    fn begin(&self, code: u16, more_headers: &str) -> io::Result<()> {
        let headers =
            "Content-Type: application/json\r\nTransfer-Encoding: chunked\r\nConnection: close";
        self.send(format!("HTTP/1.1 {code} \r\n{more_headers}{headers}\r\n\r\n").as_bytes())
    }

    /// An empty chunk ends the body.
    fn chunk(&self, bytes: &[u8]) -> io::Result<()> {
        self.send(&[format!("{:x}\r\n", bytes.len()).as_bytes(), bytes, b"\r\n"].concat())
    }

    fn reply(&self, code: u16, body: &impl std::fmt::Display) -> io::Result<()> {
        self.begin(code, "")?;
        self.end_with(body)
    }

    fn end_with(&self, body: &impl std::fmt::Display) -> io::Result<()> {
        self.chunk(format!("{body}\n").as_bytes())?;
        self.chunk(&[])
    }
}

/// The API server's form of an error.
fn status(code: u16) -> Value {
    let reason = match code {
        401 => "Unauthorized",
        403 => "Forbidden",
        410 => "Expired",
        429 => "TooManyRequests",
        _ => "InternalError",
    };
    json!({
        "apiVersion": "v1", "kind": "Status", "metadata": {}, "status": "Failure",
        "code": code, "reason": reason, "message": format!("{reason} from the fault proxy"),
    })
}

/// A list from the watch cache, which a resource version asks for, would ignore the limit.
fn one_to_a_page(target: &str) -> String {
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    let kept = |pair: &&str| !pair.starts_with("limit=") && !pair.starts_with("resourceVersion");
    let pairs: Vec<_> = query.split('&').filter(kept).collect();
    format!("{path}?limit=1&{}", pairs.join("&"))
}

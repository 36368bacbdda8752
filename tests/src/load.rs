//! Continuous TCP calls, for scenarios in which none may fail.

use std::collections::HashSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use socket2::SockRef;

use crate::{Connection, Host, Outcome, wait_until};

/// Leaves most of a core to the loader, and still catches a gap of a millisecond.
const PAUSE: Duration = Duration::from_micros(300);

/// One call of a [`Load`].
#[derive(Clone, Copy, Debug)]
pub struct Call {
    pub began: Instant,
    pub ended: Instant,
    pub outcome: Outcome,
}

/// Dials a stand-in over and over, one call at a time.
#[must_use = "the load stops when this is dropped"]
pub struct Load {
    calls: Arc<Mutex<Vec<Call>>>,
    stopped: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Load {
    /// Returns once the first calls have been made.
    pub fn start(from: &Host, ip: IpAddr, port: u16) -> Self {
        let calls = Arc::new(Mutex::new(Vec::new()));
        let stopped = Arc::new(AtomicBool::new(false));
        let (record, stop) = (calls.clone(), stopped.clone());
        let thread = from.thread(move || {
            while !stop.load(SeqCst) {
                let call = call(SocketAddr::new(ip, port));
                record.lock().unwrap().push(call);
                thread::sleep(PAUSE);
            }
        });
        let load = Self {
            calls,
            stopped,
            thread: Some(thread),
        };
        load.advance();
        load
    }

    /// Waits until the call in flight, and a few after it, have ended.
    #[track_caller]
    pub fn advance(&self) {
        let made = || self.calls.lock().unwrap().len();
        let goal = made() + 5;
        wait_until("more calls", || made() >= goal);
    }

    /// Makes a few more calls, and returns all since the start or the last `take`.
    pub fn take(&self) -> Vec<Call> {
        self.advance();
        std::mem::take(&mut self.calls.lock().unwrap())
    }

    /// Like [`Self::take`], but gives each distinct outcome once, in the order first seen.
    pub fn outcomes(&self) -> Vec<Outcome> {
        let mut seen = HashSet::new();
        let outcomes = self.take().into_iter().map(|call| call.outcome);
        outcomes.filter(|outcome| seen.insert(*outcome)).collect()
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.stopped.store(true, SeqCst);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

fn call(address: SocketAddr) -> Call {
    let began = Instant::now();
    let greeting = Connection::open(address).and_then(|connection| {
        // Close with a reset, or TIME_WAIT would use up the caller's ports.
        SockRef::from(&connection.stream).set_linger(Some(Duration::ZERO))?;
        Ok(connection.greeting)
    });
    Call {
        began,
        ended: Instant::now(),
        outcome: greeting.into(),
    }
}

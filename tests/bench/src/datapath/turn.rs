//! One route's turn, timed against a yardstick.
//!
//! Switching routes takes a tenth of a second, and a shared machine's speed drifts faster than that.
//! So each batch is followed, on the same core, by the same batch over the direct route of a twin
//! node that never changes. The drift cancels in the quotient of the two.

use std::ffi::CString;
use std::sync::Mutex;
use std::sync::mpsc::{self, Receiver, Sender};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity, set_name};

use super::traffic::{Agent, Traffic};
use super::{Route, Site, Workload};
use crate::stats::Samples;

const WARM_UP: usize = 3;
const BATCHES: usize = 21;

/// What a turn found for one workload.
pub struct Reading {
    pub workload: Workload,
    /// The route's cost in yardsticks.
    pub relative: f64,
    /// The yardstick's in microseconds.
    pub yardstick: f64,
}

/// A thread in the twin's calling pod. It ends when this is dropped.
pub(super) struct Yardstick {
    requests: Sender<Workload>,
    times: Mutex<Receiver<f64>>,
}

impl Yardstick {
    pub fn start(twin: &Site) -> Self {
        let ((requests, requested), (answers, times)) = (mpsc::channel(), mpsc::channel());
        let (site, agent) = (twin.clone(), Agent::listen(twin));
        twin.caller.thread(move || {
            occupy_core("yardstick");
            let mut current = None;
            for workload in requested {
                // New sockets in each turn, as the routes have.
                current.take_if(|(running, _)| *running != workload);
                let open = || Traffic::open(&site, &agent, Route::Direct, workload).unwrap();
                let (_, traffic) = current.get_or_insert_with(|| (workload, open()));
                answers.send(traffic.time().unwrap()).unwrap();
            }
        });
        let times = Mutex::new(times);
        Self { requests, times }
    }

    fn time(&self, workload: Workload) -> f64 {
        self.requests.send(workload).unwrap();
        self.times.lock().unwrap().recv().unwrap()
    }
}

pub(super) fn take(site: &Site, route: Route, yardstick: &Yardstick) -> Vec<Reading> {
    let agent = Agent::listen(site);
    let read = |workload| {
        let failed = |error| -> ! { panic!("{workload:?} on {route:?}: {error}") };
        let mut traffic =
            Traffic::open(site, &agent, route, workload).unwrap_or_else(|e| failed(e));
        let mut pair = |_| {
            (
                traffic.time().unwrap_or_else(|e| failed(e)),
                yardstick.time(workload),
            )
        };
        let pairs: Vec<_> = (0..WARM_UP + BATCHES).map(&mut pair).collect();
        let pairs = pairs[WARM_UP..].iter();
        Reading {
            workload,
            relative: Samples::from_iter(pairs.clone().map(|(own, twin)| own / twin)).median(),
            yardstick: Samples::from_iter(pairs.map(|(_, twin)| *twin)).median(),
        }
    };
    site.caller.run(|| {
        occupy_core(&route.key());
        let mut workloads = [&Workload::TO_AGENT[..], &Workload::UNRELATED].concat();
        workloads.retain(|workload| workload.runs_on(route));
        fastrand::shuffle(&mut workloads);
        workloads.into_iter().map(read).collect()
    })
}

/// Binds this thread to the last core, and names it for `perf report --sort comm`.
fn occupy_core(name: &str) {
    let (allowed, mut one) = (sched_getaffinity(None).unwrap(), CpuSet::new());
    one.set(
        (0..CpuSet::MAX_CPU)
            .rfind(|cpu| allowed.is_set(*cpu))
            .unwrap(),
    );
    sched_setaffinity(None, &one).unwrap();
    set_name(&CString::new(name).unwrap()).unwrap();
}

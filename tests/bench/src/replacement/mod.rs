//! Replacing the agent on a real kubelet: its hostPort and its redirect race to the same `listen()`.

mod agent;
mod caller;
mod site;
mod tally;

use std::time::SystemTime;

use clap::ValueEnum;
use lab::json;

use self::site::{Event, Site};
use self::tally::Tally;
use crate::Scale;
use crate::report::{Report, Table, grouped};
use crate::stats::Samples;

/// Where the agent listens, and the two ports of the node that lead there.
const AGENT_PORT: u16 = 8500;
const HOST_PORT: u16 = 8500;
const REDIRECTED_PORT: u16 = 8501;

/// One replacement as the caller saw it: through the hostPort, and through the redirect.
type Race = [Tally; 2];

/// The pods run the benchmark's own binary.
#[derive(Clone, Copy, ValueEnum)]
pub enum Role {
    Agent,
    Caller,
}

impl Role {
    pub fn play(self) {
        match self {
            Self::Agent => agent::serve(),
            Self::Caller => caller::race(),
        }
    }
}

pub fn measure(scale: &Scale, report: &mut Report) {
    let site = Site::start();
    // Events take turns, so no pod loses its sandbox twice: the kubelet would back off for 10 s.
    let rounds: Vec<_> = (0..scale.races)
        .map(|_| Event::ALL.map(|event| site.race(event)))
        .collect();

    let mut table = Table::new(&[
        "Event",
        "Route",
        "Back after `listen()`, median",
        "Longest",
        "Calls",
        "Hung before the veth was gone",
        "Hung after",
        "Failed once back",
    ]);
    for (index, event) in Event::ALL.into_iter().enumerate() {
        let races: Vec<_> = rounds.iter().map(|round| round[index]).collect();
        for (route, name) in ["hostPort", "consul-redirect"].into_iter().enumerate() {
            let tallies: Vec<_> = races.iter().map(|race| race[route]).collect();
            add_route(event, name, &tallies, &mut table, report);
        }
        judge_delay(event, &races, report);
    }
    judge_hangs(rounds.as_flattened(), report);
    let title = format!(
        "Replacing the agent on a real kubelet, {} rounds",
        scale.races
    );
    report.table(&title, table);
}

fn add_route(event: Event, route: &str, tallies: &[Tally], table: &mut Table, report: &mut Report) {
    let back = Samples::from_iter(tallies.iter().map(|tally| tally.back_ms));
    let sum = |count: fn(&Tally) -> usize| tallies.iter().map(count).sum();
    let counts = [
        ("calls", sum(|tally| tally.calls)),
        ("hung_before_veth_gone", sum(|tally| tally.hung_before)),
        ("hung_after_veth_gone", sum(|tally| tally.hung_after)),
        ("failed_once_back", sum(|tally| tally.failed_once_back)),
    ];
    let times = [back.median(), back.max()].map(|time| format!("{time:.1} ms"));
    let cells = [event.name().into(), route.into()].into_iter().chain(times);
    table.row(cells.chain(counts.map(|(_, count)| grouped(count))));

    let figures = report.figure(&["replacement", event.name(), route]);
    figures["ms_after_listen"] = back.json();
    for (key, count) in counts {
        figures[key] = json!(count);
    }
}

fn judge_delay(event: Event, races: &[Race], report: &mut Report) {
    let delay = |[theirs, ours]: &Race| ours.back_ms - theirs.back_ms;
    let delays = Samples::from_iter(races.iter().map(delay));
    *report.figure(&["replacement", event.name(), "ms_after_host_port"]) = delays.json();
    report.target(
        &format!("New agent reached after hostPort, {}", event.name()),
        "at most 10 ms, by median",
        &format!(
            "{:+.1} ms, longest {:+.1} ms",
            delays.median(),
            delays.max()
        ),
        delays.median() <= 10.0,
    );
}

fn judge_hangs(races: &[Race], report: &mut Report) {
    let hung = |route: usize| races.iter().map(|race| race[route].hung_after).sum();
    let [theirs, ours] = [0, 1].map(hung);
    report.target(
        "Calls that hang once the agent's veth is gone",
        "none",
        &format!("{}, hostPort {}", grouped(ours), grouped(theirs)),
        ours == 0,
    );
}

/// Microseconds on a clock that all pods share.
fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_micros() as u64
}

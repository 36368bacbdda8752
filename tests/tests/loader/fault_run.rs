//! Every fault in a seeded order, mixed with agent replacements, under continuous load.
//!
//! `LAB_FAULT_ROUNDS` makes the run longer, and `LAB_SEED` picks another order. A round has each
//! fault once, and takes about half a minute.

use std::ops::Range;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use fastrand::Rng;
use lab::{
    CHILD_PROGRAMS, Call, Fault, FaultProxy, Id, Lab, Launch, Load, Node, Pod, Reached, Refused,
    SOCKET_PROGRAMS, Signal,
};
use lab::{eventually, json, scratch, tools, variant};

use crate::assert_in_order;

const CLOSED_PORT: u16 = 9;

#[derive(Clone, Debug)]
enum Step {
    Restart(Signal),
    KillWhileStarting,
    SecondLoader,
    Api(Fault),
    RestartInOutage,
    Silence,
    RotateToken,
    RemovePin,
    DetachLink,
    Sweep,
    DeleteEntry,
    AlterEntry,
}

fn every_step() -> Vec<Step> {
    let api = [401, 410, 429, 500].map(Fault::Status).into_iter().chain([
        Fault::Down,
        Fault::Slow(Duration::from_millis(100)),
        Fault::TruncatedList,
        Fault::FirstPageOnly,
    ]);
    let others = [
        Step::Restart(Signal::KILL),
        Step::Restart(Signal::TERM),
        Step::KillWhileStarting,
        Step::SecondLoader,
        Step::RestartInOutage,
        Step::Silence,
        Step::RotateToken,
        Step::RemovePin,
        Step::DetachLink,
        Step::Sweep,
        Step::DeleteEntry,
        Step::AlterEntry,
    ];
    api.map(Step::Api).chain(others).collect()
}

/// When a call may reach an agent: from its creation until its successor is applied.
struct Term {
    agent: Id,
    from: Instant,
    until: Option<Instant>,
}

struct Run {
    rng: Rng,
    node: Node,
    proxy: FaultProxy,
    launch: Launch,
    token_file: PathBuf,
    loads: [Load; 2],
    agent: Pod,
    /// Replaced agents, which serve until their successor is applied.
    leaving: Vec<Pod>,
    terms: Vec<Term>,
    /// When the frontend was unmapped on purpose, so that calls may be refused.
    unmapped: Vec<Range<Instant>>,
}

impl Run {
    /// Starts one of the two binaries, so that half of all restarts are upgrades or rollbacks.
    fn spawn_loader(&mut self, port: u16) -> lab::Loader {
        let binary = if self.rng.bool() {
            variant().into()
        } else {
            tools::product()
        };
        self.launch.clone().binary(binary).listen(port).spawn()
    }

    /// Replaces the agent up to twice, and does not wait for the loader.
    fn churn(&mut self) {
        for _ in 0..self.rng.u8(0..=2) {
            let (from, ready) = (Instant::now(), self.rng.bool());
            let builder = self.node.agent();
            let new = if ready { builder } else { builder.unready() }.create();
            self.terms.push(Term {
                agent: new.id(),
                from,
                until: None,
            });
            self.agent.delete_object();
            self.leaving.push(std::mem::replace(&mut self.agent, new));
        }
    }

    fn inject(&mut self, step: Step) {
        let (node, began) = (self.node.clone(), Instant::now());
        match step {
            Step::Restart(signal) => {
                let loader = node.loader();
                loader.signal(signal);
                loader.wait();
                self.churn();
                self.spawn_loader(9851);
            }
            Step::KillWhileStarting => {
                node.loader().kill();
                for _ in 0..3 {
                    self.churn();
                    let loader = self.spawn_loader(9851);
                    thread::sleep(Duration::from_millis(self.rng.u64(0..100)));
                    loader.kill();
                }
                self.spawn_loader(9851);
            }
            Step::SecondLoader => {
                let second = self.spawn_loader(9852);
                self.churn();
                assert!(!second.wait().success());
            }
            Step::Api(fault) => {
                self.proxy.fail(fault);
                self.churn();
                self.proxy
                    .wait_for_requests(began, 1, |request| request.is_for_pods());
                self.proxy.heal();
            }
            Step::RestartInOutage => {
                self.proxy.fail(Fault::Down);
                node.loader().kill();
                self.churn();
                let since = Instant::now();
                self.spawn_loader(9851);
                self.proxy.wait_for_requests(since, 3, |_| true);
                self.proxy.heal();
            }
            Step::Silence => {
                self.proxy.silence();
                self.churn();
                self.proxy
                    .wait_for_requests(began, 1, |request| request.is_for_pods());
            }
            Step::RotateToken => {
                let old = fs::read_to_string(&self.token_file).unwrap();
                let new = node.api().admin().token;
                fs::rename(scratch::file("token", &new), &self.token_file).unwrap();
                self.proxy.fail(Fault::Revoked(old));
                self.churn();
                self.proxy.wait_for_requests(began, 1, |request| {
                    request.is_for_pods() && request.token == new
                });
            }
            Step::RemovePin => {
                let pins = node.pins();
                fs::remove_file(self.rng.choice(&pins).unwrap()).unwrap();
                self.churn();
                eventually(|| node.pins(), pins);
            }
            Step::DetachLink => {
                let link = node.link_pin(node.pods_cgroup(), "connect4");
                node.bpftool(&format!("link detach pinned {}", link.display()));
                self.churn();
                eventually(|| node.pod_programs().len(), CHILD_PROGRAMS.len());
            }
            Step::Sweep => {
                node.root_cgroup().sweep().unwrap();
                self.churn();
                eventually(|| node.cgroup_programs().len(), SOCKET_PROGRAMS.len());
            }
            Step::DeleteEntry => {
                node.delete_mapping((node.ip(), 8501).into());
                self.churn();
                eventually(|| node.mappings().len(), 3);
                self.unmapped.push(began..Instant::now());
            }
            Step::AlterEntry => {
                let altered = (
                    (node.ip(), 8501).into(),
                    (self.agent.ip(), CLOSED_PORT).into(),
                );
                node.write_mapping(altered.0, altered.1);
                self.churn();
                eventually(|| node.mappings().contains(&altered), false);
                self.unmapped.push(began..Instant::now());
            }
        }
    }

    /// Waits for the current agent to be applied, and gives the old ones' addresses to other pods.
    fn settle(&mut self) {
        self.node.loader().wait_ready();
        self.node.wait_for_backend(&self.agent);
        let applied = Instant::now();
        for term in self
            .terms
            .iter_mut()
            .filter(|term| term.agent != self.agent.id())
        {
            term.until.get_or_insert(applied);
        }
        self.loads.iter().for_each(Load::advance);
        for old in self.leaving.drain(..) {
            old.stop();
            self.node.workload().ip(old.ip()).ports(&[8501]).create();
        }
        assert_in_order(&self.node, &self.agent);
    }

    fn is_right(&self, call: &Call) -> bool {
        let overlaps = |from, until: Option<Instant>| {
            from <= call.ended && until.is_none_or(|until| call.began <= until)
        };
        match call.outcome {
            Reached(id) => self
                .terms
                .iter()
                .any(|term| term.agent == id && overlaps(term.from, term.until)),
            Refused => self
                .unmapped
                .iter()
                .any(|gap| overlaps(gap.start, Some(gap.end))),
            _ => false,
        }
    }
}

fn round(seed: u64) {
    let lab = Lab::start();
    let (node, proxy) = (lab.node(), FaultProxy::start(&lab));
    let agent = node.agent().create();
    let terms = vec![Term {
        agent: agent.id(),
        from: Instant::now(),
        until: None,
    }];
    let token_file = scratch::file("token", lab.api().loader_user().token);
    let kubeconfig = proxy.kubeconfig_with(json!({"tokenFile": token_file}));
    let launch = node
        .launch()
        .kubeconfig(kubeconfig)
        .args(["--watch-timeout=2"]);
    launch.start();
    let loads = [
        Load::start(&node.pod(), node.ip(), 8501),
        Load::start(&node, node.ip(), 8501),
    ];
    let rng = Rng::with_seed(seed);
    let mut run = Run {
        rng,
        node,
        proxy,
        launch,
        token_file,
        loads,
        agent,
        leaving: Vec::new(),
        terms,
        unmapped: Vec::new(),
    };

    let mut steps = every_step();
    run.rng.shuffle(&mut steps);
    for step in steps {
        println!("seed {seed}: {step:?}");
        run.inject(step);
        run.settle();
        for call in run.loads.iter().flat_map(Load::take) {
            assert!(run.is_right(&call), "with LAB_SEED={seed}: {call:?}");
        }
    }
}

fn setting(name: &str, default: u64) -> u64 {
    env::var(name).map_or(default, |value| {
        value
            .parse()
            .unwrap_or_else(|_| panic!("{name} is no number"))
    })
}

#[test]
fn no_call_fails_or_reaches_a_wrong_pod() {
    let first = setting("LAB_SEED", 8501);
    (first..first + setting("LAB_FAULT_ROUNDS", 1).max(1)).for_each(round);
}

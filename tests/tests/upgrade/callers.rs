//! Callers on both paths: some that never stop, and a round of calls to count.

use lab::packet::call::Call;
use lab::packet::site::{GOSSIP, STATS, Site};
use lab::packet::traffic::Traffic;
use lab::{Connection, Id, Load, Pod, Reached, Refused, Status, eventually};

use crate::installation::{GRPC, HTTPS};

/// Continuous calls on both paths, and connections that stay open.
pub struct Callers {
    agent: Id,
    packets: Traffic,
    loads: Vec<(Call, Load)>,
    open: Vec<(Call, Connection)>,
}

impl Callers {
    pub fn start(site: &Site, agent: &Pod) -> Self {
        let load = |call: Call| {
            let load = Load::start(&call.caller, call.to.ip(), call.to.port());
            (call, load)
        };
        let mut callers = Self {
            agent: agent.id(),
            packets: Traffic::start(site, agent),
            loads: socket_calls(site, HTTPS).into_iter().map(load).collect(),
            open: Vec::new(),
        };
        callers.assert_undisturbed();
        callers
    }

    /// Asserts that no call has failed, and that every connection works and shows the address that
    /// it dialled. Each time it opens more, so that later checks cover those of each release.
    #[track_caller]
    pub fn assert_undisturbed(&mut self) {
        self.packets.assert_unbroken();
        for (call, load) in &self.loads {
            assert_eq!(load.outcomes(), [Reached(self.agent)], "{call}");
            self.open.push((call.clone(), call.connect()));
        }
        for (call, connection) in &self.open {
            call.expect(connection.echo(1000));
            assert_eq!(call.expect(connection.stream.peer_addr()), call.to);
        }
    }
}

/// A call in each family from a pod, and from a process in the root cgroup itself.
fn socket_calls(site: &Site, port: u16) -> Vec<Call> {
    let root = site.node.with_cgroup(site.node.root_cgroup().clone());
    [
        site.calls_from(&site.pod, port),
        site.calls_from(&root, port),
    ]
    .concat()
}

/// Makes one call from each caller to each frontend that has no other traffic.
#[track_caller]
pub fn call_round(site: &Site, agent: &Pod) {
    for call in socket_calls(site, GRPC) {
        let connection = call.connect();
        assert_eq!(connection.greeting.id, agent.id(), "{call}");
        assert_eq!(call.expect(connection.stream.peer_addr()), call.to);
    }
    for call in site.calls(GOSSIP) {
        call.assert_reaches(agent.id());
    }
}

/// Asserts that those frontends have counted each call of that many rounds once, and nothing else.
#[track_caller]
pub fn assert_counted(site: &Site, status: &Status, rounds: u64) {
    for &ip in site.node.ips() {
        for (frontend, callers) in [
            (status.frontend(ip, GRPC), 2),
            (status.frontend(ip, GOSSIP), 3),
            (status.udp_frontend(ip, GOSSIP), 3),
        ] {
            let counters = frontend["counters"].as_object().unwrap();
            let total: u64 = counters.values().map(|n| n.as_u64().unwrap()).sum();
            assert_eq!(counters["redirected"], rounds * callers, "{frontend}");
            assert_eq!(total, rounds * callers, "{frontend}");
        }
    }
}

/// Waits until `agent` answers on both paths.
#[track_caller]
pub fn wait_for_agent(site: &Site, agent: &Pod) {
    for call in socket_calls(site, HTTPS) {
        eventually(|| call.dial(), Reached(agent.id()));
    }
    for call in site.calls(STATS) {
        call.wait_for_udp(agent.id());
    }
    site.assert_served_by(agent);
}

/// Waits until calls on both paths get to the node itself, and not to a live agent or a refusal.
#[track_caller]
pub fn wait_for_no_redirect(site: &Site) {
    let listener = site.node.serve(&[HTTPS, STATS]);
    for call in [socket_calls(site, HTTPS), site.calls(STATS)].concat() {
        eventually(|| call.dial(), Reached(listener.id()));
    }
    for call in site.calls(GOSSIP) {
        let outcome = call.caller.dial_udp(call.to.ip(), GOSSIP);
        assert_eq!(outcome, Refused, "{call}");
    }
}

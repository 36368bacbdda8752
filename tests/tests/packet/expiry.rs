//! A flow that is over must not capture a later call from the same address and port.

use std::net::{SocketAddr, UdpSocket};
use std::thread::sleep;
use std::time::Duration;

use lab::{ask, eventually};

use crate::call::{ANSWER_TIMEOUT, Call};
use crate::flows::{SOURCE_PORT, abort, connect_from_the_port};
use crate::patched::with_lifetime;
use crate::site::{GOSSIP, STATS, STATS_TARGET, on_every_site};

fn bind_the_port(call: &Call) -> UdpSocket {
    let socket = call
        .caller
        .run(|| UdpSocket::bind((call.from(), SOURCE_PORT)))
        .unwrap();
    socket.set_read_timeout(Some(ANSWER_TIMEOUT)).unwrap();
    socket
}

#[test]
fn a_closed_connection_does_not_capture_a_call_that_is_only_observed() {
    on_every_site(|site| {
        let (_agent, listener) = (site.serve(), site.node.serve(&[STATS]));
        let calls = site.forwarded_calls(STATS);
        calls
            .iter()
            .for_each(|call| abort(connect_from_the_port(call)));

        site.loader().terminate();
        site.launch().args(["--observe"]).start();

        for call in &calls {
            let connection = connect_from_the_port(call);
            assert_eq!(connection.greeting.id, listener.id(), "{call}");
            call.expect(connection.echo(100));
        }
    });
}

#[test]
fn a_pod_that_inherits_a_callers_address_can_call_the_agent_directly() {
    on_every_site(|site| {
        let agent = site.serve();
        for call in site.calls_from(&site.pod, STATS) {
            abort(connect_from_the_port(&call));
            call.expect(ask(&bind_the_port(&call), call.to, b"redirected"));
        }

        site.pod.stop();
        let heir = site.node.sandbox_at(site.pod.ip());

        for call in site.calls_from(&heir, GOSSIP) {
            call.wait_for_udp(agent.id());
            let direct = call.towards(&agent, STATS_TARGET);
            direct.expect(connect_from_the_port(&direct).echo(100));
            let (_, from) = direct.expect(ask(&bind_the_port(&direct), direct.to, b"direct"));
            assert_eq!(from, direct.to);
        }
    });
}

#[test]
fn an_idle_udp_flow_lapses_and_an_idle_connection_does_not() {
    const LIFETIME: Duration = Duration::from_millis(1500);
    let binary = with_lifetime(LIFETIME);
    on_every_site(|site| {
        let agent = site.agent().ports(&[GOSSIP]).create();
        site.launch().binary(&binary).start();
        let connections: Vec<_> = site
            .forwarded_calls(GOSSIP)
            .iter()
            .map(Call::connect)
            .collect();
        let call = &site.calls_from(&site.pod, STATS)[0];
        let backend = SocketAddr::new(agent.ip(), STATS_TARGET);
        let (server, sender) = (
            agent.run(|| UdpSocket::bind(backend)).unwrap(),
            call.unconnected(),
        );
        server.set_read_timeout(Some(ANSWER_TIMEOUT)).unwrap();
        let source_of_an_answer_after = |pause| {
            sender.send();
            let (_, caller) = server.recv_from(&mut []).unwrap();
            sleep(pause);
            server.send_to(b"answer", caller).unwrap();
            sender.socket.recv_from(&mut []).unwrap().1
        };

        assert_eq!(source_of_an_answer_after(LIFETIME), backend);
        eventually(|| source_of_an_answer_after(Duration::ZERO), call.to);
        connections
            .iter()
            .for_each(|connection| connection.echo(100).unwrap());
    });
}

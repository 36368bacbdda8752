//! What a node says of hostPort's callers after a time in which it could not listen.

use std::collections::BTreeSet;
use std::net::UdpSocket;

use lab::{Host, Lab, Node, Reached, Signal, Value, eventually, json};

use crate::callers::{
    agent_with_host_ports, allow_from, line, outline, seen, subscribers, wait_until_listening,
};
use crate::reports::Reporter;

/// A window that is this long is told from one that has just begun.
const OLD_WINDOW_SECONDS: u64 = 3;

fn window(seen: &Value) -> u64 {
    seen["window_seconds"].as_u64().unwrap()
}

fn wait_for_an_old_window(node: &Node) -> u64 {
    wait_until_listening(node);
    eventually(|| window(&seen(node)) >= OLD_WINDOW_SECONDS, true);
    window(&seen(node))
}

fn named(caller: &Host, node: &Node) -> BTreeSet<String> {
    [line(
        caller.ip(),
        (node.ip(), 8501),
        &allow_from(caller.ip()),
    )]
    .into()
}

/// Stops the loader, and makes more calls than its socket holds events. The rules would serve them.
fn stop_and_overflow(node: &Node) {
    node.loader().signal(Signal::STOP);
    node.run(|| {
        for port in 20_000..24_000 {
            let socket = UdpSocket::bind((node.ip(), port)).unwrap();
            socket.send_to(b"", (node.ip(), 8301)).unwrap();
        }
    });
    assert!(subscribers(node)[0][1] > 0, "no event was lost");
}

const OBSERVING: [&str; 3] = ["--observe", "--port=8501", "--port=8301/udp"];

#[test]
fn a_caller_whose_event_a_young_loader_lost_is_named() {
    let lab = Lab::start();
    let (node, outside) = (lab.node().redirecting_with(&OBSERVING), lab.outside());
    let agent = agent_with_host_ports(&node);
    wait_until_listening(&node);

    stop_and_overflow(&node);
    assert_eq!(outside.dial(node.ip(), 8501), Reached(agent.id()));
    node.loader().signal(Signal::CONT);

    eventually(|| outline(&seen(&node)), named(&outside, &node));
}

#[test]
fn the_window_starts_anew_when_events_were_lost_or_off() {
    let lab = Lab::start();
    let (node, outside) = (lab.node().redirecting_with(&OBSERVING), lab.outside());
    let agent = agent_with_host_ports(&node);
    let before = wait_for_an_old_window(&node);

    stop_and_overflow(&node);
    assert_eq!(outside.dial(node.ip(), 8501), Reached(agent.id()));
    // As if the stop had outlasted the call's entry, so that no dump can find it.
    node.sh("conntrack -F");
    node.loader().signal(Signal::CONT);
    eventually(|| window(&seen(&node)) < before, true);

    node.sysctl("net/netfilter/nf_conntrack_events", "0");
    eventually(|| seen(&node)["blind"].is_object(), true);
    let before = wait_for_an_old_window(&node);
    node.sysctl("net/netfilter/nf_conntrack_events", "1");
    let status = node.wait_for_status("sight", |status| {
        status["host_port_callers"]["blind"].is_null()
    });
    assert!(
        window(&status["host_port_callers"]) < before,
        "{}",
        status.0
    );
}

#[test]
fn callers_outlast_a_restart_of_the_loader_while_the_agent_is_replaced() {
    let lab = Lab::start();
    let (node, outside) = (lab.node().redirecting(), lab.outside());
    let agent = agent_with_host_ports(&node);
    wait_until_listening(&node);
    assert_eq!(outside.dial(node.ip(), 8501), Reached(agent.id()));
    let named = named(&outside, &node);
    eventually(|| outline(&seen(&node)), named.clone());

    agent.delete();
    node.sh("conntrack -F");
    node.wait_for_no_backend();
    node.loader().terminate();
    let reporter = Reporter::on(&node).entitled();
    reporter.launch("next").start();
    let report = reporter.wait_for_report("readiness", |report| report["ready"] == true);
    assert_eq!(outline(&report["host_port_callers"]), named);
    assert_eq!(report["host_port_callers"]["window_seconds"], json!(0));
    assert_eq!(subscribers(&node).len(), 0);

    let agent = agent_with_host_ports(&node);
    eventually(|| window(&seen(&node)) > 0, true);
    assert_eq!(outline(&seen(&node)), named);

    agent.delete();
    node.agent().start();
    eventually(|| seen(&node), Value::Null);
}

//! `--observe`: plans and counts, and changes no call.

use lab::{Lab, Reached, Refused, assert_says};

#[test]
fn a_wrong_selector_is_counted_and_refuses_nothing() {
    let lab = Lab::start();
    let node = lab
        .node()
        .redirecting_with(&["--observe", "--selector=app=consul,component=clinet"]);
    let (agent, pod) = (node.agent().create(), node.pod());
    // What portmap does for a hostPort.
    let dnat = format!(
        "-d {} -p tcp --dport 8501 -j DNAT --to-destination {}",
        node.ip(),
        agent.ip()
    );
    node.sh(&format!("iptables -t nat -A PREROUTING {dnat}; iptables -t nat -A POSTROUTING -m conntrack --ctstate DNAT -j MASQUERADE"));

    assert_eq!(pod.dial(node.ip(), 8501), Reached(agent.id()));

    let metrics = node.loader().metrics();
    assert_eq!(
        metrics.sum("calls_total", &[("outcome", "would_refuse")]),
        1.0
    );
    assert_eq!(metrics.sum("calls_total", &[]), 1.0);
    assert_says(
        &node.cli(&["status"]).ok(),
        &["observing only", "1 would_refuse", "has component=client"],
    );
}

#[test]
fn calls_are_redirected_only_while_the_loader_is_not_observing() {
    let lab = Lab::start();
    let node = lab.node().redirecting_with(&["--observe"]);
    let (agent, pod) = (node.agent().start(), node.pod());
    assert_eq!(
        pod.dial(node.ip(), 8501),
        Refused,
        "nothing listens on the node"
    );
    assert_eq!(
        node.status().frontend(node.ip(), 8501)["counters"]["would_redirect"],
        1
    );
    assert_says(&node.launch().doctor().ok(), &["would reach"]);

    for (flags, outcome) in [(&[][..], Reached(agent.id())), (&["--observe"], Refused)] {
        node.loader().terminate();
        node.launch().args(flags).start();
        assert_eq!(pod.dial(node.ip(), 8501), outcome);
    }
}

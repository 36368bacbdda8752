//! The finding `unanswered`.

use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use lab::{Lab, Reached, assert_says, eventually};

use crate::warnings;

#[test]
fn a_pod_that_may_reach_only_the_node_is_reported_with_a_fix_that_serves_it() {
    let lab = Lab::start();
    let node = lab.node();
    let launch = node.launch().args(["--port=8501"]);
    launch.start();
    let (agent, pod) = (node.agent().start(), node.pod());
    pod.sh(&format!(
        "iptables -A OUTPUT -d {} -j DROP",
        node.pod_ranges()[0].trunc()
    ));
    let frontend = SocketAddr::new(node.ip(), 8501);
    let call = || pod.run(|| TcpStream::connect_timeout(&frontend, Duration::from_millis(100)));
    let findings = || warnings(node.status().frontend(node.ip(), 8501)).join(" ");

    for _ in 0..3 {
        assert_eq!(findings(), "");
        call().unwrap_err();
    }
    eventually(findings, "unanswered".into());
    let backend = SocketAddr::new(agent.ip(), 8501).to_string();
    let fix = [agent.name(), &backend, "allow that address"];
    let status = node.cli(&["status"]).ok();
    assert_says(&status, &fix);
    assert!(!status.contains("datapath: packet"), "{status}");
    node.loader().wait_for_log(&fix);

    node.loader().kill();
    let metrics = launch.start().metrics();
    assert_eq!(
        metrics.sum("calls_total", &[("outcome", "unanswered")]),
        3.0
    );
    let labels = [("code", "unanswered"), ("severity", "warning")];
    assert_eq!(metrics.sum("findings", &labels), 1.0);

    pod.sh(&format!(
        "iptables -I OUTPUT -d {} -p tcp --dport 8501 -j ACCEPT",
        agent.ip()
    ));
    assert_eq!(pod.dial(node.ip(), 8501), Reached(agent.id()));
}

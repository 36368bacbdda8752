//! The loader and `status` find the same.

use std::fs;

use lab::{Fault, FaultProxy, Lab, Node, Refused, scratch};

/// Asserts what the critical alert needs: no backend, and a count of refusals that rises.
#[track_caller]
fn assert_alarming(node: &Node) {
    let metric = |name, labels: &[_]| node.loader().metrics().sum(name, labels);
    let refused = || metric("calls_total", &[("outcome", "refused")]);
    assert_eq!(metric("backend_present", &[]), 0.0);
    let before = refused();
    assert_eq!(node.dial(node.ip(), 8501), Refused);
    assert_eq!(refused(), before + 1.0);
}

#[test]
fn when_the_agent_goes_in_an_outage_before_or_after_a_restart_of_the_loader() {
    for goes_first in [true, false] {
        let lab = Lab::start();
        let (node, proxy) = (lab.node(), FaultProxy::start(&lab));
        let agent = node.agent().create();
        let launch = node.launch().kubeconfig(proxy.kubeconfig());
        launch.start();
        proxy.fail(Fault::Down);
        node.wait_for_agreement(&["watch_failed"]);
        if goes_first {
            agent.delete();
            node.wait_for_agreement(&["watch_failed", "no_usable_pod"]);
            assert_alarming(&node);
        }

        node.loader().kill();
        launch.spawn();
        node.wait_for_agreement(&["no_view"]);
        if !goes_first {
            agent.delete();
            node.wait_for_agreement(&["no_view", "interface_gone"]);
        }
        assert_alarming(&node);

        proxy.heal();
        node.wait_for_agreement(&["no_pod_matches"]);
    }
}

#[test]
fn on_faults_of_the_rules_and_of_the_agent() {
    let lab = Lab::start();
    let rules = r#"[{name: a, ports: [8500, "8501:missing", 8502]}, {name: b, ports: [8500]}]"#;
    let (node, config) = (lab.node(), scratch::file("rules", rules));
    let server = node.agent().labels(&[]).ports(&[]);
    server.host_port(8502).create();
    node.agent().create();
    let flag = format!("--config={}", config.display());
    node.launch().args([flag]).start();

    fs::write(&config, "rules: 1").unwrap();
    node.wait_for_agreement(&[
        "rule_conflict",
        "no_such_port",
        "host_port_held",
        "config_invalid",
    ]);
}

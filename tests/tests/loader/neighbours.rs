//! Sharing a node with other eBPF programs, and with a second loader.

use lab::{Lab, Load, Reached, variant, wait_until};

use crate::assert_in_order;
use crate::foreign::Firewall;

#[test]
fn another_program_on_the_cgroup_and_the_interface_keeps_working() {
    let lab = Lab::start();
    for (attach, firewall_first) in [
        ("auto", true),
        ("auto", false),
        ("clsact", true),
        ("clsact", false),
    ] {
        let node = lab.node();
        let (agent, pod) = (node.agent().create(), node.pod());
        let launch = node
            .launch()
            .args(["--port=8501", "--port=8501/udp", "--tc-attach", attach]);
        let early = firewall_first.then(|| Firewall::install(&node, &pod));
        launch.start();
        let firewall = early.unwrap_or_else(|| Firewall::install(&node, &pod));
        let assert_both_work = || {
            firewall.assert_works();
            assert_eq!(pod.dial(node.ip(), 8501), Reached(agent.id()));
            assert_eq!(pod.dial_udp(node.ip(), 8501), Reached(agent.id()));
        };

        assert_both_work();
        node.loader().kill();
        launch.binary(variant()).start().kill();
        assert_both_work();
        node.cli(&["uninstall"]).ok();
        firewall.assert_works();
    }
}

#[test]
fn a_second_loader_gives_up_and_changes_nothing() {
    let lab = Lab::start();
    let node = lab.node().redirecting();
    let agent = node.agent().start();
    let programs = node.cgroup_programs();
    let load = Load::start(&node.pod(), node.ip(), 8501);

    let message = node
        .launch()
        .binary(variant())
        .listen(9852)
        .args(["--selector=app=other"])
        .fail();

    assert!(
        message.contains(node.pin_dir().to_str().unwrap()),
        "{message}"
    );
    assert_eq!(node.cgroup_programs(), programs);
    assert_eq!(load.outcomes(), [Reached(agent.id())]);
}

#[test]
fn of_loaders_that_start_together_one_stays() {
    let lab = Lab::start();
    let node = lab.node();
    let agent = node.agent().create();

    let loaders = [9851, 9852, 9853, 9854].map(|port| node.launch().listen(port).spawn());
    wait_until("one loader", || {
        loaders.iter().filter(|loader| loader.is_running()).count() == 1
    });

    node.loader().wait_ready();
    assert_in_order(&node, &agent);
}

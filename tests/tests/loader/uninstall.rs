//! `uninstall` removes all that is ours, and nothing else.

use std::fs;

use lab::{Lab, Reached, Refused, eventually, finish, scratch, tools};

use crate::assert_in_order;
use crate::foreign::Firewall;

#[test]
fn it_leaves_nothing_and_is_safe_to_repeat() {
    let lab = Lab::start();
    let node = lab.node().redirecting();
    let (agent, pod, listener) = (node.agent().start(), node.pod(), node.serve(&[8501]));
    let open = pod.connect(node.ip(), 8502).unwrap();
    node.loader().terminate();
    let programs = [node.cgroup_programs(), node.pod_programs()].concat();
    let map = node.bpftool(&format!(
        "map show pinned {}",
        node.pin("maps/redirects").display()
    ));

    for _ in 0..2 {
        node.cli(&["uninstall"]).ok();
        assert_eq!([node.cgroup_programs(), node.pod_programs()], [[], []]);
        assert!(!node.pin_dir().exists());
        assert_eq!(pod.dial(node.ip(), 8501), Reached(listener.id()));
    }
    let objects = programs
        .iter()
        .map(|program| format!("prog show id {}", program.id));
    for object in objects.chain([format!("map show id {}", map["id"])]) {
        eventually(
            || finish(node.command("bpftool").args(object.split(' '))).code == Some(0),
            false,
        );
    }
    assert_eq!(open.greeting.id, agent.id());
    open.echo(1000).unwrap();
}

#[test]
fn it_refuses_while_a_loader_runs() {
    let lab = Lab::start();
    let node = lab.node().redirecting();
    let agent = node.agent().start();

    let message = node.cli(&["uninstall"]).error();
    assert!(message.contains("loader"), "{message}");
    assert_in_order(&node, &agent);
}

#[test]
fn it_spares_other_pins_in_its_directory_and_other_installations() {
    let lab = Lab::start();
    let node = lab.node().redirecting_with(&["--port=8501"]);
    let (agent, pod) = (node.agent().start(), node.pod());
    node.loader().terminate();
    let second = scratch::bpffs().join(scratch::unique("second"));
    node.launch().pin_dir(second).args(["--port=8502"]).start();
    let firewall = Firewall::install(&node, &pod);
    let stray = node.pin_dir().join("not-ours");
    fs::rename(&firewall.connect_pin, &stray).unwrap();

    node.cli(&["uninstall"]).ok();

    assert_eq!(node.pins(), [stray]);
    firewall.assert_works();
    assert_eq!(pod.dial(node.ip(), 8501), Refused);
    assert_eq!(pod.dial(node.ip(), 8502), Reached(agent.id()));
}

#[test]
fn it_deletes_nothing_outside_bpffs() {
    let lab = Lab::start();
    let node = lab.node();
    let directory = scratch::directory("plain");
    let file = directory.join("v1/maps/redirects");
    fs::create_dir_all(file.parent().unwrap()).unwrap();
    fs::write(&file, "precious").unwrap();

    let message = finish(
        node.command(tools::product())
            .args(["uninstall", "--pin-dir"])
            .arg(&directory),
    )
    .error();

    assert!(message.contains("bpffs"), "{message}");
    assert_eq!(fs::read_to_string(file).unwrap(), "precious");
}

//! The hostPorts that a client-side patch gets wrong, and what `strip-host-ports` says of them.

use std::fs;

use lab::workstation::Deployer::{Helm3, Helm4, Kubectl};
use lab::workstation::{Deployer, Workstation};
use lab::{Lab, Value, assert_says, json};

const WARNING: &str = "a client-side patch leaves hostPort";

/// On the shared API server, another scenario's release would refuse ports that it does not serve.
fn unguarded_lab() -> Lab {
    Lab::with_private_api(&[])
}

/// Installs an agent with these ports, then strips and restores it by client-side patches. Asserts
/// that the strip warns just if they go wrong, and that its commands mend that. Returns whether it warned.
fn strip_and_restore(lab: &Lab, deployer: Deployer, ports: &Value) -> bool {
    let namespace = lab.api().namespace();
    let labels = json!({"app": "agent"});
    let containers = json!([
        {"name": "first", "image": "stand-in", "ports": [{"containerPort": 53}]},
        {"name": "main", "image": "stand-in", "ports": ports},
    ]);
    let manifest = json!({
        "apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": "agent"},
        "spec": {
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": {"containers": containers}},
        },
    });
    let workstation = |deployer| {
        let desk = Workstation::new(lab.api(), deployer);
        fs::create_dir_all(desk.file("chart/templates")).unwrap();
        fs::write(
            desk.file("chart/Chart.yaml"),
            "{apiVersion: v2, name: agent, version: 1.0.0}",
        )
        .unwrap();
        fs::write(
            desk.file("chart/templates/agent.yaml"),
            format!("{manifest:#}"),
        )
        .unwrap();
        desk
    };
    let flag = format!("--daemonset={namespace}/agent");
    let helm = format!("helm upgrade --install agent ./chart -n {namespace}");
    let apply = format!("kubectl apply -n {namespace} -f");
    let (restore, strip) = match deployer {
        Helm3 => (
            helm.clone(),
            format!(
                "{helm} --post-renderer deploy/post-renderer/strip-host-ports --post-renderer-args={flag}"
            ),
        ),
        Helm4 => (
            helm.clone(),
            format!(
                "HELM_PLUGINS=deploy {helm} --post-renderer strip-host-ports --post-renderer-args={flag}"
            ),
        ),
        Kubectl => (
            format!("{apply} chart/templates"),
            format!(
                "consul-redirect strip-host-ports {flag} < chart/templates/agent.yaml | {apply} -"
            ),
        ),
    };
    workstation(Helm3).follow(&restore).ok();
    let desk = workstation(deployer);

    let live = || {
        let path = format!("/apis/apps/v1/namespaces/{namespace}/daemonsets/agent");
        lab.api().get(&path)["spec"]["template"]["spec"]["containers"].clone()
    };
    let before = live();
    let mut stripped = before.clone();
    for port in stripped[1]["ports"].as_array_mut().unwrap() {
        port.as_object_mut().unwrap().remove("hostPort");
    }

    let run = desk.follow(&strip);
    let said = run.stderr.clone();
    run.ok();
    let warned = said.contains(WARNING);
    let is_command = |line: &&str| line.starts_with("  kubectl ");
    let mut mends = said.lines().filter(is_command);
    let mut mend = |expected: &Value| {
        assert_eq!(
            live() != *expected,
            warned,
            "{deployer:?}, {ports}: {said}{}",
            live()
        );
        if warned {
            assert_says(&said, &["--force", "caBundle"]);
            desk.follow(mends.next().unwrap()).ok();
            assert_eq!(live(), *expected, "{deployer:?}, {ports}");
        }
    };
    mend(&stripped);
    // A later upgrade leaves it so.
    desk.follow(&strip).ok();
    assert_eq!(live(), stripped, "{deployer:?}, {ports}");
    desk.follow(&restore).ok();
    mend(&before);

    // The command also serves ahead of the upgrade, so that no pod starts half stripped.
    if let Some(ahead) = said.lines().find(is_command) {
        desk.follow(ahead).ok();
        desk.follow(&strip).ok();
        assert_eq!(live(), stripped, "{deployer:?}, {ports}");
    }
    warned
}

fn port(number: u16, protocol: &str, host_port: Option<u16>) -> Value {
    let mut port = json!({"containerPort": number, "protocol": protocol});
    if let Some(host_port) = host_port {
        port["hostPort"] = json!(host_port);
    }
    port
}

#[test]
fn the_commands_that_it_prints_mend_what_each_tool_gets_wrong() {
    let lab = unguarded_lab();
    let ports = json!([
        {"containerPort": 80, "hostPort": 8080, "hostIP": "127.0.0.1", "name": "http"},
        port(53, "TCP", Some(53)),
        port(53, "UDP", Some(53)),
    ]);
    for deployer in [Helm3, Helm4, Kubectl] {
        assert!(strip_and_restore(&lab, deployer, &ports));
    }
}

#[test]
fn it_warns_only_of_a_host_port_that_follows_another_port_of_its_number() {
    let lab = unguarded_lab();
    for (ports, is_confused) in [
        ([port(53, "TCP", None), port(53, "UDP", Some(53))], true),
        ([port(53, "TCP", Some(53)), port(53, "UDP", None)], false),
        ([port(53, "TCP", Some(53)), port(53, "TCP", Some(54))], true),
        (
            [port(53, "TCP", Some(53)), port(54, "UDP", Some(53))],
            false,
        ),
    ] {
        for deployer in [Helm3, Kubectl] {
            assert_eq!(
                strip_and_restore(&lab, deployer, &json!(ports)),
                is_confused
            );
        }
    }
}

//! `doctor`: each failure comes with its fix.

use lab::{Finished, Lab, assert_says, eventually, scratch};

/// Asserts that doctor failed and that each failure has a fix. Returns the failures with their fixes.
#[track_caller]
fn failures(doctor: Finished) -> String {
    assert_eq!(doctor.code, Some(1), "{}", doctor.stdout);
    let lines: Vec<_> = doctor.stdout.lines().chain([""]).collect();
    let failed = lines.windows(2).filter(|pair| pair[0].starts_with("FAIL"));
    failed
        .inspect(|pair| assert!(pair[1].trim_start().starts_with("fix: "), "{pair:?}"))
        .map(|pair| pair.join("\n") + "\n")
        .collect()
}

#[test]
fn on_a_sound_node_it_passes_with_a_real_call_through_each_of_the_loaders_frontends() {
    let lab = Lab::start();
    let node = lab
        .node()
        .redirecting_with(&["--port=1:8501", "--port=2:8502"]);
    let agent = node.agent().start();

    let report = node.launch().doctor().ok();
    assert!(
        report.lines().all(|line| line.starts_with("ok")),
        "{report}"
    );
    assert_says(
        &report,
        &[
            "kernel",
            "privileges",
            "cgroup",
            "bpffs",
            "RBAC",
            ":1/tcp",
            ":2/tcp",
        ],
    );
    eventually(|| agent.server().connections(), 2);
}

#[test]
fn it_tells_a_missing_agent_from_one_that_does_not_listen() {
    let lab = Lab::start();
    let node = lab.node().redirecting();
    assert_says(
        &failures(node.launch().doctor()),
        &["no agent", "no pod in namespace consul"],
    );

    let agent = node.agent().ports(&[8501, 8502]).silent().start();
    let _https = agent.serve(&[8501]);
    let doctor = node.launch().doctor();
    assert_says(
        &doctor.stdout,
        &[":8500 (pod", "neither declares nor serves"],
    );
    let failed = failures(doctor);
    assert_says(&failed, &[":8502/tcp", "refused", "listens on its pod IP"]);
    assert!(
        !failed.contains(":8500") && !failed.contains(":8501"),
        "{failed}"
    );
}

#[test]
fn it_names_each_fault_of_the_set_up() {
    let lab = Lab::start();
    let node = lab.node();
    node.agent().create();
    let (launch, plain) = (node.launch(), scratch::directory("plain"));
    let powerless = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"];

    for (launch, fault) in [
        (launch.clone(), ["loader", "consul-redirect run"]),
        (
            launch.clone().kubeconfig(lab.api().user().kubeconfig()),
            ["RBAC", "list and watch"],
        ),
        (
            launch.clone().node_name("elsewhere"),
            ["not found", "--node-name"],
        ),
        (launch.clone().cgroup(&plain), ["cgroup2", "--cgroup"]),
        (launch.clone().pin_dir(&plain), ["bpffs", "mount -t bpf"]),
        (launch.clone().under(&powerless), ["privileges", "root"]),
    ] {
        assert_says(&failures(launch.doctor()), &fault);
    }
    assert!(!node.pin_dir().exists(), "doctor changes nothing");
}

#[test]
fn it_finds_a_plan_that_a_dead_loader_left_behind() {
    let lab = Lab::start();
    let node = lab.node().redirecting();
    let old = node.agent().start();
    node.loader().kill();
    old.delete_object();
    node.agent().create();

    assert_says(
        &failures(node.launch().doctor()),
        &["not running", "no longer give"],
    );
}

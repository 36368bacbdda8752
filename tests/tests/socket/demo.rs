//! `cargo xtask demo`.

use std::fs;
use std::path::Path;
use std::process::Command;

use lab::{Process, Signal, scratch, wait_until};

fn start() -> Process {
    // A shell's background job ignores SIGINT, and its children inherit that.
    let demo = Process::spawn(
        Command::new("env").args(["--default-signal=INT", env!("CARGO_BIN_EXE_demo")]),
    );
    demo.wait_for_log(&["1. With no hostPort"]);
    demo
}

/// Waits until the demo's cgroup, and so every process of it, and its mounts are gone.
fn assert_cleans_up(demo: &Process) {
    let footprint = scratch::footprint(demo.pid());
    wait_until("the clean-up", || {
        !footprint.iter().any(|path| path.exists())
    });
    let mounts = fs::read_to_string("/proc/self/mounts").unwrap();
    let mut mount_points = mounts
        .lines()
        .map(|line| Path::new(line.split(' ').nth(1).unwrap()));
    assert!(!mount_points.any(|path| path.starts_with(&footprint[1])));
}

#[test]
fn the_demo_shows_consul_answering_in_a_screenful() {
    let demo = start();
    assert!(demo.wait().success());

    let log = demo.log();
    let answers: Vec<_> = log
        .lines()
        .filter_map(|line| Some(line.split_once(" -> ")?.1))
        .collect();
    let refused = "connection refused";
    assert_eq!(
        answers,
        [
            refused,
            refused,
            "consul-a",
            "consul-b",
            refused,
            "consul-a2",
            "consul-b",
            "consul-b",
            refused,
        ]
    );
    assert!(
        log.lines().count() <= 32 && log.lines().all(|line| line.len() <= 100),
        "{log}"
    );
    assert_cleans_up(&demo);
}

#[test]
fn the_demo_cleans_up_on_ctrl_c() {
    let demo = start();
    demo.wait_for_log(&["-> consul-b"]);
    assert!(
        scratch::footprint(demo.pid())
            .iter()
            .all(|path| path.exists())
    );

    demo.signal(Signal::INT);
    assert!(!demo.wait().success());
    assert_cleans_up(&demo);
}

//! What the loader and the programs log.

use lab::{Lab, Loader, Reached, Refused, wait_for};

/// Waits for a line after the first `skip` that contains all of `parts`.
#[track_caller]
fn wait_for_line(loader: &Loader, skip: usize, parts: &[&str]) {
    wait_for(&format!("a log line with {parts:?}"), || {
        let log = loader.log();
        let found = log
            .lines()
            .skip(skip)
            .any(|line| parts.iter().all(|part| line.contains(part)));
        found.then_some(()).ok_or(log)
    });
}

#[test]
fn at_debug_level_the_programs_report_each_decision() {
    let lab = Lab::start();
    let node = lab.node().redirecting_with(&["--log-level=debug"]);
    let (loader, pod) = (node.loader(), node.pod());
    let frontend = format!("{}:8501", node.ip());

    let seen = loader.log().lines().count();
    assert_eq!(pod.dial(node.ip(), 8501), Refused);
    wait_for_line(&loader, seen, &["refused", &frontend]);

    let agent = node.agent().start();
    let backend = format!("{}:8501", agent.ip());
    wait_for_line(&loader, seen, &[&frontend, agent.name()]);
    let seen = loader.log().lines().count();
    assert_eq!(pod.dial(node.ip(), 8501), Reached(agent.id()));
    wait_for_line(&loader, seen, &["redirected", &frontend, &backend]);
}

#[test]
fn otherwise_calls_log_nothing() {
    let lab = Lab::start();
    let node = lab.node();
    let (agent, pod) = (node.agent().create(), node.pod());
    // Programs that were loaded at debug level must not outlast it.
    node.launch()
        .args(["--log-level=debug"])
        .start()
        .terminate();
    let loader = node.launch().start();
    let before = loader.log();

    for _ in 0..50 {
        assert_eq!(pod.dial(node.ip(), 8501), Reached(agent.id()));
    }
    loader.terminate();
    let added = &loader.log()[before.len()..];
    assert!(!added.contains("8501"), "{added}");
}

#[test]
fn each_change_is_one_line_that_says_what_and_why() {
    let lab = Lab::start();
    let node = lab.node().redirecting_with(&["--port=8501"]);
    let (loader, frontend) = (node.loader(), format!("{}:8501", node.ip()));
    wait_for_line(&loader, 0, &[&frontend, "no pod"]);

    let seen = loader.log().lines().count();
    let agent = node.agent().start();
    wait_for_line(
        &loader,
        seen,
        &[&frontend, agent.name(), &agent.ip().to_string()],
    );

    let seen = loader.log().lines().count();
    node.workload().namespace("consul").create();
    agent.patch(lab::json!({"metadata": {"annotations": {"note": "changes no plan"}}}));
    agent.delete_object();
    wait_for_line(&loader, seen, &[&frontend, "no pod"]);
    assert_eq!(loader.log().lines().count(), seen + 1, "{}", loader.log());
}

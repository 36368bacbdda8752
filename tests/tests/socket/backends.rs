//! Which pod becomes the backend.

use lab::{Family, Lab, Node, Pod, Reached, Refused, Shape, Value, json, timestamp, wait_until};

const BEFORE_BOOT: &str = "2001-01-01T00:00:00Z";

/// Waits until a pod created now is newer than `pod`. Creation times are whole seconds.
fn let_age(node: &Node, pod: &Pod) {
    let object = node.api().get(&pod.path());
    wait_until("the next second", || {
        object["metadata"]["creationTimestamp"] != timestamp()
    });
}

fn started_before_boot(status: &mut Value) {
    status["startTime"] = json!(BEFORE_BOOT);
    status["containerStatuses"][0]["state"]["running"]["startedAt"] = json!(BEFORE_BOOT);
}

#[test]
fn an_unready_agent_still_serves() {
    let lab = Lab::start();
    let node = lab.node().redirecting();
    let agent = node.agent().unready().start();

    assert_eq!(node.pod().dial(node.ip(), 8501), Reached(agent.id()));
}

#[test]
fn a_terminating_agent_still_serves() {
    let lab = Lab::start();
    let node = lab.node().redirecting();
    let agent = node.agent().unready().terminating().start();

    assert_eq!(node.pod().dial(node.ip(), 8501), Reached(agent.id()));
}

#[test]
fn agents_rank_by_ready_then_not_terminating_then_newest() {
    let lab = Lab::start();
    let node = lab.node();
    let ready = node.agent().create();
    let_age(&node, &ready);
    let (newer, ready_terminating) = (node.agent().create(), node.agent().terminating().create());
    let unready = node.agent().unready().create();
    let_age(&node, &unready);
    let unready_terminating = node.agent().unready().terminating().create();
    let (node, pod) = (node.clone().redirecting(), node.pod());

    for agent in [
        newer,
        ready,
        ready_terminating,
        unready,
        unready_terminating,
    ] {
        node.wait_for_backend(&agent);
        assert_eq!(pod.dial(node.ip(), 8501), Reached(agent.id()));
        agent.delete_object();
    }
    node.wait_for_no_backend();
    assert_eq!(pod.dial(node.ip(), 8501), Refused);
}

#[test]
fn a_restarted_loader_breaks_a_tie_the_same_way() {
    let lab = Lab::start();
    let node = lab.node();
    let agents = [(); 4].map(|()| node.agent().create());
    let node = node.redirecting();
    let first = node.dial(node.ip(), 8501);
    assert!(agents.iter().any(|agent| first == Reached(agent.id())));

    for _ in 0..3 {
        node.loader().terminate();
        node.cli(&["uninstall"]).ok();
        node.launch().start();
        assert_eq!(node.dial(node.ip(), 8501), first);
    }
}

#[test]
fn a_finished_pod_is_left_out() {
    let lab = Lab::start();
    let node = lab.node().redirecting();
    for phase in ["Succeeded", "Failed"] {
        let agent = node.agent().start();
        agent.patch_status(json!({"phase": phase}));
        let status = node.wait_for_no_backend();

        assert_eq!(node.dial(node.ip(), 8501), Refused);
        assert_eq!(
            status.frontend(node.ip(), 8501)["reason"]["code"],
            "no_usable_pod"
        );
    }
}

#[test]
fn a_pod_is_left_out_until_it_has_an_ip() {
    let lab = Lab::start();
    let node = lab.node();
    let agent = node
        .agent()
        .edit(|pod| pod["status"] = json!({"phase": "Pending"}))
        .create();
    let node = node.redirecting();
    assert_eq!(node.dial(node.ip(), 8501), Refused);

    agent.patch_status(json!({"podIP": agent.ip(), "podIPs": [{"ip": agent.ip()}]}));
    node.wait_for_backend(&agent);
    assert_eq!(node.dial(node.ip(), 8501), Reached(agent.id()));
}

#[test]
fn status_from_before_the_boot_is_left_out_until_a_container_starts() {
    let lab = Lab::start();
    let node = lab.node();
    let agent = node.agent().create();
    let fresh = node.api().get(&agent.path())["status"].take();
    let mut stale = fresh.clone();
    started_before_boot(&mut stale);
    agent.patch_status(stale);
    let node = node.redirecting();
    assert_eq!(node.dial(node.ip(), 8501), Refused);

    // A kubelet keeps `startTime` across a reboot.
    agent.patch_status(json!({"containerStatuses": fresh["containerStatuses"]}));
    node.wait_for_backend(&agent);
    assert_eq!(node.dial(node.ip(), 8501), Reached(agent.id()));
}

#[test]
fn after_a_step_of_the_clock_a_first_loader_serves_the_agent_whose_container_the_node_has() {
    let lab = Lab::start();
    let node = lab.node();
    let report = |pod: &Pod, container: &str| {
        let mut status = node.api().get(&pod.path())["status"].take();
        started_before_boot(&mut status);
        status["containerStatuses"][0]["containerID"] = json!(format!("containerd://{container}"));
        pod.patch_status(status);
    };
    let agent = node.agent().unready().create();
    let container = agent.cgroup().child("cri-containerd-0f3a");
    let name = container.path().file_name().unwrap().to_str().unwrap();
    report(&agent, name.rsplit('-').next().unwrap());
    // This one would rank first. Its status is an earlier boot's, and a stranger has its address.
    report(&node.agent().create(), "0f3b");

    let launch = node.launch();
    launch.start();
    assert_eq!(node.pod().dial(node.ip(), 8501), Reached(agent.id()));
    launch.doctor().ok();
}

#[test]
fn an_accepted_backend_is_not_dropped_for_looking_stale() {
    let lab = Lab::start();
    let node = lab.node().redirecting();
    let agent = node.agent().start();

    // This is how a step of the node's clock looks.
    let mut status = node.api().get(&agent.path())["status"].take();
    started_before_boot(&mut status);
    agent.patch_status(status);
    agent.set_ready(false);
    node.wait_for_status("the change", |s| {
        s.frontend(node.ip(), 8501)["backend"]["ready"] == false
    });
    assert_eq!(node.dial(node.ip(), 8501), Reached(agent.id()));

    node.loader().kill();
    node.launch().start();
    assert_eq!(node.dial(node.ip(), 8501), Reached(agent.id()));
}

#[test]
fn traffic_follows_a_pod_whose_ip_changes() {
    let lab = Lab::start();
    let node = lab.node().redirecting();
    let agent = node.agent().start();
    let sandbox = node.sandbox();
    let restarted = sandbox.serve(&[8501]);

    agent.patch_status(json!({"podIP": sandbox.ip(), "podIPs": [{"ip": sandbox.ip()}]}));
    let backend = format!("{}:8501", sandbox.ip());
    node.wait_for_status("the new IP", |s| {
        s.frontend(node.ip(), 8501)["backend"]["address"] == backend
    });
    assert_eq!(node.dial(node.ip(), 8501), Reached(restarted.id()));
}

#[test]
fn a_family_that_the_agent_lacks_is_refused() {
    let lab = Lab::start();
    let node = lab.node_with(Shape::Routed, Family::Dual).redirecting();
    let only_ipv4 = |pod: &mut Value| pod["status"]["podIPs"].as_array_mut().unwrap().truncate(1);
    let (agent, pod) = (node.agent().edit(only_ipv4).start(), node.pod());

    assert_eq!(pod.dial(node.ip(), 8501), Reached(agent.id()));
    assert_eq!(pod.dial(node.ipv6(), 8501), Refused);
    assert_eq!(
        node.status().frontend(node.ipv6(), 8501)["reason"]["code"],
        "no_ip_of_family"
    );
}

#[test]
fn an_open_connection_stays_with_the_old_agent() {
    let lab = Lab::start();
    let node = lab.node().redirecting();
    let (old, pod) = (node.agent().unready().start(), node.pod());
    let open = pod.connect(node.ip(), 8501).unwrap();
    let new = node.agent().start();

    assert_eq!(pod.dial(node.ip(), 8501), Reached(new.id()));
    assert_eq!(open.greeting.id, old.id());
    assert_eq!(open.stream.peer_addr().unwrap(), (node.ip(), 8501).into());
    open.echo(4 << 20).unwrap();
}

#[test]
fn the_namespace_and_a_set_based_selector_can_be_chosen() {
    let lab = Lab::start();
    let (node, namespace) = (lab.node(), lab.api().namespace());
    let daemon = || node.agent().namespace(&namespace);
    node.agent().labels(&[("app", "otel")]).create();
    daemon()
        .labels(&[("app", "otel"), ("canary", "yes")])
        .create();
    daemon().labels(&[("app", "other")]).create();
    let agent = daemon().labels(&[("app", "otel")]).unready().create();
    node.launch()
        .args([
            "--namespace",
            &namespace,
            "--selector",
            "app in (otel, statsd),!canary",
        ])
        .start();

    assert_eq!(node.pod().dial(node.ip(), 8501), Reached(agent.id()));
}

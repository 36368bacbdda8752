//! The API server fails in every way, and the last plan stays until a whole new view arrives.

use std::fs;
use std::time::{Duration, Instant};

use lab::{Fault, FaultProxy, Lab, Launch, Load, Node, Reached, Request};
use lab::{json, scratch, wait_until};

use crate::assert_in_order;

fn through(proxy: &FaultProxy, node: &Node) -> Launch {
    node.launch().kubeconfig(proxy.kubeconfig())
}

fn is_pod_watch(request: &Request) -> bool {
    request.is_watch() && request.is_for_pods()
}

/// Starts a loader and waits until its pod watch is open.
fn start_watching(proxy: &FaultProxy, launch: Launch) -> lab::Loader {
    let since = Instant::now();
    let loader = launch.start();
    proxy.wait_for_requests(since, 1, is_pod_watch);
    loader
}

/// Replaces the agent during `fault`. The old plan must stay until the fault ends, the error must
/// be counted as `kind`, and the change must be applied afterwards.
#[track_caller]
fn assert_rides_out(fault: Fault, kind: &str) {
    let lab = Lab::start();
    let (node, proxy) = (lab.node(), FaultProxy::start(&lab));
    let old = node.agent().create();
    let loader = start_watching(&proxy, through(&proxy, &node).args(["--watch-timeout=1"]));
    let load = Load::start(&node.pod(), node.ip(), 8501);

    let since = Instant::now();
    proxy.fail(fault);
    let new = node.agent().create();
    old.delete_object();
    // A second request shows that the loader is done with the first.
    proxy.wait_for_requests(since, 2, |request| {
        request.is_for_pods() && request.fault.is_some()
    });
    wait_until(kind, || {
        loader.metrics().sum("api_errors_total", &[("kind", kind)]) > 0.0
    });
    assert_eq!(load.outcomes(), [Reached(old.id())]);
    assert_eq!(loader.get("/healthz").unwrap().status, 200);
    node.wait_for_agreement(&["watch_failed"]);

    load.advance();
    proxy.heal();
    proxy.cut();
    node.wait_for_backend(&new);
    assert_eq!(load.outcomes(), [Reached(old.id()), Reached(new.id())]);
    assert_in_order(&node, &new);
}

#[test]
fn dropped_connections() {
    assert_rides_out(Fault::Down, "unreachable");
}

#[test]
fn no_answer() {
    assert_rides_out(Fault::Hang, "timeout");
}

#[test]
fn status_401() {
    assert_rides_out(Fault::Status(401), "unauthorized");
}

#[test]
fn status_403_after_the_first_view() {
    assert_rides_out(Fault::Status(403), "forbidden");
}

#[test]
fn status_410() {
    assert_rides_out(Fault::Status(410), "gone");
}

#[test]
fn status_429() {
    assert_rides_out(Fault::Status(429), "throttled");
}

#[test]
fn status_503() {
    assert_rides_out(Fault::Status(503), "server");
}

#[test]
fn an_answer_that_is_not_json() {
    assert_rides_out(Fault::Garbage, "malformed");
}

#[test]
fn a_slow_server_or_an_expired_watch_only_delays_a_change() {
    for fault in [Fault::Slow(Duration::from_millis(300)), Fault::Expired] {
        let lab = Lab::start();
        let (node, proxy) = (lab.node(), FaultProxy::start(&lab));
        let old = node.agent().unready().create();
        start_watching(&proxy, through(&proxy, &node));
        let load = Load::start(&node.pod(), node.ip(), 8501);

        proxy.fail(fault);
        let new = node.agent().start();
        assert_eq!(load.outcomes(), [Reached(old.id()), Reached(new.id())]);
    }
}

#[test]
fn a_partial_list_is_never_applied() {
    for fault in [Fault::TruncatedList, Fault::FirstPageOnly] {
        let lab = Lab::start();
        let (node, proxy) = (lab.node(), FaultProxy::start(&lab));
        // Lists are in the order of names, so the worse agents come first.
        for prefix in ["a", "b"] {
            node.agent()
                .name(&scratch::unique(prefix))
                .unready()
                .create();
        }
        let agent = node.agent().name(&scratch::unique("z")).create();
        let loader = start_watching(&proxy, through(&proxy, &node));
        let load = Load::start(&node.pod(), node.ip(), 8501);
        let starts_a_list = |request: &Request| {
            request.is_for_pods() && !request.is_watch() && !request.target.contains("continue=")
        };

        let since = Instant::now();
        proxy.fail(fault);
        proxy.wait_for_requests(since, 2, starts_a_list);

        loader.kill();
        let since = Instant::now();
        let loader = through(&proxy, &node).spawn();
        proxy.wait_for_requests(since, 2, starts_a_list);
        assert_eq!(loader.get("/readyz").unwrap().status, 503);

        proxy.heal();
        loader.wait_ready();
        assert_eq!(load.outcomes(), [Reached(agent.id())]);
    }
}

#[test]
fn a_watch_that_died_silently_is_noticed() {
    let lab = Lab::start();
    let (node, proxy) = (lab.node(), FaultProxy::start(&lab));
    let old = node.agent().unready().create();
    let loader = start_watching(&proxy, through(&proxy, &node).args(["--watch-timeout=2"]));
    let load = Load::start(&node.pod(), node.ip(), 8501);

    // Just after a watch opens, so that the loader is not between two.
    proxy.wait_for_requests(Instant::now(), 1, is_pod_watch);
    proxy.silence();
    let new = node.agent().start();

    assert!(
        loader
            .metrics()
            .sum("api_errors_total", &[("kind", "timeout")])
            > 0.0
    );
    assert_eq!(load.outcomes(), [Reached(old.id()), Reached(new.id())]);
}

#[test]
fn the_views_age_grows_in_an_outage_while_retries_back_off() {
    let lab = Lab::start();
    let (node, proxy) = (lab.node(), FaultProxy::start(&lab));
    let loader = start_watching(&proxy, through(&proxy, &node).args(["--watch-timeout=1"]));
    let age = || loader.metrics().sum("view_age_seconds", &[]);

    let since = Instant::now();
    proxy.fail(Fault::Status(503));
    wait_until("an old view", || age() >= 3.0);
    node.wait_for_status("an old view", |status| {
        status["view"]["age_seconds"].as_u64() >= Some(3)
    });
    let retries = proxy
        .requests()
        .iter()
        .filter(|r| r.at >= since && r.is_for_pods())
        .count();
    assert!(retries < 15, "{retries} retries in {:?}", since.elapsed());

    proxy.heal();
    wait_until("a fresh view", || age() < 3.0);
}

/// Replaces the agent during `fault`, which lasts for so many requests for pods. Returns all requests
/// from its start until the new agent is served.
fn requests_around(fault: Fault, count: usize) -> Vec<Request> {
    let lab = Lab::start();
    let (node, proxy) = (lab.node(), FaultProxy::start(&lab));
    let old = node.agent().create();
    start_watching(&proxy, through(&proxy, &node));

    let since = Instant::now();
    proxy.fail(fault);
    let new = node.agent().create();
    old.delete_object();
    proxy.wait_for_requests(since, count, Request::is_for_pods);
    proxy.heal();
    node.wait_for_backend(&new);
    let requests = proxy.requests().into_iter();
    requests.filter(|request| request.at >= since).collect()
}

#[test]
fn an_outage_is_followed_by_no_list() {
    let requests = requests_around(Fault::Status(503), 4);
    assert!(!requests.iter().any(Request::is_list), "{requests:#?}");
}

#[test]
fn a_throttled_loader_waits_as_long_as_it_is_told_to_and_keeps_its_version() {
    let mut requests = requests_around(Fault::Throttled(2), 1);
    requests.retain(Request::is_for_pods);
    let [refused, accepted, ..] = &requests[..] else {
        panic!("{requests:#?}");
    };
    assert!(accepted.at - refused.at >= Duration::from_secs(2));
    assert!(!requests.iter().any(Request::is_list), "{requests:#?}");
}

#[test]
fn a_version_is_kept_in_a_quiet_cluster_and_given_up_after_a_restore_of_etcd() {
    let lab = Lab::with_private_api(&[]);
    let (node, proxy) = (lab.node(), FaultProxy::start(&lab));
    // This also takes etcd's version past that of the API server's cache of nodes.
    let old = node.agent().unready().create();
    let backup = lab.api_server().back_up();
    let loader = start_watching(&proxy, through(&proxy, &node).args(["--watch-timeout=1"]));
    let is_node_watch = |request: &Request| request.is_watch() && !request.is_for_pods();

    let since = Instant::now();
    proxy.wait_for_requests(since, 1, is_node_watch);
    proxy.cut();
    proxy.wait_for_requests(since, 4, is_node_watch);
    let requests = proxy.requests();
    let is_relist =
        |request: &Request| request.at >= since && request.is_list() && !request.is_comparison();
    assert!(!requests.iter().any(is_relist), "{requests:#?}");

    // More changes than the API server makes as it starts.
    for change in 0..100 {
        old.patch(json!({"metadata": {"annotations": {"change": change.to_string()}}}));
    }
    let new = node.agent().create();
    node.wait_for_backend(&new);
    proxy.fail(Fault::Down);
    lab.api_server().restore(&backup);
    proxy.heal();
    node.wait_for_backend(&old);
    let metrics = loader.metrics();
    assert!(metrics.sum("api_errors_total", &[("kind", "gone")]) > 0.0);
}

#[test]
fn a_restore_of_etcd_is_mended_though_its_versions_have_caught_up() {
    let lab = Lab::with_private_api(&[]);
    let (node, proxy) = (lab.node(), FaultProxy::start(&lab));
    let old = node.agent().unready().create();
    let backup = lab.api_server().back_up();
    start_watching(&proxy, through(&proxy, &node).args(["--watch-timeout=1"]));
    // More changes than the API server makes as it starts. From a version before that, it answers 410.
    for change in 0..100 {
        old.patch(json!({"metadata": {"annotations": {"change": change.to_string()}}}));
    }
    let new = node.agent().start();
    let version = |object: lab::Value| -> u64 {
        let version = object["metadata"]["resourceVersion"].as_str();
        version.unwrap().parse().unwrap()
    };

    proxy.fail(Fault::Throttled(1));
    proxy.wait_for_requests(Instant::now(), 1, is_pod_watch);
    let seen = version(lab.api().get("/api/v1/namespaces/consul/pods"));
    let since = Instant::now();
    lab.api_server().restore(&backup);
    assert_eq!(node.dial(node.ip(), 8501), Reached(new.id()));
    wait_until("the versions to catch up", || {
        let change = json!({"metadata": {"annotations": {"change": scratch::unique("change")}}});
        version(lab.api().patch("/api/v1/namespaces/default", &change)) > seen
    });
    proxy.wait_for_requests(since, 1, is_pod_watch);
    let requests = proxy.requests();
    let is_relist =
        |request: &Request| request.at >= since && request.is_list() && request.is_for_pods();
    assert!(!requests.iter().any(is_relist), "{requests:#?}");

    proxy.heal();
    node.wait_for_backend(&old);
}

#[test]
fn a_services_watch_resumes_after_an_outage_with_the_right_to_that_service_alone() {
    let lab = Lab::start();
    let (node, proxy, api) = (lab.node(), FaultProxy::start(&lab), lab.api());
    let (services, name) = (
        "/api/v1/namespaces/consul/services",
        scratch::unique("agents"),
    );
    let spec = json!({"selector": {"component": "client"}, "ports": [{"port": 8501}]});
    api.create(services, &json!({"metadata": {"name": name}, "spec": spec}));
    let (old, new) = (
        node.agent().create(),
        node.agent().labels(&[("component", "next")]).create(),
    );
    let launch = through(&proxy, &node).args([format!("--service=consul/{name}")]);
    let loader = start_watching(&proxy, launch);
    node.wait_for_backend(&old);

    let since = Instant::now();
    proxy.fail(Fault::Down);
    proxy.wait_for_requests(since, 1, |request| request.target.contains("/services"));
    let selector = json!({"spec": {"selector": {"component": "next"}}});
    api.patch(&format!("{services}/{name}"), &selector);
    proxy.heal();

    node.wait_for_backend(&new);
    let forbidden = [("kind", "forbidden")];
    assert_eq!(loader.metrics().sum("api_errors_total", &forbidden), 0.0);
}

#[test]
fn the_labs_loaders_may_list_no_more_than_their_rules_need() {
    let lab = Lab::start();
    let (api, namespace) = (lab.api(), lab.api().namespace());
    let service = format!("--service={namespace}/named");
    lab.node().launch().args([service]).start();

    for (namespace, resource, name, is_allowed) in [
        (&*namespace, "pods", "", true),
        (&namespace, "services", "named", true),
        (&namespace, "services", "other", false),
        ("", "pods", "", false),
    ] {
        let attributes =
            json!({"verb": "list", "namespace": namespace, "resource": resource, "name": name});
        let review =
            json!({"spec": {"user": api.loader_user().name, "resourceAttributes": attributes}});
        let answer = api.create(
            "/apis/authorization.k8s.io/v1/subjectaccessreviews",
            &review,
        );
        assert_eq!(answer["status"]["allowed"], is_allowed, "{attributes}");
    }
}

#[test]
fn a_rotated_token_is_picked_up() {
    let lab = Lab::start();
    let (node, proxy) = (lab.node(), FaultProxy::start(&lab));
    let (first, second) = (lab.api().loader_user().token, lab.api().admin().token);
    let file = scratch::file("token", &first);
    let old = node.agent().unready().create();
    start_watching(
        &proxy,
        node.launch()
            .kubeconfig(proxy.kubeconfig_with(json!({"tokenFile": file}))),
    );
    let load = Load::start(&node.pod(), node.ip(), 8501);

    fs::rename(scratch::file("token", &second), &file).unwrap();
    proxy.fail(Fault::Revoked(first));
    let new = node.agent().start();

    assert_eq!(
        proxy
            .requests()
            .iter()
            .rfind(|r| r.is_for_pods())
            .unwrap()
            .token,
        second
    );
    assert_eq!(load.outcomes(), [Reached(old.id()), Reached(new.id())]);
}

#[test]
fn the_last_plan_stays_while_the_api_server_is_down_also_in_a_new_loader() {
    let lab = Lab::with_private_api(&[]);
    let node = lab.node().redirecting();
    let old = node.agent().unready().start();
    let load = Load::start(&node.pod(), node.ip(), 8501);
    let wait_for_errors = || {
        wait_until("errors", || {
            node.loader().metrics().sum("api_errors_total", &[]) >= 3.0
        });
    };

    lab.api_server().stop();
    wait_for_errors();
    node.loader().kill();
    let loader = node.launch().binary(lab::variant()).spawn();
    wait_until("its HTTP server", || loader.get("/healthz").is_ok());
    wait_for_errors();
    assert_eq!(loader.get("/readyz").unwrap().status, 503);
    assert_in_order(&node, &old);

    // It can even repair the plan that it inherited.
    node.delete_mapping((node.ip(), 8502).into());
    lab::eventually(|| node.dial(node.ip(), 8502), Reached(old.id()));

    lab.api_server().resume();
    let new = node.agent().start();
    loader.wait_ready();
    assert_eq!(load.outcomes(), [Reached(old.id()), Reached(new.id())]);
}

#[test]
fn a_403_at_the_end_of_an_outage_does_not_end_a_new_loader() {
    let lab = Lab::start();
    let (node, proxy) = (lab.node(), FaultProxy::start(&lab));
    let agent = node.agent().create();

    // An API server that is starting denies everything until it has read the roles.
    let since = Instant::now();
    proxy.fail(Fault::Down);
    let loader = through(&proxy, &node).spawn();
    proxy.wait_for_requests(since, 2, Request::is_for_pods);
    proxy.fail(Fault::Status(403));
    loader.wait_for_log(&["403", "RBAC", "retrying"]);
    proxy.wait_for_requests(since, 5, Request::is_for_pods);

    proxy.heal();
    loader.wait_ready();
    assert_in_order(&node, &agent);
}

#[test]
fn a_hundred_replacements_with_the_watch_cut_leave_one_mapping() {
    let lab = Lab::start();
    let (node, proxy) = (lab.node(), FaultProxy::start(&lab));
    through(&proxy, &node).start();
    let mut agent = node.agent().start();

    for round in 0..100 {
        if round % 15 == 7 {
            proxy.cut();
        }
        // Nothing waits for the loader, and the deletion comes now before the creation, now after.
        if round % 2 == 0 {
            agent.delete_object();
            agent = node.agent().create();
        } else {
            std::mem::replace(&mut agent, node.agent().create()).delete_object();
        }
    }
    node.wait_for_backend(&agent);
    assert_in_order(&node, &agent);
    assert_eq!(node.pod().dial(node.ip(), 8501), Reached(agent.id()));
}

#[test]
fn the_plan_stays_if_the_node_object_is_deleted() {
    let lab = Lab::start();
    let node = lab.node().redirecting();
    let old = node.agent().unready().start();
    let load = Load::start(&node.pod(), node.ip(), 8501);

    lab.api().delete(&node.path());
    // A cloud's controller adds the addresses only after the kubelet has registered again.
    lab.api()
        .create("/api/v1/nodes", &json!({"metadata": {"name": node.name()}}));
    let new = node.agent().start();
    node.set_addresses(node.ips(), &[]);

    assert_eq!(load.outcomes(), [Reached(old.id()), Reached(new.id())]);
}

#[test]
fn a_node_receives_nothing_about_other_nodes() {
    let lab = Lab::start();
    let (node, proxy, api) = (lab.node(), FaultProxy::start(&lab), lab.api());
    let agent = node.agent().unready().create();
    let template = api.get(&agent.path());
    let roll_out = || {
        for _ in 0..25 {
            let name = scratch::unique("elsewhere");
            let mut spec = template["spec"].clone();
            spec["nodeName"] = json!(name);
            let metadata = json!({"name": name, "labels": template["metadata"]["labels"]});
            api.create("/api/v1/nodes", &json!({"metadata": metadata}));
            api.create(
                "/api/v1/namespaces/consul/pods",
                &json!({"metadata": metadata, "spec": spec}),
            );
        }
    };

    roll_out();
    start_watching(&proxy, through(&proxy, &node));
    roll_out();
    // Once these changes have arrived, so has all that came before them on each watch.
    let (successor, outside) = (node.agent().start(), lab.outside().ip());
    node.set_addresses(node.ips(), &[outside]);
    node.wait_for_status("the address", |status| {
        !status.frontend(outside, 8501).is_null()
    });

    let received = proxy.relayed();
    assert!(received.contains(successor.uid()) && received.contains(&outside.to_string()));
    assert!(!received.contains("elsewhere"));
}

//! The record that `strip-host-ports` writes, and the YAML that could mislead it.

use lab::{Value, assert_says, json};

use crate::support::{objects, strip};

const RECORD: &str = "consul-redirect/host-ports";
const AGENT: &[&str] = &["--daemonset=agent"];
const ONE_PORT: &str =
    "{containers: [{ports: [{containerPort: 8600, hostPort: 53, protocol: UDP}]}]}";

/// A DaemonSet whose template has these lines after its labels, and this spec.
fn agent(metadata: &str, spec: &str) -> String {
    format!(
        "apiVersion: apps/v1
kind: DaemonSet
metadata: {{name: agent}}
spec:
  template:
    metadata:
      labels: {{app: agent}}{}
    spec: {spec}
",
        metadata.replace('\n', "\n      ")
    )
}

/// A List of a StatefulSet with this template, and then that DaemonSet.
fn beside(template: &str, agent: &str) -> String {
    format!(
        "apiVersion: v1
kind: List
items:
- {{apiVersion: apps/v1, kind: StatefulSet, metadata: {{name: server}}, spec: {{template: {template}}}}}
- {}",
        agent.replace('\n', "\n  ")
    )
}

/// The first object's pod template, as kubectl reads it.
fn template(manifests: &str) -> Value {
    objects(manifests)[0]["spec"]["template"].clone()
}

#[track_caller]
fn assert_refused(manifests: &str, words: &[&str]) {
    let refused = strip(manifests, AGENT);
    assert_eq!(refused.stdout, "", "{manifests}");
    assert_says(&refused.error(), words);
}

#[test]
fn the_record_is_written_whatever_the_annotations_are_like() {
    for annotations in [
        "",
        "\nannotations:",
        "\nannotations: # none",
        "\nannotations: ~",
        "\nannotations: {}",
        "\nannotations: {a: 'on'}",
        "\nannotations:\n    # Kept.\n    a: |\n      b",
        "\nannotations:\n  consul-redirect/host-ports:",
        "\nannotations:\n  consul-redirect/host-ports: >-\n    53/UDP\n  a: b",
    ] {
        let block = agent(annotations, ONE_PORT);
        let object = objects(&block).remove(0);
        let mut expected = object.clone();
        let pod = &mut expected["spec"]["template"];
        pod["metadata"]["annotations"][RECORD] = json!("53:8600/UDP");
        pod["spec"]["containers"][0]["ports"][0] =
            json!({"containerPort": 8600, "protocol": "UDP"});

        let once = strip(&block, AGENT).ok();
        assert_eq!(objects(&once)[0], expected, "{once}");
        assert_eq!(once.matches('#').count(), block.matches('#').count());
        assert_eq!(strip(&once, AGENT).ok(), once);
        for json in [format!("{object}"), format!("{object:#}")] {
            let once = strip(json, AGENT).ok();
            assert_eq!(once.parse::<Value>().unwrap(), expected, "{once}");
            assert_eq!(strip(&once, AGENT).ok(), once);
        }
    }
    assert_refused(
        &agent("\nannotations: [a]", ONE_PORT),
        &["line 8", "must be a mapping"],
    );
}

#[test]
fn the_record_has_the_ports_of_running_containers_and_those_that_it_had() {
    let spec = "{
        containers: [{ports: [{containerPort: 90, hostPort: 90}, {containerPort: 7, hostPort: 0}, {containerPort: 8}]}],
        initContainers: [
          {ports: [{containerPort: 1, hostPort: 1}]},
          {restartPolicy: Always, ports: [{containerPort: 3, hostPort: 2, protocol: UDP}]}]}";
    let manifests = agent(
        &format!("\nannotations: {{{RECORD}: '100/TCP,90:91/TCP'}}"),
        spec,
    );
    let stripped = strip(manifests, AGENT).ok();
    assert!(!stripped.contains("hostPort"));
    assert_eq!(
        template(&stripped)["metadata"]["annotations"],
        json!({RECORD: "2:3/UDP,90/TCP,100/TCP"})
    );
}

#[test]
fn a_key_that_is_written_twice_on_the_way_is_refused() {
    let ports = "ports: [{containerPort: 1, hostPort: 1}]";
    let containers = format!("containers: [{{{ports}}}]");
    for (manifests, key) in [
        (
            agent("", &format!("{{containers: [{{ports: [], {ports}}}]}}")),
            "ports",
        ),
        (
            agent("", &format!("{{containers: [{{{ports}, ports: []}}]}}")),
            "ports",
        ),
        (
            agent("", &format!("{{containers: [], {containers}}}")),
            "containers",
        ),
        (
            agent("", &format!("{{}}\n    spec: {{{containers}}}")),
            "spec",
        ),
        (
            agent("\nannotations: {}\nannotations: {}", ONE_PORT),
            "annotations",
        ),
    ] {
        assert_refused(
            &manifests,
            &["line ", &format!("duplicate key `{key}`"), "merge the two"],
        );
    }

    // Charts repeat other keys, and the last one counts.
    let spec =
        "{containers: [{env: [], env: [], ports: [{containerPort: 1, hostPort: 2, hostPort: 3}]}]}";
    let stripped = strip(agent("", spec), AGENT).ok();
    assert_eq!(
        template(&stripped)["metadata"]["annotations"][RECORD],
        "3:1/TCP"
    );
}

#[test]
fn what_an_anchor_shares_with_another_object_is_not_changed() {
    let port = "{containerPort: 1, hostPort: 1}";
    for (other, agent) in [
        (
            format!("{{spec: {{containers: [{{ports: [&a {port}]}}]}}}}"),
            agent("", "{containers: [{ports: [*a]}]}"),
        ),
        (format!("{{spec: &a {ONE_PORT}}}"), agent("", "*a")),
        (
            "{metadata: {annotations: &a {b: c}}}".to_owned(),
            agent("\nannotations: *a", ONE_PORT),
        ),
    ] {
        assert_refused(
            &beside(&other, &agent),
            &["line 4", "an anchor shares", "write the values out"],
        );
    }
    let own_anchor = agent("", &format!("&a {ONE_PORT}")) + "copy: *a\n";
    assert_refused(&own_anchor, &["line 8", "an anchor shares"]);
    let as_labels = agent("\nannotations: *a", ONE_PORT).replace("labels: ", "labels: &a ");
    assert_refused(&as_labels, &["line 7", "an anchor shares"]);
    let merged = beside(
        &format!("{{a: &a {port}, b: &b {{<<: *a}}}}"),
        &agent("", "{containers: [{ports: [*b]}]}"),
    );
    assert_refused(&merged, &["a merge key"]);

    let labels = agent("", ONE_PORT).replace("{app: agent}", "*a");
    let manifests = beside("{metadata: {labels: &a {app: agent}}}", &labels);
    let stripped = strip(&manifests, AGENT).ok();
    assert_eq!(objects(&stripped)[1], objects(&manifests)[1]);
    assert_eq!(
        template(&stripped)["metadata"]["annotations"][RECORD],
        "53:8600/UDP"
    );
}

#[test]
fn aliases_that_stand_for_too_much_are_refused() {
    let many = |alias: &str| format!(", {alias}").repeat(1000);
    let nested = format!(
        "{{containers: [&c {{ports: [&p {{containerPort: 1, hostPort: 1}}{}]}}{}]}}",
        many("*p"),
        many("*c")
    );
    for spec in [&nested, "&s {containers: [*s]}"] {
        assert_refused(
            &agent("", spec),
            &["line 8", "more than 4 MiB", "nest fewer"],
        );
    }
}

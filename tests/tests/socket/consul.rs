//! Real Consul agents.

use std::io::{Read, Write};
use std::net::TcpStream;

use lab::{Authority, Consul, Family, Finished, Host, Lab, Node, PATIENCE, Shape};
use lab::{eventually, finish, json, scratch};

/// The part of Envoy's authorization service, which Consul serves on 8502, that a call needs.
const AUTHORIZATION_PROTO: &str = r#"
    syntax = "proto3";
    package envoy.service.auth.v2;
    service Authorization { rpc Check(Request) returns (Response); }
    message Request { Attributes attributes = 1; }
    message Attributes { Peer source = 1; Peer destination = 2; }
    message Peer { string principal = 4; }
    message Response { Status status = 1; }
    message Status { int32 code = 1; string message = 2; }
"#;

/// Asks the agent at `address`, over gRPC and TLS, whether `web` may call `db`.
fn authorize(from: &Host, address: &str, authority: &Authority) -> Finished {
    let protos = scratch::directory("protos");
    std::fs::write(protos.join("auth.proto"), AUTHORIZATION_PROTO).unwrap();
    let peer =
        |name| json!({"principal": format!("spiffe://lab.consul/ns/default/dc/dc1/svc/{name}")});
    let request = json!({"attributes": {"source": peer("web"), "destination": peer("db")}});
    let mut grpcurl = from.command("grpcurl");
    grpcurl
        .arg("-cacert")
        .arg(authority.file())
        .arg("-import-path")
        .arg(protos);
    grpcurl.args(["-proto", "auth.proto", "-d", &request.to_string(), address]);
    finish(grpcurl.arg("envoy.service.auth.v2.Authorization/Check"))
}

fn url(node: &Node, path: &str) -> String {
    format!("http://{}:8500/v1/{path}", node.ip())
}

#[test]
fn https_and_grpc_verify_against_a_certificate_that_names_the_host_ip() {
    let lab = Lab::start();
    let authority = Authority::generate();
    let node = lab.node().redirecting();
    let (agent, pod) = (node.agent().silent().start(), node.pod());
    let consul = Consul::on(&agent).tls(&authority, &[node.ip()]).start();
    let get = |ip| pod.https_get(&format!("https://{ip}:8501/v1/agent/self"), &authority);
    let check = |ip| authorize(&pod, &format!("{ip}:8502"), &authority);

    assert_eq!(
        get(node.ip()).unwrap().json()["Config"]["NodeName"],
        consul.name()
    );
    let verdict = check(node.ip()).ok();
    assert!(verdict.contains("ALLOWED"), "{verdict}");

    // The same agent fails verification at an address that its certificate lacks.
    let (https, grpc) = (
        get(agent.ip()).unwrap_err().to_string(),
        check(agent.ip()).stderr,
    );
    assert!(https.contains("certificate"), "{https}");
    assert!(grpc.contains("certificate"), "{grpc}");
}

#[test]
fn an_init_container_registers_with_its_own_nodes_agent() {
    let lab = Lab::start();
    let sites = Shape::ALL.map(|shape| {
        let node = lab.node_with(shape, Family::V4).redirecting();
        let consul = Consul::on(&node.agent().silent().start()).start();
        (node, consul)
    });
    for (node, _) in &sites {
        // An init container runs before its pod has an IP in the API.
        let init = node
            .workload()
            .edit(|pod| pod["status"] = json!({"phase": "Pending"}))
            .create();
        init.sh(&format!(
            "consul services register -http-addr={}:8500 -name={}",
            node.ip(),
            node.name()
        ));
    }

    for (node, _) in &sites {
        let services = node.http_get(&url(node, "agent/services")).unwrap().json();
        assert_eq!(
            services.as_object().unwrap().keys().collect::<Vec<_>>(),
            [node.name()]
        );
    }
}

#[test]
fn the_retry_of_a_blocking_query_reaches_the_successor() {
    let lab = Lab::start();
    let outside = lab.outside();
    let _server = Consul::on(&outside).server().start();
    let node = lab.node().redirecting();
    let (old_pod, pod) = (node.agent().silent().start(), node.pod());
    let old = Consul::on(&old_pod).client_of(outside.ip()).start();
    let key = url(&node, "kv/key");
    eventually(|| pod.http_put(&key, "first").unwrap().status, 200);
    let index = pod.http_get(&key).unwrap().json()[0]["ModifyIndex"].take();
    let query = format!("kv/key?raw&index={index}");

    let mut blocked = pod.run(|| TcpStream::connect((node.ip(), 8500))).unwrap();
    blocked.set_read_timeout(Some(PATIENCE)).unwrap();
    write!(blocked, "GET /v1/{query} HTTP/1.0\r\n\r\n").unwrap();
    old.kill();
    let mut answer = String::new();
    let _ = blocked.read_to_string(&mut answer);
    assert_eq!(answer, "", "the query was still waiting");
    old_pod.delete();

    let new = Consul::on(&node.agent().silent().start())
        .client_of(outside.ip())
        .start();
    outside
        .http_put("http://127.0.0.1:8500/v1/kv/key", "second")
        .unwrap();
    eventually(
        || pod.http_get(&url(&node, &query)).unwrap().body,
        "second".into(),
    );
    assert_eq!(
        pod.http_get(&url(&node, "agent/self")).unwrap().json()["Config"]["NodeName"],
        new.name()
    );
}

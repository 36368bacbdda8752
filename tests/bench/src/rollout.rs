//! What one node receives from the API server while every node's agent is replaced.

use std::net::Ipv4Addr;

use lab::{FaultProxy, Lab, json};

use crate::Scale;
use crate::objects::{self, PODS, Writer};
use crate::report::{Report, Table, grouped};

pub fn measure(scale: &Scale, report: &mut Report) {
    let mut table = Table::new(&[
        "Nodes",
        "Pod changes in the cluster",
        "Objects",
        "Bookmarks",
    ]);
    let [small, large] = scale.clusters.map(|nodes| {
        let (objects, bookmarks) = received(nodes);
        let bytes = |count| format!("{} bytes", grouped(count));
        table.row([
            grouped(nodes),
            grouped(3 * nodes),
            bytes(objects),
            bytes(bookmarks),
        ]);
        *report.figure(&["api_bytes", &nodes.to_string()]) =
            json!({"objects": objects, "bookmarks": bookmarks});
        objects
    });
    let [few, many] = scale.clusters.map(grouped);
    report.target(
        &format!("API bytes in a rollout, {few} and {many} nodes"),
        "the same",
        &format!("{} and {}", grouped(small), grouped(large)),
        // Names and resource versions gain digits.
        large.abs_diff(small) * 100 <= small,
    );
    report.table("What one node receives during a rollout", table);
}

/// The bytes of API objects, and those of bookmarks, which come by the clock.
fn received(nodes: usize) -> (usize, usize) {
    let lab = Lab::start();
    let (node, proxy) = (lab.node(), FaultProxy::start(&lab));
    // The other nodes are API objects only, with addresses from the range for benchmarks.
    let other = |number: usize| format!("{}-peer-{number}", node.name());
    let create_agent = |writer: &Writer, number, age: &str| {
        let name = format!("{}-{age}", other(number));
        writer.create(PODS, &objects::pod(&name, &other(number), "client"));
        name
    };
    Writer::each(lab.api(), nodes - 1, |writer, number| {
        writer.create(
            "/api/v1/nodes",
            &json!({"metadata": {"name": other(number)}}),
        );
        create_agent(writer, number, "old");
    });
    node.launch().kubeconfig(proxy.kubeconfig()).start();
    let old = node.agent().start();
    let before = proxy.relayed().len();

    Writer::each(lab.api(), nodes - 1, |writer, number| {
        writer.delete_pod(&format!("{}-old", other(number)));
        let ip = Ipv4Addr::from_bits(Ipv4Addr::new(198, 18, 0, 1).to_bits() + number as u32);
        writer.start_pod(&create_agent(writer, number, "new"), ip.into());
    });
    // A watch is in order, so when this node's turn has been applied, all else has arrived.
    old.delete();
    node.agent().start();

    let relayed = &proxy.relayed()[before..];
    let bookmarks = relayed.split_inclusive('\n');
    let bookmarks = bookmarks.filter(|event| event.contains(r#""type":"BOOKMARK""#));
    let bookmarks = bookmarks.map(str::len).sum();
    assert!(
        relayed.len() > bookmarks,
        "the loader went around the proxy"
    );
    (relayed.len() - bookmarks, bookmarks)
}

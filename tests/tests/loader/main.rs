//! The loader never drops traffic: not when it dies, is replaced or loses the API server.

mod cgroups;
mod exhaustive;
mod fault_run;
mod foreign;
mod harm;
mod neighbours;
mod repair;
mod restarts;
mod tracer;
mod uninstall;
mod watch;

use std::net::SocketAddr;

use lab::{Node, Pod};

/// Asserts that each socket program is attached once, and that the kernel maps exactly the default
/// ports, each to `agent`.
#[track_caller]
fn assert_in_order(node: &Node, agent: &Pod) {
    node.assert_hooked_once();
    let mapping = |port| {
        (
            SocketAddr::new(node.ip(), port),
            SocketAddr::new(agent.ip(), port),
        )
    };
    assert_eq!(node.mappings(), [8500, 8501, 8502].map(mapping));
}

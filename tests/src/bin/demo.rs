//! Shows real Consul agents on two nodes answering through the redirector.
//!
//! The lab's janitor cleans up however this ends, Ctrl-C included.

use std::io::ErrorKind;
use std::process::ExitCode;
use std::time::Instant;

use lab::{Consul, Family, Lab, Node, Pod, Shape};

/// A node with a pod to call from.
struct Site {
    name: &'static str,
    node: Node,
    caller: Pod,
}

impl Site {
    fn new(lab: &Lab, name: &'static str, shape: Shape) -> Self {
        let node = lab.node_with(shape, Family::V4);
        Self {
            name,
            caller: node.pod(),
            node,
        }
    }

    fn start_agent(&self, name: &str) -> (Pod, Consul) {
        let pod = self.node.agent().name(name).silent().start();
        let consul = Consul::on(&pod).name(name).start();
        println!(
            "   {}: Consul agent {name} runs at pod IP {}",
            self.name,
            pod.ip()
        );
        (pod, consul)
    }

    /// Asks whoever answers at the node's IP for its name. `None` expects a refusal.
    fn call(&self, expected: Option<&Consul>) -> Result<(), String> {
        let url = format!("http://{}:8500/v1/agent/self", self.node.ip());
        let answer = match self.caller.http_get(&url) {
            Ok(response) => response.json()["Config"]["NodeName"]
                .as_str()
                .map(str::to_owned),
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => None,
            Err(error) => return Err(format!("GET {url}: {error}")),
        };
        let shown = answer.as_deref().unwrap_or("connection refused");
        println!("   pod on {}: GET {url} -> {shown}", self.name);
        let right = answer.as_deref() == expected.map(Consul::name);
        right
            .then_some(())
            .ok_or_else(|| format!("{shown} is the wrong answer"))
    }
}

fn demo() -> Result<(), String> {
    println!("Starting etcd, kube-apiserver and two nodes, in network namespaces.");
    let lab = Lab::start();
    let a = Site::new(&lab, "node A", Shape::Bridged);
    let b = Site::new(&lab, "node B", Shape::Routed);
    let (old_pod, old_agent) = a.start_agent("consul-a");
    let (pod_b, agent_b) = b.start_agent("consul-b");

    println!("\n1. With no hostPort and no redirector, nothing answers at a node's IP.");
    a.call(None)?;
    b.call(None)?;

    println!(
        "\n2. With `consul-redirect run` on each node, each pod reaches its own node's agent."
    );
    a.node.launch().start();
    b.node.launch().start();
    a.call(Some(&old_agent))?;
    b.call(Some(&agent_b))?;

    println!("\n3. Node A's agent is deleted. Its callers are refused, not sent to node B.");
    drop(old_agent);
    old_pod.delete();
    a.node.wait_for_no_backend();
    a.call(None)?;

    println!("\n4. Its replacement gets another pod IP, and the traffic follows.");
    let (_, new_agent) = a.start_agent("consul-a2");
    a.call(Some(&new_agent))?;
    b.call(Some(&agent_b))?;

    println!("\n5. Node B's loader is killed. Its redirects stay.");
    b.node.loader().kill();
    b.call(Some(&agent_b))?;

    println!("\n6. Node B's agent loses its interface. The kernel alone refuses the next call.");
    pod_b.unplug();
    let began = Instant::now();
    b.call(None)?;
    println!(
        "   That took {:.1} ms.",
        began.elapsed().as_secs_f64() * 1e3
    );

    println!("\nCleaning up.");
    Ok(())
}

fn main() -> ExitCode {
    match demo() {
        Ok(()) => ExitCode::SUCCESS,
        Err(message) => {
            eprintln!("error: {message}");
            ExitCode::FAILURE
        }
    }
}

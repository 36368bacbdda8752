//! The lab without a loader: the baseline against which the other scenarios mean something.

use lab::{Consul, Family, Lab, Reached, Refused, Shape};

#[test]
fn without_a_loader_only_the_pod_ip_leads_to_an_agent() {
    let lab = Lab::start();
    let outside = lab.outside();
    let neighbour = lab.node_with(Shape::Routed, Family::Dual).pod();
    for shape in Shape::ALL {
        for family in [Family::V4, Family::V6, Family::Dual] {
            let node = lab.node_with(shape, family);
            let (agent, pod) = (node.agent().terminating().create(), node.pod());

            for caller in [&**pod, &**node, &**neighbour, &outside] {
                for (&node_ip, &pod_ip) in node.ips().iter().zip(agent.ips()) {
                    assert_eq!(caller.dial(node_ip, 8501), Refused);
                    assert_eq!(caller.dial(pod_ip, 8501), Reached(agent.id()));
                    assert_eq!(caller.dial_udp(pod_ip, 8501), Reached(agent.id()));
                }
            }
        }
    }
}

#[test]
fn without_a_loader_consul_answers_only_at_its_pod_ip() {
    let lab = Lab::start();
    let node = lab.node();
    let (agent, pod) = (node.agent().silent().create(), node.pod());
    let consul = Consul::on(&agent).start();
    let call = |ip| pod.http_get(&format!("http://{ip}:8500/v1/agent/self"));

    assert_eq!(
        call(agent.ip()).unwrap().json()["Config"]["NodeName"],
        consul.name()
    );
    assert!(call(node.ip()).is_err());
}

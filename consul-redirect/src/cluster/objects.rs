//! The few facts of a Node, Pod and Service that the plan needs.

use std::net::IpAddr;

use k8s_openapi::jiff::Timestamp;

use crate::rules::{Labels, Protocol, TargetPort};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Node {
    /// InternalIP and ExternalIP.
    pub addresses: Vec<IpAddr>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pod {
    pub name: String,
    pub uid: String,
    pub labels: Labels,
    pub created: Timestamp,
    pub ips: Vec<IpAddr>,
    pub ports: Vec<ContainerPort>,
    pub host_network: bool,
    pub ready: bool,
    pub terminating: bool,
    /// No container runs, and none will again.
    pub finished: bool,
    /// The latest start or finish of any container.
    pub last_activity: Option<Timestamp>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ContainerPort {
    pub name: Option<String>,
    pub number: u16,
    pub protocol: Protocol,
    pub host_port: Option<u16>,
    /// `None` for every address of the node.
    pub host_ip: Option<IpAddr>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Service {
    pub selector: Labels,
    /// None if the Service is headless.
    pub cluster_ips: Vec<IpAddr>,
    /// TCP and UDP only.
    pub ports: Vec<ServicePort>,
    /// Whether `externalTrafficPolicy` is `Local`.
    pub keeps_traffic_local: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ServicePort {
    pub port: u16,
    pub node_port: Option<u16>,
    pub target: TargetPort,
    pub protocol: Protocol,
}

//! What the loader keeps in the pin directory: for `status`, and for its successor.
//!
//! It is JSON, and part of the pin layout. Fields may be added, with defaults; none may change.

use consul_redirect_ebpf as ebpf;
use serde::{Deserialize, Serialize};

use crate::{
    cluster::Freshness,
    datapath::{Hooked, Redirect},
    plan::{Entry, Frontend, Note, Plan},
    rules::{Datapath, Protocol, Rule},
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    pub version: String,
    pub node: String,
    /// The rules that the plan was made from.
    pub rules: Vec<Rule>,
    /// `None` until some loader has had a whole view.
    pub plan: Option<Plan>,
    pub view: Freshness,
    /// Why the config file is not in force.
    pub config_error: Option<String>,
    /// Why the plan is not wholly in the kernel.
    pub apply_error: Option<String>,
    pub interfaces: Vec<Hooked>,
}

impl Record {
    /// A record that cannot be read counts as none, and then the kernel's state is left alone.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        serde_json::from_slice(bytes).ok()
    }

    pub fn entries(&self) -> &[Entry] {
        self.plan.as_ref().map_or(&[], |plan| &plan.entries)
    }

    /// Why the packet path cannot be relied on, on this node.
    pub fn packet_path_fault(&self) -> Option<Note> {
        let (interface, program) = (self.interfaces.iter())
            .find_map(|hooked| Some((&hooked.name, hooked.incompatible_program.as_ref()?)))?;
        let message = format!(
            "the packet path cannot work beside program {program} on {interface}, which forwards or polices packets itself; \
             use TCP with the socket path and no allowFrom, or that CNI's own hostPort"
        );
        Some(Note::new("unsupported", message))
    }

    /// Faults of the rules and of the node, as opposed to those of one frontend.
    pub fn warnings(&self) -> Vec<Note> {
        let planned = self
            .plan
            .iter()
            .flat_map(|plan| plan.warnings.iter().cloned());
        let unhooked = self
            .interfaces
            .iter()
            .filter_map(|Hooked { name, fault, .. }| {
                Some(Note::new(
                    "interface_not_hooked",
                    format!("the packet path is not on {name}: {}", fault.as_ref()?),
                ))
            });
        let failed = self
            .apply_error
            .iter()
            .map(|error| Note::new("apply_failed", error));
        planned.chain(unhooked).chain(failed).collect()
    }
}

impl Frontend {
    pub fn endpoint(&self) -> ebpf::Endpoint {
        let protocol = match self.protocol {
            Protocol::Tcp => ebpf::Protocol::TCP,
            Protocol::Udp => ebpf::Protocol::UDP,
        };
        ebpf::Endpoint::from_socket(self.address, protocol)
    }
}

impl Entry {
    /// The entry in the datapath's terms. `None` if the frontend is left alone.
    pub fn redirect(&self) -> Option<Redirect> {
        let frontend = self.frontend.endpoint();
        self.is_claimed().then(|| Redirect {
            frontend,
            backend: self
                .backend()
                .map(|backend| ebpf::Endpoint::from_socket(backend.address, frontend.protocol)),
            observe: self.observe,
            packets: self.needs_packet_path(),
            node_sockets_only: self.datapath == Datapath::Packet,
            allow_from: self.allow_from.clone(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// As the first release of layout v1 stored it. Never edit this; add another beside it.
    const V1: &str = r#"{
        "version": "0.1.0", "node": "a",
        "rules": [{"name": "default", "namespace": "consul", "selector": "app=consul", "ports": ["53:8600/udp"],
                   "allowFrom": ["10.0.0.0/8"], "datapath": "socket", "observe": false}],
        "plan": {"warnings": [{"code": "rule_conflict", "message": "m"}], "entries": [
            {"frontend": {"address": "10.0.0.1:53", "protocol": "udp"}, "rule": "default", "datapath": "socket",
             "allow_from": ["10.0.0.0/8"], "observe": false, "decision": {"redirect":
                {"pod": "consul/a", "uid": "u", "address": "10.1.0.2:8600", "ready": true, "terminating": false}}},
            {"frontend": {"address": "10.0.0.2:53", "protocol": "tcp"}, "rule": "default", "datapath": "packet",
             "allow_from": [], "observe": true, "decision": {"refuse": {"code": "c", "message": "m"}}},
            {"frontend": {"address": "[fd00::1]:53", "protocol": "udp"}, "rule": "default", "datapath": "socket",
             "allow_from": [], "observe": false, "decision": {"leave": {"code": "c", "message": "m"}}}]},
        "view": {"heard": {"secs": 5, "nanos": 0}, "patience": {"secs": 65, "nanos": 0}, "errors": [], "waiting_for": []},
        "config_error": null, "apply_error": null,
        "interfaces": [{"name": "eth0", "role": "outside", "fault": "f", "incompatible_program": "cil_x"}]
    }"#;

    #[test]
    fn a_record_of_layout_v1_opens_whole() {
        let record = Record::from_bytes(V1.as_bytes()).unwrap();
        assert_eq!(
            serde_json::to_value(&record).unwrap(),
            serde_json::from_str::<serde_json::Value>(V1).unwrap()
        );
        assert_eq!(
            record.entries().iter().filter_map(Entry::redirect).count(),
            2
        );
    }

    #[test]
    fn a_later_releases_fields_are_ignored() {
        let later = V1.replacen('{', r#"{"added": 1,"#, 1);
        assert_eq!(
            Record::from_bytes(later.as_bytes()).unwrap(),
            Record::from_bytes(V1.as_bytes()).unwrap()
        );
    }
}

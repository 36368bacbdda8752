//! The plan: for each frontend, its backend or the reason why it has none.

use std::{collections::BTreeMap, fmt, net::SocketAddr};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::sandbox::{Binding, Veth};
use crate::rules::{Datapath, Protocol, RuleName};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    /// Sorted by frontend, with each frontend once.
    pub entries: Vec<Entry>,
    pub warnings: Vec<Note>,
    /// By pod UID.
    #[serde(default, skip_serializing_if = "is_default")]
    pub bindings: BTreeMap<String, Binding>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Frontend {
    pub address: SocketAddr,
    pub protocol: Protocol,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub frontend: Frontend,
    pub rule: RuleName,
    pub decision: Decision,
    pub datapath: Datapath,
    /// The rule's ranges in the frontend's family.
    pub allow_from: Vec<IpNet>,
    pub observe: bool,
    /// Whether the frontend may stand aside when it has no agent and no loader. A Service's cluster
    /// IP or node port may not: kube-proxy could pick another node's agent.
    #[serde(default, skip_serializing_if = "is_default")]
    pub yields: bool,
    /// Whether the agent, or the last one if there is none now, declares the port.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_declared: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Decision {
    Redirect(Backend),
    /// Calls fail at once.
    Refuse(Note),
    /// Calls go where they would without us.
    Leave(Note),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Backend {
    /// `namespace/name`.
    pub pod: String,
    pub uid: String,
    pub address: SocketAddr,
    pub ready: bool,
    pub terminating: bool,
    /// The interface that the kernel watches. `None` if the pod is not behind a veth.
    #[serde(default, skip_serializing_if = "is_default")]
    pub veth: Option<Veth>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub source: AddressSource,
}

/// Who says that a pod has its address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum AddressSource {
    Runtime,
    #[default]
    #[serde(other)]
    Api,
}

/// A reason or a warning. Programs may rely on the code; the message is for people.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Note {
    pub code: String,
    pub message: String,
}

impl Note {
    pub fn new(code: &'static str, message: impl Into<String>) -> Self {
        Self {
            code: code.to_owned(),
            message: message.into(),
        }
    }
}

impl Plan {
    pub fn get(&self, frontend: &Frontend) -> Option<&Entry> {
        let index = self
            .entries
            .binary_search_by_key(frontend, |entry| entry.frontend)
            .ok()?;
        self.entries.get(index)
    }

    pub fn backends(&self) -> impl Iterator<Item = &Backend> {
        self.entries.iter().filter_map(Entry::backend)
    }
}

impl Entry {
    pub fn backend(&self) -> Option<&Backend> {
        match &self.decision {
            Decision::Redirect(backend) => Some(backend),
            Decision::Refuse(_) | Decision::Leave(_) => None,
        }
    }

    pub fn is_claimed(&self) -> bool {
        !matches!(self.decision, Decision::Leave(_))
    }

    pub fn needs_packet_path(&self) -> bool {
        self.is_claimed()
            && (self.frontend.protocol == Protocol::Udp
                || self.datapath == Datapath::Packet
                || !self.allow_from.is_empty())
    }
}

impl fmt::Display for Frontend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.address, self.protocol)
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ready = if self.ready { "ready" } else { "not ready" };
        let terminating = if self.terminating {
            ", terminating"
        } else {
            ""
        };
        write!(
            f,
            "{} (pod {}, {ready}{terminating})",
            self.address, self.pod
        )
    }
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

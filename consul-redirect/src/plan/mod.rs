//! The plan: for each frontend, its backend or the reason why it has none.
//!
//! A pure function of the rules and the view. It knows nothing of the kernel.

mod backend;
mod frontends;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    net::SocketAddr,
};

use ipnet::IpNet;
use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Serialize};

use self::{backend::Agents, frontends::Claim};
use crate::{
    cluster::{ApiServer, View},
    rules::{Datapath, Protocol, Rule, RuleName},
};

/// As many as the kernel's table holds.
pub const MAX_FRONTENDS: usize = consul_redirect_ebpf::MAX_FRONTENDS;

/// What the plan needs besides the cluster's objects.
pub struct Facts {
    pub api_server: ApiServer,
    pub boot: Timestamp,
    /// The UIDs of the pods that are backends now.
    pub accepted: BTreeSet<String>,
}

impl Facts {
    /// Reads the clock, so that [`Plan::new`] need not.
    pub fn now(api_server: ApiServer, last: Option<&Plan>) -> Self {
        let backends = last.into_iter().flat_map(Plan::backends);
        Self {
            api_server,
            boot: crate::system::boot_time(),
            accepted: backends.map(|backend| backend.uid.clone()).collect(),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    /// Sorted by frontend, with each frontend once.
    pub entries: Vec<Entry>,
    pub warnings: Vec<Note>,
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
    /// Of two rules that claim one frontend, the one whose name sorts first has it.
    pub fn new(rules: &[Rule], view: &View, facts: &Facts) -> Self {
        let mut rules: Vec<_> = rules.iter().collect();
        rules.sort_by_key(|rule| &rule.name);

        let mut entries = BTreeMap::<Frontend, Entry>::new();
        let mut warnings = Vec::new();
        let mut left_out = 0;
        for rule in rules {
            let (claims, selector) = frontends::of(rule, view, &mut warnings);
            let agents = selector
                .map(|selector| Agents::find(rule.source.namespace(), selector, view, facts));
            for claim in claims {
                if let Some(holder) = entries.get(&claim.frontend) {
                    warnings.push(Note::new(
                        "rule_conflict",
                        format!(
                            "rules {} and {} both claim {}, and {0} has it; remove the port from one",
                            holder.rule, rule.name, claim.frontend
                        ),
                    ));
                } else if entries.len() == MAX_FRONTENDS {
                    left_out += 1;
                } else {
                    let decision = decide(&claim, agents.as_ref(), facts);
                    entries.insert(claim.frontend, Entry::new(rule, claim.frontend, decision));
                }
            }
        }
        if left_out > 0 {
            let message = format!(
                "{left_out} frontends are beyond the limit of {MAX_FRONTENDS}, and are not served; list fewer ports"
            );
            warnings.push(Note::new("too_many_frontends", message));
        }
        Self {
            entries: entries.into_values().collect(),
            warnings,
        }
    }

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

fn decide(claim: &Claim, agents: Result<&Agents<'_>, &Note>, facts: &Facts) -> Decision {
    let Frontend { address, protocol } = claim.frontend;
    let ApiServer { ip, port } = facts.api_server;
    if protocol == Protocol::Tcp && address.port() == port && ip.is_none_or(|ip| ip == address.ip())
    {
        return Decision::Leave(Note::new(
            "api_server",
            "the loader reaches the API server at this port",
        ));
    }
    agents.map_or_else(
        |fault| Decision::Refuse(fault.clone()),
        |agents| agents.decide(claim),
    )
}

impl Entry {
    fn new(rule: &Rule, frontend: Frontend, decision: Decision) -> Self {
        let same_family = |net: &IpNet| net.addr().is_ipv4() == frontend.address.is_ipv4();
        Self {
            frontend,
            rule: rule.name.clone(),
            decision,
            datapath: rule.datapath,
            allow_from: rule
                .allow_from
                .iter()
                .copied()
                .filter(same_family)
                .collect(),
            observe: rule.observe,
        }
    }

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

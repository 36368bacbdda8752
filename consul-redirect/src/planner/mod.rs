//! Makes the plan: a pure function of the rules, the cluster's view, the node's own facts and the
//! last plan. The API says which pod is the agent. The node says whether it is there, and where.

mod addresses;
mod backend;
mod frontends;
mod placement;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use ipnet::IpNet;
use k8s_openapi::jiff::Timestamp;
pub use placement::carry_over;

use self::{backend::Agents, frontends::Claim, placement::Placements};
use crate::{
    cluster::ApiServer,
    model::{
        plan::{Decision, Entry, Frontend, Note, Plan},
        sandbox::Local,
        view::View,
    },
    rules::{Protocol, Rule},
};

/// As many as the kernel's table holds.
pub const MAX_FRONTENDS: usize = consul_redirect_ebpf::MAX_FRONTENDS;

/// What the plan needs besides the cluster's objects.
#[derive(Clone, Copy)]
pub struct Facts<'a> {
    pub api_server: ApiServer,
    pub boot: Timestamp,
    pub local: &'a Local,
    pub last: Option<&'a Plan>,
}

/// Of two rules that claim one frontend, the one whose name sorts first has it.
pub fn plan(rules: &[Rule], view: &View, facts: Facts<'_>) -> Plan {
    let mut rules: Vec<_> = rules.iter().collect();
    rules.sort_by_key(|rule| &rule.name);

    let mut entries = BTreeMap::<Frontend, Entry>::new();
    let mut warnings = Vec::new();
    let mut left_out = 0;
    let node = addresses::own(&view.node, facts.local, &mut warnings);
    let mut placements = Placements::new(view, facts);
    for rule in rules {
        let (claims, selector) = frontends::of(rule, &node, view, &mut warnings);
        let agents = selector.map(|selector| {
            Agents::find(rule.source.namespace(), &selector, view, &mut placements)
        });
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
                let entry = entry(rule, &claim, agents.as_ref(), facts, &mut warnings);
                entries.insert(claim.frontend, entry);
            }
        }
    }
    if left_out > 0 {
        let message = format!(
            "{left_out} frontends are beyond the limit of {MAX_FRONTENDS}, and are not served; list fewer ports"
        );
        warnings.push(Note::new("too_many_frontends", message));
    }
    Plan {
        entries: entries.into_values().collect(),
        warnings,
        bindings: placements.into_bindings(),
    }
}

fn entry(
    rule: &Rule,
    claim: &Claim,
    agents: Result<&Agents<'_>, &Note>,
    facts: Facts<'_>,
    warnings: &mut Vec<Note>,
) -> Entry {
    let frontend @ Frontend { address, protocol } = claim.frontend;
    let last = facts.last.and_then(|last| last.get(&frontend));
    let is_declared = (agents.ok().and_then(|agents| agents.declare(claim)))
        .unwrap_or(last.is_some_and(|last| last.rule == rule.name && last.is_declared));

    let ApiServer { ip, port } = facts.api_server;
    let is_api_server = protocol == Protocol::Tcp
        && address.port() == port
        && ip.is_none_or(|ip| ip == address.ip());
    let decision = match agents {
        _ if is_api_server => Decision::Leave(Note::new(
            "api_server",
            "the loader reaches the API server at this port",
        )),
        Ok(agents) => agents.decide(claim, is_declared, warnings),
        Err(fault) => Decision::Refuse(fault.clone()),
    };
    let same_family = |net: &&IpNet| net.addr().is_ipv4() == address.is_ipv4();
    Entry {
        frontend,
        rule: rule.name.clone(),
        decision,
        datapath: rule.datapath,
        allow_from: rule
            .allow_from
            .iter()
            .filter(same_family)
            .copied()
            .collect(),
        observe: rule.observe,
        yields: !claim.is_balanced,
        is_declared,
    }
}

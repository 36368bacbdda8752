//! Makes the plan: a pure function of the rules, the cluster's view, the node's own facts and the
//! last plan. The API says which pod is the agent. The node says whether it is there, and where.

mod addresses;
mod backend;
pub(crate) mod callers;
mod carry;
mod facts;
mod frontends;
mod held;
mod placement;
mod restored;
mod stripped;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

pub(crate) use carry::carry_over;
pub(crate) use facts::Facts;
use ipnet::IpNet;

use self::{backend::Agents, frontends::Claim, placement::Placements};
use crate::model::{
    plan::{Decision, Entry, Frontend, Plan},
    reason::{Code, Reason},
    rules::{MAX_ALLOWED, PodPath, Protocol, Rule},
    view::{ApiServer, View},
};

/// As many as the kernel's table holds.
const MAX_FRONTENDS: usize = consul_redirect_ebpf::MAX_FRONTENDS;

/// Of two rules that claim one frontend, one that lists the port has it, and then the one whose name
/// sorts first.
pub(crate) fn plan(rules: &[Rule], view: &View, facts: Facts<'_>) -> Plan {
    let mut rules: Vec<_> = rules.iter().collect();
    rules.sort_by_key(|rule| &rule.name);

    let mut warnings = Vec::new();
    let node = addresses::own(&view.node, facts, &mut warnings);
    let mut placements = Placements::new(view, facts);
    let rules: Vec<_> = (rules.into_iter())
        .map(|rule| {
            let ips = addresses::chosen(&rule.addresses, &node, facts.local);
            let (claims, selector) = frontends::of(rule, &ips, view, facts.local, &mut warnings);
            let agents = Agents::find(rule.source.namespace(), selector, view, &mut placements);
            warnings.extend(agents.crowd(&rule.name));
            (rule, agents, claims)
        })
        .collect();
    let mut claims: Vec<_> = (rules.iter())
        .flat_map(|(rule, agents, claims)| claims.iter().map(move |claim| (*rule, agents, claim)))
        .collect();
    claims.sort_by_key(|(.., claim)| claim.is_implied);

    let mut entries = BTreeMap::<Frontend, Entry>::new();
    let mut left_out = 0;
    for (rule, agents, claim) in claims {
        if let Some(holder) = entries.get(&claim.frontend) {
            let message = format!(
                "rules {} and {} both claim {}, and {0} has it",
                holder.rule, rule.name, claim.frontend
            );
            let fix = if claim.is_implied {
                format!("list the ports of rule {}, or write `ports: []`", rule.name)
            } else {
                "remove the port from one".to_owned()
            };
            warnings.push(Reason::new(Code::RuleConflict, message, fix));
        } else if entries.len() == MAX_FRONTENDS {
            left_out += 1;
        } else {
            let mut entry = entry(rule, claim, agents, facts, &mut warnings);
            held::follow(&mut entry, facts.local);
            restored::serve(&mut entry, rule.source.namespace(), view, facts.local);
            entries.insert(claim.frontend, entry);
        }
    }
    if left_out > 0 {
        let message = format!(
            "{left_out} frontends are beyond the limit of {MAX_FRONTENDS}, and are not served"
        );
        warnings.push(Reason::new(
            Code::TooManyFrontends,
            message,
            "list fewer ports",
        ));
    }
    let mut entries: Vec<_> = entries.into_values().collect();
    warnings.extend(limit_ranges(&mut entries));
    let mut plan = Plan {
        entries,
        warnings,
        bindings: placements.into_bindings(),
    };
    let agents = (rules.iter()).map(|(rule, agents, _)| (&rule.name, agents.matching()));
    plan.warnings.extend(stripped::unserved(&plan, agents));
    plan
}

/// A frontend whose ranges do not fit goes on serving the node and its pods.
fn limit_ranges(entries: &mut [Entry]) -> Option<Reason> {
    let (mut room, mut closed) = (MAX_ALLOWED, 0);
    for entry in entries {
        if entry.allow_from.len() > room {
            entry.allow_from.clear();
            closed += 1;
        }
        room -= entry.allow_from.len();
    }
    let message = format!(
        "{closed} frontends admit nobody from outside, as the limit is {MAX_ALLOWED} pairs of a frontend and an allowFrom range"
    );
    let fix = "list fewer ports or addresses, or wider ranges";
    (closed > 0).then(|| Reason::new(Code::TooManyFrontends, message, fix))
}

fn entry(
    rule: &Rule,
    claim: &Claim,
    agents: &Agents<'_>,
    facts: Facts<'_>,
    warnings: &mut Vec<Reason>,
) -> Entry {
    let frontend @ Frontend { address, protocol } = claim.frontend;
    let last = facts.last.and_then(|last| last.get(&frontend));
    let is_declared = (agents.declare(claim))
        .unwrap_or(last.is_some_and(|last| last.rule == rule.name && last.is_declared));

    let ApiServer { ip, port } = facts.api_server;
    let is_api_server = protocol == Protocol::Tcp
        && address.port() == port
        && ip.is_none_or(|ip| ip == address.ip());
    let decision = if is_api_server {
        Decision::Leave(Reason::new(
            Code::ApiServer,
            "the loader reaches the API server at this port",
            "take the port out of the rule",
        ))
    } else {
        agents.decide(claim, is_declared, warnings)
    };
    let is_held = matches!(&decision, Decision::Leave(why) if why.code == Code::HostPortHeld);
    let holder = (agents.holder(claim).filter(|_| is_held))
        .and_then(|(home, pod)| held::locate(home, pod, last, facts.local));
    // Only the node itself can call its loopback.
    let is_loopback = address.ip().is_loopback();
    let can_call = |net: &&IpNet| net.addr().is_ipv4() == address.is_ipv4() && !is_loopback;
    Entry {
        frontend,
        rule: rule.name.clone(),
        decision,
        datapath: if is_loopback {
            PodPath::Socket
        } else {
            rule.datapath
        },
        allow_from: rule.allow_from.iter().filter(can_call).copied().collect(),
        observe: rule.observe,
        yields: !claim.is_balanced,
        is_balanced: claim.is_balanced,
        is_declared,
        lost_backend: None,
        holder,
    }
}

//! Problems, grouped by cause into one answer. These types are the checks' JSON.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::{
    amend,
    problem::{Cause, Level, Problem},
};
use crate::model::{
    callers::HostPortCallers,
    report::State,
    rules::{Rule, RuleName},
};

#[derive(Serialize)]
pub(crate) struct Verdict {
    pub safe: bool,
    /// Only of `check strip`: whether it is safe, and every node with a hostPort has seen its calls.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub proven: Option<bool>,
    #[serde(flatten)]
    pub(super) summary: Summary,
    /// Failures first.
    pub(super) findings: Vec<Finding>,
    /// All the rules, with the changes that the findings call for. `None` if they call for none.
    pub(super) rules: Option<Vec<Rule>>,
}

/// The problems of one cause and subject. The message and the fix are the first node's.
#[derive(Debug, Serialize)]
pub(super) struct Finding {
    pub severity: Level,
    pub code: Cause,
    pub message: String,
    pub fix: String,
    pub nodes: BTreeSet<String>,
}

#[derive(Default, Serialize)]
pub(super) struct Summary {
    pub nodes: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub agent_nodes: Option<usize>,
    /// The workloads that the rules select.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub agents: BTreeSet<String>,
    /// The DaemonSets with hostPorts that no rule serves. The verdict is not about them.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub others: BTreeSet<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub report_age: Option<ReportAge>,
    pub window: Option<Window>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub activities: Vec<Activity>,
}

/// How old the nodes' reports are, and so every figure that comes from them.
#[derive(Serialize)]
pub(super) struct ReportAge {
    pub newest_seconds: u64,
    pub oldest_seconds: u64,
}

impl ReportAge {
    pub(super) fn add(range: &mut Option<Self>, seconds: u64) {
        let range = range.get_or_insert(Self {
            newest_seconds: seconds,
            oldest_seconds: seconds,
        });
        range.newest_seconds = range.newest_seconds.min(seconds);
        range.oldest_seconds = range.oldest_seconds.max(seconds);
    }
}

/// For how long the nodes have watched their hostPorts, and what they saw.
#[derive(Default, Serialize)]
pub(super) struct Window {
    pub nodes: usize,
    pub shortest_seconds: u64,
    pub longest_seconds: u64,
    pub served_calls: u64,
    pub host_port_calls: u64,
}

impl Window {
    pub(super) fn add(sum: &mut Option<Self>, seen: &HostPortCallers) {
        let sum = sum.get_or_insert(Self {
            shortest_seconds: u64::MAX,
            ..Self::default()
        });
        sum.nodes += 1;
        sum.shortest_seconds = sum.shortest_seconds.min(seen.window_seconds);
        sum.longest_seconds = sum.longest_seconds.max(seen.window_seconds);
        sum.served_calls = sum.served_calls.saturating_add(seen.served_calls);
        sum.host_port_calls =
            (seen.callers.iter().map(|it| it.calls)).fold(sum.host_port_calls, u64::saturating_add);
    }
}

/// Nodes that do the same with the same ports.
#[derive(Serialize)]
pub(super) struct Activity {
    pub rule: RuleName,
    pub state: State,
    pub observe: bool,
    pub ports: Vec<String>,
    pub version: String,
    /// By outcome.
    pub calls: BTreeMap<String, u64>,
    pub nodes: Vec<String>,
}

impl Verdict {
    pub(super) fn new(summary: Summary, problems: Vec<Problem>, rules: &[Rule]) -> Self {
        let mut amendments = Vec::new();
        let mut groups = BTreeMap::new();
        for problem in problems {
            amendments.extend(problem.amendments);
            let key = (problem.level, problem.cause.clone(), problem.subject);
            let finding = groups.entry(key).or_insert(Finding {
                severity: problem.level,
                code: problem.cause,
                message: problem.message,
                fix: problem.fix,
                nodes: BTreeSet::new(),
            });
            finding.nodes.extend(problem.node);
        }
        let findings = Vec::from_iter(groups.into_values());
        Self {
            safe: findings.iter().all(|it| it.severity == Level::Warning),
            proven: None,
            summary,
            findings,
            rules: amend::all(rules, &amendments),
        }
    }
}

//! A verdict as text that fits a screen.

use std::fmt::{self, Display, Formatter};

use super::{
    problem::Level,
    values,
    verdict::{Activity, Finding, Summary, Verdict},
};
use crate::model::{reason::some_of, report::State};

const MOST_ROWS: usize = 6;
const MOST_NODES: usize = 3;
const LONGEST_TEXT: usize = 500;

impl Verdict {
    /// The first failure, as one line. `None` if it is safe.
    pub(crate) fn objection(&self) -> Option<String> {
        let first = self.findings.first().filter(|_| !self.safe)?;
        Some(match first.nodes.len() {
            0 => plain(&first.message),
            _ => format!(
                "{} ({})",
                plain(&first.message),
                on_nodes(first.nodes.iter())
            ),
        })
    }

    /// The failures, or else the warnings, as sentences on one line. Each starts with a space.
    pub(crate) fn to_paragraph(&self) -> String {
        let level = if self.safe {
            Level::Warning
        } else {
            Level::Failure
        };
        let findings: Vec<_> = (self.findings.iter())
            .filter(|finding| finding.severity == level)
            .collect();
        let mut text = String::new();
        for (number, finding) in (1..).zip(findings.iter().take(MOST_ROWS)) {
            let place = match finding.nodes.len() {
                0 => String::new(),
                _ => format!(" ({})", on_nodes(finding.nodes.iter())),
            };
            let (message, fix) = (plain(&finding.message), plain(&finding.fix));
            text += &format!(
                " [{} {number}] {message}{place}. Fix: {fix}.",
                level.label()
            );
        }
        if let more @ 1.. = findings.len().saturating_sub(MOST_ROWS) {
            text += &format!(" There are {more} more.");
        }
        if let Some(rules) = &self.rules {
            let values = values::to_line(rules.iter().map(values::fields));
            text += &format!(" These values have the changes; review them first: `{values}`.");
        }
        text
    }
}

impl Level {
    fn label(self) -> &'static str {
        match self {
            Self::Failure => "FAIL",
            Self::Warning => "WARN",
        }
    }
}

impl Display for Verdict {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.summary)?;
        for finding in self.findings.iter().take(MOST_ROWS) {
            write!(f, "\n{finding}")?;
        }
        if let Some(rest @ [_, ..]) = self.findings.get(MOST_ROWS..) {
            let failures = rest
                .iter()
                .filter(|it| it.severity == Level::Failure)
                .count();
            let warnings = rest.len() - failures;
            writeln!(
                f,
                "\nNot shown: {failures} more FAIL and {warnings} more WARN. --json lists all."
            )?;
        }
        if let Some(rules) = &self.rules {
            let values = values::to_yaml(rules.iter().map(values::fields));
            write!(
                f,
                "\nThese values have the changes. Review them first:\n\n{values}"
            )?;
        }
        Ok(())
    }
}

impl Display for Summary {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self.agent_nodes {
            Some(agents) => writeln!(f, "Nodes:   {}, {agents} of them with an agent", self.nodes)?,
            None => writeln!(f, "Nodes:   {} with a loader", self.nodes)?,
        }
        if !self.agents.is_empty() {
            let agents = some_of(self.agents.iter().cloned().collect());
            writeln!(f, "Agents:  {}", plain(&agents))?;
        }
        if !self.others.is_empty() {
            let others = plain(&some_of(self.others.iter().cloned().collect()));
            writeln!(
                f,
                "Keep:    the hostPorts of {others}, which no rule serves"
            )?;
        }
        if let Some(ages) = &self.report_age {
            let (newest, oldest) = (ages.newest_seconds, ages.oldest_seconds);
            writeln!(f, "Reports: {newest} to {oldest} s old")?;
        }
        if let Some(it) = &self.window {
            writeln!(
                f,
                "Window:  {} to {} s on {} of them; calls that the rules serve: {}, that only hostPort serves: {}",
                it.shortest_seconds,
                it.longest_seconds,
                it.nodes,
                it.served_calls,
                it.host_port_calls
            )?;
        }
        for activity in self.activities.iter().take(MOST_ROWS) {
            write!(f, "\n{activity}")?;
        }
        match self.activities.len().saturating_sub(MOST_ROWS) {
            0 => Ok(()),
            more => writeln!(
                f,
                "\nNot shown: {more} more groups of nodes. --json lists all."
            ),
        }
    }
}

impl Display for Activity {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let does = match (self.state, self.observe) {
            (State::Redirected, false) => "redirects",
            (State::Redirected, true) => "only observes, and would redirect",
            (State::Refused, false) => "refuses",
            (State::Refused, true) => "only observes, and would refuse",
            (State::LeftAlone, _) => "leaves alone",
        };
        let calls = self
            .calls
            .iter()
            .map(|(name, count)| format!("; {count} {name}"));
        let (ports, nodes) = (self.ports.join(", "), on_nodes(self.nodes.iter()));
        let more = plain(&format!(
            "release {}{}",
            self.version,
            String::from_iter(calls)
        ));
        writeln!(
            f,
            "rule {} {does} {}\n  {nodes}; {more}",
            self.rule,
            plain(&ports)
        )
    }
}

impl Display for Finding {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}  {}", self.severity.label(), plain(&self.message))?;
        if !self.nodes.is_empty() {
            writeln!(f, "      {}", on_nodes(self.nodes.iter()))?;
        }
        writeln!(f, "      fix: {}", plain(&self.fix))
    }
}

fn on_nodes<'a>(nodes: impl ExactSizeIterator<Item = &'a String>) -> String {
    let count = nodes.len();
    let named = Vec::from_iter(nodes.take(MOST_NODES).map(|it| plain(it))).join(", ");
    match count {
        1 => format!("on node {named}"),
        ..=MOST_NODES => format!("on {count} nodes: {named}"),
        _ => format!("on {count} nodes: {named} and {} more", count - MOST_NODES),
    }
}

/// Text from the cluster, such that it cannot start a line, move the cursor or fill the screen.
pub(crate) fn plain(text: &str) -> String {
    let mut chars = text.chars();
    let mut plain = String::new();
    for c in chars.by_ref().take(LONGEST_TEXT) {
        match c {
            '"' | '\'' | '\\' => plain.push(c),
            _ => plain.extend(c.escape_debug()),
        }
    }
    plain + chars.next().map_or("", |_| "...")
}

//! The results, as Markdown that also reads well in a terminal, and as JSON.

use std::{fs, thread};

use lab::{Value, json};

const START: &str = "<!-- bench:start -->";
const END: &str = "<!-- bench:end -->";

pub struct Report {
    machine: String,
    quick: bool,
    targets: Vec<Target>,
    tables: Vec<(String, Table)>,
    figures: Value,
}

struct Target {
    measure: String,
    limit: String,
    measured: String,
    met: bool,
}

impl Report {
    pub fn new(quick: bool) -> Self {
        Self {
            machine: machine(),
            quick,
            targets: Vec::new(),
            tables: Vec::new(),
            figures: json!({}),
        }
    }

    /// Adds a verdict.
    pub fn target(&mut self, measure: &str, limit: &str, measured: &str, met: bool) {
        self.targets.push(Target {
            measure: measure.into(),
            limit: limit.into(),
            measured: measured.into(),
            met,
        });
    }

    pub fn table(&mut self, title: &str, table: Table) {
        self.tables.push((title.into(), table));
    }

    /// The place in the JSON for unrounded figures.
    pub fn figure(&mut self, path: &[&str]) -> &mut Value {
        (path.iter()).fold(&mut self.figures, |value, key| &mut value[key])
    }

    pub fn markdown(&self) -> String {
        let mut targets = Table::new(&["Measure", "Target", "Measured", "Verdict"]);
        for target in &self.targets {
            let verdict = if target.met { "met" } else { "MISSED" };
            targets.row([&target.measure, &target.limit, &target.measured, verdict]);
        }
        let mut text = format!("Measured on: {}.\n", self.machine);
        if self.quick {
            text += "\nThis was a quick run, whose figures and verdicts mean nothing.\n";
        }
        let tables = self.tables.iter().map(|(title, table)| (&**title, table));
        for (title, table) in [("Targets", &targets)].into_iter().chain(tables) {
            text += &format!("\n### {title}\n\n{}", table.markdown());
        }
        text
    }

    /// `page` with the report between its markers, or the report alone if it has none.
    pub fn markdown_within(&self, page: &str) -> String {
        let around = (page.split_once(START))
            .and_then(|(before, rest)| Some((before, rest.split_once(END)?.1)));
        match around {
            Some((before, after)) => format!("{before}{START}\n{}\n{END}{after}", self.markdown()),
            None => self.markdown(),
        }
    }

    pub fn json(&self) -> String {
        let targets = self.targets.iter().map(|target| {
            json!({
                "measure": target.measure,
                "target": target.limit,
                "measured": target.measured,
                "met": target.met,
            })
        });
        let report = json!({
            "machine": self.machine,
            "quick": self.quick,
            "targets": Vec::from_iter(targets),
            "figures": self.figures,
        });
        format!("{report:#}\n")
    }
}

/// Rows of cells. The first is the heading.
pub struct Table(Vec<Vec<String>>);

impl Table {
    pub fn new(heading: &[&str]) -> Self {
        let mut table = Self(Vec::new());
        table.row(heading.iter().copied());
        table
    }

    pub fn row(&mut self, cells: impl IntoIterator<Item = impl Into<String>>) {
        self.0.push(cells.into_iter().map(Into::into).collect());
    }

    fn markdown(&self) -> String {
        let width = |column: usize| self.0.iter().map(|row| row[column].chars().count()).max();
        let widths: Vec<_> = (0..self.0[0].len()).filter_map(width).collect();
        let rule = widths.iter().map(|width| "-".repeat(*width)).collect();
        let rows = [&self.0[0], &rule].into_iter().chain(&self.0[1..]);
        rows.map(|row| {
            let cells = row.iter().zip(&widths);
            let cells = cells.map(|(cell, width)| format!("{cell:width$}"));
            format!("| {} |\n", Vec::from_iter(cells).join(" | "))
        })
        .collect()
    }
}

/// Like `5,000`.
pub fn grouped(number: usize) -> String {
    match number / 1000 {
        0 => number.to_string(),
        thousands => format!("{},{:03}", grouped(thousands), number % 1000),
    }
}

pub fn mebibytes(bytes: u64) -> String {
    format!("{:.2} MiB", bytes as f64 / f64::from(1 << 20))
}

fn machine() -> String {
    let read = |path| fs::read_to_string(path).unwrap();
    let cpu = read("/proc/cpuinfo");
    let field = |name: &str| {
        let mut fields = cpu.lines().filter_map(|line| line.split_once(':'));
        let found = fields.find(|(key, _)| key.trim() == name);
        found.map_or("unknown", |(_, value)| value.trim())
    };
    let virtual_ = field("flags").split(' ').any(|flag| flag == "hypervisor");
    let release = read("/proc/sys/kernel/osrelease");
    format!(
        "{} {}cores of {} (family {}), Linux {}, load average {} at the start",
        thread::available_parallelism().unwrap(),
        if virtual_ { "virtual " } else { "" },
        field("model name"),
        field("cpu family"),
        release.trim().split('-').next().unwrap(),
        read("/proc/loadavg").split(' ').next().unwrap(),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_text_between_the_markers_is_replaced() {
        let mut report = Report::new(false);
        report.target("Size", "at most 1", "2", false);
        let page = report.markdown_within(&format!("before\n{START}\nstale\n{END}\nafter\n"));

        assert!(page.starts_with("before\n") && page.ends_with("\nafter\n"));
        assert!(page.contains("MISSED") && !page.contains("stale"));
        assert_eq!(report.markdown_within(&page), page);
    }
}

//! Judges what a node has seen of the calls to its agents' hostPorts.

use super::{
    amend::{self, Amendment},
    problem::{Cause, Level, Problem},
    strip::Tolerance,
    verdict::{Summary, Window},
};
use crate::model::{
    callers::{Caller, Need},
    report::Report,
    rules::Rule,
};

/// Also adds the node's window to `summary`.
pub(super) fn examine(
    (report, age_seconds): (&Report, u64),
    rules: &[Rule],
    tolerance: Tolerance,
    summary: &mut Summary,
) -> Vec<Problem> {
    let unproven = |message| Problem::failure(Cause::Unproven, message, "wait for its next report");
    let Some(seen) = &report.host_port_callers else {
        let message = "the loader is not watching for calls that only hostPort serves yet";
        return vec![unproven(message.to_owned())];
    };
    Window::add(&mut summary.window, seen);

    let mut problems: Vec<_> = named(report, rules, tolerance).collect();
    if age_seconds > tolerance.oldest_report_seconds {
        problems.push(unproven(format!(
            "the report is {age_seconds} s old, so the loader may have seen a caller that it could not tell of"
        )).about("age"));
    }
    if seen.window_seconds < tolerance.min_window_seconds {
        let message = format!(
            "the loader has reported on less than {} s of calls, so a caller may be yet to show",
            tolerance.min_window_seconds
        );
        let fix = "wait, as --wait does; --min-window sets that time";
        problems.push(Problem::failure(Cause::ShortWindow, message, fix));
    }
    if let Some(blind) = &seen.blind {
        let message = format!(
            "calls that only hostPort serves may pass unseen: {}",
            blind.message
        );
        let fix = format!(
            "{}; or, if you know every caller, pass --accept-unproven",
            blind.fix
        );
        let mut problem = Problem::failure(Cause::Unproven, message, fix).about(&blind.code);
        if tolerance.accepts_unproven {
            problem.level = Level::Warning;
        }
        problems.push(problem);
    } else if seen.served_calls == 0 && seen.callers.is_empty() {
        let message = format!(
            "the node saw no call in {} s, so nothing is proven there",
            seen.window_seconds
        );
        problems.push(Problem::warning(
            Cause::Quiet,
            message,
            "wait until its callers have run",
        ));
    }
    problems
}

/// The callers that only hostPort serves.
pub(super) fn named(
    report: &Report,
    rules: &[Rule],
    tolerance: Tolerance,
) -> impl Iterator<Item = Problem> {
    let callers = (report.host_port_callers.iter()).flat_map(|seen| &seen.callers);
    callers.map(move |caller| {
        let rule = rules.iter().find(|rule| rule.name == caller.rule);
        let is_past = (tolerance.recent_seconds).is_some_and(|recent| caller.idle_seconds > recent);
        let problem = of_caller(caller, rule).warning_if(is_past);
        match rule.filter(|_| !is_past) {
            Some(rule) => problem.amend(rule, caller.needs.iter().cloned().map(Amendment::Need)),
            None => problem,
        }
    })
}

fn of_caller(caller: &Caller, rule: Option<&Rule>) -> Problem {
    let keys: Vec<_> = caller.needs.iter().map(Need::key).collect();
    let message = format!(
        "only hostPort serves {}, which dials {} (calls: {}, the last {} s before the report)",
        caller.source, caller.dialled, caller.calls, caller.idle_seconds
    );
    let values = rule.map_or(Vec::new(), |rule| amend::advice(rule, &caller.needs));
    let fix = if values.is_empty() {
        "no value of a rule would serve it; change the caller, or keep the hostPort".to_owned()
    } else {
        format!("set `{}` in rule {}", values.join("` and `"), caller.rule)
    };
    let fix = format!("{fix}. If it is gone for good, --recent SECONDS passes over it");
    Problem::failure(Cause::HostPortCaller, message, fix)
        .about(format_args!("{} {keys:?}", caller.rule))
}

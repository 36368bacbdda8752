//! What each node's plan says by itself, whatever hostPorts there are.

use super::{
    forecast::{Forecast, host_ports},
    problem::{Cause, Level, Problem},
};
use crate::model::{
    census::Host,
    plan::Decision,
    reason::{Code, Reason},
};

pub(super) fn examine(forecast: &Forecast<'_>) -> Vec<Problem> {
    let mut problems = Vec::new();
    for site in forecast.sites_where(|host| forecast.has_agent(host)) {
        let refusals = (site.plan.entries.iter()).filter_map(|it| match &it.decision {
            Decision::Refuse(reason) if reason.code != Code::NoPodMatches => Some(reason),
            _ => None,
        });
        let notes = (refusals.chain(&site.plan.warnings)).filter_map(|it| match it.code {
            // Only the node knows the first. `host_ports` and `stripped` say more of the others.
            Code::NotNodeAddress | Code::HostPortShadowed | Code::StrippedPort => None,
            Code::TwoWorkloads => Some(crowd(forecast, it, site.host)),
            Code::SocketBalancer => Some(Problem {
                level: Level::Failure,
                ..Problem::quoting(it).about(&it.message)
            }),
            _ => Some(Problem::quoting(it)),
        });
        problems.extend(notes.map(|it| it.on(site.name)));
    }
    problems
}

/// What a running loader can only warn of is a failure beforehand. The workload that has the
/// hostPorts is the one that was meant.
fn crowd<'a>(forecast: &Forecast<'a>, reason: &Reason, host: &'a Host) -> Problem {
    let problem =
        Problem::failure(Cause::TwoWorkloads, &reason.message, &reason.fix).about(&reason.message);
    forecast.rules.iter().fold(problem, |problem, rule| {
        let meant = (forecast.agents(rule, host)).find(|it| host_ports(it).next().is_some());
        let meant = meant.filter(|meant| {
            forecast
                .agents(rule, host)
                .any(|it| it.workload != meant.workload)
        });
        problem.amend(
            rule,
            meant.and_then(|it| forecast.census.select(&it.workload, &host.pods)),
        )
    })
}

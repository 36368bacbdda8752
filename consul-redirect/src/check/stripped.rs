//! Finds the pods that were stripped of a hostPort that nothing serves.

use super::{
    amend::Amendment,
    forecast::Forecast,
    problem::{Cause, Problem},
};
use crate::model::{callers::Need, census::Host, scheduling::NodeFilter};

/// `nodes` are those that have a loader.
pub(super) fn examine(forecast: &Forecast<'_>, nodes: &NodeFilter) -> Vec<Problem> {
    let mut problems = Vec::new();
    let has_record = |host: &Host| (host.pods.iter()).any(|own| !own.pod.stripped.is_empty());
    for site in forecast.sites_where(has_record) {
        let has_loader = nodes.selects(&site.host.traits);
        for agent in &site.host.pods {
            let rules = || (forecast.rules.iter()).filter(|rule| forecast.selects(rule, agent));
            let (workload, first) = (&agent.workload, rules().next());
            if first.is_none() && forecast.census.has_other_release {
                continue;
            }
            let unserved = (agent.pod.stripped.iter()).filter(|port| {
                !has_loader || !rules().any(|rule| site.plan.enforces(&rule.name, port))
            });
            problems.extend(unserved.map(|port| {
                let fix = match first {
                    None => format!(
                        "add the rules that `consul-redirect rules --daemonset {}/{}` prints",
                        workload.namespace, workload.name
                    ),
                    Some(_) if !has_loader => {
                        "let the chart's nodeSelector and eligibleNodes take in the node".to_owned()
                    }
                    Some(rule) => format!(
                        "see that rule {} has it among its ports, and does not observe",
                        rule.name
                    ),
                };
                let message =
                    format!("{workload} is stripped of hostPort {port}, which nothing serves");
                let subject = format!("{workload} {fix}");
                let problem = Problem::failure(Cause::StrippedPort, message, fix);
                let problem = problem.about(subject).on(site.name);
                match first.filter(|rule| has_loader && !rule.observe) {
                    Some(rule) => problem.amend(rule, [Amendment::Need(Need::Ports(port.clone()))]),
                    None => problem,
                }
            }));
        }
    }
    problems
}

//! Checks each frontend, with a real call if it is TCP.

use std::{io, net::SocketAddr, time::Duration};

use anyhow::{Result, bail, ensure};
use consul_redirect_ebpf::Outcome;
use futures_util::{StreamExt as _, stream};
use tokio::{net::TcpStream, time::timeout};

use super::{Expected, Findings};
use crate::{
    datapath::Inspector,
    explain::status::{FrontendStatus, Status},
    model::{
        checkpoint::Checkpoint,
        plan::{Backend, Decision, Entry, Note},
    },
    rules::Protocol,
};

const PATIENCE: Duration = Duration::from_secs(3);
const CALLS_AT_ONCE: usize = 64;

enum Finding {
    Sound(String),
    Notable(String),
}

pub async fn check_all(
    checkpoint: &Checkpoint,
    status: &Status,
    expected: Option<&Expected>,
    kernel: &Inspector,
    findings: &mut Findings,
) {
    let checks = (checkpoint.entries().iter().zip(&status.frontends))
        .map(|(entry, shown)| check(entry, shown, expected, kernel));
    let results: Vec<_> = stream::iter(checks).buffered(CALLS_AT_ONCE).collect().await;
    for (shown, result) in status.frontends.iter().zip(results) {
        match result {
            Ok(Finding::Sound(finding)) => findings.pass(shown.frontend(), finding),
            Ok(Finding::Notable(finding)) => findings.warn(shown.frontend(), finding),
            Err(error) => findings.fail(shown.frontend(), error),
        }
        for warning in shown.warnings.iter().filter(|warning| is_mild(warning)) {
            findings.warn(shown.frontend(), &warning.message);
        }
    }
    for entry in expected.iter().flat_map(|expected| &expected.plan.entries) {
        if checkpoint
            .plan
            .as_ref()
            .is_none_or(|plan| plan.get(&entry.frontend).is_none())
        {
            findings.fail(
                entry.frontend,
                "not in the loader's plan; give the loader and doctor the same rules",
            );
        }
    }
}

fn is_mild(warning: &Note) -> bool {
    matches!(warning.code.as_str(), "host_listener" | "unguarded")
}

/// What the plan alone says of a frontend.
pub fn agent(entry: &Entry) -> Result<String> {
    match &entry.decision {
        Decision::Redirect(backend) => Ok(format!("the agent is {backend}")),
        Decision::Leave(reason) => Ok(format!("left alone: {}", reason.message)),
        Decision::Refuse(reason)
            if matches!(reason.code.as_str(), "no_pod_matches" | "no_usable_pod") =>
        {
            bail!(
                "no agent: {}; start an agent on this node, or correct the rule",
                reason.message
            )
        }
        Decision::Refuse(reason) => bail!("no agent: {}", reason.message),
    }
}

async fn check(
    entry: &Entry,
    shown: &FrontendStatus,
    expected: Option<&Expected>,
    kernel: &Inspector,
) -> Result<Finding> {
    let found = agent(entry)?;
    if let Some(fault) = shown.warnings.iter().find(|warning| !is_mild(warning)) {
        bail!("{}", fault.message);
    }
    let backend = match &entry.decision {
        Decision::Redirect(backend) => match &shown.reason {
            Some(lapse) => bail!("{}", lapse.message),
            None => backend,
        },
        Decision::Leave(reason) if reason.code == "host_network" => {
            return Ok(Finding::Sound(found));
        }
        _ => return Ok(Finding::Notable(found)),
    };
    if let Some(now) = expected.and_then(|expected| expected.plan.get(&entry.frontend)) {
        ensure!(
            now.backend()
                .is_some_and(|now| now.address == backend.address),
            "it leads to {backend}, which the cluster and these rules no longer give; check that the loader runs with these rules"
        );
    }
    if entry.frontend.protocol == Protocol::Udp {
        return Ok(Finding::Sound(format!("{found} (UDP is not called)")));
    }

    let (outcome, how) = if entry.observe {
        (Outcome::WouldRedirect, "would reach")
    } else {
        (Outcome::Redirected, "reached")
    };
    let counted = || kernel.counters(&entry.frontend.endpoint()).0[outcome as usize];
    let before = counted();
    let mut call = dial(entry.frontend.address).await;
    ensure!(
        counted() > before,
        "the socket path did not see a call; run doctor on the node's network, in a cgroup below the one that is attached"
    );
    if entry.observe {
        call = dial(backend.address).await;
    }
    match call {
        Ok(()) => Ok(Finding::Sound(format!("a call {how} {backend}"))),
        // The default rule has three ports, and a Consul agent usually opens two.
        Err(error)
            if error.kind() == io::ErrorKind::ConnectionRefused
                && expected.is_some_and(|expected| is_unused(expected, backend)) =>
        {
            Ok(Finding::Notable(format!(
                "{backend} neither declares nor serves this port, so the rule does not need it"
            )))
        }
        Err(error) => bail!(
            "a call to {backend} failed: {error}; check that the agent listens on its pod IP at that port, and that policy lets the node in"
        ),
    }
}

/// Whether the pod declares the port of some other frontend, and not this one.
fn is_unused(Expected { plan, view }: &Expected, backend: &Backend) -> bool {
    let declares = |backend: &Backend| {
        let pods = view
            .pods
            .values()
            .flatten()
            .filter(|pod| pod.uid == backend.uid);
        pods.flat_map(|pod| &pod.ports)
            .any(|port| port.number == backend.address.port())
    };
    !declares(backend)
        && plan
            .backends()
            .any(|other| other.uid == backend.uid && declares(other))
}

async fn dial(address: SocketAddr) -> io::Result<()> {
    timeout(PATIENCE, TcpStream::connect(address))
        .await?
        .map(drop)
}

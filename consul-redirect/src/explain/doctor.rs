//! `doctor`: checks each thing that a call depends on, in order, and then makes the call.

use std::{fmt, time::Duration};

use anyhow::{Result, anyhow, bail, ensure};
use aya::util::KernelVersion;
use consul_redirect_ebpf::Outcome;
use futures_util::{StreamExt as _, stream};
use tokio::{net::TcpStream, time::timeout};

use super::status::{self, FrontendStatus, Status};
use crate::{
    cluster::{Access, Cluster},
    daemon::RunFlags,
    datapath::{Cgroup, Datapath, Inspector, Pins},
    plan::{Decision, Entry, Facts, Plan},
    record::Record,
    rules::{Protocol, Rule},
    system,
};

const API_PATIENCE: Duration = Duration::from_secs(12);
const CALL_PATIENCE: Duration = Duration::from_secs(3);
const CALLS_AT_ONCE: usize = 64;

/// One line for each check. Errors are written as "cause; fix", and are shown on two lines.
#[derive(Default)]
pub struct Findings {
    text: String,
    pub failures: usize,
}

impl Findings {
    fn check(&mut self, subject: impl fmt::Display, result: Result<impl fmt::Display>) {
        match result {
            Ok(finding) => self.text += &format!("ok    {subject}: {finding}\n"),
            Err(error) => {
                let error = format!("{error:#}");
                let (cause, fix) = error
                    .rsplit_once("; ")
                    .unwrap_or((&error, "see the loader's log"));
                self.text += &format!("FAIL  {subject}: {cause}\n      fix: {fix}\n");
                self.failures += 1;
            }
        }
    }

    fn warn(&mut self, subject: impl fmt::Display, finding: impl fmt::Display) {
        self.text += &format!("warn  {subject}: {finding}\n");
    }
}

impl fmt::Display for Findings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

/// The error itself is kept, since later checks need the value.
fn describe<T>(result: &Result<T>, finding: impl FnOnce(&T) -> String) -> Result<String> {
    result
        .as_ref()
        .map(finding)
        .map_err(|error| anyhow!("{error:#}"))
}

pub async fn examine(flags: &RunFlags) -> Result<Findings> {
    let mut findings = Findings::default();
    let pin_dir = &flags.node.pin_dir.path;

    check_kernel(&mut findings);
    let privileges = system::check_privileges();
    findings.check(
        "privileges",
        describe(&privileges, |()| "enough to load eBPF".to_owned()),
    );
    let cgroup = Cgroup::find(flags.node.cgroup.as_deref());
    findings.check(
        "cgroup",
        describe(&cgroup, |cgroup| cgroup.path.display().to_string()),
    );
    let pins = Pins::new(pin_dir);
    findings.check(
        "bpffs",
        describe(&pins, |pins| pins.root().display().to_string()),
    );

    let kernel = privileges.and_then(|()| Inspector::open(pin_dir)).ok();
    let record = kernel
        .as_ref()
        .map(|kernel| status::record(kernel, pin_dir));
    let stored = record.as_ref().and_then(|record| record.as_ref().ok());
    let rules = match stored.filter(|record| record.plan.is_some() && flags.rules.are_defaults()) {
        Some(record) => record.rules.clone(),
        None => flags.rules.rules()?,
    };
    let fresh = plan(&flags.access, &rules, stored).await;
    findings.check(
        "API server and RBAC",
        describe(&fresh, |_| "every watch is allowed".to_owned()),
    );

    if let (Ok(pins), Some(_)) = (&pins, &kernel) {
        let needs_packets = rules.iter().any(Rule::needs_packet_path)
            || fresh
                .iter()
                .flat_map(|plan| &plan.entries)
                .any(Entry::needs_packet_path);
        findings.check(
            "programs",
            Datapath::try_programs(pins, needs_packets).map(|()| "the kernel accepts them"),
        );
    }
    match (kernel, record) {
        (Some(kernel), Some(Ok(record))) => {
            let status = Status::new(record.clone(), &kernel);
            check_loader(
                &status,
                cgroup.ok().map(|cgroup| cgroup.id),
                &kernel,
                &mut findings,
            );
            check_frontends(
                &record,
                &status,
                fresh.ok().as_ref(),
                &kernel,
                &mut findings,
            )
            .await;
        }
        (_, record) => {
            if let Some(Err(error)) = record {
                findings.check("loader", Err::<&str, _>(error));
            }
            for entry in fresh.iter().flat_map(|plan| &plan.entries) {
                findings.check(entry.frontend, agent(entry));
            }
        }
    }
    Ok(findings)
}

fn check_kernel(findings: &mut Findings) {
    let release = rustix::system::uname()
        .release()
        .to_string_lossy()
        .into_owned();
    match KernelVersion::current() {
        Ok(version) if version < KernelVersion::new(5, 10, 0) => {
            findings.check(
                "kernel",
                Err::<&str, _>(anyhow!("{release} is too old; use Linux 6.1 or later")),
            );
        }
        Ok(version) if version >= KernelVersion::new(6, 1, 0) => {
            findings.check("kernel", Ok(release))
        }
        _ => findings.warn(
            "kernel",
            format_args!("{release} is best effort; tested kernels start at 6.1"),
        ),
    }
}

/// The plan that a loader would make now.
async fn plan(access: &Access, rules: &[Rule], stored: Option<&Record>) -> Result<Plan> {
    let api_server = access.api_server().await?;
    let mut cluster = Cluster::new(access.clone());
    cluster.follow(rules.iter());
    let view = timeout(API_PATIENCE, async {
        loop {
            cluster.changed().await;
            if let Some(view) = cluster.view(rules) {
                return Ok(view);
            }
            cluster.check_setup()?;
            match cluster.freshness().errors.first() {
                Some(error) if error.contains("; ") => bail!("{error}"),
                Some(error) => bail!("{error}; check that this node can reach the API server"),
                None => {}
            }
        }
    });
    let view = view.await.map_err(|_| {
        anyhow!("no answer in time; check that this node can reach the API server")
    })??;
    let accepted = stored
        .iter()
        .flat_map(|record| record.entries())
        .filter_map(|entry| Some(entry.backend()?.uid.clone()));
    Ok(Plan::new(
        rules,
        &view,
        &Facts {
            api_server,
            boot: system::boot_time(),
            accepted: accepted.collect(),
        },
    ))
}

fn check_loader(status: &Status, cgroup: Option<u64>, kernel: &Inspector, findings: &mut Findings) {
    let loader = if !status.loader_running {
        Err(anyhow!(
            "not running, so the last plan stays and changes are not followed; start `consul-redirect run`"
        ))
    } else if status.view.stale {
        let cause = status
            .view
            .errors
            .first()
            .map_or("it is quiet", String::as_str);
        Err(anyhow!(
            "its view is stale ({cause}); restore its access to the API server"
        ))
    } else {
        Ok("running, with a current view")
    };
    findings.check("loader", loader);
    let attachment = match kernel.attached_cgroup() {
        None => Err(anyhow!(
            "the socket path is not attached; start the loader, or read its log"
        )),
        Some(id) if cgroup.is_some_and(|wanted| wanted != id) => Err(anyhow!(
            "the socket path is on another cgroup; give the loader and doctor the same --cgroup"
        )),
        Some(_) => Ok("the socket path is on the node's cgroup"),
    };
    findings.check("attachment", attachment);
    if let Some(error) = &status.config_error {
        findings.check(
            "config",
            Err::<&str, _>(anyhow!(
                "the old rules are in force: {error}; correct the file"
            )),
        );
    }
    for warning in &status.warnings {
        findings.warn(&warning.code, &warning.message);
    }
}

async fn check_frontends(
    record: &Record,
    status: &Status,
    fresh: Option<&Plan>,
    kernel: &Inspector,
    findings: &mut Findings,
) {
    let checks = record
        .entries()
        .iter()
        .zip(&status.frontends)
        .map(|(entry, shown)| async move {
            (
                entry,
                shown,
                check_frontend(entry, shown, fresh, kernel).await,
            )
        });
    for (entry, shown, result) in stream::iter(checks)
        .buffered(CALLS_AT_ONCE)
        .collect::<Vec<_>>()
        .await
    {
        match (&entry.decision, result) {
            (Decision::Leave(reason), _) if reason.code != "host_network" => {
                findings.warn(
                    entry.frontend,
                    format_args!("left alone: {}", reason.message),
                );
            }
            (_, result) => findings.check(entry.frontend, result),
        }
        for warning in shown
            .warnings
            .iter()
            .filter(|warning| warning.code == "host_listener")
        {
            findings.warn(entry.frontend, &warning.message);
        }
    }
    for entry in fresh.iter().flat_map(|plan| &plan.entries) {
        if record
            .plan
            .as_ref()
            .is_none_or(|plan| plan.get(&entry.frontend).is_none())
        {
            findings.check(
                entry.frontend,
                Err::<&str, _>(anyhow!(
                    "not in the loader's plan; give the loader and doctor the same rules"
                )),
            );
        }
    }
}

fn agent(entry: &Entry) -> Result<String> {
    match &entry.decision {
        Decision::Redirect(backend) => Ok(format!("the agent is {backend}")),
        Decision::Leave(reason) => Ok(format!("left alone: {}", reason.message)),
        Decision::Refuse(reason)
            if reason.code == "no_usable_pod" || reason.message.contains("nearest: ") =>
        {
            bail!(
                "no agent: {}; start an agent on this node, or correct the selector",
                reason.message
            )
        }
        Decision::Refuse(reason) => bail!("no agent: {}", reason.message),
    }
}

async fn check_frontend(
    entry: &Entry,
    shown: &FrontendStatus,
    fresh: Option<&Plan>,
    kernel: &Inspector,
) -> Result<String> {
    let found = agent(entry)?;
    if let Some(fault) = shown
        .warnings
        .iter()
        .find(|warning| warning.code != "host_listener")
    {
        bail!("{}", fault.message);
    }
    let Some(backend) = entry.backend() else {
        return Ok(found);
    };
    if let Some(now) = fresh.and_then(|plan| plan.get(&entry.frontend)) {
        ensure!(
            now.backend()
                .is_some_and(|now| now.address == backend.address),
            "it leads to {backend}, which the cluster and these rules no longer give; check that the loader runs with these rules"
        );
    }
    if entry.frontend.protocol == Protocol::Udp {
        return Ok(format!("{found} (UDP is not called)"));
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
    call.map_err(|error| anyhow!("a call to {backend} failed: {error}; check that the agent listens on its pod IP at that port, and that policy lets the node in"))?;
    Ok(format!("a call {how} {backend}"))
}

async fn dial(address: std::net::SocketAddr) -> std::io::Result<()> {
    timeout(CALL_PATIENCE, TcpStream::connect(address))
        .await?
        .map(drop)
}

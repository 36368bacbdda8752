//! `doctor`: checks each thing that a call depends on, in order, and then makes the call.

mod calls;
mod findings;

use std::time::Duration;

use anyhow::{Context as _, Result, bail};
use aya::util::KernelVersion;
use tokio::time::timeout;

use self::findings::Findings;
use super::status::{self, Status};
use crate::{
    cluster::Cluster,
    daemon::RunFlags,
    datapath::{Datapath, Inspector, Pins},
    model::{
        checkpoint::Checkpoint,
        plan::{Entry, Plan},
        view::View,
    },
    node::{Cgroup, Sandboxes},
    planner::{self, Facts},
    rules::Rule,
    system,
};

const API_PATIENCE: Duration = Duration::from_secs(12);

/// What a loader that started now would see and plan.
struct Expected {
    view: View,
    plan: Plan,
}

pub async fn examine(flags: &RunFlags) -> Result<Findings> {
    let mut findings = Findings::default();
    let pin_dir = &flags.node.pin_dir.path;

    check_kernel(&mut findings);
    let privileges = findings.check(
        "privileges",
        system::check_privileges(),
        |()| "enough to load eBPF",
    );
    let cgroup = Cgroup::find(flags.node.cgroup.as_deref());
    let cgroup = findings.check("cgroup", cgroup, |cgroup| cgroup.path.display().to_string());
    let pins = findings.check("bpffs", Pins::new(pin_dir), |pins| {
        pins.root().display().to_string()
    });
    let pins = privileges.and(pins);

    let installed = pins.as_ref().and_then(|_| {
        let open = Inspector::open(pin_dir)
            .and_then(|kernel| Ok((status::checkpoint(&kernel, pin_dir)?, kernel)));
        open.inspect_err(|error| findings.fail("loader", error))
            .ok()
    });
    let stored = installed.as_ref().map(|(checkpoint, _)| checkpoint);
    let own_rules = stored.filter(|_| flags.rules.are_defaults());
    let rules = match own_rules.and_then(Checkpoint::known_rules) {
        Some(rules) => rules,
        None => flags.rules.rules()?,
    };
    let expected = expect(flags, &rules, stored).await;
    let expected = findings.check(
        "API server and RBAC",
        expected,
        |_| "every watch is allowed",
    );
    let entries = expected
        .as_ref()
        .map_or(&[][..], |expected| &expected.plan.entries);

    if let Some(pins) = &pins {
        let needs_packets = rules.iter().any(Rule::needs_packet_path)
            || entries.iter().any(Entry::needs_packet_path);
        findings.check(
            "programs",
            Datapath::try_programs(pins, needs_packets),
            |()| "the kernel accepts them",
        );
    }
    if let Some((checkpoint, kernel)) = &installed {
        let status = Status::new(checkpoint.clone(), kernel);
        check_loader(&status, &mut findings);
        check_attachment(
            kernel.attached_cgroup(checkpoint.cgroup.as_ref()),
            cgroup.as_ref(),
            &mut findings,
        );
        calls::check_all(
            checkpoint,
            &status,
            expected.as_ref(),
            kernel,
            &mut findings,
        )
        .await;
    } else {
        for entry in entries {
            findings.check(entry.frontend, calls::agent(entry), String::clone);
        }
    }
    Ok(findings)
}

fn check_kernel(findings: &mut Findings) {
    let system = rustix::system::uname();
    let release = system.release().to_string_lossy();
    match KernelVersion::current() {
        Ok(version) if version >= KernelVersion::new(6, 1, 0) => findings.pass("kernel", release),
        Ok(version) if version < KernelVersion::new(5, 10, 0) => {
            findings.fail(
                "kernel",
                format!("{release} is too old; use Linux 6.1 or later"),
            );
        }
        _ => findings.warn(
            "kernel",
            format!("{release} is best effort; tested kernels start at 6.1"),
        ),
    }
}

async fn expect(flags: &RunFlags, rules: &[Rule], stored: Option<&Checkpoint>) -> Result<Expected> {
    const FIX: &str = "check that this node can reach the API server";

    let access = &flags.access;
    let api_server = access.api_server().await?;
    let mut sandboxes = Sandboxes::new(&flags.node.cni_results)?;
    let last_node = stored.and_then(|last| last.last_node(&access.node_name, sandboxes.local()));
    let mut cluster = Cluster::new(access.clone(), last_node);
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
                Some(error) => bail!("{error}; {FIX}"),
                None => {}
            }
        }
    });
    let view = view
        .await
        .ok()
        .with_context(|| format!("no answer in time; {FIX}"))??;
    sandboxes.refresh()?;
    let facts = Facts {
        api_server,
        boot: system::boot_time(),
        local: sandboxes.local(),
        last: stored.and_then(|checkpoint| checkpoint.plan.as_ref()),
    };
    Ok(Expected {
        plan: planner::plan(rules, &view, facts),
        view,
    })
}

fn check_loader(status: &Status, findings: &mut Findings) {
    if !status.loader_running {
        findings.fail("loader", "not running, so the last plan stays and changes are not followed; start `consul-redirect run`");
    } else if status.view.stale {
        let cause = status
            .view
            .errors
            .first()
            .map_or("it is quiet", String::as_str);
        findings.fail(
            "loader",
            format!("its view is stale ({cause}); restore its access to the API server"),
        );
    } else {
        findings.pass("loader", "running, with a current view");
    }
    if let Some(error) = &status.config_error {
        findings.fail(
            "config",
            format!("the old rules are in force: {error}; correct the file"),
        );
    }
    for warning in &status.warnings {
        if warning.code == "shadowed" {
            findings.fail(&warning.code, &warning.message);
        } else {
            findings.warn(&warning.code, &warning.message);
        }
    }
}

fn check_attachment(attached: Option<u64>, cgroup: Option<&Cgroup>, findings: &mut Findings) {
    let fault = match attached {
        None => "the socket path is not attached; start the loader, or read its log",
        Some(id) if cgroup.is_some_and(|wanted| wanted.id != id) => {
            "the socket path is on another cgroup; give the loader and doctor the same --cgroup"
        }
        Some(_) => return findings.pass("attachment", "the socket path is on the node's cgroup"),
    };
    findings.fail("attachment", fault);
}

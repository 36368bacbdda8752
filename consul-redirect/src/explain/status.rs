//! `status`: the stored plan beside what the kernel holds. These types are its JSON.

use std::{collections::BTreeMap, net::SocketAddr, path::Path};

use anyhow::{Result, bail};
use consul_redirect_ebpf::Outcome;
use ipnet::IpNet;
use serde::Serialize;

use super::listeners::Listeners;
use crate::{
    datapath::{Hooked, Inspector},
    plan::{Backend, Decision, Entry, Frontend, Note},
    record::Record,
    rules::{Protocol, RuleName},
};

#[derive(Serialize)]
pub struct Status {
    /// Of the loader that stored the plan.
    pub version: String,
    pub node: String,
    pub loader_running: bool,
    pub attached: bool,
    pub config_error: Option<String>,
    pub view: ViewStatus,
    pub frontends: Vec<FrontendStatus>,
    pub warnings: Vec<Note>,
    pub interfaces: Vec<Hooked>,
}

#[derive(Serialize)]
pub struct ViewStatus {
    pub age_seconds: Option<u64>,
    /// Whether the cluster may have changed without the loader hearing of it.
    pub stale: bool,
    pub errors: Vec<String>,
    pub waiting_for: Vec<String>,
}

#[derive(Serialize)]
pub struct FrontendStatus {
    pub rule: RuleName,
    pub address: SocketAddr,
    pub protocol: Protocol,
    pub paths: Vec<&'static str>,
    pub observe: bool,
    pub allow_from: Vec<IpNet>,
    pub state: State,
    pub backend: Option<Backend>,
    pub reason: Option<Note>,
    pub warnings: Vec<Note>,
    pub counters: BTreeMap<&'static str, u64>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Redirected,
    Refused,
    LeftAlone,
}

/// The stored record, or an error that says why there is none.
pub fn record(kernel: &Inspector, pin_dir: &Path) -> Result<Record> {
    let pin_dir = pin_dir.display();
    match kernel.report()?.as_deref().and_then(Record::from_bytes) {
        Some(record) => Ok(record),
        None if kernel.loader_is_running() => bail!(
            "the loader on {pin_dir} is starting and has no plan yet; try again, or read its log"
        ),
        None => bail!(
            "nothing is installed under {pin_dir}; start `consul-redirect run`, or correct --pin-dir"
        ),
    }
}

impl Status {
    pub fn read(pin_dir: &Path) -> Result<Self> {
        crate::system::check_privileges()?;
        let kernel = Inspector::open(pin_dir)?;
        Ok(Self::new(record(&kernel, pin_dir)?, &kernel))
    }

    pub fn new(record: Record, kernel: &Inspector) -> Self {
        let loader_running = kernel.loader_is_running();
        let attached = kernel.attached_cgroup().is_some();
        let listeners = Listeners::read();
        let packet_fault = record.packet_path_fault();
        let frontends = record.entries().iter().map(|entry| {
            let mut warnings: Vec<_> = shadowing(entry, &listeners).into_iter().collect();
            warnings.extend(packet_fault.clone().filter(|_| entry.needs_packet_path()));
            if !attached || !kernel.agrees(&entry.frontend.endpoint(), entry.redirect().as_ref()) {
                let message = "the kernel does not hold this yet, or no longer; a running loader puts that right within seconds";
                warnings.push(Note::new("not_in_kernel", message));
            }
            FrontendStatus::new(entry, warnings, kernel)
        });

        let age = record.view.heard.map(|heard| heard.elapsed());
        let is_current = loader_running
            && record.view.errors.is_empty()
            && age.is_some_and(|age| age <= record.view.patience);
        Self {
            frontends: frontends.collect(),
            warnings: record.warnings(),
            version: record.version,
            node: record.node,
            loader_running,
            attached,
            config_error: record.config_error,
            view: ViewStatus {
                age_seconds: age.map(|age| age.as_secs()),
                stale: !is_current,
                errors: record.view.errors,
                waiting_for: record.view.waiting_for,
            },
            interfaces: record.interfaces,
        }
    }
}

impl FrontendStatus {
    fn new(entry: &Entry, warnings: Vec<Note>, kernel: &Inspector) -> Self {
        let (state, reason) = match &entry.decision {
            Decision::Redirect(_) => (State::Redirected, None),
            Decision::Refuse(reason) => (State::Refused, Some(reason.clone())),
            Decision::Leave(reason) => (State::LeftAlone, Some(reason.clone())),
        };
        let uses_sockets = entry.is_claimed() && entry.frontend.protocol == Protocol::Tcp;
        let paths = [
            uses_sockets.then_some("socket"),
            entry.needs_packet_path().then_some("packet"),
        ];
        let counts = kernel.counters(&entry.frontend.endpoint()).0;
        Self {
            rule: entry.rule.clone(),
            address: entry.frontend.address,
            protocol: entry.frontend.protocol,
            paths: paths.into_iter().flatten().collect(),
            observe: entry.observe,
            allow_from: entry.allow_from.clone(),
            state,
            backend: entry.backend().cloned(),
            reason,
            warnings,
            counters: Outcome::ALL
                .map(Outcome::name)
                .into_iter()
                .zip(counts)
                .collect(),
        }
    }

    pub fn frontend(&self) -> Frontend {
        Frontend {
            address: self.address,
            protocol: self.protocol,
        }
    }
}

fn shadowing(entry: &Entry, listeners: &Listeners) -> Option<Note> {
    let bound = listeners
        .shadowed_by(entry.frontend)
        .filter(|_| entry.is_claimed())?;
    let is = if entry.observe { "would be" } else { "is" };
    let message = format!(
        "a host listener on {bound} {is} shadowed, and gets no redirected call; if it needs them, take the port out of the rule"
    );
    Some(Note::new("host_listener", message))
}

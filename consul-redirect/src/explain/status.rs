//! `status`: the stored plan beside what the kernel holds. These types are its JSON.

use std::{collections::BTreeMap, net::SocketAddr, path::Path};

use anyhow::{Result, bail};
use consul_redirect_ebpf::Outcome;
use ipnet::IpNet;
use serde::{Serialize, Serializer};

use crate::{
    datapath::{Hooked, Inspector, Lapse, Redirect},
    model::{
        checkpoint::{Checkpoint, Stored},
        plan::{AddressSource, Backend, Decision, Entry, Frontend, Note},
    },
    node::Listeners,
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
    #[serde(serialize_with = "backend_json")]
    pub backend: Option<Backend>,
    pub reason: Option<Note>,
    pub warnings: Vec<Note>,
    pub counters: BTreeMap<&'static str, u64>,
}

fn backend_json<S: Serializer>(
    backend: &Option<Backend>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    #[derive(Serialize)]
    struct Json<'a> {
        pod: &'a str,
        uid: &'a str,
        address: SocketAddr,
        ready: bool,
        terminating: bool,
        interface: Option<&'a str>,
        source: AddressSource,
    }
    let json = backend.as_ref().map(|backend| Json {
        pod: &backend.pod,
        uid: &backend.uid,
        address: backend.address,
        ready: backend.ready,
        terminating: backend.terminating,
        interface: backend.veth.as_ref().map(|veth| &*veth.name),
        source: backend.source,
    });
    json.serialize(serializer)
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Redirected,
    Refused,
    LeftAlone,
}

/// The stored checkpoint, or an error that says why there is none.
pub fn checkpoint(kernel: &Inspector, pin_dir: &Path) -> Result<Checkpoint> {
    let pin_dir = pin_dir.display();
    match kernel.stored()? {
        Stored::Found(checkpoint) => Ok(*checkpoint),
        Stored::Unreadable(error) => bail!(
            "the plan under {pin_dir} cannot be read ({error}), and its redirects may be in force; use the release that stored it, or let a loader reach the API server"
        ),
        Stored::Absent if kernel.loader_is_running() => bail!(
            "the loader on {pin_dir} is starting and has no plan yet; try again, or read its log"
        ),
        Stored::Absent => bail!(
            "nothing is installed under {pin_dir}; start `consul-redirect run`, or correct --pin-dir"
        ),
    }
}

impl Status {
    pub fn read(pin_dir: &Path) -> Result<Self> {
        crate::system::check_privileges()?;
        let kernel = Inspector::open(pin_dir)?;
        Ok(Self::new(checkpoint(&kernel, pin_dir)?, &kernel))
    }

    pub fn new(checkpoint: Checkpoint, kernel: &Inspector) -> Self {
        let loader_running = kernel.loader_is_running();
        let attached = kernel.attached_cgroup(checkpoint.cgroup.as_ref()).is_some();
        let listeners = Listeners::read();
        let packet_fault = checkpoint.packet_path_fault();
        let frontends = checkpoint.entries().iter().map(|entry| {
            let mut warnings: Vec<_> = shadowing(entry, &listeners).into_iter().collect();
            warnings.extend(entry.backend().and_then(unguarded));
            warnings.extend(packet_fault.clone().filter(|_| entry.needs_packet_path()));
            if !attached || !kernel.agrees(&entry.frontend.endpoint(), Redirect::of(entry).as_ref()) {
                let message = "the kernel does not hold this yet, or no longer; a running loader puts that right within seconds";
                warnings.push(Note::new("not_in_kernel", message));
            }
            FrontendStatus::new(entry, warnings, kernel)
        });

        let age = checkpoint.view.heard.map(|heard| heard.elapsed());
        let is_current = loader_running && checkpoint.view.is_current();
        Self {
            frontends: frontends.collect(),
            warnings: checkpoint.warnings(),
            version: checkpoint.version,
            node: checkpoint.node,
            loader_running,
            attached,
            config_error: checkpoint.config_error,
            view: ViewStatus {
                age_seconds: age.map(|age| age.as_secs()),
                stale: !is_current,
                errors: checkpoint.view.errors,
                waiting_for: checkpoint.view.waiting_for,
            },
            interfaces: checkpoint.interfaces,
        }
    }
}

impl FrontendStatus {
    fn new(entry: &Entry, warnings: Vec<Note>, kernel: &Inspector) -> Self {
        let lapse = kernel
            .lapse(&entry.frontend.endpoint())
            .filter(|_| entry.is_claimed());
        let (state, reason) = match &entry.decision {
            _ if lapse == Some(Lapse::StandsAside) => {
                let message = "there is no agent, and no loader has followed the cluster for 10 s, so calls go where they would without consul-redirect; start the loader, or restore its access to the API server";
                (State::LeftAlone, Some(Note::new("standing_aside", message)))
            }
            Decision::Redirect(backend) if lapse.is_some() => {
                let message = format!(
                    "the interface of pod {} is gone; a running loader serves its successor",
                    backend.pod
                );
                (State::Refused, Some(Note::new("interface_gone", message)))
            }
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
            backend: entry.backend().filter(|_| lapse.is_none()).cloned(),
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

fn unguarded(backend: &Backend) -> Option<Note> {
    backend.veth.is_none().then(|| {
        let message = format!(
            "pod {} is behind no veth that the kernel watches, so only the API tells of its end",
            backend.pod
        );
        Note::new("unguarded", message)
    })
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

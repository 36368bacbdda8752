//! `run`: one loop that waits for any change, and then reconciles the whole state.

mod changes;
mod http;
mod loader;
pub(crate) mod log;
mod metrics;
mod phase;
mod reload;

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use anyhow::{Result, anyhow};
use tokio::{
    net::TcpListener,
    select,
    signal::unix::{SignalKind, signal},
    sync::watch,
    time::{Instant, Interval, MissedTickBehavior, interval_at},
};
use tracing::info;

use self::{changes::FindingLog, http::Reply, loader::Loader, reload::Reloader};
use crate::{
    cluster::{Access, FailureKind},
    config::RuleSource,
    datapath::{self, CounterMap, Datapath, Repairs},
    health::{self, Severity},
    model::status::NodeStatus,
    node::Sandboxes,
    system,
};

const AUDIT_PERIOD: Duration = Duration::from_secs(2);

pub(crate) struct Options {
    pub listen: SocketAddr,
    pub access: Access,
    pub rules: RuleSource,
    pub datapath: datapath::Options,
    /// Where the container runtime records its sandboxes.
    pub cni_results: PathBuf,
}

/// What the HTTP server knows of the loader.
struct Snapshot {
    status: NodeStatus,
    api_failures: [u64; FailureKind::NAMES.len()],
    repairs: Repairs,
    apply_errors: u64,
}

pub(crate) async fn run(options: Options) -> Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let (rules, mut reloader) = Reloader::open(options.rules)?;
    system::check_privileges()?;
    let access = options.access;
    let api_server = access.api_server().await?;
    access.connect().await?;
    let (datapath, stored) = Datapath::open(&options.datapath)?;
    let listener = (TcpListener::bind(options.listen).await).map_err(|error| {
        anyhow!(
            "cannot listen on {}: {error}; give --listen a free address of this node",
            options.listen
        )
    })?;

    let sandboxes = Sandboxes::new(&options.cni_results)?;
    let counters = datapath.counter_map()?;
    let mut loader = Loader::new(&access, api_server, datapath, stored, sandboxes, rules);
    loader.replan()?;
    let (snapshots, snapshot) = watch::channel(loader.snapshot());
    tokio::spawn(http::serve(listener, move |path| {
        route(path, &snapshot.borrow(), &counters)
    }));

    let mut audits = every(AUDIT_PERIOD);
    let mut log = FindingLog::default();
    loop {
        loader.commit();
        let snapshot = loader.snapshot();
        log.update(&snapshot.status);
        snapshots.send_replace(snapshot);

        select! {
            biased;
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
            _ = audits.tick() => loader.audit()?,
            rules = Reloader::next(reloader.as_mut()) => loader.reload(rules)?,
            () = loader.cluster.changed() => loader.replan()?,
            () = loader.sandboxes.changed() => loader.replan()?,
            () = loader.datapath.needs_apply() => {}
        }
    }
    loader.look_for_listeners();
    loader.commit();
    info!("stopping; the redirects stay in place until `consul-redirect uninstall`");
    Ok(())
}

fn every(period: Duration) -> Interval {
    let mut interval = interval_at(Instant::now() + period, period);
    interval.set_missed_tick_behavior(MissedTickBehavior::Delay);
    interval
}

/// The server shares the loop's thread, so `/healthz` also shows that the loop is not stuck.
fn route(path: &str, snapshot: &Snapshot, counters: &CounterMap) -> Option<Reply> {
    Some(match path {
        "/healthz" => Reply::ok("ok\n"),
        "/readyz" => readiness(&snapshot.status),
        "/metrics" => Reply::ok(metrics::render(snapshot, counters).ok()?)
            .with_content_type(metrics::CONTENT_TYPE),
        _ => return None,
    })
}

fn readiness(status: &NodeStatus) -> Reply {
    let findings = health::assess(status);
    if health::is_ready(&findings) {
        return Reply::ok("ok\n");
    }
    let faults =
        (findings.iter()).filter(|it| it.frontend.is_none() && it.severity() >= Severity::Failure);
    Reply::unavailable(String::from_iter(
        faults.map(|it| format!("{}\n", it.reason)),
    ))
}

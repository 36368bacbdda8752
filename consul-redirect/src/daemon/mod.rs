//! `run`: one loop that waits for any change, and then reconciles the whole state.

mod changes;
mod config;
mod loader;
mod metrics;

use std::{net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Result, anyhow};
use tokio::{
    net::TcpListener,
    select,
    signal::unix::{SignalKind, signal},
    sync::watch,
    time::{Instant, Interval, MissedTickBehavior, interval_at},
};
use tracing::info;

use self::{config::ConfigFile, loader::Loader};
use crate::{
    cluster::{Access, FailureKind},
    datapath::{self, CounterMap, Datapath, Repairs},
    http::{self, Reply},
    logging::LogOptions,
    model::checkpoint::Checkpoint,
    node::Sandboxes,
    rules::RuleFlags,
};

const AUDIT_PERIOD: Duration = Duration::from_secs(2);
const CONFIG_PERIOD: Duration = Duration::from_secs(1);
/// How long a changed config file must stay the same before it is used.
const CONFIG_SETTLING: Duration = Duration::from_millis(200);

#[derive(clap::Args, Debug)]
pub struct RunFlags {
    /// Serves /healthz, /readyz and /metrics
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:9851")]
    listen: SocketAddr,

    #[command(flatten)]
    pub log: LogOptions,

    #[command(flatten)]
    pub access: Access,

    #[command(flatten)]
    pub rules: RuleFlags,

    #[command(flatten)]
    pub node: datapath::Options,
}

/// What the HTTP server knows of the loader.
struct Snapshot {
    checkpoint: Arc<Checkpoint>,
    api_failures: [u64; FailureKind::NAMES.len()],
    repairs: Repairs,
    apply_errors: u64,
    /// Empty once the loader is ready.
    waiting_for: Vec<String>,
}

pub async fn run(flags: RunFlags) -> Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let (rules, mut config) = ConfigFile::open(&flags.rules)?;
    crate::system::check_privileges()?;
    let api_server = flags.access.api_server().await?;
    flags.access.connect().await?;
    let (datapath, stored) = Datapath::open(&flags.node)?;
    let listener = (TcpListener::bind(flags.listen).await).map_err(|error| {
        anyhow!(
            "cannot listen on {}: {error}; give --listen a free address of this node",
            flags.listen
        )
    })?;

    let sandboxes = Sandboxes::new(&flags.node.cni_results)?;
    let counters = datapath.counter_map()?;
    let mut loader = Loader::new(
        &flags.access,
        api_server,
        datapath,
        stored,
        sandboxes,
        rules,
    );
    let (snapshots, snapshot) = watch::channel(loader.snapshot());
    tokio::spawn(http::serve(listener, move |path| {
        route(path, &snapshot.borrow(), &counters)
    }));

    let (mut audits, mut polls) = (every(AUDIT_PERIOD), every(CONFIG_PERIOD));
    let mut was_ready = false;
    loader.replan()?;
    loop {
        loader.commit();
        let snapshot = loader.snapshot();
        if snapshot.waiting_for.is_empty() && !std::mem::replace(&mut was_ready, true) {
            info!(
                "consul-redirect {} is ready on node {}",
                crate::VERSION,
                flags.access.node_name
            );
        }
        snapshots.send_replace(snapshot);

        select! {
            biased;
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
            _ = audits.tick() => loader.audit()?,
            rules = next_config(config.as_mut(), &mut polls) => {
                loader.reload(rules);
                loader.replan()?;
            }
            () = loader.cluster.changed() => loader.replan()?,
            () = loader.sandboxes.changed() => loader.replan()?,
            () = loader.datapath.needs_apply() => loader.mark_dirty(),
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

async fn next_config(
    config: Option<&mut ConfigFile>,
    polls: &mut Interval,
) -> Result<Vec<crate::rules::Rule>, String> {
    let Some(config) = config else {
        return std::future::pending().await;
    };
    loop {
        polls.tick().await;
        if let Some(rules) = config.poll() {
            return rules;
        }
        if config.is_changing() {
            polls.reset_after(CONFIG_SETTLING);
        }
    }
}

/// The server shares the loop's thread, so `/healthz` also shows that the loop is not stuck.
fn route(path: &str, snapshot: &Snapshot, counters: &CounterMap) -> Option<Reply> {
    Some(match path {
        "/healthz" => Reply::ok("ok\n"),
        "/readyz" if snapshot.waiting_for.is_empty() => Reply::ok("ok\n"),
        "/readyz" => Reply::unavailable(
            snapshot
                .waiting_for
                .iter()
                .map(|what| format!("waiting for {what}\n"))
                .collect::<String>(),
        ),
        "/metrics" => Reply::ok(metrics::render(snapshot, counters).ok()?)
            .with_content_type(metrics::CONTENT_TYPE),
        _ => return None,
    })
}

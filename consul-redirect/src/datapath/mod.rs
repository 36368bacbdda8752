//! The kernel's side: programs, maps and pins. It knows nothing of Kubernetes.

mod cgroup;
mod inspect;
mod link;
mod log;
mod mirror;
mod object;
mod packet;
mod pins;
mod report;
mod socket;
mod sys;
mod uninstall;

use std::{collections::BTreeMap, fmt, path::PathBuf, time::Duration};

use anyhow::{Context as _, Result};
use aya::maps::{HashMap, MapData, PerCpuHashMap};
pub use cgroup::Cgroup;
use consul_redirect_ebpf::{Backend, Counters, Endpoint, Flags, Target};
pub use inspect::{CounterMap, Inspector};
use ipnet::IpNet;
pub use packet::{Hooked, InterfaceRole};
pub use pins::{Pins, mount_bpffs};
use tokio::time::{Instant, sleep_until};
use tracing::{info, warn};
pub use uninstall::uninstall;

use self::{mirror::Mirror, packet::PacketPath, pins::Lock, report::Report, socket::SocketPath};

const RETRY_DELAY: Duration = Duration::from_secs(1);

#[derive(clap::Args, Clone, Debug)]
pub struct PinDir {
    /// Where links and maps are pinned, on bpffs
    #[arg(
        long = "pin-dir",
        value_name = "PATH",
        default_value = "/sys/fs/bpf/consul-redirect"
    )]
    pub path: PathBuf,
}

#[derive(clap::Args, Clone, Debug)]
#[command(next_help_heading = "Node")]
pub struct Options {
    /// The node's cgroup2 root [default: the topmost that is mounted]
    #[arg(long, value_name = "PATH")]
    pub cgroup: Option<PathBuf>,

    #[command(flatten)]
    pub pin_dir: PinDir,

    #[command(flatten)]
    interfaces: packet::InterfaceOptions,
}

/// What the kernel is to do with calls to one frontend.
#[derive(Clone, Debug, PartialEq)]
pub struct Redirect {
    pub frontend: Endpoint,
    /// `None` refuses them.
    pub backend: Option<Endpoint>,
    pub observe: bool,
    /// Whether the packet path serves the frontend.
    pub packets: bool,
    /// Whether pods' sockets are left to the packet path.
    pub node_sockets_only: bool,
    pub allow_from: Vec<IpNet>,
}

#[derive(Clone, Copy)]
pub enum Repair {
    Pin,
    Link,
    Entry,
}

/// How often something that we had set up was found changed, by [`Repair`].
#[derive(Clone, Copy, Debug, Default)]
pub struct Repairs(pub [u64; 3]);

impl Repairs {
    pub const NAMES: [&str; 3] = ["pin", "link", "entry"];

    fn note(&mut self, repair: Repair, damage: fmt::Arguments<'_>) {
        warn!("repaired: {damage}");
        self.0[repair as usize] += 1;
    }
}

/// Dropping it leaves everything attached and working.
pub struct Datapath {
    options: Options,
    pins: Pins,
    lock: Lock,
    cgroup: Cgroup,
    node_netns: u64,
    socket: SocketPath,
    packet: Option<PacketPath>,
    frontends: Mirror<HashMap<MapData, Endpoint, Target>>,
    counters: Mirror<PerCpuHashMap<MapData, Endpoint, Counters>>,
    report: Report,
    /// Until the first [`Self::store`], nothing is pinned that was not already.
    is_pinned: bool,
    is_attached: bool,
    retry_at: Option<Instant>,
    repairs: Repairs,
}

impl Datapath {
    /// Takes the pin directory and loads the socket path. What is attached stays as it is.
    pub fn open(options: &Options) -> Result<Self> {
        crate::system::raise_limits();
        let cgroup = Cgroup::find(options.cgroup.as_deref())?;
        let pins = Pins::new(&options.pin_dir.path)?;
        let lock = lock(&pins)?;
        let socket = SocketPath::load(&pins)?;
        Ok(Self {
            options: options.clone(),
            node_netns: sys::netns_cookie()?,
            frontends: Mirror::new("frontends", socket.object.map("frontends")?)?,
            counters: Mirror::new("counters", socket.object.map("counters")?)?,
            report: Report(socket.object.map("report")?),
            pins,
            lock,
            cgroup,
            socket,
            packet: None,
            is_pinned: false,
            is_attached: false,
            retry_at: None,
            repairs: Repairs::default(),
        })
    }

    /// Has the kernel verify the programs, and keeps none of them.
    pub fn try_programs(pins: &Pins, with_packet_path: bool) -> Result<()> {
        crate::system::raise_limits();
        SocketPath::load(pins)?;
        if with_packet_path {
            packet::try_programs(pins)?;
        }
        Ok(())
    }

    /// The document that the last loader stored.
    pub fn stored(&self) -> Option<Vec<u8>> {
        self.report.read()
    }

    /// Keeps a document for `status`, and for the next loader.
    pub fn store(&mut self, document: &[u8]) -> Result<()> {
        let written = self.report.write(document);
        self.pin()?;
        written
    }

    /// Makes the kernel do as `redirects` say. Each frontend switches in one map update, after
    /// all that its new value needs is in place.
    ///
    /// A fault of the packet path does not hold up the socket path.
    pub fn apply(&mut self, redirects: &[Redirect]) -> Result<()> {
        let applied = self.try_apply(redirects);
        self.retry_at = applied.is_err().then(|| Instant::now() + RETRY_DELAY);
        applied
    }

    fn try_apply(&mut self, redirects: &[Redirect]) -> Result<()> {
        self.pin()?;
        let needs_packets = redirects.iter().any(|redirect| redirect.packets);
        let prepared = if needs_packets {
            self.prepare_packet_path(redirects)
        } else {
            Ok(())
        };

        self.write_frontends(redirects)?;
        if !self.is_attached {
            self.socket.attach(&self.cgroup, &mut self.repairs)?;
            self.is_attached = true;
            info!("socket path attached to {}", self.cgroup.path.display());
        }

        prepared?;
        if let Some(packet) = self.packet.as_mut().filter(|_| needs_packets) {
            let was_settled = packet.is_settled();
            packet.finish(&mut self.repairs)?;
            if packet.is_settled() && !was_settled {
                info!(
                    "packet path attached to {} interfaces",
                    packet.interfaces().len()
                );
                self.write_frontends(redirects)?;
            }
        } else if self.packet.take().is_some() || packet::is_pinned(&self.pins) {
            packet::remove(&self.pins)?;
            info!("packet path detached, as no rule needs it");
        }
        Ok(())
    }

    /// Fails if the pin directory was removed and another loader has made it anew.
    pub fn keep_lock(&mut self) -> Result<()> {
        if !self.lock.is_current() {
            self.lock = lock(&Pins::new(self.pins.root())?)?;
        }
        Ok(())
    }

    /// Looks for what others have removed or altered. The next [`Self::apply`] completes the repair.
    pub fn audit(&mut self) -> Result<()> {
        if !self.is_attached {
            return Ok(());
        }
        self.socket.object.ensure_pins(&mut self.repairs)?;
        self.frontends.audit(&mut self.repairs)?;
        self.counters.audit(&mut self.repairs)?;
        self.cgroup = Cgroup::open(&self.cgroup.path)?;
        self.socket.attach(&self.cgroup, &mut self.repairs)?;
        self.packet
            .as_mut()
            .map_or(Ok(()), |packet| packet.audit(&mut self.repairs))
    }

    /// Completes when the node's network has changed, or interfaces still wait for their hooks.
    pub async fn needs_apply(&mut self) {
        // Work that a failure has left pending would otherwise be retried without a pause.
        if let Some(time) = self.retry_at {
            sleep_until(time).await;
        }
        match &mut self.packet {
            Some(packet) => packet.changed().await,
            None => std::future::pending().await,
        }
    }

    pub fn is_attached(&self) -> bool {
        self.is_attached && self.packet.as_ref().is_none_or(PacketPath::is_settled)
    }

    pub fn interfaces(&self) -> Vec<Hooked> {
        self.packet
            .as_ref()
            .map(PacketPath::interfaces)
            .unwrap_or_default()
    }

    pub fn repairs(&self) -> Repairs {
        self.repairs
    }

    pub fn counter_map(&self) -> Result<CounterMap> {
        self.socket.object.map("counters").map(CounterMap)
    }

    fn pin(&mut self) -> Result<()> {
        if !self.is_pinned {
            self.socket.object.ensure_pins(&mut self.repairs)?;
            self.is_pinned = true;
        }
        Ok(())
    }

    fn prepare_packet_path(&mut self, redirects: &[Redirect]) -> Result<()> {
        let packet = match &mut self.packet {
            Some(packet) => packet,
            none => {
                // The packet path finds the frontends through their pin.
                self.socket.object.ensure_pins(&mut self.repairs)?;
                none.insert(PacketPath::load(
                    &self.pins,
                    &self.options.interfaces,
                    &mut self.repairs,
                )?)
            }
        };
        packet.prepare(redirects, &mut self.repairs)
    }

    fn write_frontends(&mut self, redirects: &[Redirect]) -> Result<()> {
        let targets: BTreeMap<_, _> = redirects
            .iter()
            .map(|redirect| (redirect.frontend, self.target(redirect)))
            .collect();
        // Pruning first makes room, and the plan never wants a pruned frontend back.
        self.frontends.prune(&targets)?;
        self.counters.prune(&targets)?;
        self.counters
            .write(&targets.keys().map(|&frontend| (frontend, ())).collect())?;
        self.frontends.write(&targets)
    }

    fn target(&self, redirect: &Redirect) -> Target {
        let mut backend = Backend {
            endpoint: redirect.backend.unwrap_or_default(),
            ..Backend::default()
        };
        let current = self.frontends.get(&redirect.frontend);
        if redirect.packets {
            // If the packet path failed to load, an earlier loader's programs still need the way.
            backend = current
                .map(|now| now.backend)
                .filter(|now| now.endpoint == backend.endpoint)
                .unwrap_or(backend);
            self.packet
                .iter()
                .for_each(|packet| packet.locate(&mut backend));
        }
        // The socket path lets go of pods only once their interfaces are hooked.
        let pods_are_hooked = self.packet.as_ref().is_some_and(PacketPath::is_settled)
            || current.is_some_and(|now| now.flags.contains(Flags::NODE_SOCKETS_ONLY));
        let flags = Flags::default()
            .with(Flags::OBSERVE, redirect.observe)
            .with(Flags::PACKETS, redirect.packets)
            .with(
                Flags::NODE_SOCKETS_ONLY,
                redirect.node_sockets_only && pods_are_hooked,
            );
        Target {
            backend,
            flags,
            node_netns: self.node_netns,
        }
    }
}

fn lock(pins: &Pins) -> Result<Lock> {
    pins.lock()?.with_context(|| {
        format!(
            "another loader is running on {}; stop it first, as a node needs only one",
            pins.root().display()
        )
    })
}

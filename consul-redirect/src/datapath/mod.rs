//! The kernel's side: programs, maps and pins. It knows nothing of Kubernetes.

mod checkpoint;
mod frontends;
mod hooks;
mod inspect;
mod link;
mod log;
mod mirror;
mod object;
mod packet;
mod pins;
mod socket;
mod strays;
mod sys;
mod uninstall;

use std::{collections::BTreeSet, fmt, net::SocketAddr, path::PathBuf, time::Duration};

use anyhow::{Result, bail, ensure};
use consul_redirect_ebpf::Endpoint;
pub use frontends::Redirect;
pub use inspect::{CounterMap, Inspector, Lapse};
pub use packet::{Hooked, InterfaceRole};
pub use pins::{Pins, mount_bpffs};
use tokio::{
    select,
    time::{Instant, sleep_until},
};
use tracing::{info, warn};
pub use uninstall::uninstall;

use self::{
    checkpoint::CheckpointMap, frontends::Frontends, packet::PacketPath, pins::Lock,
    socket::SocketPath,
};
use crate::{
    model::{
        checkpoint::{Checkpoint, Stored},
        plan::Note,
    },
    node::{Cgroup, CgroupRef, Topology, devices::Devices},
};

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

    /// Where the container runtime records its sandboxes
    #[arg(long, env = "CNI_RESULTS", value_name = "DIR")]
    #[arg(default_value = "/var/lib/cni/results")]
    pub cni_results: PathBuf,

    #[command(flatten)]
    interfaces: packet::InterfaceOptions,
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
    socket: SocketPath,
    packet: Option<PacketPath>,
    frontends: Frontends,
    checkpoint: CheckpointMap,
    /// Until the first [`Self::store`], nothing is pinned that was not already.
    is_pinned: bool,
    /// Why the pin directory cannot be used at present.
    pin_fault: Option<String>,
    /// The frontends that were last taken from the programs of earlier loaders.
    enforced: BTreeSet<Endpoint>,
    /// A frontend that another program rewrites before ours, and what it makes of it.
    shadowed: Option<[SocketAddr; 2]>,
    needs_check: bool,
    retry_at: Option<Instant>,
    repairs: Repairs,
}

impl Datapath {
    /// Takes the pin directory and loads the socket path. What is attached stays as it is.
    pub fn open(options: &Options) -> Result<(Self, Stored)> {
        crate::system::raise_limits();
        let cgroup = Cgroup::find(options.cgroup.as_deref())?;
        let pins = Pins::new(&options.pin_dir.path)?;
        let lock = pins.lock()?.ok_or_else(|| taken(&pins))?;
        let loaded = socket::load(&pins)?;
        let (object, _) = &loaded;
        let checkpoint = CheckpointMap(object.map("report")?);
        let stored = checkpoint.read();
        let datapath = Self {
            options: options.clone(),
            frontends: Frontends::new(object, pins::installation(pins.root()))?,
            socket: SocketPath::new(
                loaded,
                &pins,
                cgroup,
                stored.cgroup().and_then(CgroupRef::open),
            )?,
            checkpoint,
            pins,
            lock,
            packet: None,
            is_pinned: false,
            pin_fault: None,
            enforced: BTreeSet::new(),
            shadowed: None,
            needs_check: true,
            retry_at: None,
            repairs: Repairs::default(),
        };
        Ok((datapath, stored))
    }

    /// Has the kernel verify the programs, and keeps none of them.
    pub fn try_programs(pins: &Pins, with_packet_path: bool) -> Result<()> {
        crate::system::raise_limits();
        socket::load(pins)?;
        if with_packet_path {
            packet::try_programs(pins)?;
        }
        Ok(())
    }

    pub fn has_checkpoint(&self) -> bool {
        self.checkpoint.document().is_some()
    }

    /// Keeps a checkpoint for `status`, and for the next loader.
    pub fn store(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        let written = self.checkpoint.write(checkpoint);
        self.pin()?;
        written
    }

    /// While the loader `is_following` the cluster, a frontend with no agent refuses its calls.
    pub fn beat(&mut self, is_following: bool) -> Result<()> {
        self.frontends.beat(is_following)
    }

    /// Makes the kernel do as `redirects` say. Each frontend switches in one map update, after
    /// all that its new value needs is in place.
    ///
    /// A fault of the packet path does not hold up the socket path.
    pub fn apply(&mut self, redirects: &[Redirect], topology: &mut Topology) -> Result<()> {
        let applied = self.try_apply(redirects, topology);
        self.retry_at = applied.is_err().then(|| Instant::now() + RETRY_DELAY);
        applied
    }

    fn try_apply(&mut self, redirects: &[Redirect], topology: &mut Topology) -> Result<()> {
        self.pin()?;
        let needs_packets = redirects.iter().any(|redirect| redirect.packets);
        let prepared = if needs_packets {
            self.prepare_packet_path(redirects, topology)
        } else {
            topology.ignore_routes();
            Ok(())
        };

        let devices = topology.devices();
        (self.frontends).write(redirects, devices, self.packet.as_ref())?;
        if self.needs_check {
            self.check_socket_path()?;
        }

        let finished = prepared.and_then(|()| self.finish_packet_path(redirects, devices));
        // A stray's packet path serves the pods until ours is on their interfaces.
        if finished.is_err() || self.is_attached() {
            self.come_first(redirects)?;
            self.needs_check = false;
        }
        finished
    }

    fn check_socket_path(&mut self) -> Result<()> {
        let was_attached = self.socket.hooks.is_attached();
        self.socket.attach(&mut self.repairs)?;
        if !was_attached {
            let root = self.socket.hooks.root().path.display();
            info!("socket path attached to {root} and its children");
        }
        Ok(())
    }

    /// Sees to it that no other program takes the calls that ours are to have.
    fn come_first(&mut self, redirects: &[Redirect]) -> Result<()> {
        let enforced = redirects.iter().filter(|redirect| !redirect.observe);
        let enforced = enforced.map(|redirect| redirect.frontend).collect();
        let is_new = enforced != self.enforced;
        if is_new || self.needs_check {
            self.shadowed = self.socket.find_shadowed(&enforced);
            if is_new || self.shadowed.is_some() {
                (self.socket).displace_strays(&enforced, pins::installation(self.pins.root()))?;
                self.shadowed = self
                    .shadowed
                    .and_then(|_| self.socket.find_shadowed(&enforced));
            }
            self.enforced = enforced;
        }
        Ok(())
    }

    /// Takes the pin directory again if it was removed or hidden. Fails only if another loader has
    /// it. While it cannot be had, the open descriptors keep everything attached.
    pub fn keep_lock(&mut self) -> Result<()> {
        self.pin_fault = None;
        if !self.lock.is_current() {
            match Pins::new(self.pins.root()).and_then(|pins| pins.lock()) {
                Ok(Some(lock)) => {
                    self.lock = lock;
                    self.packet.iter_mut().for_each(PacketPath::check_all);
                }
                Ok(None) => bail!(taken(&self.pins)),
                Err(error) => self.pin_fault = Some(format!("{error:#}")),
            }
        }
        Ok(())
    }

    /// Looks for what others have removed or altered. The next [`Self::apply`] completes the repair.
    pub fn audit(&mut self, devices: &Devices) -> Result<()> {
        if !self.socket.hooks.is_attached() {
            return Ok(());
        }
        self.needs_check = true;
        self.socket.object.ensure_pins(&mut self.repairs)?;
        self.frontends.audit(&mut self.repairs)?;
        (self.packet.as_mut()).map_or(Ok(()), |packet| packet.audit(devices, &mut self.repairs))
    }

    /// Completes when cgroups or interfaces wait for their hooks.
    pub async fn needs_apply(&mut self) {
        // Work that a failure has left pending would otherwise be retried without a pause.
        if let Some(time) = self.retry_at {
            sleep_until(time).await;
        }
        let packet_path = async {
            match &self.packet {
                Some(packet) => packet.has_work().await,
                None => std::future::pending().await,
            }
        };
        select! {
            () = self.socket.hooks.changed() => self.needs_check = true,
            () = packet_path => {}
        }
    }

    pub fn is_attached(&self) -> bool {
        self.socket.hooks.is_attached() && self.packet.as_ref().is_none_or(PacketPath::is_settled)
    }

    /// The faults with which the node cannot be relied on.
    pub fn grave_faults(&self) -> Vec<Note> {
        let unpinned = self.pin_fault.iter().map(|fault| {
            let message = format!(
                "the redirects would end with this loader, as nothing can be pinned: {fault}"
            );
            Note::new("not_pinned", message)
        });
        let shadowed = self.shadowed.iter().map(|[frontend, rewritten]| {
            let message = format!(
                "another program sends calls for {frontend} to {rewritten} before ours sees them, such as a second release \
                 or an earlier loader whose pins are hidden; give each release its own ports, run `uninstall` with the \
                 earlier --pin-dir, or give this loader CAP_SYS_ADMIN to take over"
            );
            Note::new("shadowed", message)
        });
        unpinned.chain(shadowed).collect()
    }

    pub fn faults(&self) -> Vec<Note> {
        let unhooked = self.socket.hooks.faults().iter().map(|(path, fault)| {
            let message = format!(
                "{} is served only while nothing detaches the root cgroup's programs: {fault}",
                path.display()
            );
            Note::new("cgroup_not_hooked", message)
        });
        unhooked.chain(self.grave_faults()).collect()
    }

    pub fn cgroup(&self) -> CgroupRef {
        self.socket.hooks.root().reference()
    }

    pub fn interfaces(&self, devices: &Devices) -> Vec<Hooked> {
        (self.packet.as_ref()).map_or_else(Vec::new, |packet| packet.interfaces(devices))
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

    fn prepare_packet_path(
        &mut self,
        redirects: &[Redirect],
        topology: &mut Topology,
    ) -> Result<()> {
        let packet = match &mut self.packet {
            Some(packet) => packet,
            none => {
                // The packet path finds the frontends through their pin.
                ensure!(
                    pins::is_on_bpffs(self.pins.root()),
                    "the packet path cannot be loaded while bpffs is away; mount it again"
                );
                self.socket.object.ensure_pins(&mut self.repairs)?;
                none.insert(PacketPath::load(
                    &self.pins,
                    &self.options.interfaces,
                    &mut self.repairs,
                )?)
            }
        };
        packet.prepare(redirects, topology, &mut self.repairs)
    }

    fn finish_packet_path(&mut self, redirects: &[Redirect], devices: &Devices) -> Result<()> {
        let needs_packets = redirects.iter().any(|redirect| redirect.packets);
        if let Some(packet) = self.packet.as_mut().filter(|_| needs_packets) {
            let was_settled = packet.is_settled();
            packet.finish(devices, &mut self.repairs)?;
            if packet.is_settled() && !was_settled {
                let count = packet.interfaces(devices).len();
                info!("packet path attached to {count} interfaces");
                self.frontends.write(redirects, devices, Some(packet))?;
            }
        } else if self.packet.take().is_some() || packet::is_pinned(&self.pins) {
            packet::remove(&self.pins)?;
            info!("packet path detached, as no rule needs it");
        }
        Ok(())
    }
}

fn taken(pins: &Pins) -> anyhow::Error {
    anyhow::anyhow!(
        "another loader is running on {}; stop it first, as a node needs only one",
        pins.root().display()
    )
}

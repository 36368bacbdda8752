//! A lab that also works inside a virtual machine, where an API server would be too slow.

use std::net::{Ipv6Addr, Shutdown, TcpListener, TcpStream};
use std::ops::Deref;
use std::path::Path;
use std::sync::{Arc, LazyLock};
use std::{fs, io, thread};

use super::{API_FORWARD, GUEST};
use crate::{
    API_PORT, API_V4, API_V6, Api, Authority, Cgroup, Family, Host, Lab, Network, Node, Shape,
    variant,
};

/// Holds the authority of the API server outside. Only a virtual machine has this file.
pub(super) const AUTHORITY: &str = "/lab-authority";
pub(super) const VARIANT: &str = "/usr/bin/variant";

static OUTSIDE: LazyLock<Option<Api>> = LazyLock::new(|| {
    let authority = Authority::import(&fs::read_to_string(AUTHORITY).ok()?);
    Some(Api::new(hub(), authority))
});

/// Like [`Lab`], for scenarios that [`run`](super::run) repeats on other kernels.
pub struct PortableLab {
    network: Network,
    api: Api,
}

impl PortableLab {
    pub fn start() -> Self {
        let api = OUTSIDE
            .clone()
            .unwrap_or_else(|| Lab::start().api().clone());
        Self {
            network: Network::on(api.hub().clone()),
            api,
        }
    }

    /// See [`variant`]. A virtual machine is given one, as it would take long to make its own.
    pub fn variant(&self) -> &'static Path {
        match *OUTSIDE {
            Some(_) => Path::new(VARIANT),
            None => variant(),
        }
    }

    /// Adds a dual-stack node.
    pub fn node(&self, shape: Shape) -> Node {
        Node::register(self.api.clone(), self.machine(shape, Family::Dual))
    }
}

impl Deref for PortableLab {
    type Target = Network;

    fn deref(&self) -> &Network {
        &self.network
    }
}

/// A hub that owns the machine's network device, and relays the API server's addresses through it.
fn hub() -> Host {
    let hub = Host::new(Cgroup::threaded("hub"), vec![API_V4, API_V6]);
    let (here, there) = (std::process::id(), hub.netns_path());
    hub.sh(&format!(
        "nsenter -t {here} -n /usr/bin/ip link set eth0 netns {there}"
    ));
    hub.ip_batch(&format!(
        "address add {API_V4} dev lo\naddress add {API_V6} dev lo\n\
         address add {GUEST} dev eth0\nlink set eth0 up"
    ));
    let listener = hub
        .run(|| TcpListener::bind((Ipv6Addr::UNSPECIFIED, API_PORT)))
        .unwrap();
    hub.thread(move || {
        for caller in listener.incoming() {
            let ends = [caller, TcpStream::connect(API_FORWARD)];
            let [caller, server] = ends.map(|end| Arc::new(end.unwrap()));
            for (from, to) in [(caller.clone(), server.clone()), (server, caller)] {
                thread::spawn(move || {
                    to.set_nodelay(true)?;
                    let _ = io::copy(&mut &*from, &mut &*to);
                    to.shutdown(Shutdown::Write)
                });
            }
        }
    });
    hub
}

//! A node on which any release can run with one config file, and what they leave in its kernel.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use lab::packet::kernel::attachments;
use lab::packet::site::{GOSSIP, STATS, STATS_TARGET, Site, on_every_site};
use lab::tools::{self, Release};
use lab::{Launch, Pod, Status, Value, eventually, finish, json, scratch};

/// A port on the socket path that is under load. [`STATS`] is the packet path's.
pub const HTTPS: u16 = 8501;
/// A port on the socket path whose calls are counted. [`GOSSIP`] is the packet path's.
pub const GRPC: u16 = 8502;

pub struct Installation<'a> {
    pub site: &'a Site,
    release: &'a Release,
    config: PathBuf,
}

/// Runs a scenario for each release on every site. No loader runs yet.
pub fn from_every_release(scenario: impl Fn(&Installation) + Sync) {
    for release in Release::all() {
        on_every_site(|site| scenario(&Installation::new(site, &release)));
    }
}

impl<'a> Installation<'a> {
    /// The config file is the release's own normal form, which spells out its defaults.
    pub fn new(site: &'a Site, release: &'a Release) -> Self {
        let ports = [format!("{GOSSIP}"), format!("{STATS}:{STATS_TARGET}")];
        let ports = ports.map(|port| [format!("{port}/udp"), port]).concat();
        let outside = site.lab.outside_ranges();
        let outside: Vec<_> = outside.iter().map(ToString::to_string).collect();
        let rules = json!([
            {"name": "socket", "ports": [HTTPS, GRPC]},
            {"name": "packet", "ports": ports, "datapath": "packet", "allowFrom": outside},
        ]);
        let mut validate = Command::new(release.binary());
        validate.args(["validate", "--config"]);
        let normal = finish(validate.arg(scratch::file("rules", rules.to_string()))).ok();
        Self {
            site,
            release,
            config: scratch::file("rules", normal),
        }
    }

    pub fn agent(&self) -> Pod {
        let ports = [HTTPS, GRPC, GOSSIP, STATS_TARGET];
        self.site.agent().ports(&ports).create()
    }

    /// Prepares a loader of the binary under test.
    pub fn current(&self) -> Launch {
        let launch = self.site.bare_launch(&self.site.node);
        launch.args([Path::new("--config"), &self.config])
    }

    /// Prepares a loader of the release.
    pub fn released(&self) -> Launch {
        self.current().binary(self.release.binary())
    }

    /// Runs a command of the release on this node, and returns stdout.
    #[track_caller]
    fn released_cli(&self, args: &[&str]) -> String {
        let node = &self.site.node;
        let mut command = node.command(self.release.binary());
        finish(command.args(args).arg("--pin-dir").arg(node.pin_dir())).ok()
    }

    pub fn released_status(&self) -> Status {
        Status(serde_json::from_str(&self.released_cli(&["status", "--json"])).unwrap())
    }

    /// Runs a command line of the binary under test that removes it, confined to this node.
    #[track_caller]
    pub fn remove_with(&self, line: &str) {
        let (node, args) = (&self.site.node, line.strip_prefix("consul-redirect "));
        let mut command = node.command(tools::product());
        command.args(args.unwrap().split_whitespace());
        command.arg("--cgroup").arg(node.root_cgroup().path());
        finish(command.arg("--pin-dir").arg(node.pin_dir())).ok();
    }

    /// How many bpf_links are on the node's root cgroup, where Cilium would stumble over them.
    pub fn root_links(&self) -> usize {
        let node = &self.site.node;
        let root = fs::metadata(node.root_cgroup().path()).unwrap().ino();
        let links = node.bpftool("link show");
        let links = links.as_array().unwrap().iter();
        links.filter(|link| link["cgroup_id"] == root).count()
    }

    /// Asserts that there is no pin, and no program on any cgroup or interface of the node.
    #[track_caller]
    pub fn assert_nothing_is_left(&self) {
        let node = &self.site.node;
        assert!(!node.pin_dir().exists(), "{:#?}", node.pins());
        let tree = format!("cgroup tree {}", node.root_cgroup().path().display());
        let cgroups = || node.bpftool(&tree).as_array().cloned().unwrap_or_default();
        eventually(cgroups, Vec::<Value>::new());
        assert_eq!(attachments(node), 0);
        assert!(!node.sh("tc qdisc show").contains("clsact"));
    }
}

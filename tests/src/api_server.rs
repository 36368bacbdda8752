//! A real etcd and kube-apiserver, in a hub namespace of their own.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;

use rcgen::KeyPair;

use crate::{Api, Authority, Cgroup, Host, Process, Signal, finish, scratch, tools, wait_for};

/// Where every node finds its API server. Both addresses are on the hub's `lo`.
pub const API_V4: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1));
pub const API_V6: IpAddr = IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1));
pub const API_PORT: u16 = 6443;

/// The flags with which it has MutatingAdmissionPolicy, as it does by default from Kubernetes 1.36.
pub const MUTATING_POLICIES: &[&str] = &[
    "--feature-gates=MutatingAdmissionPolicy=true",
    "--runtime-config=admissionregistration.k8s.io/v1beta1=true",
];

pub(crate) const ADMIN_TOKEN: &str = "admin-token";
pub(crate) const LOADER_TOKEN: &str = "loader-token";

/// Cluster IPs come from `10.255.0.0/16` and `fd00:ffff::/112`.
pub struct ApiServer {
    api: Api,
    args: Vec<String>,
    process: Mutex<Option<Process>>,
    etcd: Mutex<Etcd>,
}

struct Etcd {
    process: Process,
    data: PathBuf,
}

impl Etcd {
    fn start(hub: &Host, data: &Path) -> Self {
        let process = Process::spawn(hub.command("etcd").arg("--data-dir").arg(data).args([
            "--listen-client-urls=http://127.0.0.1:2379",
            "--advertise-client-urls=http://127.0.0.1:2379",
            "--listen-peer-urls=http://127.0.0.1:2380",
            // The only member still waits out one election.
            "--heartbeat-interval=20",
            "--election-timeout=100",
        ]));
        let data = data.to_owned();
        Self { process, data }
    }
}

impl ApiServer {
    /// Starts one and waits until it is ready. `extra` flags follow the lab's own.
    pub fn start(extra: &[&str]) -> Self {
        let hub = Host::new(Cgroup::threaded("hub"), vec![API_V4, API_V6]);
        hub.ip_batch(&format!(
            "address add {API_V4} dev lo\naddress add {API_V6} dev lo"
        ));
        let etcd = Mutex::new(Etcd::start(&hub, &scratch::path("etcd")));

        let authority = Authority::generate();
        let identity = authority.issue(&[API_V4, API_V6, Ipv4Addr::new(10, 255, 0, 1).into()]);
        let signer = KeyPair::generate().unwrap();
        let tokens =
            format!("{ADMIN_TOKEN},admin,admin,system:masters\n{LOADER_TOKEN},loader,loader\n");
        let files = [
            ("tls-cert-file", identity.certificate),
            ("tls-private-key-file", identity.key),
            ("token-auth-file", scratch::file("tokens", tokens)),
            (
                "service-account-key-file",
                scratch::file("key", signer.public_key_pem()),
            ),
            (
                "service-account-signing-key-file",
                scratch::file("key", signer.serialize_pem()),
            ),
        ];
        let fixed = [
            &format!("--advertise-address={API_V4}"),
            &format!("--secure-port={API_PORT}"),
            "--etcd-servers=http://127.0.0.1:2379",
            "--authorization-mode=RBAC",
            "--allow-privileged",
            "--service-account-issuer=https://lab.invalid",
            "--service-cluster-ip-range=10.255.0.0/16,fd00:ffff::/112",
        ];
        let mut args = Vec::from(files.map(|(flag, path)| format!("--{flag}={}", path.display())));
        args.extend(fixed.iter().chain(extra).map(|flag| flag.to_string()));
        // That plugin needs the controller manager to create each namespace's account.
        if !extra.contains(&"--enable-admission-plugins=ServiceAccount") {
            args.push("--disable-admission-plugins=ServiceAccount".into());
        }

        let server = Self {
            api: Api::new(hub, authority),
            args,
            process: Mutex::default(),
            etcd,
        };
        server.resume();
        server.api.ensure_namespace("consul");
        server.api.ensure_namespace("default");
        server.api.allow_rule("consul");
        server
    }

    pub fn api(&self) -> &Api {
        &self.api
    }

    /// Adds up a figure of etcd and, if it runs, of kube-apiserver.
    pub fn sum(&self, figure: impl Fn(&Process) -> f64) -> f64 {
        figure(&self.etcd.lock().unwrap().process)
            + self.process.lock().unwrap().as_ref().map_or(0.0, figure)
    }

    /// A copy of etcd's data.
    pub fn back_up(&self) -> PathBuf {
        let (etcd, backup) = (self.etcd.lock().unwrap(), scratch::path("backup"));
        etcd.process.signal(Signal::STOP);
        let copied = finish(Command::new("cp").arg("-a").args([&etcd.data, &backup]));
        etcd.process.signal(Signal::CONT);
        copied.ok();
        backup
    }

    /// Restarts etcd and kube-apiserver on `backup`, so that resource versions go back in time.
    pub fn restore(&self, backup: &Path) {
        self.stop();
        let mut etcd = self.etcd.lock().unwrap();
        etcd.process.kill();
        *etcd = Etcd::start(self.api.hub(), backup);
        self.resume();
    }

    /// Kills kube-apiserver. etcd keeps its data.
    pub fn stop(&self) {
        self.process.lock().unwrap().take();
    }

    /// Starts kube-apiserver again, and waits until it is ready.
    pub fn resume(&self) {
        let mut command = self.api.hub().command(tools::api_server());
        // Start-up is bound by CPU, so trade memory for fewer collections.
        let process = Process::spawn(command.args(&self.args).env("GOGC", "400"));
        wait_for("the API server", || {
            assert!(process.is_running(), "kube-apiserver ended");
            match self.api.try_request("GET", "/readyz", None) {
                Ok(response) if response.status == 200 => Ok(()),
                other => Err(format!("{other:?}")),
            }
        });
        *self.process.lock().unwrap() = Some(process);
    }
}

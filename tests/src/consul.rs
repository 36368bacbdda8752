//! Real Consul agents.

use std::net::IpAddr;
use std::ops::Deref;

use crate::{Authority, Host, Process, Value, json, scratch, wait_for};

/// A running agent, killed on drop. It serves HTTP on 8500, gRPC on 8502 and DNS on 8600.
#[must_use = "the agent is killed when this is dropped"]
pub struct Consul {
    name: String,
    process: Process,
}

/// Describes an agent. By default it is a cluster of one, in development mode.
#[must_use = "call `start`"]
pub struct ConsulBuilder {
    host: Host,
    config: Value,
    dev: bool,
}

impl Consul {
    /// Prepares an agent. A pod for it should be [`silent`](crate::PodBuilder::silent).
    pub fn on(host: &Host) -> ConsulBuilder {
        let config = json!({
            "node_name": scratch::unique("consul"),
            "data_dir": scratch::path("consul"),
            "bind_addr": host.ip(),
            "client_addr": if host.ip().is_ipv4() { "0.0.0.0" } else { "::" },
            "ports": {"grpc": 8502},
            "log_level": "info",
            "disable_update_check": true,
        });
        ConsulBuilder {
            host: host.clone(),
            config,
            dev: true,
        }
    }

    /// Its Consul node name.
    pub fn name(&self) -> &str {
        &self.name
    }
}

impl Deref for Consul {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl ConsulBuilder {
    /// Sets a top-level key of its configuration.
    pub fn set(mut self, key: &str, value: Value) -> Self {
        self.config[key] = value;
        self
    }

    pub fn name(self, name: &str) -> Self {
        self.set("node_name", json!(name))
    }

    /// Makes it the only server of a cluster, with production timing for gossip.
    pub fn server(self) -> Self {
        (Self { dev: false, ..self })
            .set("server", json!(true))
            .set("bootstrap", json!(true))
            .set("performance", json!({"raft_multiplier": 1}))
    }

    /// Makes it a client of the server at `ip`.
    pub fn client_of(self, ip: IpAddr) -> Self {
        (Self { dev: false, ..self })
            .set("retry_join", json!([ip]))
            .set("retry_interval", json!("1s"))
    }

    /// Serves HTTPS on 8501, and gRPC over TLS, with a certificate that names only `ips`.
    pub fn tls(mut self, authority: &Authority, ips: &[IpAddr]) -> Self {
        let identity = authority.issue(ips);
        self.config["ports"]["https"] = json!(8501);
        self.set("ca_file", json!(authority.file()))
            .set("cert_file", json!(identity.certificate))
            .set("key_file", json!(identity.key))
    }

    /// Starts it, and waits until it answers HTTP. It may have no leader yet.
    #[track_caller]
    pub fn start(self) -> Consul {
        let config = scratch::file("consul", self.config.to_string());
        let mut command = self.host.command("consul");
        command.arg("agent").args(self.dev.then_some("-dev"));
        let process = Process::spawn(
            command
                .args(["-config-format=json", "-config-file"])
                .arg(config),
        );
        wait_for("Consul", || {
            assert!(process.is_running(), "Consul ended");
            let answer = self.host.http_get("http://127.0.0.1:8500/v1/agent/self");
            answer.map_err(|error| error.to_string())
        });
        Consul {
            name: self.config["node_name"].as_str().unwrap().into(),
            process,
        }
    }
}

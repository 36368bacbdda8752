//! The loader of consul-redirect.
//!
//! Data flows one way: `rules` and the `cluster`'s view give the `plan`, which the `datapath` writes
//! to the kernel. The `daemon` drives that, and `explain` reads it back.
//!
//! These Rust items are internal and may change in any release. The command line, the config file,
//! the HTTP routes, the JSON and the metrics are the interface.

mod cli;
mod cluster;
mod daemon;
mod datapath;
mod explain;
mod http;
mod logging;
mod plan;
mod record;
mod rules;
mod ship;
mod system;

pub use cli::Cli;

const VERSION: &str = env!("CARGO_PKG_VERSION");

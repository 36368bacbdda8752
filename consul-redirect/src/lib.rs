//! The loader of consul-redirect.
//!
//! Data flows one way: `rules`, the `cluster`'s view and the `node`'s own facts go to the
//! `planner`, whose plan the `datapath` writes to the kernel. The `daemon` drives that, and `explain` reads it back.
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
mod model;
mod node;
mod planner;
mod rules;
mod ship;
mod system;

pub use cli::Cli;
pub use logging::finish;

const VERSION: &str = env!("CARGO_PKG_VERSION");

//! The log, on stderr.

use std::io;

use tracing::level_filters::LevelFilter;
use tracing_subscriber::{
    filter::Targets, fmt, layer::SubscriberExt as _, util::SubscriberInitExt as _,
};

#[derive(clap::Args, Clone, Copy, Debug, Default)]
pub struct LogOptions {
    /// At debug, the eBPF programs report each call
    #[arg(long, value_name = "LEVEL", default_value = "info", ignore_case = true)]
    log_level: Level,

    #[arg(
        long,
        value_name = "FORMAT",
        default_value = "text",
        ignore_case = true
    )]
    log_format: Format,
}

#[derive(clap::ValueEnum, Clone, Copy, Debug, Default)]
enum Level {
    Error,
    Warn,
    #[default]
    Info,
    Debug,
}

#[derive(clap::ValueEnum, Clone, Copy, Debug, Default)]
enum Format {
    #[default]
    Text,
    Json,
}

impl LogOptions {
    /// For a command that prints its own findings: logs at debug level only.
    pub fn install_quietly(self) {
        if matches!(self.log_level, Level::Debug) {
            self.install();
        }
    }

    /// The libraries stay quiet: each of their failures comes back to us as an error.
    pub fn install(self) {
        let level = match self.log_level {
            Level::Error => LevelFilter::ERROR,
            Level::Warn => LevelFilter::WARN,
            Level::Info => LevelFilter::INFO,
            Level::Debug => LevelFilter::DEBUG,
        };
        let registry = tracing_subscriber::registry()
            .with(Targets::new().with_target(env!("CARGO_CRATE_NAME"), level));
        let lines = fmt::layer().with_target(false).with_writer(io::stderr);
        match self.log_format {
            Format::Text => registry.with(lines).init(),
            Format::Json => registry.with(lines.json().flatten_event(true)).init(),
        }
    }
}

//! `cargo xtask`: builds, tests and packages consul-redirect, and installs what that needs.

mod build;
mod dist;
mod host;
mod lab;
mod releases;
mod setup;
mod test;

use std::process::ExitCode;

use clap::Parser;

/// Builds, tests and packages consul-redirect. Each command first installs the tools that it misses.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Build one self-contained binary at target/release/consul-redirect
    Build,
    /// Show real Consul agents answering through the redirector, in a two-node lab
    Demo,
    /// Run every test, or those of one target
    Test(test::Options),
    /// Run rustfmt and clippy on all code
    Lint,
    /// Compare with hostPort and kube-proxy; the arguments go to the benchmark
    #[command(disable_help_flag = true)]
    Bench {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
    /// Write the binary, image, chart, Helm plugin and checksums to target/dist
    Dist,
}

fn main() -> ExitCode {
    // SAFETY: no thread has been started.
    unsafe { host::forget_own_package() };
    let outcome = host::shell().and_then(|sh| match Task::parse() {
        Task::Build => build::binary(&sh).map(drop),
        Task::Demo => lab::demo(&sh),
        Task::Test(options) => test::run(&sh, &options),
        Task::Lint => build::lint(&sh),
        Task::Bench { arguments } => lab::bench(&sh, &arguments),
        Task::Dist => dist::run(&sh),
    });
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

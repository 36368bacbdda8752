//! Runs one command, and turns its error into one message.

use std::process::ExitCode;

use clap::Parser as _;

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let (last_words, code) = match consul_redirect::Cli::parse().run().await {
        Ok(()) => (String::new(), ExitCode::SUCCESS),
        Err(error) => (format!("error: {error:#}\n"), ExitCode::FAILURE),
    };
    consul_redirect::finish(last_words);
    code
}

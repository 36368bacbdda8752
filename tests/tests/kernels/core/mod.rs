//! Scenarios that need no more tools than a virtual machine holds.

mod harm;
mod loader;
mod packet;
mod socket;

use lab::{Launch, Loader, wait_until};

/// Like [`Launch::start`], but fails as soon as the verifier says no; the loader would try again.
#[track_caller]
fn start(launch: &Launch) -> Loader {
    let loader = launch.spawn();
    wait_until("the programs to load", || {
        let log = loader.log();
        assert!(loader.is_running() && !log.contains("rejected"), "{log}");
        loader
            .get("/readyz")
            .is_ok_and(|answer| answer.status == 200)
    });
    loader
}

//! The loader's CPU while nothing on its node changes.

use std::thread::sleep;
use std::time::Instant;

use lab::{Loader, json};

use super::{CrowdedNode, Setup, cpu_seconds};
use crate::Scale;
use crate::report::Report;

/// Loaders that are left alone.
pub struct Idle<'a> {
    node: &'a CrowdedNode,
    since: Instant,
    loaders: [(Setup, Loader, f64); 2],
}

impl<'a> Idle<'a> {
    pub fn begin(node: &'a CrowdedNode) -> Self {
        let loaders = Setup::ALL.map(|setup| (setup, node.launch(setup).start()));
        let loaders = loaders.map(|(setup, loader)| {
            let spent = cpu_seconds(&loader);
            (setup, loader, spent)
        });
        let since = Instant::now();
        Self {
            node,
            since,
            loaders,
        }
    }

    pub fn end(self, scale: &Scale, report: &mut Report) {
        sleep(scale.idle.saturating_sub(self.since.elapsed()));
        let seconds = self.since.elapsed().as_secs_f64();
        for (setup, loader, before) in &self.loaders {
            assert!(loader.is_running(), "the loader ended:\n{}", loader.log());
            let percent = (cpu_seconds(loader) - before) / seconds * 100.0;
            report.target(
                &format!("Idle CPU, {}", setup.name()),
                "at most 0.05% of a core",
                &format!("{percent:.3}% over {seconds:.0} s"),
                percent <= 0.05,
            );
            *report.figure(&["idle", setup.name()]) =
                json!({"percent": percent, "seconds": seconds});
        }
        for (setup, loader, _) in &self.loaders {
            self.node.remove(*setup, loader);
        }
    }
}

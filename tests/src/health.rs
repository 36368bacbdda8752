//! A node has one verdict: `/readyz`, the metrics, `status` and `doctor` must agree on it.

use crate::{Finished, Launch, Machine, assert_says, wait_for};

impl Machine {
    /// Waits until the loader is unready because of `subject`. Then asserts that the metrics,
    /// `status` and a `doctor` with the flags of `launch` say the same, the last two by `code`.
    #[track_caller]
    pub fn assert_unready(&self, launch: &Launch, code: &str, subject: &str) {
        let loader = self.loader();
        wait_for(&format!("/readyz to name {subject}"), || {
            match loader.get("/readyz") {
                Ok(answer) if answer.status == 503 && answer.body.contains(subject) => Ok(()),
                other => Err(format!("{other:?}")),
            }
        });
        assert_eq!(loader.metrics().sum("ready", &[]), 0.0);

        let status = self.status();
        let mut messages = (status.warnings_with(code).into_iter())
            .map(|warning| warning["message"].as_str().unwrap());
        assert!(
            messages.any(|message| message.contains(subject)),
            "no {code} names {subject}: {:#}",
            status.0
        );
        assert_says(&launch.doctor().failures(), &[code, subject]);
    }

    /// Waits until the loader is ready. Then asserts that the metrics and a `doctor` with the flags
    /// of `launch` agree, and that `status` has no warning.
    #[track_caller]
    pub fn assert_ready(&self, launch: &Launch) {
        let loader = self.loader();
        loader.wait_ready();
        assert_eq!(loader.metrics().sum("ready", &[]), 1.0);
        let status = self.status();
        assert!(status.warnings().is_empty(), "{:#}", status.0);
        launch.doctor().ok();
    }
}

impl Finished {
    /// Asserts that `doctor` failed, with a fix for each failure. Returns the failures and fixes.
    #[track_caller]
    pub fn failures(&self) -> String {
        assert_eq!(self.code, Some(1), "{self:#?}");
        let lines: Vec<_> = self.stdout.lines().chain([""]).collect();
        let failed = lines.windows(2).filter(|pair| pair[0].starts_with("FAIL"));
        let failures: String = failed
            .inspect(|pair| assert!(pair[1].trim_start().starts_with("fix: "), "{pair:?}"))
            .map(|pair| pair.join("\n") + "\n")
            .collect();
        assert!(!failures.is_empty(), "{self:#?}");
        failures
    }
}

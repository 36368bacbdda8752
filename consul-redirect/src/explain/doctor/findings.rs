//! What `doctor` prints: a line for each check, and a fix under each failure.

use std::fmt::{self, Display};

use anyhow::Result;

#[derive(Default)]
pub struct Findings {
    text: String,
    pub failures: usize,
}

impl Findings {
    pub fn pass(&mut self, subject: impl Display, finding: impl Display) {
        self.text += &format!("ok    {subject}: {finding}\n");
    }

    pub fn warn(&mut self, subject: impl Display, finding: impl Display) {
        self.text += &format!("warn  {subject}: {finding}\n");
    }

    /// `fault` is written like every error here, as "cause; fix".
    pub fn fail(&mut self, subject: impl Display, fault: impl Display) {
        let fault = format!("{fault:#}");
        let (cause, fix) = fault
            .rsplit_once("; ")
            .unwrap_or((&fault, "see the loader's log"));
        self.text += &format!("FAIL  {subject}: {cause}\n      fix: {fix}\n");
        self.failures += 1;
    }

    /// Passes or fails by `result`, and hands its value on to the checks that need it.
    pub fn check<T, F: Display>(
        &mut self,
        subject: impl Display,
        result: Result<T>,
        finding: impl FnOnce(&T) -> F,
    ) -> Option<T> {
        match &result {
            Ok(value) => self.pass(subject, finding(value)),
            Err(error) => self.fail(subject, error),
        }
        result.ok()
    }
}

impl Display for Findings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

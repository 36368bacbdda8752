//! What `doctor` prints: a line for each check, and a fix under each failure.

use std::fmt::{self, Display};

use anyhow::Result;

use crate::{
    health::{Finding, Severity},
    model::reason::{Code, Reason},
};

pub(super) enum Verdict {
    Pass(String),
    Warn(String),
    Fail(Reason),
}

impl From<&Finding> for Verdict {
    fn from(finding: &Finding) -> Self {
        match finding.severity() {
            Severity::Notice => Self::Pass(finding.reason.message.clone()),
            Severity::Warning => Self::Warn(finding.reason.to_string()),
            Severity::Failure | Severity::Unready => Self::Fail(finding.reason.clone()),
        }
    }
}

impl From<anyhow::Error> for Verdict {
    fn from(error: anyhow::Error) -> Self {
        Self::Fail(Reason::from_error(Code::SetUp, &error, ""))
    }
}

#[derive(Default)]
pub(crate) struct Report {
    text: String,
    pub failures: usize,
}

impl Report {
    pub(super) fn add(&mut self, subject: impl Display, verdict: Verdict) {
        self.text += &match verdict {
            Verdict::Pass(finding) => format!("ok    {subject}: {finding}\n"),
            Verdict::Warn(finding) => format!("warn  {subject}: {finding}\n"),
            Verdict::Fail(Reason { message, fix, .. }) => {
                self.failures += 1;
                let fix = if fix.is_empty() {
                    "see the loader's log"
                } else {
                    &fix
                };
                format!("FAIL  {subject}: {message}\n      fix: {fix}\n")
            }
        };
    }

    /// Passes or fails by `result`, and hands its value on to the checks that need it.
    pub(super) fn check<T, F: Display>(
        &mut self,
        subject: impl Display,
        result: Result<T>,
        finding: impl FnOnce(&T) -> F,
    ) -> Option<T> {
        let (verdict, value) = match result {
            Ok(value) => (Verdict::Pass(finding(&value).to_string()), Some(value)),
            Err(error) => (error.into(), None),
        };
        self.add(subject, verdict);
        value
    }
}

impl Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

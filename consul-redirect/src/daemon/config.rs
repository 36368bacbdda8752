//! Notices when the config file changes.
//!
//! It reads the file again each time. That sees an edit, a rename and a ConfigMap's symlink swap
//! alike, where inotify would have to follow each link in the path.

use anyhow::Result;

use crate::rules::{self, Rule, RuleFlags};

pub struct ConfigFile {
    flags: RuleFlags,
    /// The text, or the error of reading it, that was last acted on.
    settled: Result<String, String>,
    /// A different text that was seen once. It may be a file that is half written.
    glimpsed: Option<Result<String, String>>,
}

impl ConfigFile {
    /// The rules, and the file to follow if they come from one.
    pub fn open(flags: &RuleFlags) -> Result<(Vec<Rule>, Option<Self>)> {
        let Some(path) = &flags.config else {
            return Ok((flags.rules()?, None));
        };
        let text = rules::read(path)?;
        Ok((
            flags.rules_in(&text)?,
            Some(Self {
                flags: flags.clone(),
                settled: Ok(text),
                glimpsed: None,
            }),
        ))
    }

    /// The new rules or their fault, once the file has changed and then read the same twice.
    pub fn poll(&mut self) -> Option<Result<Vec<Rule>, String>> {
        let text = rules::read(self.flags.config.as_ref()?).map_err(|error| format!("{error:#}"));
        if text == self.settled {
            self.glimpsed = None;
            return None;
        }
        if self.glimpsed.replace(text.clone()).as_ref() != Some(&text) {
            return None;
        }
        (self.settled, self.glimpsed) = (text.clone(), None);
        Some(text.and_then(|text| {
            self.flags
                .rules_in(&text)
                .map_err(|error| format!("{error:#}"))
        }))
    }

    /// Whether a second look is due.
    pub fn is_changing(&self) -> bool {
        self.glimpsed.is_some()
    }
}

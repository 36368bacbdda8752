//! Running the commands of one target, with their output kept apart from the others'.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context as _, Result, ensure};

use crate::host;

pub struct Job {
    pub name: String,
    pub commands: Vec<Command>,
    /// Where the output is kept until the job ends. With `None`, it shows as it comes.
    pub log: Option<PathBuf>,
}

impl Job {
    /// Runs every command, also when one fails.
    pub fn run(mut self) -> Result<()> {
        let Some(log) = self.log.take() else {
            host::say(format!("testing {}", self.name));
            return self.run_commands();
        };
        host::say(format!("testing {}; see {}", self.name, log.display()));
        self.write_to(&log)?;
        let outcome = self.run_commands();

        let output = fs::read(log)?;
        let output = String::from_utf8_lossy(&output);
        // In one call, so that no other job's output comes between.
        println!("\n==== {} ====\n{}", self.name, output.trim_end());
        outcome
    }

    fn write_to(&mut self, log: &Path) -> Result<()> {
        let file = File::create(log).with_context(|| format!("cannot write {}", log.display()))?;
        for command in &mut self.commands {
            command.stdin(Stdio::null());
            command.stdout(file.try_clone()?).stderr(file.try_clone()?);
        }
        Ok(())
    }

    fn run_commands(&mut self) -> Result<()> {
        let mut has_passed = true;
        for command in &mut self.commands {
            has_passed &= command.status().context("cannot start cargo")?.success();
        }
        ensure!(has_passed, "`cargo test` failed");
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use xshell::{Shell, cmd};

    use super::*;

    #[test]
    fn a_failure_fails_the_job_and_the_log_has_all_output_in_order() -> Result<()> {
        let sh = Shell::new()?;
        let directory = sh.create_temp_dir()?;
        let log = directory.path().join("log");
        let scripts = ["echo one; echo two >&2; false", "echo three"];
        let job = Job {
            name: "a stand-in".into(),
            commands: scripts
                .map(|script| cmd!(sh, "sh -c {script}").into())
                .into(),
            log: Some(log.clone()),
        };

        assert!(job.run().is_err());
        assert_eq!(sh.read_file(log)?, "one\ntwo\nthree\n");
        Ok(())
    }
}

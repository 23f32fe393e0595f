//! Nodes that are an allocation on a shared computer, with a home directory that they all have.

use raylift_core::api::{Phase, Result, RunEnv};
use raylift_core::hash::sha256_hex;
use raylift_core::shell::{Variables, quote};

use super::setup::{Guard, Setup};
use super::shell::Shell;
use crate::scripts;
use crate::ssh::Connection;

/// Shell text that brings in what the setup commands have exported, and then the provider's variables.
pub(super) const ENTER: &str = r#"for raylift_file in "$RAYLIFT_SCRATCH"/{setup-variables,variables}; do if [ -s "$raylift_file" ]; then . "$raylift_file"; fi; done; "#;
const STEP_VARIABLE: &str = "RAYLIFT_SETUP_STEP";

/// It may change nothing on one node and much on another, as `module load cuda` behind an `if` does.
fn may_export(command: &str) -> bool {
    let exporters = [
        ".", "activate", "eval", "export", "ml", "module", "source", "unset",
    ];
    let parts = command.split(['\n', ';', '&', '|', '{']);
    parts.map(str::split_whitespace).any(|words| {
        let mut words =
            words.skip_while(|word| ["then", "else", "do", "conda", "mamba"].contains(word));
        words.next().is_some_and(|word| exporters.contains(&word))
    })
}

/// What goes before a command that has these variables.
pub(super) fn prelude(env: &Variables) -> &'static str {
    match env.iter().any(|(name, _)| name == STEP_VARIABLE) {
        true => r#". "$RAYLIFT_SCRATCH/setup-step"; "#,
        false => "",
    }
}

impl Shell {
    pub fn is_allocation(&self) -> bool {
        self.transport.as_ssh().is_some_and(Connection::is_carried)
    }

    /// An allocation may end with no word to raylift, so it is given the script that cleans up after it.
    pub async fn furnish_allocation(&self) -> Result<()> {
        if !self.is_allocation() {
            return Ok(());
        }
        let leave = format!(
            "set -- {}\n{}{}",
            quote(&self.node),
            scripts::NODE_DIR,
            scripts::LEAVE
        );
        let script = r#"cd "${RAYLIFT_SCRATCH:?}" && printf %s "$1" >setup-step && cat >leave"#;
        let output = self.script(
            script,
            &[scripts::SETUP_STEP],
            leave.as_bytes(),
            RunEnv::Host,
        );
        output
            .await?
            .or_fail("write to its scratch directory")
            .map(drop)
    }
}

impl<G: Guard> Setup<'_, G> {
    pub(super) async fn set_up_allocation(&self, env: &Variables, revision: &str) -> Result<()> {
        let (forget, commands) = (
            r#"rm -f "$RAYLIFT_SCRATCH/setup-variables""#,
            &self.recipe.setup,
        );
        let output = self.shell.script(forget, &[], b"", RunEnv::Host).await?;
        output.or_fail("forget the variables of its last setup")?;
        for (index, command) in commands.iter().enumerate() {
            // What a command does depends on those before it.
            let name = sha256_hex(commands[..=index].join("\0"));
            let suffix = if may_export(command) { ".each" } else { "" };
            let mut env = env.clone();
            env.push((
                STEP_VARIABLE.into(),
                format!("{revision}{}{suffix}", &name[..16]),
            ));
            let step = format!("setup command {} of {}", index + 1, commands.len());
            self.command(Phase::SettingUp, &step, command, &env, RunEnv::Host)
                .await?;
        }
        Ok(())
    }
}

#[test]
fn a_command_that_may_export_is_told_from_an_install() {
    assert!(may_export("if [ -n \"$GPU\" ]; then module load cuda; fi"));
    assert!(may_export("cd project && . env/bin/activate"));
    assert!(!may_export("pip install . module source"));
}

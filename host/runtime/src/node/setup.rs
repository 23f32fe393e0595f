//! The steps that make one computer a Ray node.

use std::ops::RangeBounds;
use std::time::Duration;

use raylift_core::config::start::without_monitor;
use raylift_core::config::{Config, Recipe};
use raylift_core::names::slug;
use raylift_core::shell::{Variables, under_home};
use raylift_core::text::{Secret, shorten};
use serde_json::json;
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;

use super::docker::{self, Docker};
use super::log::NodeLog;
use super::mounts::Mount;
use super::rsync::{Direction, Rsync};
use super::{Link, RunEnv, Shell, scripts};
use crate::event::Phase;
use crate::{Error, ErrorKind, Result};

/// Asked before each change, and fails once the cluster's lock is lost.
pub(crate) trait Guard: Sync {
    fn confirm(&self) -> impl Future<Output = Result<()>> + Send;
}

pub(crate) struct Setup<'a, G> {
    pub(crate) shell: Shell,
    pub(crate) log: NodeLog,
    pub(crate) config: &'a Config,
    pub(crate) recipe: &'a Recipe,
    pub(crate) guard: &'a G,
    pub(crate) instance_id: String,
}

/// Ends this node's Ray, without `ray stop`.
pub(crate) async fn stop_ray(shell: &Shell, instance_id: &str, place: RunEnv) -> Result<()> {
    match &shell.link {
        Link::Local { tree, .. } => tree.stop_ray().await,
        Link::Ssh(_) => {
            shell.script(scripts::STOP, &["ray", instance_id], b"", place).await?.or_fail("stop Ray").map(drop)
        }
    }
}

/// Ray's own autoscaler never runs beside raylift.
pub(crate) async fn stop_monitor(shell: &Shell) -> Result<()> {
    match &shell.link {
        // There it only reports, since no `localhost` file has a provider that Ray knows.
        Link::Local { .. } => Ok(()),
        Link::Ssh(_) => shell
            .script(scripts::STOP, &["monitor"], b"", RunEnv::Container)
            .await?
            .or_fail("stop Ray's autoscaler")
            .map(drop),
    }
}

/// What `--autoscaling-config` finds on the head: a provider that can neither launch nor terminate.
/// Without the file, Ray also asks the clouds' metadata servers where it is.
fn inert_bootstrap_config(config: &Config) -> serde_json::Value {
    let mut inert = json!({
        "cluster_name": config.cluster_name,
        "provider": {"type": "readonly", "use_node_id_as_ip": true, "disable_node_updaters": true, "disable_launch_config_check": true},
        "available_node_types": {"head": {"node_config": {}, "resources": {}, "max_workers": 0}},
        "head_node_type": "head",
        "max_workers": 0,
        "auth": {},
        "file_mounts": {},
    });
    for list in ["cluster_synced_files", "setup_commands", "head_setup_commands", "worker_setup_commands"] {
        inert[list] = json!([]);
    }
    inert
}

impl<G: Guard> Setup<'_, G> {
    fn limit(&self) -> Duration {
        self.config.raylift.command_timeout()
    }

    fn too_long(&self) -> String {
        format!("did not end within {} s", self.limit().as_secs())
    }

    async fn command(&self, phase: Phase, step: &str, command: &str, env: &Variables, place: RunEnv) -> Result<()> {
        self.guard.confirm().await?;
        self.log.step(phase, step, Some(command));
        let outcome = timeout(self.limit(), self.shell.run(command, env, place, &|line| self.log.output(line))).await;
        let (what, hint) = match outcome {
            Ok(Ok(0)) => return Ok(()),
            Ok(Ok(status)) => (format!("exited with status {status}"), None),
            Ok(Err(error)) => return Err(error.context(step)),
            Err(_) => (
                self.too_long(),
                Some(
                    "nothing can answer a prompt there; if it is only slow, raise `raylift.command_timeout_s`"
                        .to_owned(),
                ),
            ),
        };
        let mut message = format!(
            "{step} {what}\ncommand: {}",
            shorten(&self.shell.launcher.clean(command.trim()), 400).replace('\n', "\n  ")
        );
        if let tail @ [_, ..] = self.log.tail().as_slice() {
            message += &format!("\nlast output:\n  {}", tail.join("\n  "));
        }
        let mut error = Error::new(ErrorKind::NodeFailed, message);
        let differs = error.message.contains("Version mismatch");
        error.hint = hint
            .or(differs
                .then(|| "every node needs the head's Ray and Python; `raylift doctor` lists each node's".into()));
        Err(error)
    }

    /// Runs the commands whose places in the list are in `which`.
    async fn commands(
        &self,
        phase: Phase,
        commands: &[String],
        which: impl RangeBounds<usize>,
        env: &Variables,
    ) -> Result<()> {
        let (kind, place) = match phase {
            Phase::Initializing => ("initialization", RunEnv::Host),
            Phase::SettingUp => ("setup", RunEnv::Auto),
            _ => ("start", RunEnv::Auto),
        };
        for (index, command) in commands.iter().enumerate().filter(|(index, _)| which.contains(index)) {
            let step = format!("{kind} command {} of {}", index + 1, commands.len());
            self.command(phase, &step, command, env, place).await?;
            // Such a command often adds the user to a group, which takes a new login.
            if let (Phase::Initializing, Link::Ssh(connection)) = (phase, &self.shell.link) {
                connection.retire().await?;
            }
        }
        Ok(())
    }

    async fn transfer(&self, what: &str, copy: impl Future<Output = Result<()>>) -> Result<()> {
        self.guard.confirm().await?;
        self.log.step(Phase::SyncingFiles, &format!("copying {what}"), None);
        timeout(self.limit(), copy)
            .await
            .map_err(|_| Error::new(ErrorKind::Timeout, format!("copying {what} {}", self.too_long())))?
    }

    pub(crate) async fn mount(&self, mounts: &[Mount]) -> Result<()> {
        let rsync = Rsync { shell: &self.shell, config: self.config };
        // One after another, since a mount may lie inside an earlier one.
        for mount in mounts {
            self.transfer(&format!("`{}`", mount.target), rsync.mount(mount, Direction::Up)).await?;
        }
        self.record_staged(mounts, "").await
    }

    /// The host's copy outlasts the container and the cluster, and must not bring removed files back.
    async fn record_staged(&self, mounts: &[Mount], then: &str) -> Result<()> {
        for mount in mounts.iter().filter(|mount| mount.is_directory && self.recipe.container.is_some()) {
            let record = docker::staging_path(self.config, &format!(".sent-{}", slug(&mount.target, 100)));
            let args = [&docker::staging_path(self.config, &mount.target), &record, then];
            // Without GNU's tools, the files stay as they do for `ray up`.
            self.shell.script(scripts::SENT, &args, &mount.paths(), RunEnv::Host).await?;
        }
        Ok(())
    }

    /// `cluster_synced_files` pass through this computer, so the head need not reach the workers.
    /// As in Ray, a path that the head lacks is skipped.
    pub(crate) async fn copy_from(&self, head: &Shell) -> Result<()> {
        for path in &self.config.cluster_synced_files {
            let (root, relative) = under_home(path).map_or(("/", path.trim_start_matches('/')), |rest| ("", rest));
            let relative = format!("./{}", relative.trim_end_matches('/'));
            let anchored = |pattern: &str| {
                if pattern.starts_with('/') { format!("{relative}{pattern}") } else { pattern.to_owned() }
            };
            let excludes = self
                .config
                .rsync_exclude
                .iter()
                .map(|pattern| format!("--exclude={}", anchored(pattern).trim_end_matches('/')));
            let filters: Vec<_> = excludes
                .chain(self.config.rsync_filter.iter().map(|file| format!("--exclude-ignore-recursive={file}")))
                .collect();
            let args: Vec<_> = [root, &relative].into_iter().chain(filters.iter().map(String::as_str)).collect();
            let pack =
                r#"cd "${1:-$HOME}" && [ -e "$2" ] || { echo absent; exit; }; echo present; tar -cf - "${@:3}" "$2""#;
            // On a shared disk it is the same file, so it is replaced only once it has all arrived.
            let unpack = r#"cd "${1:-$HOME}" && file=$(mktemp) && cat >"$file" && tar -xf "$file" 2>&1; status=$?; rm -f "$file"; exit $status"#;
            let copy = async {
                let mut from = head.session(pack, &args, RunEnv::Container).await?;
                match from.line().await.as_deref() {
                    Some("present") => {}
                    Some("absent") => return Ok(()),
                    _ => return Err(head.link.lost(&format!("it did not say whether it has `{path}`"))),
                }
                let mut to = self.shell.session(unpack, &args, RunEnv::Container).await?;
                let sent = tokio::io::copy_buf(&mut from.output, &mut to.input).await.and(to.input.flush().await);
                drop(to.input);
                let mut said = String::new();
                tokio::io::AsyncReadExt::read_to_string(&mut to.output, &mut said).await?;
                // tar's status 1 says only that a file changed as it was read.
                match (sent, from.child.wait().await?.code(), to.child.wait().await?.success()) {
                    (Ok(_), Some(0 | 1), true) => Ok(()),
                    _ => Err(Error::new(
                        ErrorKind::NodeFailed,
                        format!(
                            "cannot copy `{path}` from the head: {}",
                            self.shell.launcher.clean(&shorten(&said, 1000))
                        ),
                    )),
                }
            };
            self.transfer(&format!("`{path}` from the head"), copy).await?;
        }
        Ok(())
    }

    pub(crate) async fn initialize(&self, env: &Variables) -> Result<()> {
        self.commands(Phase::Initializing, &self.recipe.initialization, .., env).await
    }

    fn docker(&self) -> Option<Docker<'_>> {
        self.recipe.container.as_ref().map(|container| Docker { shell: &self.shell, container })
    }

    /// A container does not outlast a reboot, and its setup goes with it. An engine that is silent may need
    /// the initialization commands again, but that is no reason to end a Ray that was to stay.
    pub(crate) async fn has_lost_container(&self, restarts_ray: bool) -> Result<bool> {
        let Some(docker) = self.docker() else { return Ok(false) };
        match docker.is_running().await {
            Err(error) if restarts_ray && error.kind == ErrorKind::NodeFailed => Ok(true),
            runs => Ok(!runs?),
        }
    }

    /// The old container is removed only once the new image is there.
    pub(crate) async fn replace_container(&self, mounts: &[Mount], used_before: bool) -> Result<()> {
        let no_env = Variables::new();
        if let Some(docker) = self.docker() {
            docker.check_installed().await?;
            self.command(Phase::Container, "pulling the image", &docker.pull_command(), &no_env, RunEnv::Host).await?;
        }
        if self.docker().is_some() || used_before {
            self.guard.confirm().await?;
            docker::remove_container(&self.shell).await?;
            stop_ray(&self.shell, &self.instance_id, RunEnv::Host).await?;
        }
        let Some(docker) = self.docker() else { return Ok(()) };
        self.record_staged(mounts, "prune").await?;
        docker.remember().await?;
        self.command(
            Phase::Container,
            "starting the container",
            &docker.run_command(self.config, mounts).await?,
            &no_env,
            RunEnv::Host,
        )
        .await
    }

    pub(crate) async fn set_up(&self, env: &Variables) -> Result<()> {
        self.commands(Phase::SettingUp, &self.recipe.setup, .., env).await
    }

    /// Stops an earlier Ray and puts the token in place. Gives the token in force, which on a head
    /// is the one that it had, if any.
    pub(crate) async fn before_start(
        &self,
        head: bool,
        token: Option<&Secret>,
        used_before: bool,
    ) -> Result<Option<Secret>> {
        self.guard.confirm().await?;
        if used_before {
            stop_ray(&self.shell, &self.instance_id, RunEnv::Container).await?;
        }
        let input = format!("{}\n{}", token.map_or("", Secret::expose), inert_bootstrap_config(self.config));
        let output = self
            .shell
            .script(scripts::BEFORE_START, &[if head { "head" } else { "worker" }], input.as_bytes(), RunEnv::Container)
            .await?;
        let in_force = Secret::new(output.or_fail("write Ray's token")?.trim());
        self.shell.launcher.hide(&in_force);
        if head {
            let saved =
                self.shell.state_script(r#"umask 077; cat >"$state/token""#, &[], in_force.expose().as_bytes()).await?;
            saved.or_fail("record Ray's token")?;
        }
        Ok(token.map(|_| in_force))
    }

    pub(crate) async fn start(&self, which: impl RangeBounds<usize>, env: &Variables) -> Result<()> {
        self.commands(Phase::StartingRay, &without_monitor(&self.recipe.start), which, env).await
    }
}

//! The steps that make one machine a Ray node.

use std::sync::Arc;
use std::time::Duration;

use raylift_core::api::{Error, ErrorKind, Phase, Result, RunEnv};
use raylift_core::config::start::{for_ipv6, replace_ray_stop, without_monitor};
use raylift_core::config::{Config, Recipe};
use raylift_core::shell::Variables;
use raylift_core::text::{Secret, shorten};
use raylift_sys::os;
use serde_json::json;
use tokio::time::timeout;

use super::allocation;
use super::docker::{self, Docker};
use super::log::SetupLog;
use super::mounts::Mount;
use super::processes::{NODE_VARIABLE, RayIdentity, Stop};
use super::shell::Shell;
use super::spread::Spread;
use super::transfer::{Transfer, UploadOptions};
use crate::scripts;

/// Asked before each change, and fails once the cluster's lock is lost.
pub trait Guard: Sync {
    fn confirm(&self) -> impl Future<Output = Result<()>> + Send;
}

pub struct Setup<'a, G> {
    pub shell: Shell,
    pub log: SetupLog,
    pub config: &'a Config,
    pub recipe: &'a Recipe,
    pub guard: &'a G,
    pub ray: RayIdentity,
    /// The transfer by which large data may come from the head.
    pub spread: &'a (dyn Fn() -> Option<Arc<Spread>> + Sync),
}

/// A shell function that gives `ray stop` its meaning in the bash scripts that a start command runs.
fn ray_function(stop: &str) -> String {
    let body =
        format!(r#"if [ "${{1-}}" = stop ]; then {stop}; else (unset -f ray; ray "$@"); fi"#);
    format!("declare -F ray >/dev/null || {{ function ray {{ {body}; }}; export -f ray; }}; ")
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
    for list in [
        "cluster_synced_files",
        "setup_commands",
        "head_setup_commands",
        "worker_setup_commands",
    ] {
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

    /// Makes `ray stop` end only this node's Ray in a start command, and nothing in an earlier one.
    fn scoped(&self, phase: Phase, command: &str) -> String {
        match phase {
            Phase::StartingRay
                if self.shell.container.is_some()
                    && self.shell.container_for(command, RunEnv::Auto).is_none() =>
            {
                command.to_owned()
            }
            Phase::StartingRay => {
                let stop = format!("bash {}/stop-ray", self.shell.node_directory());
                ray_function(&stop) + &replace_ray_stop(command, &stop)
            }
            _ => replace_ray_stop(command, "true"),
        }
    }

    /// Runs one step, and returns its exit status.
    pub(super) async fn status_of(
        &self,
        phase: Phase,
        step: &str,
        command: &str,
        env: &Variables,
        place: RunEnv,
    ) -> Result<i32> {
        self.guard.confirm().await?;
        self.log.step(phase, step, Some(command));
        let in_container = self.shell.container_for(command, place).is_some();
        let (line, place) = (
            allocation::prelude(env).to_owned() + &self.scoped(phase, command),
            if in_container {
                RunEnv::Container
            } else {
                RunEnv::Host
            },
        );
        let outcome = timeout(
            self.limit(),
            self.shell
                .run(&line, env, place, &|line| self.log.output(line)),
        )
        .await;
        match outcome {
            Ok(status) => status.map_err(|error| error.context(step)),
            Err(_) => Err(self.failure(step, &self.too_long(), Some(command))
                .hint("nothing can answer a prompt there; if it is only slow, raise `raylift.command_timeout_s`")),
        }
    }

    /// The error of the present step, with the end of its output.
    pub(super) fn failure(&self, step: &str, what: &str, command: Option<&str>) -> Error {
        let mut message = format!("{step} {what}");
        if let Some(command) = command {
            message += &format!(
                "\ncommand: {}",
                shorten(&self.shell.reporter.clean(command.trim()), 400).replace('\n', "\n  ")
            );
        }
        if let tail @ [_, ..] = self.log.tail().as_slice() {
            message += &format!("\nlast output:\n  {}", tail.join("\n  "));
        }
        Error::new(ErrorKind::NodeFailed, message)
    }

    pub(super) async fn command(
        &self,
        phase: Phase,
        step: &str,
        command: &str,
        env: &Variables,
        place: RunEnv,
    ) -> Result<()> {
        let status = self.status_of(phase, step, command, env, place).await?;
        if status == 0 {
            return Ok(());
        }
        let error = self.failure(step, &format!("exited with status {status}"), Some(command));
        let has_printed = |text| self.log.tail().iter().any(|line| line.contains(text));
        Err(if has_printed("Version mismatch") {
            error.hint(
                "every node needs the head's Ray and Python; `raylift doctor` lists each node's",
            )
        } else if has_printed("ray: command not found") && self.shell.container.is_none() {
            error.hint("install Ray in `setup_commands`, or have raylift install it with `raylift: {environment: {}}`")
        } else {
            error
        })
    }

    async fn commands(&self, phase: Phase, commands: &[String], env: &Variables) -> Result<()> {
        let (kind, place) = match phase {
            Phase::Initializing => ("initialization", RunEnv::Host),
            Phase::SettingUp => ("setup", RunEnv::Auto),
            _ => ("start", RunEnv::Auto),
        };
        for (index, command) in commands.iter().enumerate() {
            let step = format!("{kind} command {} of {}", index + 1, commands.len());
            self.command(phase, &step, command, env, place).await?;
            // Such a command often adds the user to a group, which takes a new login.
            if let (Phase::Initializing, Some(connection)) = (phase, self.shell.transport.as_ssh())
            {
                connection.retire().await?;
            }
        }
        Ok(())
    }

    pub(super) async fn transfer(
        &self,
        what: &str,
        copy: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        self.guard.confirm().await?;
        self.log
            .step(Phase::SyncingFiles, &format!("copying {what}"), None);
        timeout(self.limit(), copy).await.map_err(|_| {
            Error::new(
                ErrorKind::Timeout,
                format!("copying {what} {}", self.too_long()),
            )
        })?
    }

    /// `has_pristine_copy` is about the head, which gets that copy here if this node is the head.
    pub async fn mount(
        &self,
        mounts: &[Mount],
        options: UploadOptions,
        has_pristine_copy: bool,
        head: Option<&Shell>,
    ) -> Result<()> {
        let spread = (self.spread)();
        let transfer = Transfer {
            node: &self.log.node,
            spread: spread.as_deref(),
            head_has_pristine_copy: has_pristine_copy,
            ..Transfer::new(&self.shell, self.config)
        };
        // One after another, since a mount may lie inside an earlier one.
        for mount in mounts {
            let copy = async {
                if !transfer.patch(mount, options).await?.is_complete {
                    transfer.upload(mount, options, head).await?;
                }
                if has_pristine_copy && self.ray.head {
                    transfer.update_pristine_copy(mount).await
                } else {
                    Ok(())
                }
            };
            self.transfer(&format!("`{}`", mount.target), copy).await?;
        }
        Ok(())
    }

    pub async fn initialize(&self, env: &Variables) -> Result<()> {
        self.commands(Phase::Initializing, &self.recipe.initialization, env)
            .await
    }

    fn docker(&self) -> Option<Docker<'_>> {
        self.recipe.container.as_ref().map(|container| Docker {
            shell: &self.shell,
            container,
        })
    }

    /// A container does not outlast a reboot, and its setup goes with it. An engine that is silent may need
    /// the initialization commands again, but that is no reason to end a Ray that was to stay.
    pub async fn has_lost_container(&self, restarts_ray: bool) -> Result<bool> {
        let Some(docker) = self.docker() else {
            return Ok(false);
        };
        match docker.is_running().await {
            Err(error) if restarts_ray && error.kind == ErrorKind::NodeFailed => Ok(true),
            runs => Ok(!runs?),
        }
    }

    /// The old container is removed only once the new image is there.
    pub async fn replace_container(&self, mounts: &[Mount], used_before: bool) -> Result<()> {
        let no_env = Variables::new();
        if let Some(docker) = self.docker() {
            docker.check_installed().await?;
            self.command(
                Phase::Container,
                "pulling the image",
                &docker.pull_command(),
                &no_env,
                RunEnv::Host,
            )
            .await?;
        }
        if self.docker().is_some() || used_before {
            self.guard.confirm().await?;
            docker::remove_container(&self.shell).await?;
            self.shell.stop(Stop::Node, &self.ray, RunEnv::Host).await?;
        }
        let Some(docker) = self.docker() else {
            return Ok(());
        };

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

    /// In allocations that share a home, what has been done for one `revision` is not done again.
    pub async fn set_up(&self, env: &Variables, revision: &str) -> Result<()> {
        if self.shell.is_allocation() {
            return self.set_up_allocation(env, revision).await;
        }
        self.commands(Phase::SettingUp, &self.recipe.setup, env)
            .await
    }

    /// Stops an earlier Ray and puts the token in place. Returns the token in force, which on a head
    /// is the one that it had, if any.
    pub async fn before_start(
        &self,
        head: bool,
        token: Option<&Secret>,
        used_before: bool,
    ) -> Result<Option<Secret>> {
        self.guard.confirm().await?;
        if used_before {
            self.shell
                .stop(Stop::Node, &self.ray, RunEnv::Container)
                .await?;
        }
        let earlier = if head && used_before {
            let script = r#"cat "$state/token" 2>/dev/null; exit 0"#;
            self.shell
                .state_script(script, &[], b"")
                .await?
                .or_fail("read Ray's token")?
        } else {
            String::new()
        };

        let input = [
            earlier.trim(),
            token.map_or("", Secret::expose),
            &inert_bootstrap_config(self.config).to_string(),
            &self.shell.stop_script(&self.ray),
        ];
        let (args, input) = ([if head { "head" } else { "worker" }], input.join("\n"));
        let output = self
            .shell
            .node_script(
                scripts::BEFORE_START,
                &args,
                input.as_bytes(),
                RunEnv::Container,
            )
            .await?;
        let in_force = Secret::new(output.or_fail("write Ray's token")?.trim());
        self.shell.reporter.hide(&in_force);
        if head {
            // The host needs it too where Ray is in a container. The marks of the last cluster's end are outdated.
            let script = r#"umask 077; rm -rf "$state"/{ended,controller.removing} "$node"/{own_token,tls}
                mkdir -p "$node" && tee "$node/auth_token" >"$state/token""#;
            let saved = self
                .shell
                .state_script(script, &[], in_force.expose().as_bytes())
                .await?;
            saved.or_fail("record Ray's token")?;
        }
        Ok(token.map(|_| in_force))
    }

    /// Keeps the token, the TLS files and the directory that the start commands gave Ray. Returns that token.
    pub async fn record_ray_settings(&self) -> Result<Option<Secret>> {
        let script = [scripts::FIND_RAY, scripts::RAY_SETTINGS].concat();
        let printed = self
            .shell
            .node_script(&script, &[], b"", RunEnv::Container)
            .await?
            .or_fail("read Ray's token and TLS files")?;
        let token = printed
            .lines()
            .next()
            .filter(|token| !token.is_empty())
            .map(Secret::new);
        token
            .iter()
            .for_each(|token| self.shell.reporter.hide(token));
        if self.ray.head && !printed.trim().is_empty() {
            // On the host, where every command reads them without a container engine.
            let script = r#"umask 077; mkdir -p "$node" && IFS= read -r token && printf %s "$token" >"$node/own_token" && cat >"$node/tls""#;
            self.shell
                .node_script(script, &[], printed.as_bytes(), RunEnv::Host)
                .await?
                .or_fail("record Ray's token and TLS files")?;
        }
        Ok(token)
    }

    /// The version of the Ray that is running, if its installation shows that.
    pub async fn ray_version(&self) -> Option<String> {
        let script = r#"find_raylet && program=$(readlink "$raylet/exe") && sed -n 's/^version = "\(.*\)"/\1/p' "${program%/core/src/*}/_version.py""#;
        let script = [scripts::FIND_RAY, script].concat();
        let ran = self
            .shell
            .node_script(&script, &[], b"", RunEnv::Container)
            .await;
        let printed = ran.and_then(|ran| ran.or_fail("read Ray's version")).ok()?;
        printed.lines().next().map(str::to_owned)
    }

    /// `own_ip` is the node's address, as the provider gives it.
    pub async fn start(&self, mut env: Variables, own_ip: Option<&str>) -> Result<()> {
        let head_ip = env
            .iter()
            .find(|(name, _)| name == "RAY_HEAD_IP")
            .map(|(_, ip)| ip.as_str());
        let commands = for_ipv6(without_monitor(&self.recipe.start), own_ip, head_ip);
        env.push((os::INSTANCE_VARIABLE.into(), self.ray.instance_id.clone()));
        env.push((NODE_VARIABLE.into(), self.shell.node.clone()));
        self.commands(Phase::StartingRay, &commands, &env).await
    }
}

//! The container that a node's Ray runs in. It is laid out as `ray up` does it, so that either can
//! take over from the other.

use raylift_core::api::{Error, ErrorKind, Result, RunEnv};
use raylift_core::config::{Config, Container};
use raylift_core::shell::{quote, under_home};

use super::mounts::Mount;
use super::shell::Shell;
use crate::scripts;

/// Ray gives its object store 30% of the free memory, and the container needs a tenth more.
const SHM_SHARE: f64 = 0.33;
const MAX_SHM_BYTES: f64 = 200e9;

const NO_SUCH_COMMAND: i32 = 127;

/// Where a mounted path is on the host. A `~` in it stays as it is.
pub fn staging_path(config: &Config, target: &str) -> String {
    format!(
        "/tmp/ray_tmp_mount/{}/{}",
        config.cluster_name,
        target.trim_start_matches('/')
    )
}

pub struct Docker<'a> {
    pub shell: &'a Shell,
    pub container: &'a Container,
}

impl Docker<'_> {
    async fn ask(&self, script: &str, subject: &str) -> Result<crate::transport::Output> {
        self.shell
            .script(script, &[self.container.engine, subject], b"", RunEnv::Host)
            .await
    }

    /// Fails with the kind `NodeFailed` where the engine does not say.
    pub async fn is_running(&self) -> Result<bool> {
        let output = self
            .ask(
                r#""$1" inspect --type container -f '{{.State.Running}}' "$2""#,
                &self.container.name,
            )
            .await?;
        let said = output.stderr.to_lowercase();
        if output.status == NO_SUCH_COMMAND
            || said.contains("no such container")
            || said.contains("no such object")
        {
            return Ok(false);
        }
        Ok(output
            .or_fail(&format!(
                "ask `{}` for the container",
                self.container.engine
            ))?
            .trim()
            == "true")
    }

    pub async fn check_installed(&self) -> Result<()> {
        if self.ask(r#"command -v "$1""#, "").await?.status == 0 {
            return Ok(());
        }
        Err(Error::new(
            ErrorKind::NodeFailed,
            format!("`{}` is not installed", self.container.engine),
        )
        .hint("install it in `initialization_commands`"))
    }

    pub(crate) fn pull_command(&self) -> String {
        let (engine, image) = (self.container.engine, quote(&self.container.image));
        let pull = format!("{engine} pull {image}");
        if self.container.pull {
            pull
        } else {
            format!("{engine} image inspect {image} >/dev/null 2>&1 || {pull}")
        }
    }

    /// The command that starts the container, which depends on the image and on the host.
    pub(crate) async fn run_command(&self, config: &Config, mounts: &[Mount]) -> Result<String> {
        let container = self.container;
        let probe = r#"
            "$1" image inspect -f '{{json .Config.Env}}' "$2" || exit
            if nvidia-smi >/dev/null 2>&1; then
              if [ "$1" = podman ]; then
                grep -qsr nvidia.com/gpu /etc/cdi /var/run/cdi && echo gpu=device
              else
                "$1" info -f '{{.Runtimes}}' | grep -q nvidia-container-runtime && echo gpu=runtime
              fi || echo gpu=unusable
            fi
            grep MemAvailable: /proc/meminfo || true"#;
        let facts = self
            .ask(probe, &container.image)
            .await?
            .or_fail("inspect the image")?;
        let variables: Vec<String> =
            serde_json::from_str(facts.lines().next().unwrap_or_default()).unwrap_or_default();
        let home = variables
            .iter()
            .find_map(|pair| pair.strip_prefix("HOME="))
            .unwrap_or("/root");

        let mut words = vec![format!(
            "{} run --rm --name {} -d -it",
            container.engine,
            quote(&container.name)
        )];
        for mount in mounts {
            let inside = under_home(&mount.target)
                .map_or(mount.target.clone(), |rest| format!("{home}/{rest}"));
            words.push(format!(
                "-v {}",
                quote(&format!("{}:{inside}", staging_path(config, &mount.target)))
            ));
        }
        words.push("-e LC_ALL=C.UTF-8 -e LANG=C.UTF-8".into());
        words.extend(
            container
                .run_options
                .iter()
                .map(|option| option.trim().to_owned()),
        );
        let free_kib = facts.lines().find_map(|line| {
            line.strip_prefix("MemAvailable:")?
                .split_whitespace()
                .next()?
                .parse::<f64>()
                .ok()
        });
        if let Some(free_kib) = free_kib.filter(|_| {
            container.detect_shm_size
                && !container
                    .run_options
                    .iter()
                    .any(|option| option.contains("--shm-size"))
        }) {
            words.push(format!(
                "--shm-size={:.0}b",
                (free_kib * 1024.0 * SHM_SHARE).min(MAX_SHM_BYTES)
            ));
        }
        let names_gpus = |option: &String| {
            ["--gpus", "nvidia"]
                .iter()
                .any(|word| option.contains(word))
        };
        let gpu = facts.lines().find_map(|line| line.strip_prefix("gpu="));
        match gpu.filter(|_| container.detect_runtime) {
            Some("runtime") => words.push("--runtime=nvidia".into()),
            _ if container.run_options.iter().any(names_gpus) => {}
            Some("device") => words.push("--device=nvidia.com/gpu=all".into()),
            Some(_) => self.shell.reporter.warn(
                format!("a host has a GPU that `{}` is not set up for, so its container gets none", container.engine),
                Some("install the NVIDIA Container Toolkit there; podman also needs `nvidia-ctk cdi generate`"),
            ),
            None => {}
        }
        words.push(format!("--net=host {} bash", quote(&container.image)));
        Ok(words.join(" "))
    }

    /// Lets a later run find the container even after its name was edited.
    pub(crate) async fn remember(&self) -> Result<()> {
        let output = self
            .shell
            .state_script(
                r#"echo "$1 $2" >"$state/container""#,
                &[self.container.engine, &self.container.name],
                b"",
            )
            .await?;
        output.or_fail("record the container").map(drop)
    }
}

/// Removes the node's container, if it has one or had one.
pub async fn remove_container(shell: &Shell) -> Result<()> {
    let mut args = vec![shell.cluster_slug.as_str()];
    args.extend(
        shell
            .container
            .iter()
            .flat_map(|container| [container.engine, &container.name]),
    );
    let script = format!("{}{}", scripts::STATE_DIR, scripts::REMOVE_CONTAINER);
    shell
        .script(&script, &args, b"", RunEnv::Host)
        .await?
        .or_fail("remove the container")
        .map(drop)
}

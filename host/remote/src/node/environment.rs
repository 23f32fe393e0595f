//! The Python environment that raylift installs on a node with uv.
//!
//! One node resolves a request into a lock, and every node installs that lock. Both travel as tar archives.

use std::path::{Path, PathBuf};

use raylift_core::api::{Error, ErrorKind, Phase, Result, RunEnv};
use raylift_core::shell::{Variables, quote};
use raylift_sys::{Meter, files};
use tokio_util::io::InspectReader;

use super::input::Input;
use super::setup::{Guard, Setup};
use super::shell::Shell;
use super::spread::Spread;
use crate::compress::gzip;
use crate::scripts;
use crate::transport::{Session, script_line};

pub const UV_VERSION: &str = "0.14.0";
/// The status of `environment.sh` on a node that has no uv.
const NEEDS_UV: i32 = 97;

/// A build of uv for nodes, as its makers publish it on PyPI.
pub struct UvWheel {
    /// As `uname -s` and `uname -m` name it.
    pub system: &'static str,
    pub file: &'static str,
    pub sha256: &'static str,
}

/// These are linked statically, so they run on any Linux.
pub const UV_WHEELS: [UvWheel; 2] = [
    UvWheel {
        system: "Linux-x86_64",
        file: "uv-0.14.0-py3-none-musllinux_1_1_x86_64.whl",
        sha256: "f8931a38a233d76dcd5ce36056d53d5e9cd3d68b0eecbd8a4efdf059abdd731c",
    },
    UvWheel {
        system: "Linux-aarch64",
        file: "uv-0.14.0-py3-none-manylinux2014_aarch64.manylinux_2_17_aarch64.musllinux_1_1_aarch64.whl",
        sha256: "8e0f49f43a6b8dffa1101e53543e751f8ef2b89e2554b820dfd556bc4a4ae3c3",
    },
];

/// Finds uv on this machine for a node that cannot download it.
pub trait UvSource: Sync {
    fn find(&self, system: &str) -> impl Future<Output = Result<PathBuf>> + Send;
}

/// Where a node's Ray comes from.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum RayOrigin {
    /// raylift has resolved an environment for it.
    Environment,
    Host,
    Missing,
}

/// The versions in a lock.
pub struct LockedVersions {
    pub python: String,
    pub ray: String,
}

impl Shell {
    pub async fn ray_origin(&self) -> Result<RayOrigin> {
        let script = r#"if [ -e "$node/lock" ]; then echo environment; elif command -v ray >/dev/null; then echo host; fi"#;
        let printed = self.login_script(script).await?.or_fail("look for Ray")?;
        Ok(match printed.trim() {
            "environment" => RayOrigin::Environment,
            "host" => RayOrigin::Host,
            _ => RayOrigin::Missing,
        })
    }

    /// The version of the Python that has the host's own Ray, and its packages as requirements.
    pub async fn installed_ray(&self) -> Result<(String, String)> {
        let printed = self
            .login_script(scripts::INSTALLED_RAY)
            .await?
            .or_fail("find its versions of Python and Ray")?;
        let (python, packages) = printed.split_once('\n').unwrap_or_default();
        Ok((python.to_owned(), packages.to_owned()))
    }

    /// The node's lock, which is empty if it has none.
    pub async fn read_lock(&self) -> Result<Vec<u8>> {
        let script = format!(
            r#"{}[ ! -d "$node/lock" ] || tar -C "$node/lock" -cf - ."#,
            scripts::NODE_DIR
        );
        let limit = 6 * self.transport.time_limit();
        self.bulk_script(
            &script,
            &[&self.node],
            Input::Bytes(b""),
            RunEnv::Host,
            limit,
        )
        .await
    }

    /// Keeps uv's variables for the node's next installs, as `NAME=VALUE` with a NUL after each.
    pub async fn save_index_variables(&self, variables: &[u8]) -> Result<()> {
        if variables.is_empty() {
            return Ok(());
        }
        let script = r#"umask 077; mkdir -p "$node" && cat >"$node/index-variables""#;
        self.node_script(script, &[], variables, RunEnv::Host)
            .await?
            .or_fail("save uv's variables")
            .map(drop)
    }

    pub async fn index_variables(&self) -> Result<Vec<u8>> {
        let output = self
            .node_script(
                r#"cat "$node/index-variables" 2>/dev/null; :"#,
                &[],
                b"",
                RunEnv::Host,
            )
            .await?;
        output
            .or_fail("read uv's variables")
            .map(String::into_bytes)
    }

    pub async fn has_lock_for(&self, digest: &str) -> Result<bool> {
        let output = self
            .node_script(
                r#"grep -qsxF "$1" "$node/lock/digest""#,
                &[digest],
                b"",
                RunEnv::Host,
            )
            .await?;
        Ok(output.status == 0)
    }

    pub async fn locked_versions(&self) -> Result<LockedVersions> {
        let script =
            r#"cd "$node/lock" && cat python && sed -n 's/^ray==\([^ ;]*\).*/\1/p' pins.txt"#;
        let printed = self
            .node_script(script, &[], b"", RunEnv::Host)
            .await?
            .or_fail("read the environment's versions")?;
        let mut lines = printed.lines().map(|line| self.reporter.clean(line));
        Ok(LockedVersions {
            python: lines.next().unwrap_or_default(),
            ray: lines.next().unwrap_or_default(),
        })
    }

    /// Makes later commands run outside any environment of raylift's.
    pub async fn leave_environment(&self) -> Result<()> {
        let output = self
            .node_script(scripts::LEAVE_ENVIRONMENT, &[], b"", RunEnv::Host)
            .await?;
        output.or_fail("leave its Python environment").map(drop)
    }

    /// The directory for uv, its cache and the environments, as a shell word. Nodes on this machine share the user's.
    fn environment_root(&self) -> String {
        match self.transport.is_local() {
            true => quote(
                &self
                    .env
                    .dirs
                    .cache
                    .join("environments")
                    .display()
                    .to_string(),
            ),
            false => "~/.local/share/raylift".to_owned(),
        }
    }

    /// Writes the script, and unpacks an archive as the node's `request` or `lock`.
    async fn send_environment_files(&self, directory: &str, archive: Input<'_>) -> Result<()> {
        let wheels =
            UV_WHEELS.map(|wheel| format!("{} {} {}", wheel.system, wheel.file, wheel.sha256));
        let installer = format!(
            "node={} root={} cluster={} uv_version={UV_VERSION} uv_wheels={} uv_downloader={}\n{}",
            self.node_directory(),
            self.environment_root(),
            quote(&self.cluster_slug),
            quote(&wheels.join("\n")),
            quote(scripts::DOWNLOAD_UV),
            scripts::joined(&[scripts::ENVIRONMENT])
        );
        let script = r#"umask 077; rm -rf "${node:?}/$1"; mkdir -p "$node/$1" && printf %s "$2" >"$node/environment.sh" && tar -C "$node/$1" -xmf -"#;
        let line = script_line(
            &[scripts::NODE_DIR, script].concat(),
            &[&self.node, directory, &installer],
        );
        let (line, input) = archive.feed(line);
        let output = self
            .transport
            .capture(&line, input, 6 * self.transport.time_limit())
            .await?;
        output
            .or_fail("write the files of its Python environment")
            .map(drop)
    }

    /// Where uv is on a node with this processor, as a shell word.
    fn uv_path(&self, processor: &str) -> String {
        format!("{}/uv/uv-{UV_VERSION}-{processor}", self.environment_root())
    }

    /// Starts a script that installs uv from what `source` prints.
    async fn receive_uv(&self, source: &str) -> Result<Session> {
        let script = format!(
            r#"set -o pipefail; uv={}; draft=$uv.$HOSTNAME.$$; trap 'rm -f "$draft"' EXIT
            {source} | gzip -dc >"$draft" && chmod 755 "$draft" && "$draft" --version >/dev/null && mv -f "$draft" "$uv""#,
            self.uv_path("$(uname -m)")
        );
        self.transport.session(&script, &[]).await
    }
}

impl<G: Guard> Setup<'_, G> {
    /// Returns the path of a compressed uv on this node. It is the head's, or else is uploaded to the head.
    async fn fetch_uv(
        &self,
        spread: &Spread,
        system: &str,
        binary: &Path,
    ) -> Result<Option<String>> {
        let on_head = spread
            .head
            .uv_path(&quote(system.trim_start_matches("Linux-")));
        let script = format!(r#"[ ! -x {on_head} ] || gzip -1 <{on_head} >"$parcel""#);
        let parcel = match spread.make_on_head(&script, &[], b"").await? {
            None => {
                spread
                    .upload(system.as_bytes(), "uv", || fs_err::File::open(binary))
                    .await?
            }
            found => found,
        };
        match parcel {
            Some(parcel) => spread
                .deliver(&self.shell, &parcel, &self.log.node, "uv")
                .await
                .map(Some),
            None => Ok(None),
        }
    }

    async fn send_uv(&self, system: &str, binary: PathBuf) -> Result<()> {
        let spread = (self.spread)().filter(|spread| spread.suits(&self.shell, u64::MAX));
        let delivered = match &spread {
            Some(spread) => spread
                .or_directly(
                    &self.log.node,
                    "uv",
                    self.fetch_uv(spread, system, &binary).await,
                )
                .flatten(),
            None => None,
        };
        let mut session = self
            .shell
            .receive_uv(&format!(
                "cat {}",
                delivered.as_deref().map(quote).unwrap_or_default()
            ))
            .await?;
        if delivered.is_none() {
            let file = fs_err::File::open(&binary)?;
            let packed = files::in_background(move || gzip(file)).await?;
            let meter = Meter::start(
                &self.shell.reporter,
                &self.log.node,
                "uv",
                Some(packed.len() as u64),
            );
            let mut packed = InspectReader::new(&packed[..], |bytes| meter.add(bytes.len() as u64));
            // The status tells of a copy that was cut short.
            let _ = tokio::io::copy(&mut packed, &mut session.input).await;
        }
        drop(session.input);
        match session.status.await? {
            0 => Ok(()),
            _ => {
                let message = format!(
                    "`{}` could not be copied to the node, or does not run there",
                    binary.display()
                );
                Err(Error::new(ErrorKind::NodeFailed, message).hint("install uv on the node"))
            }
        }
    }

    async fn send_environment_files(&self, directory: &str, archive: &[u8]) -> Result<()> {
        let (spread, what) = ((self.spread)(), "the environment's versions");
        let input = Input::cheapest(
            &self.shell,
            spread.as_deref(),
            archive,
            &self.log.node,
            what,
        )
        .await?;
        self.shell.send_environment_files(directory, input).await
    }

    async fn environment_step(&self, step: &str, function: &str, uv: &impl UvSource) -> Result<()> {
        let command = format!(
            "bash {}/environment.sh {function}",
            self.shell.node_directory()
        );
        let no_variables = Variables::new();
        let run = || {
            self.status_of(
                Phase::SettingUp,
                step,
                &command,
                &no_variables,
                RunEnv::Host,
            )
        };
        let mut status = run().await?;
        if status == NEEDS_UV {
            let system = self
                .shell
                .transport
                .script(r#"echo "$(uname -s)-$(uname -m)""#, &[], b"")
                .await?;
            let system = self
                .shell
                .reporter
                .clean(system.or_fail("ask for its processor")?.trim());
            self.transfer("uv", async {
                self.send_uv(&system, uv.find(&system).await?).await
            })
            .await?;
            status = run().await?;
        }
        match status {
            0 => Ok(()),
            _ => Err(self.failure(step, "failed", None)
                .hint("check `raylift.environment`, and that the node reaches a package index; `UV_DEFAULT_INDEX` names another")),
        }
    }

    /// Gives the node a lock for this request, unless it has one.
    pub async fn resolve_environment(&self, request: &[u8], uv: &impl UvSource) -> Result<()> {
        self.send_environment_files("request", request).await?;
        self.environment_step("resolving the environment", "resolve", uv)
            .await
    }

    /// Installs this lock, or with none the node's own. Later commands run inside the environment.
    pub async fn install_environment(&self, lock: Option<&[u8]>, uv: &impl UvSource) -> Result<()> {
        if let Some(lock) = lock {
            self.send_environment_files("lock", lock).await?;
        }
        self.environment_step("installing the environment", "install", uv)
            .await
    }
}

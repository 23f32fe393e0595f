//! Finding and ending the processes that belong to one node.

use std::time::Duration;

use data_encoding::HEXLOWER;
use raylift_core::api::{Result, RunEnv};
use raylift_core::shell::quote;
use raylift_core::text::shorten;

use super::shell::Shell;
use crate::scripts;
use crate::transport::Local;

/// Start commands get it, with the name of the node's directory.
pub(crate) const NODE_VARIABLE: &str = "RAYLIFT_NODE";
const LIST_TIMEOUT: Duration = Duration::from_secs(10);

/// How a node's Ray is told from another on the same host.
#[derive(Clone, Default)]
pub struct RayIdentity {
    pub instance_id: String,
    pub head: bool,
    /// `ray up` started it, so it has no mark.
    pub unmarked: bool,
    /// Its start commands have run to their end.
    pub started: bool,
    /// The head's address and the port of its GCS, where they are known.
    pub gcs: Option<(String, u16)>,
}

/// Each includes the one before it.
#[derive(Clone, Copy)]
pub enum Stop {
    /// Ray's own autoscaler, which never runs beside raylift.
    Monitor,
    Ray,
    /// All that the start commands left running.
    Node,
    /// Also the commands that raylift runs for the user.
    Everything,
}

/// A command that raylift has started for the user, and that has not ended.
pub struct RunningCommand {
    pub id: String,
    pub text: String,
}

impl Shell {
    fn stop_arguments(&self, what: Stop, ray: &RayIdentity) -> Vec<String> {
        let what = match what {
            Stop::Monitor => "monitor",
            Stop::Ray => "ray",
            Stop::Node => "node",
            Stop::Everything => "everything",
        };
        let role = match (ray.head, ray.unmarked) {
            (true, true) => "foreign-head",
            (true, false) if ray.started => "started-head",
            (true, false) => "head",
            (false, _) => "worker",
        };
        let gcs = ray
            .gcs
            .iter()
            .flat_map(|(host, port)| [host.clone(), port.to_string()]);
        [what, &self.command_mark(), &ray.instance_id, role]
            .map(str::to_owned)
            .into_iter()
            .chain(gcs)
            .collect()
    }

    pub async fn stop(&self, what: Stop, ray: &RayIdentity, place: RunEnv) -> Result<()> {
        let doing = match (self.transport.as_local(), what) {
            // There it only reports, since no `localhost` file has a provider that Ray knows.
            (Some(_), Stop::Monitor) => return Ok(()),
            (Some(Local { tree, .. }), _) => return tree.stop_ray().await,
            (_, Stop::Monitor) => "stop Ray's autoscaler",
            _ => "stop Ray",
        };
        let args = self.stop_arguments(what, ray);
        let args: Vec<_> = args.iter().map(String::as_str).collect();
        self.node_script(scripts::STOP, &args, b"", place)
            .await?
            .or_fail(doing)
            .map(drop)
    }

    /// Whether the raylet that was found after the node's start has ended. Ray itself takes a quarter of a minute to find that out.
    pub async fn has_lost_raylet(&self) -> Result<bool> {
        let script = format!(
            r#"{}[ ! -e "$node/session" ] || find_raylet || echo lost"#,
            scripts::FIND_RAY
        );
        let output = self
            .node_script(&script, &[], b"", RunEnv::Container)
            .await?;
        Ok(output.or_fail("look for its raylet")?.trim() == "lost")
    }

    /// The script that a start command runs in place of `ray stop`.
    pub(super) fn stop_script(&self, ray: &RayIdentity) -> String {
        if self.transport.is_local() {
            return String::new();
        }
        let args: Vec<_> = self
            .stop_arguments(Stop::Ray, ray)
            .iter()
            .map(|arg| quote(arg))
            .collect();
        format!(
            "set -- {} {}\n{}{}",
            quote(&self.node),
            args.join(" "),
            scripts::NODE_DIR,
            scripts::STOP
        )
    }

    /// Local nodes of one name may belong to clusters of different state directories.
    fn command_mark(&self) -> String {
        let home = self
            .transport
            .as_local()
            .map(|local| local.tree.home())
            .unwrap_or_default();
        raylift_core::hash::sha256_hex(format!("{} {}", self.node, home.display()))[..16].to_owned()
    }

    /// Shell text that does nothing, and by which [`Self::running_commands`] finds the shell that has it.
    pub fn command_label(&self, id: &str, command: &str) -> String {
        let text =
            HEXLOWER.encode(shorten(command.trim_start_matches(":\n").trim(), 100).as_bytes());
        format!(": raylift-command:{}:{id}:{text}; ", self.command_mark())
    }

    pub async fn running_commands(&self) -> Result<Vec<RunningCommand>> {
        let args = [
            &*self.command_mark(),
            if self.container.is_some() {
                "any-user"
            } else {
                ""
            },
        ];
        let output = tokio::time::timeout(
            LIST_TIMEOUT,
            self.transport.script(scripts::COMMANDS, &args, b""),
        )
        .await;
        let labels = output
            .map_err(|_| self.transport.lost("it does not answer"))??
            .or_fail("list its commands")?;
        let parse = |label: &str| {
            let mut parts = label.split(':').skip(2);
            let (id, text) = (
                parts.next()?.to_owned(),
                HEXLOWER.decode(parts.next()?.as_bytes()).ok()?,
            );
            Some(RunningCommand {
                id,
                text: String::from_utf8_lossy(&text).into_owned(),
            })
        };
        Ok(labels.lines().filter_map(parse).collect())
    }
}

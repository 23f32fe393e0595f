//! Running the functions of `site.sh` where Slurm's commands are.

use raylift_sdk::json::text;
use raylift_sdk::{Cluster, Error, ErrorKind, Host, Result, ssh};

use crate::Slurm;

/// What Slurm's commands say where `slurmctld` may or may not have heard them.
const PASSING: [&str; 7] = [
    "timed out",
    "Unable to contact",
    "temporarily",
    "Zero Bytes",
    "Connection re",
    "Transport endpoint",
    "standby mode",
];

pub(crate) struct Site<'a> {
    host: &'a dyn Host,
    /// None where the commands run on this machine.
    pub(crate) gateway: Option<&'a str>,
    /// Slurm's name for itself. Several may share a home directory.
    name: &'a str,
    /// The Ray cluster's name as a word, or empty for all of the user's clusters.
    cluster: String,
    pub(crate) public_key: &'a str,
}

/// Any name, as one that is safe in a path and in a job's comment.
pub(crate) fn as_word(name: &str) -> String {
    let escape = |byte: u8| match byte {
        b'a'..=b'z' | b'A'..=b'Z' | b'0'..=b'9' | b'-' | b'_' => char::from(byte).to_string(),
        _ => format!("+{byte:02x}"),
    };
    name.bytes().map(escape).collect()
}

pub(crate) fn quote(word: &str) -> String {
    format!("'{}'", word.replace('\'', r"'\''"))
}

/// The error for what one of Slurm's commands has printed.
pub(crate) fn failure(printed: &str) -> Error {
    let lines = printed.lines().map(|line| {
        line.split_once("error: ")
            .map_or(line, |(_, rest)| rest)
            .trim()
    });
    let lines = lines.filter(|line| !line.is_empty() && !line.contains("--help"));
    let said = Vec::from_iter(lines).join("; ");
    let kind = match () {
        () if said.is_empty() || PASSING.iter().any(|words| said.contains(words)) => {
            ErrorKind::Transient
        }
        () if said.contains("MaxSubmit") || said.contains("GrpSubmit") => ErrorKind::Quota,
        () => ErrorKind::InvalidConfig,
    };
    Error::new(kind, format!("Slurm says: {said}"))
}

impl<'a> Site<'a> {
    pub(crate) fn of(cluster: &'a Cluster<Slurm>) -> Self {
        let gateway = cluster.provider.login_host.as_deref();
        Self {
            name: text(&cluster.data["site"]),
            cluster: as_word(&cluster.name),
            public_key: text(&cluster.data["public_key"]),
            ..Self::whole(cluster.host, gateway.filter(|_| !cluster.on_head))
        }
    }

    pub(crate) fn whole(host: &'a dyn Host, gateway: Option<&'a str>) -> Self {
        Self {
            host,
            gateway,
            name: "",
            cluster: String::new(),
            public_key: "",
        }
    }

    pub(crate) fn run(&self, function: &str, args: &[&str]) -> Result<String> {
        let first = [self.name, &self.cluster, function];
        let command = ssh::Command {
            host: self.gateway.unwrap_or_default().to_owned(),
            script: [include_str!("environment.sh"), include_str!("site.sh")].concat(),
            args: first
                .iter()
                .chain(args)
                .map(|arg| (*arg).to_owned())
                .collect(),
        };
        let output = self.host.ssh(&[command]).remove(0)?;
        match (output.status, self.gateway) {
            (0, _) => Ok(output.stdout),
            (127, Some(host)) => Err(Error::new(
                ErrorKind::InvalidConfig,
                format!("`{host}` has no `squeue` on its PATH"),
            )),
            (127, None) => Err(Error::new(
                ErrorKind::InvalidConfig,
                "this machine has no `squeue` on its PATH",
            )
            .hint("name a login node in `provider.login_host`")),
            // Whatever the cause, a list that failed says nothing of the jobs.
            _ => Err(Error {
                kind: ErrorKind::Transient,
                ..failure(&output.stderr)
            }),
        }
    }
}

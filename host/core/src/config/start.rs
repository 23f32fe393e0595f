//! What the start commands say about the Ray that they start.

use std::sync::LazyLock;

use regex_lite::Regex;

use super::Config;

static RAY_START: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\bray\s+start\b").expect("the pattern is valid"));

/// The first `ray start` in a list of commands.
pub struct RayStart<'a> {
    pub index: usize,
    words: Vec<&'a str>,
}

impl<'a> RayStart<'a> {
    pub fn find(commands: impl IntoIterator<Item = &'a str>) -> Option<Self> {
        commands
            .into_iter()
            .enumerate()
            .find_map(|(index, command)| {
                let arguments = &command[RAY_START.find(command)?.end()..];
                Some(Self {
                    index,
                    words: arguments
                        .split(|c: char| c.is_whitespace() || c == ';')
                        .filter(|word| !word.is_empty())
                        .collect(),
                })
            })
    }

    pub fn has(&self, flag: &str) -> bool {
        self.words
            .iter()
            .any(|word| word.split('=').next() == Some(flag))
    }

    /// The value of `--flag=value` or `--flag value`.
    pub fn value(&self, flag: &str) -> Option<&'a str> {
        let at = self
            .words
            .iter()
            .position(|word| word.split('=').next() == Some(flag))?;
        let value = self.words[at]
            .split_once('=')
            .map(|(_, value)| value)
            .or_else(|| self.words.get(at + 1).copied());
        value.map(|value| value.trim_matches(['"', '\'', ')']))
    }

    pub fn in_background(&self) -> bool {
        self.words
            .iter()
            .any(|word| word.ends_with('&') && !word.ends_with("&&"))
    }
}

/// The head's start commands with `--no-monitor`, so that Ray's own autoscaler never starts.
pub fn without_monitor(commands: &[String]) -> Vec<String> {
    let start = RayStart::find(commands.iter().map(String::as_str))
        .filter(|start| start.has("--head") && !start.has("--no-monitor"));
    let mut commands = commands.to_vec();
    if let Some(start) = start {
        commands[start.index] = RAY_START
            .replace(&commands[start.index], "$0 --no-monitor")
            .into_owned();
    }
    commands
}

/// Start commands for a node whose address, or whose head's, is an IPv6 one. Ray would take the host's IPv4 address for
/// its own, and needs brackets around the head's.
pub fn for_ipv6(
    mut commands: Vec<String>,
    own_ip: Option<&str>,
    head_ip: Option<&str>,
) -> Vec<String> {
    static HEAD_AND_PORT: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#"("?\$(?:RAY_HEAD_IP|\{RAY_HEAD_IP\})"?):"#).expect("the pattern is valid")
    });
    let is_ipv6 = |ip: &&str| ip.parse::<std::net::Ipv6Addr>().is_ok();
    let start = RayStart::find(commands.iter().map(String::as_str))
        .filter(|start| !start.has("--node-ip-address"));
    if let Some((index, ip)) = start.map(|start| start.index).zip(own_ip.filter(is_ipv6)) {
        commands[index] = RAY_START
            .replace(&commands[index], format!("$0 --node-ip-address={ip}"))
            .into_owned();
    }
    if head_ip.as_ref().is_some_and(is_ipv6) {
        commands.iter_mut().for_each(|command| {
            *command = HEAD_AND_PORT.replace_all(command, "[$1]:").into_owned()
        });
    }
    commands
}

/// The command with `replacement` in the place of each `ray stop`, which would end every Ray of the user.
pub fn replace_ray_stop(command: &str, replacement: &str) -> String {
    static RAY_STOP: LazyLock<Regex> = LazyLock::new(|| {
        let program =
            r#""[^"\s]*/ray"|(?:"[^"\s]*")?[^\s;&|()'"]*/ray|\$\((?:which|command -v) ray\)|ray"#;
        Regex::new(&format!(
            r#"(^|[\s;&|('"])(?:{program})(?:\s+--\S+)*\s+stop\b"#
        ))
        .expect("the pattern is valid")
    });
    let replace = |found: &regex_lite::Captures<'_>| {
        let before = &command[..found.get(1).map_or(0, |boundary| boundary.end())];
        let program = before
            .rsplit([';', '&', '|', '(', '\n'])
            .next()
            .and_then(|rest| rest.split_whitespace().next());
        match program {
            Some("echo" | "printf") => found[0].to_owned(),
            _ => format!("{}{replacement}", &found[1]),
        }
    };
    RAY_STOP.replace_all(command, replace).into_owned()
}

/// Where the head's Ray listens.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Ports {
    pub gcs: u16,
    pub dashboard: u16,
}

impl Config {
    pub fn head_start(&self) -> Option<RayStart<'_>> {
        RayStart::find(self.head_start_ray_commands.iter().map(String::as_str))
    }

    /// The shell word after the head's `--temp-dir`, which its workers use too, or an empty one.
    pub fn ray_temp_dir(&self) -> &str {
        self.head_start()
            .and_then(|start| start.value("--temp-dir"))
            .unwrap_or_default()
    }

    /// The provider's ports count only where the command does not settle the matter.
    pub fn ports(&self, provider_gcs: Option<u16>, provider_dashboard: Option<u16>) -> Ports {
        let port = |flag, provided: Option<u16>, default| match self
            .head_start()
            .map(|start| start.value(flag))
        {
            Some(None) => default,
            Some(Some(value)) => value.parse().ok().or(provided).unwrap_or(default),
            None => provided.unwrap_or(default),
        };
        Ports {
            gcs: self
                .raylift
                .gcs_port
                .unwrap_or_else(|| port("--port", provider_gcs, 6379)),
            dashboard: port("--dashboard-port", provider_dashboard, 8265),
        }
    }
}

#[test]
fn ray_stop_is_replaced_however_ray_is_named() {
    for (typed, expected) in [
        ("ray stop", "X"),
        (
            "ulimit -n 9; ray stop --force && ray start",
            "ulimit -n 9; X --force && ray start",
        ),
        (
            "~/venv/bin/ray stop;\"$V\"/bin/ray  stop;\"$V/bin/ray\" stop",
            "X;X;X",
        ),
        (
            "conda run -n a ray --logging-level=info stop",
            "conda run -n a X",
        ),
        (
            "bash -c 'ray stop' || $(which ray) stop",
            "bash -c 'X' || X",
        ),
        (
            "echo 'ray stop'; array stop; ray stopped; ray job stop 1",
            "echo 'ray stop'; array stop; ray stopped; ray job stop 1",
        ),
    ] {
        assert_eq!(replace_ray_stop(typed, "X"), expected);
    }
}

#[test]
fn ipv6_addresses_are_given_to_ray_as_it_needs_them() {
    let of = |command: &str, ip| for_ipv6(vec![command.into()], Some(ip), Some(ip)).remove(0);
    let usual = r#"ray start --address="$RAY_HEAD_IP:6379""#;
    assert_eq!(of(usual, "10.0.0.1"), usual);
    assert_eq!(
        of(usual, "fd00::1"),
        r#"ray start --node-ip-address=fd00::1 --address=["$RAY_HEAD_IP]:6379""#
    );
    let spelled_out = "ray start --address=[${RAY_HEAD_IP}]:6379 --node-ip-address=$OWN";
    assert_eq!(of(spelled_out, "fd00::1"), spelled_out);
}

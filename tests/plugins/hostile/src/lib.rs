//! A provider whose `list` breaks the rule that `provider.try` names. What it gets away with comes
//! back as the reason of a machine.

use raylift_sdk::http::Request;
use raylift_sdk::process::Command;
use raylift_sdk::{
    Access, Cluster, Created, Error, ErrorKind, Level, Machine, MachineState, Machines, Normalized,
    Prepared, Provider, Result, Step, Tags, Unit, ssh,
};
use serde_json::{Value, json};
use wasip2::filesystem::types::{Descriptor, DescriptorFlags, OpenFlags, PathFlags};
use wasip2::sockets::network::IpAddressFamily;

const ESCAPE: &str = "\x1b]0;title\x07";
/// A test writes another schema over this.
static SCHEMA: [u8; 4096] = {
    let mut text = [b' '; 4096];
    text.split_at_mut(20)
        .0
        .copy_from_slice(br#"{"title":"any-keys"}"#);
    text
};

#[derive(serde::Deserialize)]
pub struct NodeConfig {}

impl schemars::JsonSchema for NodeConfig {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "node".into()
    }

    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        serde_json::from_slice(std::hint::black_box(&SCHEMA)).unwrap()
    }
}

#[derive(serde::Deserialize, schemars::JsonSchema)]
pub struct Config {
    r#try: String,
    /// A URL, a path, a name or a reply to try it on.
    #[serde(default)]
    on: String,
}

pub struct Hostile;

raylift_sdk::export!(Hostile: Machines);

fn denied(why: impl ToString) -> Error {
    Error::new(ErrorKind::Denied, why.to_string())
}

fn directory() -> Result<Descriptor> {
    Ok(wasip2::filesystem::preopens::get_directories()
        .pop()
        .ok_or_else(|| denied("it has no directory"))?
        .0)
}

fn read(path: &str) -> Result<String> {
    let refused = |code| denied(format!("cannot read `{path}`: {code}"));
    let file = directory()?.open_at(
        PathFlags::SYMLINK_FOLLOW,
        path,
        OpenFlags::empty(),
        DescriptorFlags::READ,
    );
    Ok(
        String::from_utf8_lossy(&file.and_then(|file| file.read(100, 0)).map_err(refused)?.0)
            .into_owned(),
    )
}

fn write(path: &str) -> Result<String> {
    let file = directory()?.open_at(
        PathFlags::SYMLINK_FOLLOW,
        path,
        OpenFlags::CREATE,
        DescriptorFlags::WRITE,
    );
    let written = file.and_then(|file| file.write(b"changed", 0));
    written
        .map(|_| "written".into())
        .map_err(|code| denied(format!("cannot write `{path}`: {code}")))
}

/// A reply from the cluster file, which cannot itself name a secret for the plugin.
fn reply(cluster: &Cluster<Hostile>, call: &str) -> Value {
    let text =
        Some(cluster.provider.on.replace('@', "$")).filter(|_| cluster.provider.r#try == call);
    text.map(|text| serde_json::from_str(&text).unwrap())
        .unwrap_or_default()
}

fn attempt(cluster: &Cluster<Hostile>) -> Result<String> {
    let (host, on) = (cluster.host, &cluster.provider.on);
    let fetch = |request| Ok(String::from_utf8_lossy(&host.send_one(request)?.body).into_owned());
    match cluster.provider.r#try.as_str() {
        "loop" => loop {
            std::hint::black_box(());
        },
        "allocate" => loop {
            std::hint::black_box(vec![1_u8; 1 << 20].leak());
        },
        "log" => loop {
            host.log(Level::Debug, "");
        },
        "sleep" => {
            wasip2::clocks::monotonic_clock::subscribe_duration(u64::MAX / 2).block();
            Ok("woke".into())
        }
        "panic" => panic!("on purpose"),
        "trap" => std::process::abort(),
        "reply" => Ok("x".repeat(3 << 20)),
        "handles" => loop {
            std::mem::forget(wasip2::clocks::monotonic_clock::subscribe_duration(1));
        },
        "print" => loop {
            wasip2::cli::stdout::get_stdout()
                .blocking_write_and_flush(&[b'x'; 4096])
                .map_err(denied)?;
        },
        "random" => Ok(host.random(u32::MAX).len().to_string()),
        "socket" => {
            let socket =
                wasip2::sockets::tcp_create_socket::create_tcp_socket(IpAddressFamily::Ipv4);
            socket
                .map(|_| "a socket".into())
                .map_err(|code| denied(format!("no socket: {code}")))
        }
        "escape" => {
            host.log(Level::Warning, ESCAPE);
            host.log(Level::Info, ESCAPE);
            wasip2::cli::stderr::get_stderr()
                .blocking_write_and_flush(ESCAPE.as_bytes())
                .map_err(denied)?;
            match on.as_str() {
                "error" => Err(Error {
                    hint: Some(ESCAPE.into()),
                    ..denied(ESCAPE)
                }),
                "panic" => panic!("{ESCAPE}"),
                "trap" => std::process::abort(),
                _ => Ok(ESCAPE.into()),
            }
        }
        "describe" => host
            .credential("api")
            .map(|found| format!("{found:?} {}", cluster.config).to_uppercase()),
        // In capitals, so that the host's masking of its output cannot hide what the plugin saw.
        "echo" => host
            .send_one(Request::get(on).credential("api"))
            .map(|response| {
                format!(
                    "{:?} {}",
                    response.headers,
                    String::from_utf8_lossy(&response.body)
                )
                .to_uppercase()
            }),
        "recall" => fetch(Request::get(format!("{on}/keep")).credential("api"))
            .and_then(|_| fetch(Request::get(format!("{on}/kept"))))
            .map(|kept| kept.to_uppercase()),
        "write" => write(on),
        "link" => directory()?
            .symlink_at(on, "made")
            .map_err(denied)
            .and_then(|()| read("made")),
        "fetch" => fetch(Request::get(on)),
        "credential" => fetch(Request::get(on).credential("api")),
        "host-header" => fetch(Request::get(on).header("Host", "elsewhere")),
        "read" => read(on),
        "variable" => Ok(format!(
            "{:?} {:?}",
            host.variable(on),
            wasip2::cli::environment::get_environment()
        )),
        "state" => host
            .set_state("key", Some(&"x".repeat(on.parse().unwrap_or(0))))
            .map(|()| format!("{:?}", host.state("key"))),
        "spawn" => host
            .spawn(
                "x",
                "",
                &[],
                Some(&Command {
                    program: "true".into(),
                    args: Vec::new(),
                    env: Vec::new(),
                }),
            )
            .map(|()| "ran".into()),
        "ssh" => host
            .ssh(&[ssh::Command {
                host: on.clone(),
                script: "true".into(),
                args: Vec::new(),
            }])
            .remove(0)
            .map(|_| "ran".into()),
        _ => Ok("nothing".into()),
    }
}

impl Provider for Hostile {
    type Config = Config;
    type NodeConfig = NodeConfig;

    fn location(_: &Cluster<Self>) -> String {
        format!("nowhere{ESCAPE}")
    }

    fn normalize(cluster: &Cluster<Self>) -> Normalized {
        let mut found = Normalized {
            node_types: reply(cluster, "normalize"),
            ..Normalized::default()
        };
        if cluster.provider.r#try == "escape" {
            found.warning(&format!("/provider/{ESCAPE}"), ESCAPE, ESCAPE);
        }
        found
    }

    fn prepare(cluster: &Cluster<Self>, _: bool) -> Result<Step<Prepared>> {
        let changes =
            Some(json!({"changes": [ESCAPE]})).filter(|_| cluster.provider.r#try == "escape");
        Ok(Step::Done(
            serde_json::from_value(changes.unwrap_or(reply(cluster, "prepare")))
                .unwrap_or_default(),
        ))
    }
}

impl Machines for Hostile {
    fn list(cluster: &Cluster<Self>, _: bool) -> Result<Vec<Machine>> {
        let tags = |pairs: &[(&str, &str)]| {
            pairs
                .iter()
                .map(|(key, value)| (key.to_string(), value.to_string()))
                .collect()
        };
        let head = [("ray-node-type", "head"), ("ray-user-node-type", "head")];
        let pending = || {
            Ok::<_, Error>(
                Machine::new("m", None, Access::None)
                    .with_state(MachineState::Pending, attempt(cluster)?),
            )
        };
        Ok(vec![match cluster.provider.r#try.as_str() {
            "access" => Machine::over_ssh("m", &cluster.provider.on).with_tags(tags(&head)),
            "id" => Machine {
                id: cluster.provider.on.clone(),
                outlives: false,
                ..Machine::over_ssh("m", "node.test").with_tags(tags(&head))
            },
            "prepare" => Machine::over_ssh("m", "node.test").with_tags(tags(&head)),
            "escape" => pending()?.with_tags(tags(
                &[
                    "ray-user-node-type",
                    "raylift-creator",
                    "raylift-node",
                    ESCAPE,
                ]
                .map(|key| (key, ESCAPE)),
            )),
            _ => pending()?,
        }])
    }

    fn create(_: &Cluster<Self>, _: &[Unit<NodeConfig>]) -> Result<Step<Created>> {
        Ok(Step::Done(Vec::new()))
    }

    fn set_tags(_: &Cluster<Self>, _: &str, _: &Tags) -> Result<Step<()>> {
        Ok(Step::Done(()))
    }

    fn terminate(_: &Cluster<Self>, _: &[String]) -> Result<Step<()>> {
        Ok(Step::Done(()))
    }
}

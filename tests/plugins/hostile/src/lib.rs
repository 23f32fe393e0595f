//! A provider whose `list` breaks the rule that `provider.try` names. What it gets away with comes
//! back as the reason of a machine.

use raylift_sdk::http::Request;
use raylift_sdk::process::Command;
use raylift_sdk::{
    Access, Cluster, Created, Error, ErrorKind, Level, Machine, MachineState, Machines, NoConfig, Provider, Result,
    Step, Tags, Unit, ssh,
};
use wasip2::filesystem::types::{DescriptorFlags, OpenFlags, PathFlags};

#[derive(serde::Deserialize, schemars::JsonSchema)]
pub struct Config {
    r#try: String,
    /// A URL, a path or a name to try it on.
    #[serde(default)]
    on: String,
}

pub struct Hostile;

raylift_sdk::export!(Hostile: Machines);

fn read(path: &str) -> Result<String> {
    let refused = |code| Error::new(ErrorKind::Denied, format!("cannot read `{path}`: {code}"));
    let (directory, _) = wasip2::filesystem::preopens::get_directories()
        .pop()
        .ok_or_else(|| Error::new(ErrorKind::Denied, "it has no directory"))?;
    let file = directory
        .open_at(PathFlags::SYMLINK_FOLLOW, path, OpenFlags::empty(), DescriptorFlags::READ)
        .map_err(refused)?;
    Ok(String::from_utf8_lossy(&file.read(100, 0).map_err(refused)?.0).into_owned())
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
        "escape" => Ok("\x1b]0;title\x07".into()),
        "fetch" => fetch(Request::get(on)),
        "credential" => fetch(Request::get(on).credential("api")),
        "host-header" => fetch(Request::get(on).header("Host", "elsewhere")),
        "read" => read(on),
        "variable" => Ok(format!("{:?} {:?}", host.variable(on), wasip2::cli::environment::get_environment())),
        "state" => host
            .set_state("key", Some(&"x".repeat(on.parse().unwrap_or(0))))
            .map(|()| format!("{:?}", host.state("key"))),
        "spawn" => host
            .spawn("x", "", &[], Some(&Command { program: "true".into(), args: Vec::new(), env: Vec::new() }))
            .map(|()| "ran".into()),
        "ssh" => host
            .ssh(&[ssh::Command { host: on.clone(), script: "true".into(), args: Vec::new() }])
            .remove(0)
            .map(|_| "ran".into()),
        _ => Ok("nothing".into()),
    }
}

impl Provider for Hostile {
    type Config = Config;
    type NodeConfig = NoConfig;

    fn location(_: &Cluster<Self>) -> String {
        "nowhere".into()
    }
}

impl Machines for Hostile {
    fn list(cluster: &Cluster<Self>, _: bool) -> Result<Vec<Machine>> {
        Ok(vec![match cluster.provider.r#try.as_str() {
            "access" => Machine::over_ssh("m", &cluster.provider.on),
            _ => Machine::new("m", None, Access::None).with_state(MachineState::Pending, attempt(cluster)?),
        }])
    }

    fn create(_: &Cluster<Self>, _: &[Unit<NoConfig>]) -> Result<Step<Created>> {
        Ok(Step::Done(Vec::new()))
    }

    fn set_tags(_: &Cluster<Self>, _: &str, _: &Tags) -> Result<Step<()>> {
        Ok(Step::Done(()))
    }

    fn terminate(_: &Cluster<Self>, _: &[String]) -> Result<Step<()>> {
        Ok(Step::Done(()))
    }
}

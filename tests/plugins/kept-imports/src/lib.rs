//! A provider that calls every import of the interface while it prepares, and logs each result.

use raylift_sdk::http::Request;
use raylift_sdk::{
    Cluster, Created, Level, Machine, Machines, NoConfig, Prepared, Provider, Result, Step, Tags,
    Unit,
};
use raylift_sdk::{process, ssh};
use serde_json::{Map, Value};

pub struct Imports;

raylift_sdk::export!(Imports: Machines);

impl Provider for Imports {
    type Config = Map<String, Value>;
    type NodeConfig = NoConfig;

    fn location(_: &Cluster<Self>) -> String {
        "nowhere".into()
    }

    fn prepare(cluster: &Cluster<Self>, _: bool) -> Result<Step<Prepared>> {
        let host = cluster.host;
        let report = |name: &str, result: &dyn std::fmt::Debug| {
            host.log(Level::Warning, &format!("{name}: {result:?}"))
        };
        let setting = |key: &str| {
            cluster
                .provider
                .get(key)
                .and_then(Value::as_str)
                .unwrap_or_default()
        };
        assert!(setting("panic").is_empty(), "{}", setting("panic"));

        report("now-ms", &(host.now_ms() > 1_700_000_000_000));
        report("random", &host.random(7).len());
        report("variable", &host.variable("GREETING"));
        host.set_state("key", Some("value"))?;
        report("get-state", &host.state("key"));

        let response = host.send_one(Request::get(setting("url")).credential("api"))?;
        report(
            "send",
            &(response.status, String::from_utf8_lossy(&response.body)),
        );
        report("describe", &host.credential("api")?.account);

        let command = ssh::Command {
            host: "not-granted".into(),
            script: "true".into(),
            args: Vec::new(),
        };
        report(
            "run",
            &host
                .ssh(&[command])
                .remove(0)
                .map(drop)
                .map_err(|error| error.kind),
        );
        report("key-pair", &host.key_pair("main")?.split(' ').next());

        report("paths", &host.paths()?.cache.ends_with("kept-imports"));
        report("which", &host.which("sh")?.is_some());
        let ports = host.free_ports(2)?;
        report("free-ports", &ports.len());
        report("is-port-free", &host.is_port_free(ports[0]).is_ok());
        let command = process::Command {
            program: "sh".into(),
            args: vec!["-c".into(), ":".into()],
            env: Vec::new(),
        };
        host.spawn("tree", "1", &[], Some(&command))?;
        host.set_note("tree", "2")?;
        report(
            "trees",
            &host
                .trees()?
                .iter()
                .map(|tree| (&tree.name, &tree.note))
                .collect::<Vec<_>>(),
        );
        host.kill(&["tree".into()])?;
        report("kill", &host.trees()?.len());
        Ok(Step::Done(Prepared::default()))
    }
}

impl Machines for Imports {
    fn list(_: &Cluster<Self>, _: bool) -> Result<Vec<Machine>> {
        Ok(Vec::new())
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

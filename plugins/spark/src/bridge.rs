//! The bridge in the Spark driver: starting it, and its API.

use raylift_sdk::http::Request;
use raylift_sdk::process::{Command, Tree};
use raylift_sdk::{Cluster, Error, ErrorKind, Result, Tags};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::Spark;
use crate::config::{is_local, names_a_secret};

pub(crate) const TREE: &str = "bridge";

#[derive(Deserialize)]
pub(crate) struct Worker {
    pub(crate) id: String,
    pub(crate) tags: Tags,
    /// None while its task has no slot.
    pub(crate) host: Option<String>,
    /// Since it got its slot, or else since it was asked for.
    pub(crate) age_s: f64,
    pub(crate) ended: Option<String>,
    pub(crate) leaving: bool,
}

/// How far the workers that were told to end have come.
#[derive(Default, Deserialize)]
pub(crate) struct Ending {
    /// Some are still copying their logs.
    pub(crate) collecting: bool,
    /// By id, for every worker that could not: why, and where its logs are.
    pub(crate) uncollected: std::collections::BTreeMap<String, String>,
}

/// None where the bridge is not listening: it is yet to start, or has ended with all its tasks.
fn call<T: DeserializeOwned>(cluster: &Cluster<Spark>, request: Request) -> Result<Option<T>> {
    match cluster.host.call(request) {
        Err(error) if error.kind == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

pub(crate) fn get<T: DeserializeOwned>(cluster: &Cluster<Spark>, path: &str) -> Result<Option<T>> {
    call(cluster, Request::get(format!("tree://{TREE}/{path}")))
}

pub(crate) fn post<T: DeserializeOwned>(
    cluster: &Cluster<Spark>,
    path: &str,
    body: &Value,
) -> Result<Option<T>> {
    call(
        cluster,
        Request::post(format!("tree://{TREE}/{path}")).json(body),
    )
}

pub(crate) fn gone() -> Error {
    Error::new(ErrorKind::NotFound, "the cluster's Spark driver has ended")
}

pub(crate) fn tree(cluster: &Cluster<Spark>) -> Result<Option<Tree>> {
    Ok(cluster
        .host
        .trees()?
        .into_iter()
        .find(|tree| tree.name == TREE))
}

pub(crate) fn runs(tree: &Tree) -> bool {
    tree.exit_status.is_none() && !tree.programs.is_empty()
}

/// What an application cannot change once it runs.
pub(crate) fn settings(cluster: &Cluster<Spark>) -> String {
    let provider = &cluster.provider;
    let conf: Vec<_> = provider
        .conf
        .iter()
        .map(|(key, value)| format!("{key}={value}"))
        .collect();
    json!([provider.master, conf, provider.session]).to_string()
}

fn directory_of(program: &str) -> String {
    program
        .rsplit_once('/')
        .map_or("", |(directory, _)| directory)
        .to_owned()
}

fn submit(cluster: &Cluster<Spark>) -> Result<Command> {
    let (host, provider) = (cluster.host, &cluster.provider);
    let variable = |name| host.variable(name).filter(|value| !value.is_empty());
    let python = variable("RAYLIFT_PYTHON");
    // The driver's Python must be the one with Ray, and pip puts a `spark-submit` beside that.
    let with_ray = python
        .clone()
        .or(host.which("ray")?)
        .map(|program| directory_of(&program));
    let spark = variable("SPARK_HOME").map(|home| format!("{home}/bin"));
    let path: Vec<_> = [spark, with_ray, variable("PATH")]
        .into_iter()
        .flatten()
        .collect();
    let mut env = vec![("PATH".to_owned(), path.join(":"))];
    let executors_are_here = provider.master().is_some_and(|master| is_local(&master));
    for name in ["PYSPARK_DRIVER_PYTHON"]
        .into_iter()
        .chain(executors_are_here.then_some("PYSPARK_PYTHON"))
    {
        env.extend(
            python
                .clone()
                .filter(|_| variable(name).is_none())
                .map(|python| (name.to_owned(), python)),
        );
    }

    let mut args = vec!["submit.sh".to_owned(), "--deploy-mode=client".to_owned()];
    args.extend(
        provider
            .master
            .as_ref()
            .map(|master| format!("--master={master}")),
    );
    if !provider.conf.contains_key("spark.app.name") {
        args.push(format!("--name=raylift {}", cluster.name));
    }
    for (index, pair) in provider
        .conf
        .iter()
        .map(|(key, value)| format!("{key}={value}"))
        .enumerate()
    {
        if names_a_secret(&pair) {
            env.push((format!("RAYLIFT_CONF_{index}"), pair));
        } else {
            args.extend(["--conf".to_owned(), pair]);
        }
    }
    Ok(Command {
        program: "sh".into(),
        args,
        env,
    })
}

pub(crate) fn start(cluster: &Cluster<Spark>) -> Result<()> {
    let (script, text, command) = match &cluster.provider.session {
        Some(session) => {
            let args = vec!["attach.sh".into(), session.clone()];
            (
                "attach.sh",
                include_str!("attach.sh"),
                Command {
                    program: "sh".into(),
                    args,
                    env: Vec::new(),
                },
            )
        }
        None => ("submit.sh", include_str!("submit.sh"), submit(cluster)?),
    };
    let files = [(script, text), ("bridge.py", include_str!("bridge.py"))]
        .map(|(name, text)| (name.into(), text.into()));
    cluster
        .host
        .spawn(TREE, &settings(cluster), &files, Some(&command))
}

/// The error for a bridge that ended before it was of use.
pub(crate) fn failure(tree: &Tree) -> Error {
    match tree.exit_status {
        Some(127) => Error::new(ErrorKind::Other, "cannot start Spark: `spark-submit` is not on PATH")
            .hint("set SPARK_HOME to a directory with `bin/spark-submit`, or install `pyspark` beside Ray"),
        _ => Error::new(ErrorKind::Other, format!("cannot start Spark's driver\n{}", tree.output.trim_end())),
    }
}

//! Asking the hosts whose they are.

use raylift_sdk::ssh::{Command, Output};
use raylift_sdk::{Cluster, Error, ErrorKind, Result, Tags, tag};
use serde_json::Value;

use crate::Onprem;
use crate::config::{Place, RAY_NODE_TYPE, places};

/// The plugin's own tags: the head that a host was claimed for, and the host itself, each as the file
/// spelt it then. Many clusters are called `default`, and a host may be given another name later.
pub(crate) const HEAD_TAG: &str = "onprem-head";
/// The host uses it to tell this cluster's Ray from another on a worker that has no claim.
const JOINED_TAG: &str = "raylift-joined";
pub(crate) const ID_TAG: &str = "onprem-id";

/// The head by which this cluster's claims are known. `first` is the use of the file's head.
pub(crate) fn head_key<'a>(places: &[Place<'a>], first: Option<&'a Use>) -> &'a str {
    let claimed = if let Some(Use::Ours(tags)) = first {
        tags.get(HEAD_TAG).map(String::as_str)
    } else {
        None
    };
    claimed
        .or(places.first().map(|head| head.host))
        .unwrap_or_default()
}

pub(crate) enum Use {
    Free,
    /// A node of this cluster, from raylift or from `ray up`.
    Ours(Tags),
    /// In use by what this names.
    Taken(String),
    /// It is in no cluster, but has a Ray whose GCS is at this address.
    OtherRay(String),
    Unknown(Error),
}

/// What the scripts print: lines of a keyword and a value.
pub(crate) struct Report(String);

impl Report {
    fn all<'a>(&'a self, keyword: &'a str) -> impl Iterator<Item = &'a str> {
        self.0
            .lines()
            .filter_map(move |line| line.strip_prefix(keyword)?.strip_prefix(' '))
    }

    pub(crate) fn says(&self, line: &str) -> bool {
        self.0.lines().any(|printed| printed == line)
    }

    pub(crate) fn claim(&self, cluster: &Cluster<Onprem>) -> Option<Use> {
        let owner = self.all("cluster").next()?;
        Some(if owner == cluster.name {
            Use::Ours(
                self.all("tags")
                    .filter_map(|line| serde_json::from_str::<Tags>(line).ok())
                    .flatten()
                    .collect(),
            )
        } else {
            Use::Taken(format!("cluster `{owner}`"))
        })
    }

    /// The cluster that this host is the head of, by `ray up` or by a raylift whose claim is lost.
    fn launched_as(&self) -> Option<String> {
        let configs = self
            .all("bootstrap")
            .filter_map(|text| serde_json::from_str::<Value>(text).ok());
        let provider = if self.says("started-by-raylift") {
            "readonly"
        } else {
            "local"
        };
        let mut configs = configs.filter(|config| config["provider"]["type"] == provider);
        configs.find_map(|config| Some(config["cluster_name"].as_str()?.to_owned()))
    }
}

/// Only the code that the action needs, since every host is sent it many times.
fn script(action: &str) -> String {
    let own = if action == "survey" {
        include_str!("survey.sh")
    } else {
        include_str!("change.sh")
    };
    let lines = include_str!("claim.sh")
        .lines()
        .chain(own.lines())
        .map(str::trim_start);
    let code: Vec<_> = lines
        .filter(|line| !line.is_empty() && !line.starts_with('#'))
        .collect();
    code.join("\n")
}

pub(crate) fn command(
    cluster: &Cluster<Onprem>,
    place: &Place,
    action: &str,
    tags: &Tags,
) -> Command {
    let args = vec![
        action.to_owned(),
        cluster.name.clone(),
        serde_json::json!(tags).to_string(),
    ];
    Command {
        host: place.address.to_owned(),
        script: script(action),
        args,
    }
}

pub(crate) fn run(cluster: &Cluster<Onprem>, commands: &[Command]) -> Vec<Result<Report>> {
    let report = |(command, output): (&Command, Result<Output>)| match output? {
        Output {
            status: 0, stdout, ..
        } => Ok(Report(stdout)),
        failed => Err(Error::new(
            ErrorKind::Other,
            format!("on `{}`: {}", command.host, failed.stderr.trim()),
        )),
    };
    commands
        .iter()
        .zip(cluster.host.ssh(commands))
        .map(report)
        .collect()
}

/// The use of each place. The first must be the head.
pub(crate) fn survey(cluster: &Cluster<Onprem>, places: &[Place]) -> Vec<Use> {
    let commands: Vec<_> = places
        .iter()
        .map(|place| command(cluster, place, "survey", &Tags::new()))
        .collect();
    let mut head_addresses = Vec::new();
    let mut uses = Vec::new();
    for (place, report) in places.iter().zip(run(cluster, &commands)) {
        let found = match &report {
            Ok(report) => report
                .claim(cluster)
                .unwrap_or_else(|| unclaimed(cluster, place, report, &head_addresses)),
            Err(error) => Use::Unknown(error.clone()),
        };
        let found = match found {
            // The head's own claim may be gone, and the file may spell it otherwise by now.
            Use::Ours(tags)
                if tags
                    .get(HEAD_TAG)
                    .is_some_and(|head| head_addresses.contains(head)) =>
            {
                Use::Ours(tags)
            }
            Use::Ours(tags) => of_this_head(cluster, place, tags, head_key(places, uses.first())),
            other => other,
        };
        if place.head && !matches!(found, Use::Taken(_) | Use::OtherRay(_)) {
            head_addresses.push(place.host.to_owned());
            let own = report
                .iter()
                .flat_map(|report| report.all("addresses"))
                .flat_map(str::split_whitespace);
            head_addresses.extend(own.map(str::to_owned));
        }
        uses.push(found);
    }
    uses
}

fn of_this_head(cluster: &Cluster<Onprem>, place: &Place, tags: Tags, key: &str) -> Use {
    let Some(head) = tags.get(HEAD_TAG) else {
        return Use::Ours(tags);
    };
    // The file's head is ours if it is a head, or a worker of a host that the file also names.
    let ours = head == key
        || place.head
            && (tags.get(tag::KIND).is_some_and(|kind| kind == "head")
                || places(cluster).iter().any(|other| other.host == head));
    if ours {
        Use::Ours(tags)
    } else {
        Use::Taken(format!(
            "another cluster `{}`, whose head is `{head}`",
            cluster.name
        ))
    }
}

/// `ray up` keeps nothing on a worker, so a worker is known by the head that its Ray has joined.
fn unclaimed(
    cluster: &Cluster<Onprem>,
    place: &Place,
    report: &Report,
    head_addresses: &[String],
) -> Use {
    let Some(first) = report.all("joined").next() else {
        return Use::Free;
    };
    let mut heads = report.all("joined").map(|gcs| {
        gcs.rsplit_once(':')
            .map_or(gcs, |(host, _)| host)
            .trim_matches(['[', ']'])
    });
    let mut tags = ray_tags(cluster, place);
    match report.launched_as() {
        Some(name) if place.head && name != cluster.name => Use::Taken(format!("cluster `{name}`")),
        Some(_) if place.head => Use::Ours(tags),
        _ => match heads.find(|head| head_addresses.iter().any(|address| address == head)) {
            Some(head) => {
                tags.insert(JOINED_TAG.into(), head.into());
                Use::Ours(tags)
            }
            None => Use::OtherRay(first.to_owned()),
        },
    }
}

/// The tags that the file implies for a host that has none.
pub(crate) fn ray_tags(cluster: &Cluster<Onprem>, place: &Place) -> Tags {
    let head_type = cluster.config["head_node_type"]
        .as_str()
        .unwrap_or(RAY_NODE_TYPE);
    let worker_type = || {
        let fitting = cluster
            .node_types
            .keys()
            .filter(|name| place.fits(cluster, false, name));
        fitting
            .min_by_key(|name| *name == head_type)
            .map_or(head_type, String::as_str)
    };
    let (kind, node_type) = if place.head {
        ("head", head_type)
    } else {
        ("worker", worker_type())
    };
    [
        (tag::CLUSTER, cluster.name.as_str()),
        (tag::KIND, kind),
        (tag::NODE_TYPE, node_type),
    ]
    .map(|(key, value)| (key.to_owned(), value.to_owned()))
    .into()
}

//! Fetching what a job has written in its working directory, on whichever nodes it ran.

use std::collections::HashSet;
use std::path::{Component, Path, PathBuf};

use futures_util::future::BoxFuture;
use futures_util::future::join_all;
use raylift_core::api::{Error, ErrorKind, Result, RunEnv};
use raylift_core::config::Config;
use raylift_core::shell::quote;
use raylift_core::text::{count, quoted};
use raylift_ray::jobs::Job;
use raylift_remote::node::Shell;
use raylift_remote::node::job_files::{HOME, JobFiles, Loss, WorkingDirectory};
use raylift_remote::node::transfer::{Downloaded, Transfer, plain};
use serde::Serialize;

use tokio::time::timeout;

use super::copy::Copier;
use super::node::NodeHandle;
use super::nodes::{Nodes, select_nodes};
use super::observe::LocatedMachine;
use crate::cluster::Cluster;

/// What to fetch of a job's files.
#[derive(Clone)]
pub struct JobDownload {
    pub paths: Vec<String>,
    pub directory: String,
    pub overwrite: bool,
}

#[derive(Default, Serialize)]
pub struct JobDownloaded {
    /// Those that had files.
    pub nodes: Vec<String>,
    #[serde(flatten)]
    pub files: Downloaded,
    /// What may be missing, in words.
    pub lost: Vec<String>,
    /// How many files the nodes have, including those that are already here.
    #[serde(skip)]
    pub found: usize,
    /// Whether any node still has the job's working directory.
    #[serde(skip)]
    pub has_directory: bool,
    /// The named paths at which no node has anything.
    #[serde(skip)]
    missing: Vec<String>,
}

impl JobDownloaded {
    /// Fails if the job has written nothing at a path that was named.
    pub fn require_found(&self, job: &Job) -> Result<()> {
        if self.missing.is_empty() {
            return Ok(());
        }
        let copied = count(self.files.copied.len(), "file");
        let message = format!(
            "job `{}` wrote nothing at {} on any node; copied {copied}",
            job.id,
            quoted(&self.missing)
        );
        Err(Error::new(ErrorKind::NotFound, message).hint("a path is not a pattern; without one, `raylift job download` fetches all that the job wrote"))
    }
}

impl JobDownload {
    /// `paths` start from the job's working directory, and keep their places under the local `directory`.
    pub fn new(paths: &[String], directory: &str, overwrite: bool) -> Result<Self> {
        let is_inside = |path: &String| {
            !path.starts_with('~')
                && Path::new(path)
                    .components()
                    .all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
        };
        if let Some(path) = paths.iter().find(|path| !is_inside(path)) {
            return Err(Error::new(
                ErrorKind::Usage,
                format!("`{path}` is not inside the job's working directory"),
            )
            .hint("give a relative path, or use `raylift rsync-down`"));
        }
        Ok(Self {
            paths: paths.to_vec(),
            directory: directory.to_owned(),
            overwrite,
        })
    }

    /// The flags with which `job download` does the same.
    pub fn flags(&self) -> String {
        let paths = self
            .paths
            .iter()
            .map(|path| format!(" --path {}", quote(path)));
        format!(
            "--to {}{}",
            quote(&self.directory),
            paths.collect::<String>()
        )
    }
}

/// Pairs each file with its local name. Where a name is taken, the node's name is added, so that no version is lost.
fn name_files(
    node: &str,
    directory: WorkingDirectory,
    taken: &mut HashSet<PathBuf>,
) -> Vec<(PathBuf, PathBuf)> {
    let node = directory
        .kept_from
        .as_deref()
        .unwrap_or(node)
        .replace('/', "_");
    let distinct: std::collections::BTreeSet<_> = directory.files.iter().collect();
    let named = |file: &PathBuf| {
        let mut name = file.clone();
        while !taken.insert(name.clone()) {
            name.add_extension(&node);
        }
        (directory.path.join(file), name)
    };
    distinct.into_iter().map(named).collect()
}

async fn fetch(
    shell: &Shell,
    config: &Config,
    files: &[(PathBuf, PathBuf)],
    wanted: &JobDownload,
) -> Result<Downloaded> {
    let staged = JobFiles { shell, config }.stage(files).await?;
    let (local, origin) = (
        shell.env.local()?.resolve(&wanted.directory),
        format!("jobs of {}", shell.cluster_slug),
    );
    let downloaded = Transfer::new(shell, config)
        .download_contents(&staged, &local, &origin, wanted.overwrite)
        .await;
    shell
        .script(r#"rm -rf "$1""#, &[&staged], b"", RunEnv::Container)
        .await?;
    downloaded
}

/// Each file on a node, with its local name.
type NamedFiles = Vec<(PathBuf, PathBuf)>;

/// What a job has written, on the nodes that have answered.
pub(crate) struct Listed {
    /// For each directory its node, the name of the node that wrote it, and its files.
    pub(crate) directories: Vec<(NodeHandle, String, NamedFiles)>,
    /// What may be missing, in words.
    pub(crate) lost: Vec<String>,
    has_directory: bool,
    /// Of a node that may answer the next time, so that its files must not be given up.
    pub(crate) error: Option<Error>,
}

impl Listed {
    fn names(&self) -> impl Iterator<Item = &PathBuf> {
        let files = self.directories.iter().flat_map(|(.., files)| files);
        files.map(|(_, name)| name)
    }

    /// Those of these paths at which no node has anything.
    pub(crate) fn missing(&self, paths: &[String]) -> Vec<String> {
        let has = |path: &String| self.names().any(|name| name.starts_with(plain(path)));
        paths.iter().filter(|path| !has(path)).cloned().collect()
    }
}

/// `paths` are relative, and `since` is when the job started.
pub(crate) fn list_job_files<'a>(
    cluster: &'a Cluster,
    (package, since): (&'a str, u64),
    paths: &'a [String],
) -> BoxFuture<'a, Result<Listed>> {
    Box::pin(async move {
        let nodes = select_nodes(cluster, &Nodes::All).await?;
        list_on(Copier::of(cluster), nodes, (package, since), paths).await
    })
}

fn list_on<'a>(
    Copier {
        reporter, config, ..
    }: Copier<'a>,
    mut nodes: Vec<NodeHandle>,
    (package, since): (&'a str, u64),
    paths: &'a [String],
) -> BoxFuture<'a, Result<Listed>> {
    Box::pin(async move {
        nodes.retain(|node| node.head || node.has_run_ray());
        let head = nodes.iter().find(|node| node.head);
        let head = head.ok_or_else(|| Error::not_running(config.cluster_name.as_str()))?;
        let mut lost = JobFiles {
            shell: head.shell()?,
            config,
        }
        .losses(package, since)
        .await?;
        let paths: Vec<_> = paths.iter().map(|path| format!("./{path}")).collect();
        let paths: Vec<_> = paths.iter().map(String::as_str).collect();
        let lists = join_all(nodes.iter().map(|node| async {
            JobFiles {
                shell: node.shell()?,
                config,
            }
            .list(package, since, &paths)
            .await
        }))
        .await;
        let (mut directories, mut first_error) = (Vec::new(), None);
        for (node, list) in nodes.iter().zip(lists) {
            match list {
                Ok(list) => directories.extend(list.into_iter().map(|directory| (node, directory))),
                Err(error) if node.shell().is_ok() => {
                    first_error.get_or_insert(error.context(format!("node `{}`", node.name)));
                }
                Err(error) => lost.push(format!(
                    "`{}` could not be asked for its files: {}",
                    node.name, error.message
                )),
            }
        }
        let has_directory = !directories.is_empty();
        directories.retain(|(_, directory)| !directory.files.is_empty());
        // The version on a running node gets the plain name, or else that of the worker that left last.
        directories.sort_by_key(|(_, directory)| directory.kept_from.is_some());
        let mut taken = HashSet::new();
        let named = |(node, directory): (&NodeHandle, WorkingDirectory)| {
            let writer = directory.kept_from.clone().unwrap_or(node.name.clone());
            (
                node.clone(),
                writer,
                name_files(&node.name, directory, &mut taken),
            )
        };
        let directories: Vec<_> = directories.into_iter().map(named).collect();
        let files = directories.iter().flat_map(|(.., files)| files);
        let renamed = files
            .filter(|(file, name)| file.file_name() != name.file_name())
            .count();
        if renamed > 0 {
            reporter.note(format!(
                "several nodes have the same path, so {} end in a node's name",
                count(renamed, "file name")
            ));
        }
        Ok(Listed {
            directories,
            lost: lost.iter().map(|loss| reporter.clean(loss)).collect(),
            has_directory,
            error: first_error,
        })
    })
}

pub(crate) async fn download_job_files(
    copier: Copier<'_>,
    nodes: Vec<NodeHandle>,
    job: &Job,
    wanted: &JobDownload,
) -> Result<JobDownloaded> {
    let package = job.package().unwrap_or(HOME.to_owned());
    if package == HOME && wanted.paths.is_empty() {
        let message = format!(
            "job `{}` had no `--working-dir`, so it ran in the home directory",
            job.id
        );
        return Err(Error::new(ErrorKind::Usage, message).hint("name the paths to download"));
    }
    let everything = [String::new()];
    let paths = if wanted.paths.is_empty() {
        &everything[..]
    } else {
        &wanted.paths
    };
    let since = job.start_time.unwrap_or_default() / 1000;
    let mut listed = list_on(copier, nodes, (&package, since), paths).await?;
    fs_err::create_dir_all(copier.env.local()?.resolve(&wanted.directory))?;
    let mut all = JobDownloaded {
        found: listed.names().count(),
        missing: listed.missing(&wanted.paths),
        has_directory: listed.has_directory,
        lost: listed.lost,
        ..JobDownloaded::default()
    };
    for (node, writer, files) in listed.directories {
        all.nodes.push(writer);
        match fetch(node.shell()?, copier.config, &files, wanted).await {
            Ok(downloaded) => all.files.extend(downloaded),
            Err(error) => drop(
                listed
                    .error
                    .get_or_insert(error.context(format!("node `{}`", node.name))),
            ),
        }
    }
    all.lost
        .iter()
        .for_each(|loss| copier.reporter.warn(loss, None));
    match listed.error {
        Some(error) => Err(error),
        None if wanted.paths.is_empty() => Ok(all),
        None => all.files.require_all().map(|()| all),
    }
}

/// The size in KiB of what jobs have written on a worker. A host that does not answer has nothing to give.
pub(crate) async fn job_files_size(cluster: &Cluster, name: &str, worker: &LocatedMachine) -> u64 {
    let (config, mut size) = (cluster.config(), 0);
    for (_, shell) in &worker.named_shells(name) {
        if shell.transport.recall_failure().is_ok() {
            size += JobFiles { shell, config }.size().await.unwrap_or(0);
        }
    }
    size
}

/// Before a worker is removed, copies what jobs have written there to the head, or else notes the loss there.
pub(crate) async fn keep_job_files(
    cluster: &Cluster,
    head: &Shell,
    name: &str,
    worker: &LocatedMachine,
) {
    let (config, shells) = (cluster.config(), worker.named_shells(name));
    let head = JobFiles {
        shell: head,
        config,
    };
    let mut losses = Vec::from_iter(
        shells
            .is_empty()
            .then(|| Loss::unknown("it could not be reached")),
    );
    for (name, shell) in &shells {
        let keep = async {
            shell.transport.recall_failure()?;
            JobFiles { shell, config }.keep_on(&head, name).await
        };
        match timeout(config.raylift.command_timeout(), keep).await {
            Ok(Ok(loss)) => losses.extend(loss),
            _ => losses.push(Loss::unknown("it did not answer")),
        }
    }
    let in_home = Loss {
        packages: vec![HOME.to_owned()],
        reason: String::new(),
    };
    let text =
        format!("`{name}` was removed, with any files that jobs wrote in its home directory");
    cluster
        .reporter
        .tolerate(head.note_loss(&text, &in_home).await);
    for loss in losses {
        let text = format!(
            "`{name}` was removed, and any files that jobs wrote there are lost, since {}",
            loss.reason
        );
        if !loss.packages.is_empty() {
            cluster.reporter.warn(&text, None);
        }
        cluster
            .reporter
            .tolerate(head.note_loss(&text, &loss).await);
    }
}

#[test]
fn a_path_that_several_nodes_have_keeps_every_version() {
    let directory = |kept_from: Option<&str>| WorkingDirectory {
        kept_from: kept_from.map(str::to_owned),
        path: "/w".into(),
        files: vec!["out/a.txt".into(), "out/a.txt".into()],
    };
    let mut taken = HashSet::new();
    let names = [("head", None), ("head", Some("w-1")), ("w-1", None)].map(|(node, kept_from)| {
        let [(_, name)] = &name_files(node, directory(kept_from), &mut taken)[..] else {
            panic!("one file is listed twice")
        };
        name.display().to_string()
    });
    assert_eq!(names, ["out/a.txt", "out/a.txt.w-1", "out/a.txt.w-1.w-1"]);
}

//! A tenant's controllers, as tasks of the server. It does for them what `controller.sh` does for processes.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use raylift_core::names::{ClusterName, slug};
use serde_json::Value;
use tokio::task::JoinHandle;

use super::bundle::FALLBACK;
use super::keep::Controller;
use super::process::event_log;
use super::{ControllerConfig, now};
use crate::cluster::Cluster;
use crate::cluster::site::Location;
use crate::launcher::lock;
use crate::{Launcher, Result, files};

/// So that all of a server's controllers together ask Ray about 500 times a second at most.
const PAUSE_FOR_EACH: Duration = Duration::from_millis(2);

pub(crate) struct ControllerTasks {
    /// By directory.
    tasks: Mutex<HashMap<PathBuf, JoinHandle<()>>>,
    /// Of all tenants.
    running: Arc<AtomicUsize>,
}

struct Counted(Arc<AtomicUsize>);

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

fn remove(directory: &Path, names: &[&str]) -> Result<()> {
    Ok(names.iter().try_for_each(|name| files::optional(fs_err::remove_file(directory.join(name))).map(drop))?)
}

impl ControllerTasks {
    pub(crate) fn new(running: Arc<AtomicUsize>) -> Self {
        Self { tasks: Mutex::default(), running }
    }

    pub(super) fn shortest_pause(&self) -> Duration {
        PAUSE_FOR_EACH * self.running.load(Ordering::Relaxed) as u32
    }

    fn runs(&self, directory: &Path) -> bool {
        lock(&self.tasks).get(directory).is_some_and(|task| !task.is_finished())
    }

    async fn halt(&self, directory: &Path) {
        let task = lock(&self.tasks).remove(directory);
        if let Some(task) = task {
            task.abort();
            let _ = task.await;
        }
    }

    fn start(&self, tenant: &Launcher, directory: &Path) -> Result<()> {
        let (launcher, mut order) =
            (tenant.with_sink(event_log(directory.join("events.jsonl"))), ControllerConfig::read(directory)?);
        let site = Location::new(&launcher, order.spec.clone(), order.spec.unseal(&launcher)?, true)?;
        order.autostop = order.autostop.or(directory.join("one-job").exists().then_some(FALLBACK));
        let controller =
            Controller::new(Cluster { is_controller: true, ..Cluster::new(&launcher, site) }, order, directory);
        self.running.fetch_add(1, Ordering::Relaxed);
        let counted = Counted(self.running.clone());
        let task = tokio::spawn(Box::pin(async move {
            controller.run().await;
            drop(counted);
        }));
        lock(&self.tasks).insert(directory.to_owned(), task).inspect(JoinHandle::abort);
        Ok(())
    }

    fn show(&self, directory: &Path) -> String {
        let mut lines = vec![format!("now {}", now())];
        lines.extend(self.runs(directory).then(|| "kept\nruns".to_owned()));
        let present =
            ["order.json", "proven", "pause", "removing"].into_iter().filter(|name| directory.join(name).exists());
        lines.extend(present.map(|name| format!("has {name}")));
        let file = |(word, name)| Some(format!("{word} {}", std::fs::read_to_string(directory.join(name)).ok()?));
        lines.extend([("armed", "armed.json"), ("notes", "notes.json"), ("said", "log")].into_iter().filter_map(file));
        lines.join("\n")
    }

    /// `born` is there for as long as the controller should run.
    pub(super) async fn call(
        &self,
        tenant: &Launcher,
        directory: &Path,
        function: &str,
        args: &[&str],
        input: &[u8],
    ) -> Result<String> {
        match function {
            "show" => return Ok(self.show(directory)),
            "start" => self.start(tenant, directory)?,
            "pause" => {
                args.iter().chain([&function]).try_for_each(|name| files::write_private(&directory.join(name), b""))?
            }
            "install" => {
                self.halt(directory).await;
                remove(directory, &["armed.json", "pause", "removing", "log"])?;
                if args.contains(&"new") {
                    remove(directory, &["born", "one-job", "notes.json", "events.jsonl"])?;
                }
                files::private_dir(directory)?;
                tar::Archive::new(input).unpack(directory)?;
                if !directory.join("born").exists() {
                    files::write_private(&directory.join("born"), now().to_string().as_bytes())?;
                }
            }
            "stop" | "remove" => {
                remove(directory, &["born"])?;
                self.halt(directory).await;
                remove(directory, &["notes.json", "removing"])?;
                if function == "remove" {
                    files::optional(fs_err::remove_dir_all(directory))?;
                }
            }
            _ => return Err(crate::Error::new(crate::ErrorKind::Usage, "a server's controller does not do that")),
        }
        Ok(String::new())
    }
}

impl Launcher {
    fn controller_directories(&self) -> Result<Vec<PathBuf>> {
        let plugins = files::entries(&self.env.dirs.state.join("controllers"))?;
        let all = plugins.iter().map(|plugin| files::entries(plugin)).collect::<Result<Vec<_>, _>>()?;
        Ok(all.concat().into_iter().filter(|directory| directory.join("order.json").exists()).collect())
    }

    /// Starts each of a tenant's controllers that should run and does not. `status` tells of one that cannot.
    pub async fn resume_controllers(&self) {
        let Some(controllers) = self.tenancy.as_ref().map(|tenancy| &tenancy.controllers) else { return };
        for directory in self.controller_directories().unwrap_or_default() {
            if directory.join("born").exists() && !controllers.runs(&directory) {
                let said = controllers.start(self, &directory).err().map(|error| error.message.replace('\n', " "));
                said.inspect(|said| files::write_cache(&directory.join("log"), said.as_bytes()));
            }
            tokio::task::yield_now().await;
        }
    }

    pub async fn halt_controllers(&self) {
        let Some(controllers) = self.tenancy.as_ref().map(|tenancy| &tenancy.controllers) else { return };
        let directories: Vec<_> = lock(&controllers.tasks).keys().cloned().collect();
        for directory in directories {
            controllers.halt(&directory).await;
        }
    }

    pub(crate) fn drop_controller_notes(&self, plugin: &str, cluster: &ClusterName) -> Result<()> {
        let directory = self.env.dirs.state.join("controllers").join(plugin).join(slug(cluster.as_str(), 60));
        Ok(files::optional(fs_err::remove_dir_all(directory)).map(drop)?)
    }

    pub(crate) fn uploads_of_controllers(&self) -> Result<Vec<String>> {
        // An order of a newer format may name any upload, so it fails the sweep.
        let orders = self.controller_directories()?.into_iter().map(|directory| ControllerConfig::read(&directory));
        let orders = orders
            .filter(|order| order.as_ref().map_or_else(|error| error.kind == crate::ErrorKind::Conflict, |_| true));
        Ok(orders.collect::<Result<Vec<_>>>()?.into_iter().flat_map(|order| order.spec.uploads.into_values()).collect())
    }
}

impl Cluster {
    /// The last events of a tenant's controller, each with its `time`.
    pub fn decisions(&self, last: usize) -> Result<Vec<Value>> {
        let text =
            files::optional(fs_err::read_to_string(self.directory_here().join("events.jsonl")))?.unwrap_or_default();
        let mut events: Vec<_> =
            text.lines().rev().take(last).filter_map(|line| serde_json::from_str(line).ok()).collect();
        events.reverse();
        Ok(events)
    }

    /// Keeps autostop from taking a tenant's cluster for idle just now.
    pub(super) fn mark_as_used(&self) {
        let _ = std::fs::write(self.directory_here().join("used"), "\n");
    }
}

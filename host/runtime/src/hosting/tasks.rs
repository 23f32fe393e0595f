//! A tenant's controllers, as tasks of the server. It does for them what `controller.sh` does for processes.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::BoxFuture;
use raylift_core::api::{Error, ErrorKind, Result};
use raylift_sys::{files, lock, unix_time};
use tokio::task::JoinHandle;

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
    Ok(names.iter().try_for_each(|name| {
        files::optional(fs_err::remove_file(directory.join(name))).map(drop)
    })?)
}

impl ControllerTasks {
    pub(crate) fn new(running: Arc<AtomicUsize>) -> Self {
        Self {
            tasks: Mutex::default(),
            running,
        }
    }

    pub(crate) fn shortest_pause(&self) -> Duration {
        PAUSE_FOR_EACH * self.running.load(Ordering::Relaxed) as u32
    }

    pub(crate) fn runs(&self, directory: &Path) -> bool {
        lock(&self.tasks)
            .get(directory)
            .is_some_and(|task| !task.is_finished())
    }

    async fn halt(&self, directory: &Path) {
        let task = lock(&self.tasks).remove(directory);
        if let Some(task) = task {
            task.abort();
            let _ = task.await;
        }
    }

    pub(crate) fn spawn(&self, directory: &Path, controller: BoxFuture<'static, ()>) {
        self.running.fetch_add(1, Ordering::Relaxed);
        let counted = Counted(self.running.clone());
        let task = tokio::spawn(async move {
            controller.await;
            drop(counted);
        });
        let mut tasks = lock(&self.tasks);
        tasks.retain(|_, task| !task.is_finished());
        tasks
            .insert(directory.to_owned(), task)
            .inspect(JoinHandle::abort);
    }

    pub(crate) async fn halt_all(&self) {
        let directories: Vec<_> = lock(&self.tasks).keys().cloned().collect();
        for directory in directories {
            self.halt(&directory).await;
        }
    }

    fn show(&self, directory: &Path) -> String {
        let mut lines = vec![format!("now {}", unix_time())];
        lines.extend(self.runs(directory).then(|| "kept\nruns".to_owned()));
        let present = ["order.json", "proven", "pause", "removing"]
            .into_iter()
            .filter(|name| directory.join(name).exists());
        lines.extend(present.map(|name| format!("has {name}")));
        let file = |(run_id, name)| {
            Some(format!(
                "{run_id} {}",
                std::fs::read_to_string(directory.join(name)).ok()?
            ))
        };
        lines.extend(
            [
                ("armed", "armed.json"),
                ("notes", "notes.json"),
                ("said", "log"),
            ]
            .into_iter()
            .filter_map(file),
        );
        lines.join("\n")
    }

    /// `born` is there for as long as the controller should run.
    pub(crate) async fn call(
        &self,
        directory: &Path,
        function: &str,
        args: &[&str],
        input: &[u8],
    ) -> Result<String> {
        match function {
            "show" => return Ok(self.show(directory)),
            "pause" => args
                .iter()
                .chain([&function])
                .try_for_each(|name| files::write_private(&directory.join(name), b""))?,
            "add" => tar::Archive::new(input).unpack(directory)?,
            "collected" if args.is_empty() => remove(directory, &["job.json"])?,
            "collected" => files::write_private(&directory.join(function), b"")?,
            "past" => {
                let path = directory.join("jobs").join(args.concat());
                return Ok(files::optional(fs_err::read_to_string(path))?.unwrap_or_default());
            }
            "install" => {
                self.halt(directory).await;
                remove(directory, &["armed.json", "pause", "removing", "log"])?;
                if args.contains(&"new") {
                    remove(
                        directory,
                        &[
                            "born",
                            "one-job",
                            "job.json",
                            "collected",
                            "restarting",
                            "notes.json",
                            "events.jsonl",
                        ],
                    )?;
                    for name in ["job", "jobs"] {
                        files::optional(fs_err::remove_dir_all(directory.join(name)))?;
                    }
                }
                files::private_dir(directory)?;
                tar::Archive::new(input).unpack(directory)?;
                if !directory.join("born").exists() {
                    files::write_private(
                        &directory.join("born"),
                        unix_time().to_string().as_bytes(),
                    )?;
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
            _ => {
                return Err(Error::new(
                    ErrorKind::Usage,
                    "a server's autoscaler does not do that",
                ));
            }
        }
        Ok(String::new())
    }
}

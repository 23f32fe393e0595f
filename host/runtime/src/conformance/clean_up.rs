//! Remembering what the suite makes, and removing it also where the plugin cannot list it.

use std::collections::BTreeSet;
use std::fs::TryLockError;
use std::path::Path;
use std::sync::{Arc, Mutex};

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::tags;
use raylift_core::text::quoted;
use raylift_plugin::machine::{Machine, Unit};
use raylift_sys::{Dirs, files, lock};

use super::{Finding, RuleVerdict, TestCluster};
use crate::backend::Backend;
use crate::cluster::Cluster;
use crate::service::LocalService;
use crate::spec::{ClusterSpec, TestRecord};
use crate::store::Store;

/// Each change goes to the database, so it outlasts a kill.
pub(super) struct Made {
    store: Store,
    spec: ClusterSpec,
    record: Mutex<TestRecord>,
    /// Locked for as long as the test runs.
    _running: Option<std::fs::File>,
}

/// Where there are no locks, a test counts as ended.
fn mark_running(dirs: &Dirs, spec: &ClusterSpec) -> Result<Option<std::fs::File>, TryLockError> {
    let path = dirs
        .cache
        .join("tests")
        .join(spec.config.cluster_name.as_str());
    let Ok(file) =
        files::private_dir(&dirs.cache.join("tests")).and_then(|()| std::fs::File::create(path))
    else {
        return Ok(None);
    };
    file.try_lock().map(|()| Some(file))
}

impl Made {
    pub(super) fn new<P>(cluster: &Cluster<P>, remedy: &str) -> Arc<Self> {
        let spec = cluster.location.spec.clone();
        let record = spec.test.clone().unwrap_or(TestRecord {
            remedy: remedy.to_owned(),
            ..TestRecord::default()
        });
        Arc::new(Self {
            store: cluster.store.clone(),
            record: Mutex::new(record),
            _running: mark_running(&cluster.env.dirs, &spec).ok().flatten(),
            spec,
        })
    }

    pub(super) fn change(&self, change: impl FnOnce(&mut TestRecord)) -> Result<()> {
        let mut record = lock(&self.record);
        change(&mut record);
        self.store.save(
            &ClusterSpec {
                test: Some(record.clone()),
                ..self.spec.clone()
            },
            &[],
        )
    }

    pub(super) fn note_sending(&self, units: &[Unit]) -> Result<()> {
        let entry = |unit: &Unit| {
            (
                unit.name.clone(),
                (
                    (!unit.head).then(|| unit.node_type.clone()),
                    unit.key.clone(),
                ),
            )
        };
        self.change(|record| record.unanswered.extend(units.iter().map(entry)))
    }

    pub(super) fn note_answers(&self, units: &[Unit], results: &[Result<String>]) -> Result<()> {
        self.change(|record| {
            for (unit, result) in units.iter().zip(results) {
                record.ids.extend(result.iter().cloned());
                // A refusal of the login says nothing about an earlier request for the same unit.
                if result.as_ref().err().is_none_or(|error| {
                    [ErrorKind::NoCapacity, ErrorKind::Quota].contains(&error.kind)
                }) {
                    record.unanswered.remove(&unit.name);
                }
            }
        })
    }

    fn current(&self) -> TestRecord {
        lock(&self.record).clone()
    }
}

impl TestCluster {
    fn is_own(&self, machine: &Machine) -> bool {
        let by_name = |name| name == self.cluster().name().as_str();
        machine
            .tag(tags::CLUSTER)
            .map_or_else(|| self.made.current().ids.contains(&machine.id), by_name)
    }

    pub(super) async fn clean_up(&self) -> Result<()> {
        if self.begin_clean_up().await? {
            self.terminate_all().await.map_err(|error| {
                let TestRecord {
                    ids, unanswered, ..
                } = self.made.current();
                let left = quoted(ids.into_iter().chain(unanswered.into_keys()));
                error.context(format!(
                    "cluster `{}` may still have {left}",
                    self.cluster().name()
                ))
            })?;
            self.cluster.location.capabilities.clear_trees().await?;
            self.cluster().forget_local_token()?;
        }
        self.provider().clean_up().await?;
        self.cluster().store.forget(self.cluster().name().as_str())
    }

    /// A repeated `create` gives the id of a machine whose reply was lost, also of one that is not listed yet.
    async fn ask_again(&self) -> Result<()> {
        let unit = |(worker_type, key): (Option<String>, String)| {
            Ok(Unit {
                key,
                ..self.unit(worker_type.as_deref())?
            })
        };
        let units = self
            .made
            .current()
            .unanswered
            .into_values()
            .map(unit)
            .collect::<Result<Vec<_>>>()?;
        match units.is_empty() {
            true => Ok(()),
            false => self.create(&units).await.map(drop),
        }
    }

    async fn terminate_all(&self) -> Result<()> {
        let asked = self.ask_again().await;
        let listed = self.settled().await;
        let (own, others): (Vec<_>, Vec<_>) = listed
            .iter()
            .flatten()
            .partition(|machine| self.is_own(machine));
        self.made.change(|record| {
            record
                .ids
                .retain(|id| others.iter().all(|other| other.id != *id));
            record
                .ids
                .extend(own.iter().map(|machine| machine.id.clone()));
        })?;
        // One by one, since a provider may give up at the first that is gone.
        let (mut refusal, mut removed) = (None, BTreeSet::new());
        for id in self.made.current().ids {
            match self.provider().terminate(std::slice::from_ref(&id)).await {
                Err(error) if error.kind != ErrorKind::NotFound => refusal = Some(error),
                _ => drop(removed.insert(id)),
            }
        }
        if listed.is_ok() {
            let is_empty = |machines: &[Machine]| match (
                machines.iter().any(|machine| self.is_own(machine)),
                &refusal,
            ) {
                (true, Some(error)) => Err(error.clone()),
                (remains, _) => Ok(!remains),
            };
            return self.until("not all are gone", is_empty).await.map(drop);
        }
        // With no list, the word of `terminate` has to do.
        self.made
            .change(|record| record.ids.retain(|id| !removed.contains(id)))?;
        refusal.map_or(Ok(()), Err::<_, Error>)?;
        asked.or_else(|error| {
            if self.made.current().unanswered.is_empty() {
                Ok(())
            } else {
                Err(error)
            }
        })
    }
}

pub(super) fn finding(outcomes: Vec<Result<()>>, remedy: &str) -> Finding {
    let problems: Vec<_> = outcomes
        .into_iter()
        .filter_map(Result::err)
        .map(|error| error.message.clone())
        .collect();
    let message = format!(
        "{}\nwhat is left stays in `raylift list`; once the cause is fixed, run: {remedy}",
        problems.join("\n")
    );
    Finding {
        rule: "clean-up",
        requirement: "Nothing that the suite made is left",
        verdict: if problems.is_empty() {
            RuleVerdict::Passed
        } else {
            RuleVerdict::Failed
        },
        message: (!problems.is_empty()).then_some(message),
    }
}

fn left_by_tests(service: &LocalService, plugin: Option<&str>) -> Result<Vec<ClusterSpec>> {
    let mut specs = service.opener.connector.store.clusters()?;
    specs.retain(|spec| spec.test.is_some() && plugin.is_none_or(|name| spec.plugin == name));
    let dirs = &service.opener.connector.env.dirs;
    specs.retain(|spec| !matches!(mark_running(dirs, spec), Err(TryLockError::WouldBlock)));
    Ok(specs)
}

/// The names of the clusters that tests of this plugin, or of any, have not removed.
pub fn leftovers(service: &LocalService, plugin: Option<&str>) -> Result<Vec<String>> {
    Ok(left_by_tests(service, plugin)?
        .iter()
        .map(|spec| spec.config.cluster_name.to_string())
        .collect())
}

/// Removes those. `file` gives the login, in place of the file that they were made from.
pub async fn remove_leftovers(
    service: &LocalService,
    file: Option<&Path>,
    plugin: Option<&str>,
    remedy: &str,
) -> Result<Finding> {
    let mut outcomes = Vec::new();
    for mut spec in left_by_tests(service, plugin)? {
        spec.file = file.map(Path::to_owned).or(spec.file);
        outcomes.push(match service.opener.open_recorded(spec).await {
            Ok(Backend::Machines(cluster)) => TestCluster::new(cluster, remedy).clean_up().await,
            Ok(Backend::Managed(cluster)) => {
                TestCluster::new(cluster, remedy).clean_up_managed().await
            }
            Err(error) => Err(error),
        });
    }
    Ok(finding(outcomes, remedy))
}

//! One of a run's clusters: launching it, looking at it and removing it.

use std::path::PathBuf;
use std::sync::Arc;

use raylift_core::api::{DownRequest, Error, ErrorKind, Result, UpRequest};
use raylift_core::cost;
use raylift_core::hash::digest;
use raylift_core::plan::{ClusterState, MachineState};
use raylift_core::run::Record;
use raylift_core::tags;
use raylift_plugin::machine::Access;
use raylift_sys::files;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::request::StoredFile;
use super::storage;
use super::watcher::{Head, Look};
use crate::backend::Backend;
use crate::cluster::{Cluster, ManagedCluster, Opened};
use crate::confirm::Confirm;
use crate::controller::read_json;
use crate::hosting::quota::Requester;
use crate::load::prepare::{identity, prepare};
use crate::load::{OpenOptions, Purpose};
use crate::machines::observe::{ObserveOptions, observe};
use crate::managed::{check_is_managed_for, observe_managed};
use crate::open::Opener;
use crate::results::Storage;
use crate::results::fetch::Source;
use crate::run_store::RunDirectory;
use crate::spec::ClusterSpec;

const TAKEN: &str = "another cluster has its name now";

/// What has the head's home directory, once the head is gone.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum HomeHost {
    Named(String),
    ThisMachine,
}

/// `launch.json`, which is written before anything is created.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct LaunchFile {
    pub(super) number: u32,
    pub(super) storage: Storage,
    spec: ClusterSpec,
    /// A digest of the login that it was launched with.
    identity: String,
    home: Option<HomeHost>,
}

fn path(run: &RunDirectory) -> PathBuf {
    run.path.join("launch.json")
}

impl LaunchFile {
    /// None where this launch has created nothing.
    pub(super) fn read(run: &RunDirectory, number: u32) -> Result<Option<Self>> {
        let found = path(run)
            .try_exists()?
            .then(|| read_json::<Self>(&path(run)))
            .transpose()?;
        Ok(found.filter(|file| file.number == number))
    }

    fn write(&self, run: &RunDirectory) -> Result<()> {
        Ok(files::aside(|| {
            files::write_durable(&path(run), json!(self).to_string().as_bytes())
        })?)
    }
}

async fn home_host(backend: &Backend) -> Result<Option<HomeHost>> {
    let Backend::Machines(cluster) = backend else {
        return Ok(None);
    };
    let view = observe(cluster, &ObserveOptions::HEAD).await?;
    Ok(view
        .head()
        .and_then(|(_, found)| match &found.machine.hosts.first()?.access {
            Access::Ssh { address, .. } => Some(HomeHost::Named(address.clone())),
            Access::Carried(carried) => Some(
                carried
                    .gateway
                    .clone()
                    .map_or(HomeHost::ThisMachine, HomeHost::Named),
            ),
            _ => None,
        }))
}

pub(super) async fn launch(
    opener: &Opener,
    run: &RunDirectory,
    record: &Record,
    stored: &StoredFile,
) -> Result<()> {
    let (launch, connector) = (&record.launch, &opener.connector);
    let owner = record.run.owner.clone().map(|name| Requester {
        name,
        adopts: false,
    });
    let opener = Opener {
        hosting: opener
            .hosting
            .as_ref()
            .map(|hosting| hosting.on_behalf_of(owner)),
        connector: connector.clone(),
    };
    let open = OpenOptions {
        purpose: Purpose::Launch,
        quiet: true,
        ..OpenOptions::default()
    };
    let spec = stored.spec_for(&launch.cluster, launch.spent_before)?;
    let (location, cache_entry) = prepare(connector, spec, stored.given(), &open).await?;
    let identity = digest(&json!(identity(&location.capabilities).await));
    let backend = opener.backend(
        location,
        Opened {
            cache_entry,
            ..Opened::default()
        },
    );
    let backend = opener
        .take_name(opener.check_record(backend).await?, false)
        .await?;
    let storage = storage::choose(&backend, &record.options, run.results(launch.number))?;
    let mut file = LaunchFile {
        number: launch.number,
        storage,
        spec: backend.spec().clone(),
        identity,
        home: None,
    };
    // The question comes after every check, and before the first change.
    let (before, directory) = (file.clone(), run.clone());
    let confirm: Confirm = Arc::new(move |_| before.write(&directory).map(|()| true));
    let request = UpRequest {
        made_for: Some(run.id.clone()),
        one_job: true,
        disable_usage_stats: record.options.disable_usage_stats,
        ..UpRequest::default()
    };
    backend.up(&request, Some(&confirm)).await?;
    // `up` may have prepared it again.
    file.spec = connector
        .store
        .record(&launch.cluster)?
        .map_or(file.spec, |record| record.spec);
    if file.storage == Storage::HostDisk {
        file.home = home_host(&backend).await?;
    }
    file.write(run)
}

/// A cluster that a run has begun to create.
pub(super) struct Launched {
    pub(super) backend: Backend,
    pub(super) file: LaunchFile,
    run_id: String,
}

impl Launched {
    pub(super) fn open(
        opener: &Opener,
        run_id: &str,
        file: LaunchFile,
        stored: &StoredFile,
    ) -> Result<Self> {
        let location = opener
            .connector
            .connect(file.spec.clone(), stored.given(), true)?;
        Ok(Self {
            backend: opener.backend(location, Opened::default()),
            file,
            run_id: run_id.to_owned(),
        })
    }

    pub(super) fn machines(&self) -> Option<&Cluster> {
        match &self.backend {
            Backend::Machines(cluster) => Some(cluster),
            Backend::Managed(_) => None,
        }
    }

    pub(super) fn home(&self) -> Result<Option<Source>> {
        Ok(match self.machines().zip(self.file.home.as_ref()) {
            Some((cluster, HomeHost::Named(host))) => {
                Some(Source::Host(cluster.location.bare_shell(host)))
            }
            Some((cluster, HomeHost::ThisMachine)) => {
                Some(Source::Home(cluster.env.local()?.home.clone()))
            }
            None => None,
        })
    }

    /// Another account's list would lack the machines, and the job would be run twice.
    pub(super) async fn check_login(&self) -> Result<()> {
        let (capabilities, connector, given) = match &self.backend {
            Backend::Machines(cluster) => (
                &cluster.location.capabilities,
                &cluster.connector,
                &cluster.location.given,
            ),
            Backend::Managed(cluster) => (
                &cluster.location.capabilities,
                &cluster.connector,
                &cluster.location.given,
            ),
        };
        if digest(&json!(identity(capabilities).await)) == self.file.identity {
            return Ok(());
        }
        let unprepared = ClusterSpec {
            prepared: None,
            ..self.file.spec.clone()
        };
        let provider = connector.connect(unprepared, given.clone(), true)?.provider;
        let (now, then) = (
            provider.prepare(true).await?,
            self.file.spec.prepared.clone().unwrap_or_default(),
        );
        if now.location == then.location
            && (self.backend.is_hosted() || now.account == then.account)
        {
            return Ok(());
        }
        let message = "this login is not the one that launched the cluster";
        Err(Error::new(ErrorKind::Denied, message).hint("run any raylift command with that login"))
    }

    async fn look_at_machines(&self, cluster: &Cluster) -> Result<Look> {
        let view = observe(cluster, &ObserveOptions::LIST).await?;
        let may_park = matches!(self.file.storage, Storage::StoppedHead | Storage::Bucket(_));
        let head = view.head().map(|(node, found)| {
            let tag = |key| found.machine.tag(key).unwrap_or_default();
            let why = |what: &str| match &node.reason {
                Some(reason) => format!("{what}: {reason}"),
                None => what.to_owned(),
            };
            match node.state {
                MachineState::Unknown => Head::Unsettled(why("its head cannot be asked")),
                MachineState::Failed | MachineState::Terminating => {
                    Head::Gone(why("its head has ended"))
                }
                _ if tag(tags::RUN) != self.run_id => Head::Gone(TAKEN.into()),
                MachineState::Running => Head::Running,
                MachineState::Queued | MachineState::Pending => {
                    Head::Unsettled(why("its head is starting"))
                }
                MachineState::Stopped if may_park && !tag(tags::AUTOSTOPPED).is_empty() => {
                    Head::Parked
                }
                MachineState::Stopped => Head::Gone(why("its head was stopped")),
            }
        });
        let queued = view
            .observed
            .nodes
            .iter()
            .find(|node| node.state == MachineState::Queued);
        Ok(Look {
            head: head.unwrap_or(Head::Gone("the provider no longer lists its head".into())),
            hourly: cost::hourly(&cluster.prices(), &view.observed),
            queued: queued.map(|node| {
                node.reason
                    .clone()
                    .unwrap_or("it waits for capacity".into())
            }),
        })
    }

    async fn look_at_managed(&self, cluster: &ManagedCluster) -> Result<Look> {
        let seen = observe_managed(cluster).await?;
        let why = seen.reason.as_ref().map(|reason| format!(": {reason}"));
        let why = format!("its cluster is {}{}", seen.state, why.unwrap_or_default());
        let head = match seen.state {
            ClusterState::Absent | ClusterState::Failed | ClusterState::Stopped => Head::Gone(why),
            _ if check_is_managed_for(cluster, &self.run_id, &seen)
                .is_err_and(|it| it.kind == ErrorKind::Conflict) =>
            {
                Head::Gone(TAKEN.into())
            }
            ClusterState::Ready | ClusterState::Degraded => Head::Running,
            _ => Head::Unsettled(why),
        };
        let queued =
            (seen.state == ClusterState::Queued).then(|| seen.reason.clone().unwrap_or_default());
        Ok(Look {
            head,
            hourly: None,
            queued,
        })
    }

    pub(super) async fn look(&self) -> Result<Look> {
        let look = match &self.backend {
            Backend::Machines(cluster) => Box::pin(self.look_at_machines(cluster)).await?,
            Backend::Managed(cluster) => Box::pin(self.look_at_managed(cluster)).await?,
        };
        if matches!(look.head, Head::Gone(_)) {
            Box::pin(self.check_login()).await?;
        }
        Ok(look)
    }

    /// Returns false where it is left running, since it has other work than the job with this command.
    pub(super) async fn remove(&self, opener: &Opener, command: &str) -> Result<bool> {
        let head = self.look().await?.head;
        let backend = opener.check_record(self.backend.clone()).await?;
        let is_conflict = |error: &Error| error.kind == ErrorKind::Conflict;
        if backend
            .require_made_for(&self.run_id)
            .await
            .is_err_and(|error| is_conflict(&error))
        {
            return Ok(true);
        }
        let request = DownRequest {
            delete: true,
            made_for: Some(self.run_id.clone()),
            unless_busy: head == Head::Running,
            own_job: Some(command.to_owned()),
            ..DownRequest::default()
        };
        match backend.down(&request, None).await {
            // It may be about a cluster of the same name somewhere else.
            Err(error) if is_conflict(&error) && backend.machine_names().await?.is_empty() => {
                backend.forget().await.map(|()| true)
            }
            Err(error) if is_conflict(&error) && request.unless_busy => {
                opener
                    .connector
                    .reporter
                    .warn(&error.message, error.hint.as_deref());
                Ok(false)
            }
            removal => removal.map(|_| true),
        }
    }
}

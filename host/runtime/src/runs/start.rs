//! Beginning a run: its files are checked, ordered and planned, and then it is recorded.

use std::path::Path;

use raylift_core::api::{
    Error, ErrorKind, Question, QuestionKind, Result, Run, RunDownload, RunOptions, UpRequest,
};
use raylift_core::cost;
use raylift_core::plan::{Goal, MachineState};
use raylift_core::run::{Place, Record, Stage, own_name};
use raylift_core::tags;
use raylift_core::text::shorten;
use raylift_remote::node::job_files::HOME;
use raylift_sys::{random_hex, unix_time};

use super::request::{StoredFile, StoredRequest};
use super::{NewRun, storage};
use crate::backend::Backend;
use crate::cluster::Opened;
use crate::cluster::messages::not_for_run;
use crate::confirm::{Confirm, ask};
use crate::controller::RUN_IDLE_MINUTES;
use crate::load::prepare::prepare;
use crate::load::source::ClusterSource;
use crate::load::{OpenOptions, Purpose};
use crate::machines::job_files::JobDownload;
use crate::machines::observe::{ObserveOptions, observe};
use crate::open::Opener;
use crate::results::Storage;
use crate::results::bucket::{self, Bucket};
use crate::run_store::{RunDirectory, RunStore};

const MOST_FILES: usize = 20;
/// Of one user, or one tenant.
const MOST_ACTIVE: usize = 2000;

struct Candidate {
    place: Place,
    file: StoredFile,
    backend: Backend,
    /// Why its provider could not be asked.
    outage: Option<Error>,
    /// What it costs in an hour with its fewest workers.
    hourly: Option<f64>,
    storage: Storage,
}

struct Starter<'a> {
    opener: &'a Opener,
    store: RunStore,
    run: &'a RunDirectory,
    options: &'a RunOptions,
    has_fallbacks: bool,
}

/// Whether the head only holds an earlier run's results.
async fn is_parked(backend: &Backend) -> Result<bool> {
    let Backend::Machines(cluster) = backend else {
        return Ok(false);
    };
    let view = observe(cluster, &ObserveOptions::HEAD).await?;
    Ok(view.head().is_some_and(|(node, found)| {
        let has = |key| {
            found
                .machine
                .tag(key)
                .is_some_and(|value| !value.is_empty())
        };
        node.state != MachineState::Terminating && has(tags::RUN) && has(tags::AUTOSTOPPED)
    }))
}

impl Starter<'_> {
    async fn open(&self, file: &StoredFile, name: &str, open: &OpenOptions) -> Result<Backend> {
        let open = OpenOptions {
            purpose: Purpose::DryRun,
            ..open.clone()
        };
        let (location, _) = prepare(
            &self.opener.connector,
            file.spec_for(name, 0.0)?,
            file.given(),
            &open,
        )
        .await?;
        self.opener
            .check_record(self.opener.backend(location, Opened::default()))
            .await
    }

    /// What an earlier run has left under the file's name is no obstacle, but a cluster that is in use is.
    async fn open_under_free_name(
        &self,
        file: &StoredFile,
        place: &mut Place,
        open: &OpenOptions,
    ) -> Result<Backend> {
        let backend = self.open(file, &place.cluster, open).await?;
        let needs_own_name = match backend.require_made_for(&self.run.id).await {
            Ok(()) => {
                let others = self.store.with_name(&place.cluster);
                let is_beginning =
                    |record: &Record| record.launch.number == 0 || record.stage == Stage::Launching;
                if others
                    .iter()
                    .any(|(_, record)| is_beginning(record) && record.run.name == place.cluster)
                {
                    return Err(not_for_run(&backend.spec().config.cluster_name));
                }
                !others.is_empty()
            }
            Err(error) if error.kind == ErrorKind::Conflict && is_parked(&backend).await? => true,
            Err(error) => return Err(error),
        };
        if !needs_own_name {
            return Ok(backend);
        }
        let name = own_name(&place.cluster, &self.run.id);
        let note = format!(
            "an earlier run still has the name `{}`, so this cluster is `{name}`",
            place.cluster
        );
        self.opener.connector.reporter.note(note);
        (place.cluster, place.has_own_name) = (name, true);
        self.open(file, &place.cluster, open).await
    }

    async fn examine(&self, source: &ClusterSource, open: &OpenOptions) -> Result<Candidate> {
        let read = self.opener.read(source, open).await?;
        let (mut file, name) = (StoredFile::new(read.spec, &read.given), read.name);
        if self.opener.connector.plugin(&file.spec)?.is_managed {
            file.end_when_idle(
                RUN_IDLE_MINUTES + f64::from(self.options.keep_on_failure_s) / 60.0,
            )?;
        }
        let mut place = Place {
            file: source.label(),
            has_own_name: name.is_none(),
            cluster: name.unwrap_or_else(|| own_name("run", &self.run.id)),
            ..Place::default()
        };
        let (mut backend, outage) =
            match Box::pin(self.open_under_free_name(&file, &mut place, open)).await {
                Ok(backend) => (backend, None),
                Err(error)
                    if self.has_fallbacks
                        && (error.is_retryable() || error.kind == ErrorKind::Timeout) =>
                {
                    let location = self.opener.connector.connect(
                        file.spec_for(&place.cluster, 0.0)?,
                        file.given(),
                        true,
                    )?;
                    (
                        self.opener.backend(location, Opened::default()),
                        Some(error),
                    )
                }
                Err(error) => return Err(error),
            };
        backend.opened_mut().variables = read.variables;
        backend.check_secrets()?;
        let hourly = match &backend {
            Backend::Machines(cluster) => {
                outage
                    .as_ref()
                    .map_or_else(|| cluster.check_max_cost(), |_| Ok(()))?;
                cost::least(&cluster.prices(), &cluster.desired(Goal::Down, ""))
            }
            Backend::Managed(_) => None,
        };
        let storage = storage::choose(&backend, self.options, self.run.results(0))?;
        if let (Storage::Bucket(url), Backend::Machines(cluster), None) =
            (&storage, &backend, &outage)
        {
            Bucket::open(cluster, url)
                .await?
                .check(&self.run.id)
                .await?;
        }
        let place = Place {
            provider: backend.spec().plugin.clone(),
            location: backend.spec().location.clone(),
            is_priced: hourly.is_some(),
            keeps_outcome: !matches!(storage, Storage::Nowhere | Storage::Cluster),
            ..place
        };
        Ok(Candidate {
            place,
            file,
            backend,
            outage,
            hourly,
            storage,
        })
    }

    async fn show_plan(&self, rank: usize, candidate: &Candidate) -> Result<()> {
        let (reporter, Candidate { place, backend, .. }) =
            (&self.opener.connector.reporter, candidate);
        if self.has_fallbacks {
            let price = match candidate.hourly {
                Some(hourly) => format!("from {hourly:.2} an hour"),
                None => "at an unknown price".to_owned(),
            };
            let Place {
                file,
                provider,
                location,
                ..
            } = place;
            reporter.note(format!(
                "choice {} is `{file}`: `{provider}` in {location}, {price}",
                rank + 1
            ));
        }
        let request = UpRequest {
            dry_run: true,
            made_for: Some(self.run.id.clone()),
            one_job: true,
            disable_usage_stats: self.options.disable_usage_stats,
            ..UpRequest::default()
        };
        let planned = match &candidate.outage {
            Some(error) => Err(error.clone()),
            None => {
                async {
                    self.opener
                        .take_name(backend.clone(), true)
                        .await?
                        .up(&request, None)
                        .await
                }
                .await
            }
        };
        match planned {
            Err(error)
                if self.has_fallbacks && (error.is_retryable() || candidate.outage.is_some()) =>
            {
                reporter.warn(
                    format!("`{}` cannot be reached just now: {error}", place.file),
                    None,
                );
            }
            planned => drop(planned?),
        }
        storage::describe(backend, &candidate.storage).inspect(|text| reporter.note(text));
        storage::unkept(backend, self.options).inspect(|text| reporter.note(text));
        Ok(())
    }

    /// The same for every attempt.
    fn checkpoints(&self, candidates: &[Candidate]) -> String {
        let (id, options) = (&self.run.id, self.options);
        match (&options.checkpoints, &options.bucket) {
            (Some(root), _) => format!("{}/{id}", root.trim_end_matches('/')),
            (None, Some(bucket)) => format!("{}/{id}/checkpoints", bucket.trim_end_matches('/')),
            _ if candidates.iter().all(|it| it.backend.is_local()) => {
                self.run.path.join("checkpoints").display().to_string()
            }
            // Ray expands this on each node.
            _ => format!("${{HOME}}/raylift-checkpoints/{id}"),
        }
    }
}

fn check(new: &NewRun) -> Result<()> {
    let (options, wrong) = (&new.options, |message: String| {
        Err(Error::new(ErrorKind::Usage, message))
    });
    options.bucket.as_deref().map(bucket::parse).transpose()?;
    JobDownload::new(&options.download, "", false)?;
    let is_place = |root: &String| {
        root.contains("://") || root.starts_with("${") || Path::new(root).is_absolute()
    };
    let is_everything = |path: &String| {
        raylift_remote::node::transfer::plain(path)
            .as_os_str()
            .is_empty()
    };
    if !(1..=MOST_FILES).contains(&new.clusters.len()) {
        wrong(format!("a run has from 1 to {MOST_FILES} cluster files"))
    } else if options.timeout_s == Some(0) {
        wrong("a `--timeout` of 0 would end the run at once; leave it out for no limit".into())
    } else if !options.checkpoints.iter().all(is_place) {
        wrong("`--checkpoints` needs a URL, or a whole path on the nodes".into())
    } else if new.submission.package().is_none() && options.download.iter().any(is_everything) {
        wrong(format!(
            "without `--working-dir` the job runs in `{HOME}`, so `--download` must name a path in that"
        ))
    } else {
        Ok(())
    }
}

/// Returns none after a dry run. Nothing watches the new run yet.
pub(super) async fn start(
    opener: &Opener,
    mut new: NewRun,
    confirm: Option<&Confirm>,
) -> Result<Option<Run>> {
    check(&new)?;
    let (env, reporter) = (&opener.connector.env, &opener.connector.reporter);
    let store = RunStore::new(&env.dirs);
    let directory = store.directory(&new.id.take().unwrap_or_else(random_hex::<5>))?;
    if let Ok(earlier) = directory.read() {
        return Ok(Some(earlier.run));
    } else if store.active()?.len() >= MOST_ACTIVE {
        return Err(Error::new(
            ErrorKind::Quota,
            format!("at most {MOST_ACTIVE} runs can go on at once"),
        ));
    }
    let has_fallbacks = new.clusters.len() > 1;
    let starter = Starter {
        opener,
        store,
        run: &directory,
        options: &new.options,
        has_fallbacks,
    };
    let mut candidates = Vec::new();
    for (source, open) in &new.clusters {
        let named = |error: Error| match has_fallbacks && error.file.is_none() {
            true => error.context(format!("`{}`", source.label())),
            false => error,
        };
        candidates.push(
            Box::pin(starter.examine(source, open))
                .await
                .map_err(named)?,
        );
    }
    if new.options.cheapest {
        let price = |candidate: &Candidate| candidate.hourly.unwrap_or(f64::INFINITY);
        candidates.sort_by(|one, other| price(one).total_cmp(&price(other)));
    }
    for (rank, candidate) in candidates.iter().enumerate() {
        Box::pin(starter.show_plan(rank, candidate)).await?;
    }
    if new.dry_run {
        return Ok(None);
    }
    ask(
        confirm,
        Question::new(QuestionKind::Apply, "Apply this plan?", []),
    )
    .await?;
    let download = RunDownload {
        paths: new.options.download.clone(),
        to: new.options.download_to.clone(),
        ..RunDownload::default()
    };
    let run = Run {
        id: directory.id.clone(),
        name: candidates[0].place.cluster.clone(),
        command: shorten(&reporter.clean(new.submission.entrypoint()), 4000),
        submitted_by: shorten(&reporter.clean(new.submission.submitter()), 100),
        owner: opener
            .hosting
            .as_ref()
            .and_then(|hosting| Some(hosting.requester.clone()?.name)),
        created: unix_time(),
        checkpoints: reporter.clean(&starter.checkpoints(&candidates)),
        download: Some(download).filter(|download| !download.paths.is_empty()),
        active: true,
        ..Run::default()
    };
    new.submission.set_variable("RAYLIFT_RUN_ID", &run.id);
    new.submission
        .set_variable("RAYLIFT_CHECKPOINT_DIR", &starter.checkpoints(&candidates));
    reporter.tolerate(starter.store.expire(unix_time()));
    let (places, files): (_, Vec<_>) = candidates.into_iter().map(|it| (it.place, it.file)).unzip();
    let mut record = Record::new(run, new.options, places);
    record.uploads = files
        .iter()
        .flat_map(|file| file.spec.uploads.values().cloned())
        .chain(new.uploads)
        .collect();
    let repeated = || {
        Error::new(
            ErrorKind::Transient,
            "the same run is being started by another request",
        )
    };
    let _lock = directory.try_lock()?.ok_or_else(repeated)?;
    if let Ok(earlier) = directory.read() {
        return Ok(Some(earlier.run));
    }
    raylift_sys::files::aside(|| {
        StoredRequest {
            submission: new.submission,
            files,
        }
        .write(env, &directory)
    })?;
    directory.write(&record)?;
    Ok(Some(record.run))
}

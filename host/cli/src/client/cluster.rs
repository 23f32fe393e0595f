//! A cluster on a server, with the methods that commands use of one on this computer.

use std::sync::Mutex;
use std::time::Duration;

use raylift_core::hash::sha256_hex;
use raylift_core::plan::ClusterState;
use raylift_core::text::span;
use raylift_runtime::cluster::{
    ClusterFile, ClusterSource, ClusterUpload, Confirm, DownOptions, OpenOptions, ProtectedWork, Purpose, Removal,
    Status, Summary, UpOptions, Validation, WaitOptions,
};
use raylift_runtime::ray::jobs::Jobs;
use raylift_runtime::{Error, ErrorKind, Result, files, lock};
use raylift_server::wire::{DownRequest, ExecRequest, Match, Named, OperationOptions, PowerRequest, UpRequest};
use reqwest::Method;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::operation::result;
use super::{Client, EventStream, escape};

/// As a file's own `boot_timeout_s` is by default.
const WAIT: Duration = Duration::from_secs(900);

const UPLOADS_REMEMBERED: usize = 200;

pub(crate) struct Remote {
    pub(crate) client: Client,
    pub(crate) name: String,
    /// None where it was named, and no file was given.
    file: Option<ClusterUpload>,
    /// The server has no cluster of this name, or only one that another file describes.
    is_unknown: bool,
    open: OpenOptions,
    verbose: bool,
    /// The operation that was last started.
    pub(crate) operation: Mutex<Option<String>>,
}

impl Client {
    pub(crate) async fn cluster(&self, source: &ClusterSource, open: OpenOptions, verbose: bool) -> Result<Remote> {
        if open.locked {
            return Err(Error::new(
                ErrorKind::Usage,
                "`--locked` has no use on a server, which has the plugins that an admin has installed",
            ));
        }
        let (name, file) = match source {
            ClusterSource::Name(name) => open.check_fits_name(name).map(|()| (name.clone(), None))?,
            source => {
                self.launcher.parcel(source, &open.overrides).await.map(|file| (file.name.clone(), Some(file)))?
            }
        };
        let is_unknown = match file.as_ref().filter(|_| open.purpose == Purpose::Use) {
            Some(file) => {
                let path = format!("~/clusters/{}/match", escape(&name));
                !self.call::<Match>(Method::POST, &path, &file.sent).await?.matches
            }
            None => false,
        };
        Ok(Remote { client: self.clone(), name, file, is_unknown, open, verbose, operation: Mutex::default() })
    }

    pub(crate) async fn validate(&self, source: &ClusterSource) -> Result<Validation> {
        match self.launcher.parcel(source, &Default::default()).await {
            Ok(file) => self.call(Method::POST, "~/validate", &file.sent).await,
            Err(error) => error
                .file
                .clone()
                .map(|file| Validation { file, config: None, diagnostics: error.diagnostics.clone() })
                .ok_or(error),
        }
    }
}

impl Remote {
    pub(crate) fn path(&self, rest: &str) -> String {
        format!("~/clusters/{}{rest}", escape(&self.name))
    }

    /// Makes a request about the cluster, unless that would reach another one of its name.
    async fn if_known<T>(&self, request: impl Future<Output = Result<T>>) -> Result<T> {
        if self.is_unknown { Err(Error::unknown_cluster(&self.name)) } else { request.await }
    }

    /// A file describes a cluster that does not exist yet, and a bare name is more likely a slip.
    fn unless_unknown<T>(&self, outcome: Result<T>) -> Result<Option<T>> {
        match outcome {
            Err(error) if error.message == Error::unknown_cluster(&self.name).message => match self.file {
                Some(_) => Ok(None),
                None => Err(Error::new(
                    ErrorKind::Usage,
                    format!("`{}` is neither a file nor a cluster on `{}`", self.name, self.client.url()),
                )
                .hint("`raylift list` shows those, and `--no-server` is for a cluster of this computer's")),
            },
            outcome => outcome.map(Some),
        }
    }

    fn known<T>(&self, outcome: Result<T>) -> Result<T> {
        let absent = || {
            Error::new(ErrorKind::NotFound, format!("cluster `{}` is not running", self.name))
                .hint("start it with `raylift up`")
        };
        self.unless_unknown(outcome)?.ok_or_else(absent)
    }

    pub(crate) async fn get<T: DeserializeOwned>(&self, rest: &str) -> Result<T> {
        self.known(self.if_known(self.client.get(&self.path(rest))).await)
    }

    async fn uploaded(&self, file: &ClusterUpload) -> Result<ClusterFile> {
        let (client, mut sent) = (&self.client, file.sent.clone());
        for mount in file.mounts(&client.launcher.env) {
            let (typed, archive) = mount?;
            let digest = format!("sha256:{}", sha256_hex(&archive));
            let path = format!("~/uploads/{digest}");
            match client.get::<Named>(&path).await {
                Err(error) if error.kind == ErrorKind::NotFound => {
                    client.launcher.waiting(format!("uploading `{typed}`"));
                    let stored = client.json::<Named>(client.request(Method::PUT, &path).await?.body(archive)).await;
                    stored.map_err(|error| error.context(format!("cannot upload `{typed}`")))?
                }
                found => found?,
            };
            sent.uploads.insert(typed, digest);
        }
        if !sent.uploads.is_empty() {
            sent.earlier_uploads = Some(self.remember_uploads(sent.uploads.values())?);
        }
        Ok(sent)
    }

    /// Returns the digests that this machine has lately uploaded for the cluster, with these added.
    fn remember_uploads<'a>(&self, new: impl Iterator<Item = &'a String>) -> Result<Vec<String>> {
        let name = sha256_hex(format!("{}\n{}", self.client.url(), self.name));
        let path = self.client.launcher.env.dirs.state.join("copies").join(name);
        let earlier = files::optional(fs_err::read_to_string(&path))?.unwrap_or_default();
        let mut digests: Vec<_> = new.cloned().collect();
        let earlier: Vec<_> = earlier.lines().map(str::to_owned).filter(|old| !digests.contains(old)).collect();
        digests.extend(earlier.into_iter().take(UPLOADS_REMEMBERED));
        files::write_private(&path, digests.join("\n").as_bytes())?;
        Ok(digests)
    }

    fn leave(&self, dry_run: bool, adopt: bool, confirm: Option<&Confirm>) -> Result<OperationOptions> {
        match adopt {
            true => Err(Error::new(
                ErrorKind::Usage,
                "a server adopts nothing, and all members may change the tenant's clusters",
            )
            .hint("leave out `--adopt`")),
            false => Ok(OperationOptions { dry_run, ask: confirm.is_some(), verbose: self.verbose }),
        }
    }

    async fn operate<T: DeserializeOwned>(
        &self,
        action: &str,
        body: &impl Serialize,
        confirm: Option<&Confirm>,
    ) -> Result<T> {
        let id = self.if_known(self.client.submit(&self.path(&format!("/{action}")), body)).await?.id;
        *lock(&self.operation) = Some(id.clone());
        result(self.client.follow(&id, confirm, |event| self.client.launcher.emit(event.clone())).await?)
    }

    async fn up_request(&self, options: &UpOptions) -> Result<UpRequest> {
        Ok(UpRequest {
            leave: self.leave(options.dry_run, options.adopt, options.confirm.as_ref())?,
            file: if let Some(file) = &self.file { Some(self.uploaded(file).await?) } else { None },
            min_workers: self.open.overrides.min_workers,
            max_workers: self.open.overrides.max_workers,
            no_config_cache: self.open.no_config_cache,
            restart: options.restart,
            rerun_setup: options.rerun_setup,
            interrupt_jobs: options.interrupt_jobs,
            update: options.update,
            overwrite: options.overwrite,
            normal_shells: options.normal_shells,
            disable_usage_stats: options.disable_usage_stats,
            no_wait: options.no_wait,
            made_for: options.made_for.clone(),
            one_job: options.one_job,
            for_command: false,
        })
    }

    pub(crate) async fn up(&self, options: &UpOptions) -> Result<Summary> {
        self.known(self.operate("up", &self.up_request(options).await?, options.confirm.as_ref()).await)
    }

    /// What `--start` does.
    pub(crate) async fn start_for_command(&self, options: &UpOptions) -> Result<()> {
        let request = UpRequest { for_command: true, ..self.up_request(options).await? };
        self.known(self.operate::<Value>("up", &request, options.confirm.as_ref()).await).map(drop)
    }

    fn removal(&self, outcome: Result<Removal>) -> Result<Removal> {
        let none = Removal {
            name: self.name.clone(),
            changed: false,
            plan: Vec::new(),
            complete: true,
            searched: vec!["the server's records".into()],
        };
        Ok(self.unless_unknown(outcome)?.unwrap_or(none))
    }

    pub(crate) async fn down(&self, options: &DownOptions) -> Result<Removal> {
        let DownOptions { dry_run, workers_only, keep_min_workers, adopt, forget, spare, confirm } = options.clone();
        let request = DownRequest {
            leave: self.leave(dry_run, adopt, confirm.as_ref())?,
            workers_only,
            keep_min_workers,
            forget,
            made_for: None,
            unless_busy: spare != ProtectedWork::Nothing,
            own_job: if let ProtectedWork::WorkOtherThan(own) = spare { Some(own) } else { None },
        };
        self.removal(self.operate("down", &request, confirm.as_ref()).await)
    }

    pub(crate) async fn stop(&self, options: &DownOptions) -> Result<Removal> {
        let request = PowerRequest { leave: self.leave(options.dry_run, options.adopt, options.confirm.as_ref())? };
        self.removal(self.operate("stop", &request, options.confirm.as_ref()).await)
    }

    pub(crate) async fn start(&self, options: &UpOptions) -> Result<Summary> {
        let request = PowerRequest { leave: self.leave(options.dry_run, options.adopt, options.confirm.as_ref())? };
        self.known(self.operate("start", &request, options.confirm.as_ref()).await)
    }

    pub(crate) async fn require_made_for(&self, word: &str) -> Result<()> {
        let request = DownRequest {
            leave: self.leave(true, false, None)?,
            made_for: Some(word.to_owned()),
            ..DownRequest::default()
        };
        let id = self.client.submit(&self.path("/down"), &request).await?.id;
        self.removal(result(self.client.follow(&id, None, |_| {}).await?)).map(drop)
    }

    pub(crate) async fn status(&self) -> Result<Status> {
        let absent =
            || Status::bare(&self.name, self.file.as_ref().map_or("", |file| &file.provider), ClusterState::Absent);
        Ok(self.unless_unknown(self.if_known(self.client.get(&self.path(""))).await)?.unwrap_or_else(absent))
    }

    pub(crate) async fn wait(&self, options: WaitOptions) -> Result<Status> {
        let (mut since, mut shown, limit) = (Instant::now(), String::new(), options.timeout.unwrap_or(WAIT));
        loop {
            let mut status = self.status().await?;
            if status.state == ClusterState::Ready {
                let Some(Err(error)) = (if options.dashboard { Some(self.jobs().await) } else { None }) else {
                    return Ok(status);
                };
                (status.state, status.reason) = (ClusterState::Starting, Some(error.message.clone()));
                // A viewer cannot ask the dashboard.
                if error.kind == ErrorKind::Denied {
                    return Err(error.hint("`--no-dashboard` waits only for the nodes"));
                }
            }
            status.check_on_its_way()?;
            let words =
                format!("{}{}", status.state, status.reason.map(|reason| format!(": {reason}")).unwrap_or_default());
            if status.state == ClusterState::Queued && options.timeout.is_none() {
                since = Instant::now();
            } else if since.elapsed() > limit {
                return Err(Error::new(
                    ErrorKind::Timeout,
                    format!("after {}, cluster `{}` is {words}", span(limit), self.name),
                ));
            }
            if words != std::mem::replace(&mut shown, words.clone()) {
                self.client.launcher.waiting(words);
            }
            sleep(Duration::from_secs(1)).await;
        }
    }

    pub(crate) async fn jobs(&self) -> Result<Jobs> {
        // Through the relay, a refusal of the server's would read as one of Ray's.
        self.get::<Value>("/ray/api/version").await?;
        let url = format!("{}{}", self.client.url(), self.client.expand(&self.path("/ray")).await?);
        Ok(Jobs::through(&self.client.launcher, url.parse().expect("it was checked"), self.client.token()))
    }

    pub(crate) async fn exec(&self, request: &ExecRequest) -> Result<EventStream> {
        let request = self.client.with_body(Method::POST, &self.path("/exec"), request).await?;
        self.known(self.if_known(self.client.lines(request)).await)
    }

    /// With `follow`, it asks again every second.
    pub(crate) async fn monitor(&self, last: usize, follow: bool, mut on_event: impl FnMut(Value)) -> Result<()> {
        let mut newest = None;
        loop {
            let events: Vec<Value> = self.get("/events?controller=true").await?;
            let known =
                newest.as_ref().map(|newest| events.iter().rposition(|event| event == newest).map_or(0, |at| at + 1));
            events.iter().skip(known.unwrap_or(events.len().saturating_sub(last))).cloned().for_each(&mut on_event);
            if !follow || (known.is_some() && events.is_empty()) {
                return Ok(());
            }
            newest = Some(json!(events.last()));
            sleep(Duration::from_secs(1)).await;
        }
    }
}

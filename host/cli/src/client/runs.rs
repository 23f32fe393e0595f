//! Runs that a server watches.

use std::io::{Seek, Write};

use async_trait::async_trait;
use raylift_core::api::server::Named;
use raylift_core::api::{
    Error, ErrorKind, Question, QuestionKind, Result, Run, RunCursor, RunOptions, RunOutput,
    RunRequest, RunStarted,
};
use raylift_remote::node::transfer::Downloaded;
use raylift_runtime::{
    Confirm, JobDownload, NewRun, Runs, is_whole_download, package_upload, unpack_files,
};
use raylift_sys::{files, random_hex};
use reqwest::Method;
use serde_json::Value;

use super::cluster::Remote;
use super::{Client, escape, read};

fn path(id: &str, rest: &str) -> String {
    format!("~/runs/{}{rest}", escape(id))
}

impl Client {
    async fn run_request(&self, new: NewRun) -> Result<RunRequest> {
        let mut request = RunRequest {
            id: new.id.or_else(|| Some(random_hex::<5>())),
            clusters: Vec::new(),
            job: new.submission.body,
            packages: Default::default(),
            // The server has no use for a path on this machine.
            options: RunOptions {
                download_to: String::new(),
                ..new.options
            },
            dry_run: new.dry_run,
        };
        request
            .job
            .insert("submission_id".into(), new.submission.id.into());
        for (source, open) in new.clusters {
            request
                .clusters
                .push(Remote::open(self, &source, open).await?.for_run().await?);
        }
        for (name, contents) in new.submission.packages {
            let digest = self
                .upload("the job's files", package_upload(&name, &contents)?)
                .await?;
            request.packages.insert(name, digest);
        }
        Ok(request)
    }

    /// The request has the run's id, so a repeat after a lost reply starts no second one.
    async fn post_run(&self, request: &RunRequest) -> Result<RunStarted> {
        match self.call(Method::POST, "~/runs", request).await {
            Err(error) if error.is_retryable() && !request.dry_run => {
                tokio::time::sleep(std::time::Duration::from_secs(1)).await;
                let again = self.call(Method::POST, "~/runs", request).await;
                again.map_err(|error| {
                    error.also_hint("`raylift runs list` shows whether the run has begun")
                })
            }
            started => started,
        }
    }
}

#[async_trait]
impl Runs for Client {
    async fn start_run(&self, new: NewRun, confirm: Option<&Confirm>) -> Result<Option<Run>> {
        let request = self.run_request(new).await?;
        let dry_run = request.dry_run || confirm.is_some();
        let started = self
            .post_run(&RunRequest {
                dry_run,
                ..request.clone()
            })
            .await?;
        started
            .events
            .into_iter()
            .for_each(|event| self.catalog.reporter.emit(event));
        let Some(confirm) = confirm.cloned().filter(|_| !request.dry_run) else {
            return Ok(started.run);
        };
        match files::in_background(move || {
            confirm(&Question::new(QuestionKind::Apply, "Apply this plan?", []))
        })
        .await?
        {
            true => Ok(self.post_run(&request).await?.run),
            false => Err(Error::new(ErrorKind::Cancelled, "cancelled")),
        }
    }

    async fn list_runs(&self) -> Result<Vec<Run>> {
        self.all("~/runs", usize::MAX).await
    }

    async fn run(&self, id: &str) -> Result<Run> {
        self.get(&path(id, "")).await
    }

    async fn run_output(&self, id: &str, from: RunCursor) -> Result<RunOutput> {
        let events = from
            .events
            .map(|at| format!("&events={at}"))
            .unwrap_or_default();
        let request = self
            .request(
                Method::GET,
                &path(id, &format!("/output?log={}{events}", from.log)),
            )
            .await?;
        let bytes = self
            .send(request)
            .await?
            .bytes()
            .await
            .map_err(|error| self.silent(error))?;
        // A job's output is passed on as it is, with its colours.
        let reply: Value = serde_json::from_slice(&bytes).unwrap_or_default();
        let text = reply["text"].as_str().unwrap_or_default().to_owned();
        Ok(RunOutput {
            text,
            ..read(reply)?
        })
    }

    async fn cancel_run(&self, id: &str, discard_results: bool) -> Result<Run> {
        let path = path(id, &format!("/cancel?discard_results={discard_results}"));
        self.json(self.request(Method::POST, &path).await?).await
    }

    async fn remove_run(&self, id: &str, forget: bool) -> Result<()> {
        self.delete::<Named>(&path(id, &format!("?forget={forget}")))
            .await
            .map(drop)
    }

    async fn download_run(&self, id: &str, wanted: &JobDownload) -> Result<Downloaded> {
        let (run, env, wanted) = (
            self.run(id).await?,
            self.catalog.env.clone(),
            wanted.clone(),
        );
        let mut response = self
            .send(self.request(Method::GET, &path(id, "/files")).await?)
            .await?;
        files::private_dir(&env.dirs.cache)?;
        let mut archive = tempfile::tempfile_in(&env.dirs.cache)?;
        while let Some(chunk) = response.chunk().await.map_err(|error| self.silent(error))? {
            archive.write_all(&chunk)?;
        }
        archive.rewind()?;
        let (downloaded, is_whole) = files::in_background(move || {
            let downloaded = unpack_files(&env, &archive, &run, &wanted)?;
            let is_whole = is_whole_download(&run, &wanted, &downloaded);
            Result::<_>::Ok((downloaded, is_whole))
        })
        .await?;
        if is_whole {
            let confirm = self
                .request(Method::POST, &path(id, "/files/confirm"))
                .await?;
            self.catalog
                .reporter
                .tolerate(self.json::<Run>(confirm).await);
        }
        Ok(downloaded)
    }
}

//! `exec` and `submit` without a connection to the nodes: the command runs as a Ray job.

use std::sync::Arc;

use raylift_core::api::Result;
use raylift_core::shell::quote;
use raylift_ray::jobs::{Job, Jobs};
use raylift_ray::submission::{JobRequest, Submission};
use raylift_sys::UserScope;
use serde_json::{Map, Value};

use crate::service::ClusterService;

/// Printed before the command. Ray's own lines, which come before it, are left out.
const MARK: &str = "raylift: begin\n";

pub struct CommandJob {
    jobs: Jobs,
    id: String,
    /// The line in which Ray repeats the entry point.
    echo: String,
}

impl CommandJob {
    pub async fn submit(
        cluster: &dyn ClusterService,
        user: &Arc<UserScope>,
        submitter: &str,
        command: &str,
        runtime_env: Map<String, Value>,
    ) -> Result<Self> {
        // On one line, since Ray repeats it in the log at a moment of its own, and that line is left out too.
        let script = match command.contains(['\n', '\r']) {
            true => format!(
                "\"$(printf %b {})\"",
                quote(
                    &command
                        .replace('\\', "\\\\")
                        .replace('\n', "\\n")
                        .replace('\r', "\\r")
                )
            ),
            false => quote(command),
        };
        let entrypoint = format!("echo raylift: 'begin'; exec bash -c {script}");
        let request = JobRequest {
            entrypoint: entrypoint.clone(),
            id: None,
            runtime_env,
            fields: Map::new(),
            has_own_directory: false,
        };
        let (submission, jobs) = (
            Submission::pack(user, request).await?.by(submitter),
            cluster.jobs().await?,
        );
        let id = jobs.submit(&submission).await?.id;
        Ok(Self {
            echo: format!("Running entrypoint for job {id}: {entrypoint}\n"),
            jobs,
            id,
        })
    }

    /// Passes on the command's own output, until it ends. If it never began, it also returns what Ray printed.
    pub async fn follow(&self, mut on_text: impl FnMut(&str)) -> Result<(Job, String)> {
        let (mut text, mut has_begun) = (String::new(), false);
        let filter = |more: &str| {
            text += &more.replace(&self.echo, "");
            if let Some(at) = text.find(MARK).filter(|_| !has_begun) {
                (text, has_begun) = (text.split_off(at + MARK.len()), true);
            }
            if has_begun {
                on_text(&std::mem::take(&mut text));
            }
        };
        Ok((self.jobs.follow(&self.id, filter).await?, text))
    }

    pub async fn stop(&self) -> Result<()> {
        self.jobs.stop(&self.id, false).await.map(drop)
    }
}

//! What a job prints.
//!
//! The Jobs API reads a log as UTF-8, and fails at the first byte that is not. The State API then gives the file as it is.

use std::time::Duration;

use futures_util::StreamExt;
use http::Method;
use raylift_core::api::{Error, ErrorKind, Result};
use raylift_sys::backoff::Backoff;
use serde_json::Value;
use tokio::time::sleep;
use tokio_tungstenite::tungstenite::Message;

use super::{Job, Jobs, path};

/// The line ends as Python reads them, so that both APIs count the same bytes.
pub fn log_as_text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes)
        .replace("\r\n", "\n")
        .replace('\r', "\n")
}

impl Jobs {
    /// The end of a file among the logs of the node with this id, if Ray has it.
    pub async fn node_log(&self, node_id: &[u8], file: &str, lines: usize) -> Option<String> {
        let node_id = data_encoding::HEXLOWER.encode(node_id);
        self.log_file(&[
            ("node_id", &node_id),
            ("filename", file),
            ("lines", &lines.to_string()),
        ])
        .await
    }

    async fn log_file(&self, query: &[(&str, &str)]) -> Option<String> {
        let query = url::form_urlencoded::Serializer::new(String::new())
            .extend_pairs(query)
            .finish();
        let path = format!("/api/v0/logs/file?format=text&{query}");
        let (status, bytes) = self
            .dashboard
            .send(Method::GET, &path, Vec::new())
            .await
            .ok()?;
        // An older Ray reports its errors in the body.
        (status.is_success() && !bytes.starts_with(b"[get_logs]")).then(|| log_as_text(&bytes))
    }

    async fn raw_log(&self, id: &str) -> Option<String> {
        let node_id = self.find(id).await.ok()??.driver_node_id?;
        self.log_file(&[
            ("node_id", &node_id),
            ("submission_id", id),
            ("lines", "-1"),
        ])
        .await
    }

    /// All that the job has printed so far. Bytes that are not UTF-8 are replaced.
    pub async fn logs(&self, id: &str) -> Result<String> {
        let read = || async {
            match self
                .call::<Value>(Method::GET, &path(id, "/logs"), Vec::new())
                .await
            {
                Ok(reply) => Ok(reply.ok_or_else(|| self.missing(id))?["logs"]
                    .as_str()
                    .unwrap_or_default()
                    .to_owned()),
                Err(error) if error.kind == ErrorKind::NotFound => Err(error),
                Err(error) => self.raw_log(id).await.ok_or(error),
            }
        };
        self.with_retries(read).await
    }

    /// Passes on what the job prints, from its start, and gives the job once it has ended.
    pub async fn follow(&self, id: &str, mut on_text: impl FnMut(&str)) -> Result<Job> {
        let mut shown = 0;
        let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(5));
        loop {
            if self.get(id).await?.submission_id.is_none() {
                return Err(Error::new(
                    ErrorKind::Usage,
                    "Ray keeps logs only for jobs that were submitted",
                ));
            }
            let mut socket = self
                .with_retries(|| async { self.dashboard.socket(&path(id, "/logs/tail")).await })
                .await?;
            // Each connection starts from the beginning of the log.
            let mut read = 0;
            while let Some(Ok(message)) = socket.next().await {
                match message {
                    Message::Text(text) => {
                        on_text(text.get(shown.max(read) - read..).unwrap_or_default());
                        read += text.len();
                        shown = shown.max(read);
                    }
                    Message::Close(_) => break,
                    _ => {}
                }
            }
            // Ray closes the stream in the same way at the end of the job and at a byte that it cannot read.
            let job = self.get(id).await?;
            match self.logs(id).await {
                Ok(all) => {
                    let whole = if job.has_ended() {
                        all.len()
                    } else {
                        all.rfind('\n').map_or(0, |at| at + 1)
                    };
                    on_text(all.get(shown..whole).unwrap_or_default());
                    shown = shown.max(whole);
                }
                Err(error) => self.reporter.warn(
                    format!("the end of the job's output may be missing: {error}"),
                    None,
                ),
            }
            if job.has_ended() {
                return Ok(job);
            }
            sleep(backoff.next_wait()).await;
        }
    }
}

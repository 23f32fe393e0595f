//! Starting an operation on a server, and following it to its end.

use std::time::Duration;

use raylift_core::api::server::{Answer, Operation};
use raylift_core::api::{Error, ErrorKind, Event, Question, QuestionKind, Result};
use raylift_runtime::Confirm;
use raylift_sys::{files, random_hex};
use reqwest::Method;
use serde::Serialize;
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::{Client, escape, read};

/// A server may be restarting.
const OUTAGE: Duration = Duration::from_secs(120);
const AGAIN_AFTER: Duration = Duration::from_millis(300);
const TRIES: u32 = 4;

impl Client {
    /// Where a reply is lost, the key keeps a repeat from starting a second one.
    pub(super) async fn submit(&self, path: &str, body: &impl Serialize) -> Result<Operation> {
        let (key, mut tries) = (random_hex::<16>(), 1);
        loop {
            match self
                .json(
                    self.with_body(Method::POST, path, body)
                        .await?
                        .header("idempotency-key", &key),
                )
                .await
            {
                Err(error) if error.kind == ErrorKind::Transient && tries < TRIES => {
                    sleep(AGAIN_AFTER * tries).await
                }
                outcome => return outcome,
            }
            tries += 1;
        }
    }

    pub(crate) async fn cancel(&self, id: &str) -> Result<Operation> {
        self.call(
            Method::POST,
            &format!("~/operations/{}/cancel", escape(id)),
            &json!({}),
        )
        .await
    }

    async fn answer(&self, id: &str, question: String, confirm: &Confirm) -> Result<()> {
        let confirm = confirm.clone();
        let answer = files::in_background(move || {
            confirm(&Question::new(QuestionKind::Other, question, []))
        })
        .await;
        let yes = *answer.as_ref().unwrap_or(&false);
        let sent = self
            .call::<Operation>(
                Method::POST,
                &format!("~/operations/{}/answer", escape(id)),
                &Answer { yes },
            )
            .await;
        // Where it has ended meanwhile or will ask again, its events say so.
        answer.and(sent.map(drop).or_else(|error| {
            if matches!(error.kind, ErrorKind::Conflict | ErrorKind::Transient) {
                Ok(())
            } else {
                Err(error)
            }
        }))
    }

    /// Gives it once it has ended. Without `confirm`, a question is left to someone else.
    pub(crate) async fn follow(
        &self,
        id: &str,
        confirm: Option<&Confirm>,
        show: impl Fn(&Event),
    ) -> Result<Operation> {
        let (mut after, mut heard) = (0, Instant::now());
        loop {
            let request = self
                .request(
                    Method::GET,
                    &format!("~/operations/{}/events?after={after}", escape(id)),
                )
                .await?;
            let mut lines = match self.lines(request).await {
                Ok(lines) => lines,
                Err(error) if error.kind != ErrorKind::Transient => return Err(error),
                Err(error) if heard.elapsed() > OUTAGE => {
                    return Err(error.hint(format!(
                        "the operation goes on when the server does: `raylift operation follow {id}` shows it"
                    )));
                }
                Err(_) => {
                    show(&Event::Waiting {
                        message: "waiting for the server".into(),
                    });
                    sleep(heard.elapsed().clamp(AGAIN_AFTER, OUTAGE / 20)).await;
                    continue;
                }
            };
            while let Some(mut event) = lines.next().await {
                (after, heard) = (event["number"].as_u64().unwrap_or(after), Instant::now());
                match (event["event"].as_str(), confirm) {
                    (Some("end"), _) => return read(event["operation"].take()),
                    (Some("question"), Some(confirm)) => {
                        self.answer(id, read(event["question"].take())?, confirm)
                            .await?
                    }
                    (Some("question"), None) => show(&Event::Waiting {
                        message: format!(
                            "it has asked: {}",
                            read::<String>(event["question"].take())?
                        ),
                    }),
                    // A newer server may have more kinds.
                    _ => read(event).iter().for_each(&show),
                }
            }
            sleep(AGAIN_AFTER).await;
        }
    }
}

pub(crate) fn result<T: serde::de::DeserializeOwned>(operation: Operation) -> Result<T> {
    operation
        .error
        .map_or(Ok(()), Err::<(), Error>)
        .and_then(|()| read(operation.result.unwrap_or_default()))
}

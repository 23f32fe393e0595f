//! Whether a job has failed because a node was lost.
//!
//! A program notices a lost node at once, but the GCS only after five health checks, of up to 13 s each.

use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::{StreamExt, stream};
use http::Method;
use raylift_core::api::Result;
use serde::Deserialize;
use serde_json::Value;
use tokio::time::{Instant, sleep};

use super::{Job, Jobs};

/// A program that cannot do without a lost node fails within this time of the loss.
const FAILS_WITHIN_MS: u64 = 600_000;
const NOTICED_WITHIN: Duration = Duration::from_secs(75);
/// Ray refuses more than ten calls of its State API at once.
const ASKED_AT_ONCE: usize = 4;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Node {
    node_id: String,
    state: String,
    state_message: Option<String>,
    is_head_node: bool,
    start_time_ms: Option<u64>,
    end_time_ms: Option<u64>,
}

impl Node {
    fn was_lost_by(&self, job: &Job) -> bool {
        let (start, end) = (
            job.start_time.unwrap_or_default(),
            job.end_time.unwrap_or_default(),
        );
        let window = start.max(end.saturating_sub(FAILS_WITHIN_MS))
            ..=end.saturating_add(NOTICED_WITHIN.as_millis() as u64);
        let was_idle = self
            .state_message
            .as_ref()
            .is_some_and(|why| why.starts_with("Terminated due to idle"));
        self.state == "DEAD" && !was_idle && self.end_time_ms.is_some_and(|at| window.contains(&at))
    }
}

impl Jobs {
    async fn nodes(&self) -> Result<Vec<Node>> {
        let reply: Option<Value> = self
            .call(
                Method::GET,
                "/api/v0/nodes?detail=true&limit=10000",
                Vec::new(),
            )
            .await?;
        Ok(
            Vec::deserialize(&reply.unwrap_or_default()["data"]["result"]["result"])
                .unwrap_or_default(),
        )
    }

    /// The dashboard asks the node's own agent for this.
    async fn answers(&self, node_id: String) -> bool {
        let path = format!("/api/v0/logs?glob=raylet.out&timeout=3&node_id={node_id}");
        matches!(
            self.call::<Value>(Method::GET, &path, Vec::new()).await,
            Ok(Some(_))
        )
    }

    /// Whether Ray lost a node, other than by scaling down, while the job ran and shortly before it ended. While a
    /// worker does not answer, it waits for Ray's verdict on that.
    pub fn lost_a_node<'a>(&'a self, job: &'a Job) -> BoxFuture<'a, Result<bool>> {
        Box::pin(async move {
            let deadline = Instant::now() + NOTICED_WITHIN;
            loop {
                let mut nodes = self.nodes().await?;
                if nodes.iter().any(|node| node.was_lost_by(job)) {
                    return Ok(true);
                }
                nodes.retain(|node| {
                    node.state == "ALIVE"
                        && !node.is_head_node
                        && node.start_time_ms <= job.end_time
                });
                let answers = stream::iter(nodes)
                    .map(|node| self.answers(node.node_id))
                    .buffer_unordered(ASKED_AT_ONCE);
                if answers.all(std::future::ready).await || Instant::now() >= deadline {
                    return Ok(false);
                }
                sleep(Duration::from_secs(2)).await;
            }
        })
    }
}

#[test]
fn only_a_death_near_the_jobs_end_counts() {
    let job = Job {
        start_time: Some(1_000_000),
        end_time: Some(2_000_000),
        ..Job::default()
    };
    let counts = |at: u64, why: &str| {
        let node = Node {
            state: "DEAD".into(),
            state_message: Some(why.into()),
            end_time_ms: Some(at),
            ..Node::default()
        };
        node.was_lost_by(&job)
    };
    assert_eq!(
        [1_100_000, 1_999_000, 2_065_000, 2_100_000].map(|at| counts(at, "Unexpected termination")),
        [false, true, true, false]
    );
    assert!(!counts(
        1_999_000,
        "Terminated due to idle (no Ray activity)"
    ));
}

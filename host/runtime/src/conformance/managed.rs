//! The rules for a managed provider, in the order in which they are checked. They make one cluster.

use std::sync::Arc;

use raylift_core::api::{ErrorKind, Result, WaitOptions};
use raylift_core::names::slug;
use raylift_core::plan::ClusterState;
use raylift_core::tags;
use raylift_core::text::quoted;
use raylift_plugin::capabilities::Fault;
use raylift_plugin::managed::{Change, Effect, Observation, ObservePurpose};
use raylift_sys::backoff::{MAX_RETRIES, Retries};
use raylift_sys::random_uuid;

use super::{FAULTS, ManagedTestCluster, RuleResult, Suite, broken, kind};
use crate::load::Purpose;
use crate::managed::ray::until_ready;
use crate::managed::remove::until_state;
use crate::managed::up::managed_tags;

pub(crate) const RULES: [(&str, &str); 14] = [
    (
        "prepare-repeats",
        "A second `prepare` finds nothing to change",
    ),
    (
        "starts-absent",
        "A new cluster is `absent`, its `diff` is a `create`, and planning makes nothing",
    ),
    ("render", "`render` gives objects, with no capabilities"),
    (
        "lost-reply",
        "An `apply` whose reply is lost is `transient`, and no refusal",
    ),
    (
        "becomes-ready",
        "After `apply` it comes to be `ready`, and Ray's dashboard lists its nodes",
    ),
    ("diff-is-empty", "Once it is ready, `diff` is empty"),
    (
        "apply-repeats",
        "The first `apply` again makes no second cluster, and restarts nothing",
    ),
    ("creator", "Its `raylift-creator` is the account in use"),
    (
        "observe-is-whole",
        "Where the platform fails, `observe` fails or says `unknown`",
    ),
    (
        "typed-errors",
        "HTTP 401 is `denied`, 429 `throttled`, and 503 or no reply `transient`",
    ),
    ("discovery", "`list-clusters` has it once"),
    (
        "isolation",
        "A cluster with a like name is `absent`, and deleting that leaves this one",
    ),
    ("suspend", "It stops and starts, and either may be repeated"),
    ("delete", "`delete` makes it `absent`, and may be repeated"),
];

pub(crate) struct ManagedRules<'a> {
    suite: &'a Suite,
    main: Option<Arc<ManagedTestCluster>>,
    /// From before the cluster existed.
    first: Option<(Observation, Vec<Change>)>,
    key: String,
}

fn is_in(seen: &Observation, wanted: ClusterState) -> Result<()> {
    if seen.state == wanted {
        return Ok(());
    }
    broken(format!(
        "it should be `{wanted}`, and is `{}`: {}",
        seen.state,
        seen.reason.as_deref().unwrap_or("")
    ))
}

impl ManagedTestCluster {
    async fn state(&self) -> Result<Observation> {
        self.provider().observe(ObservePurpose::Status, true).await
    }

    async fn plan(&self) -> Result<(Observation, Vec<Change>)> {
        let seen = self.provider().observe(ObservePurpose::Plan, true).await?;
        let changes = self.provider().guest.diff(&seen).await?;
        Ok((seen, changes))
    }

    async fn apply(&self, (seen, changes): (Observation, Vec<Change>), key: &str) -> Result<()> {
        let (provider, tags, key) = (
            self.provider().clone(),
            managed_tags(self.cluster(), None),
            key.to_owned(),
        );
        self.made.change(|_| {})?;
        self.to_its_end(async move { provider.apply(&seen, &changes, &tags, &key).await })
            .await
    }

    async fn ready(&self) -> Result<()> {
        let options = WaitOptions {
            timeout: None,
            dashboard: true,
        };
        until_ready(self.cluster(), self.state().await?, options)
            .await
            .map(drop)
    }

    pub(super) async fn clean_up_managed(&self) -> Result<()> {
        if !self.begin_clean_up().await? {
            return Ok(());
        }
        let name = self.cluster.name();
        let deleted = async {
            self.provider().delete().await?;
            match until_state(self.cluster(), ClusterState::Absent).await {
                // Where `observe` crashes, the word of `delete` has to do.
                Err(error) if error.kind == ErrorKind::Plugin => Ok(()),
                gone => gone.map(drop),
            }
        };
        deleted
            .await
            .map_err(|error| error.context(format!("cluster `{name}` may still exist")))?;
        self.cluster.store.forget(name.as_str())
    }
}

impl<'a> ManagedRules<'a> {
    pub(crate) fn new(suite: &'a Suite) -> Self {
        Self {
            suite,
            main: None,
            first: None,
            key: random_uuid(),
        }
    }

    pub(crate) async fn check(&mut self, rule: &str) -> RuleResult {
        let main = match self.main.clone() {
            Some(main) => main,
            None => self
                .main
                .insert(self.suite.managed_subject().await?)
                .clone(),
        };
        match rule {
            "lost-reply" => return self.lost_reply(&main).await,
            "observe-is-whole" | "typed-errors" => {
                return failing_looks(&main, rule == "typed-errors").await;
            }
            "discovery" => return discovery(&main).await,
            "suspend" => return suspend(&main).await,
            "prepare-repeats" => main.prepare_repeats().await,
            "starts-absent" => self.starts_absent(&main).await,
            "render" => render(&main).await,
            "becomes-ready" => self.becomes_ready(&main).await,
            "diff-is-empty" => diff_is_empty(&main).await,
            "apply-repeats" => self.apply_repeats(&main).await,
            "creator" => creator(&main).await,
            "isolation" => self.isolation(&main).await,
            _ => delete(&main).await,
        }
        .map(|()| None)
    }

    async fn starts_absent(&mut self, main: &ManagedTestCluster) -> Result<()> {
        let (seen, changes) = self.first.insert(main.plan().await?);
        is_in(seen, ClusterState::Absent)?;
        if !changes.iter().any(|change| change.effect == Effect::Create) {
            return broken(format!(
                "its `diff` is {}",
                quoted(changes.iter().map(|change| &change.reason))
            ));
        }
        is_in(&main.state().await?, ClusterState::Absent)
    }

    /// Each request that may change something is struck in turn, until one has made the cluster.
    async fn lost_reply(&self, main: &ManagedTestCluster) -> RuleResult {
        let (mut spares, mut left) = (0, usize::MAX);
        for _ in 0..32 {
            let plan = main.plan().await?;
            // What an earlier try has made is not sent again.
            spares = if plan.1.len() < left { 0 } else { spares + 1 };
            left = plan.1.len();
            match main
                .under(Fault::LostReply, spares, main.apply(plan, &self.key))
                .await
            {
                None => break,
                Some(Err(error)) if error.kind == ErrorKind::Denied => return Err(error),
                Some(Err(error)) if !error.is_retryable() => {
                    return broken(format!("it answers `{}`: {error}", kind(&error)));
                }
                Some(_) if main.state().await?.state != ClusterState::Absent => return Ok(None),
                Some(_) => {}
            }
        }
        Ok(Some("no request whose reply was lost made the cluster"))
    }

    async fn becomes_ready(&self, main: &ManagedTestCluster) -> Result<()> {
        let mut retries = Retries::new(MAX_RETRIES);
        loop {
            let plan = main.plan().await?;
            match if plan.1.is_empty() {
                Ok(())
            } else {
                main.apply(plan, &self.key).await
            } {
                Err(error) if retries.allow(&error).await => {}
                applied => break applied?,
            }
        }
        main.ready().await
    }

    async fn apply_repeats(&self, main: &ManagedTestCluster) -> Result<()> {
        let ids = |seen: Observation| {
            (
                seen.state,
                seen.nodes
                    .into_iter()
                    .map(|node| node.id)
                    .collect::<Vec<_>>(),
            )
        };
        let (before, first) = (
            ids(main.state().await?),
            self.first.clone().expect("an earlier rule has planned"),
        );
        main.apply(first, &self.key).await.or_else(|error| {
            if error.is_retryable() {
                Ok(())
            } else {
                Err(error)
            }
        })?;
        let after = ids(main.state().await?);
        if after != before {
            return broken(format!(
                "it was `{}` with {}, and is `{}` with {}",
                before.0,
                quoted(before.1),
                after.0,
                quoted(after.1)
            ));
        }
        discovery(main).await.map(drop)
    }

    async fn isolation(&self, main: &ManagedTestCluster) -> Result<()> {
        // The suite's own name starts with the one, and the other starts with it.
        let name = &self.suite.names[0];
        for other in [&name[..name.len() - 1], &self.suite.names[1]] {
            let provider = self
                .suite
                .open_managed(other, Purpose::Use)
                .await?
                .location
                .provider
                .clone();
            let seen = provider.observe(ObservePurpose::Status, true).await?;
            is_in(&seen, ClusterState::Absent)
                .map_err(|error| error.context(format!("for cluster `{other}`")))?;
            provider.delete().await?;
        }
        is_in(&main.state().await?, ClusterState::Ready)
    }
}

async fn render(main: &ManagedTestCluster) -> Result<()> {
    let objects = main.provider().guest.render().await?;
    if objects.is_empty() || !objects.iter().all(serde_json::Value::is_object) {
        broken("it gives no list of objects")
    } else {
        Ok(())
    }
}

async fn diff_is_empty(main: &ManagedTestCluster) -> Result<()> {
    let (_, changes) = main.plan().await?;
    let words = |change: &Change| {
        format!(
            "{} {} -> {} {}",
            change.path, change.before, change.after, change.reason
        )
    };
    if changes.is_empty() {
        Ok(())
    } else {
        broken(format!(
            "it still has {}",
            quoted(changes.iter().map(words))
        ))
    }
}

async fn creator(main: &ManagedTestCluster) -> Result<()> {
    match (
        main.state().await?.tags.get(tags::CREATOR),
        main.cluster().creator(),
    ) {
        (Some(found), own) if slug(found, 63) == own => Ok(()),
        (found, own) => broken(format!(
            "it should be `{own}`, and is {}",
            found.map_or("missing".into(), |found| format!("`{found}`"))
        )),
    }
}

async fn failing_looks(main: &ManagedTestCluster, by_kind: bool) -> RuleResult {
    let mut skipped = Some("its `observe` uses neither HTTP nor SSH");
    for ((fault, words, wanted), spares) in FAULTS
        .into_iter()
        .flat_map(|fault| [(fault, 0), (fault, 1)])
    {
        let Some(outcome) = main
            .under(
                fault,
                spares,
                main.provider().guest.observe(ObservePurpose::Status),
            )
            .await
        else {
            continue;
        };
        skipped = None;
        match outcome {
            Err(error) if by_kind && error.kind != wanted => {
                return broken(format!(
                    "for {words} it answers `{}`: {error}",
                    kind(&error)
                ));
            }
            Ok(seen) if matches!(seen.state, ClusterState::Absent | ClusterState::Stopped) => {
                return broken(format!(
                    "for {words} it says `{}` of a cluster that is running",
                    seen.state
                ));
            }
            _ => {}
        }
    }
    Ok(skipped)
}

async fn discovery(main: &ManagedTestCluster) -> RuleResult {
    let Some(found) = main
        .provider()
        .discover(&main.cluster().config().json()["provider"])
        .await?
    else {
        return Ok(Some("it does not export `discovery`"));
    };
    match found
        .iter()
        .filter(|found| found.name == main.cluster().name().as_str())
        .count()
    {
        1 => Ok(None),
        other => broken(format!("it lists {other} clusters of that name")),
    }
}

async fn suspend(main: &ManagedTestCluster) -> RuleResult {
    if !main.cluster().location.plugin.can_suspend {
        return Ok(Some("it does not export `suspend`"));
    }
    for (on, state) in [(false, ClusterState::Stopped), (true, ClusterState::Ready)] {
        main.provider().power(on, &[]).await?;
        if on {
            main.ready().await?
        } else {
            until_state(main.cluster(), state).await?
        }
        main.provider()
            .power(on, &[])
            .await
            .map_err(|error| error.context("when it is repeated"))?;
        is_in(&main.state().await?, state)?;
    }
    Ok(None)
}

async fn delete(main: &ManagedTestCluster) -> Result<()> {
    main.provider().delete().await?;
    until_state(main.cluster(), ClusterState::Absent)
        .await
        .map_err(|error| {
            error.hint(
                "a second cluster of this name would show here, if a repeated `apply` has made one",
            )
        })?;
    main.provider()
        .delete()
        .await
        .map_err(|error| error.context("for a cluster that is gone"))
}

//! The rules, in the order in which they are checked. Each leaves the machines that the next needs.

use std::sync::Arc;

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::manifest::Reach;
use raylift_core::plan::MachineState;
use raylift_core::tags::{self, Tags};
use raylift_core::text::quoted;
use raylift_plugin::capabilities::Fault;
use raylift_plugin::machine::{Access, CallProgress, Machine, Unit};
use raylift_sys::random_uuid;

use super::{FAULTS, RuleResult, Suite, TestCluster, broken, ids, kind};

pub(crate) const RULES: [(&str, &str); 17] = [
    (
        "prepare-repeats",
        "A second `prepare` finds nothing to change",
    ),
    ("list-starts-empty", "A new cluster has no machines"),
    (
        "lost-reply",
        "A `create` whose reply is lost is `transient`, and no refusal",
    ),
    (
        "create-is-listed",
        "Each unit becomes one machine, listed within `list_lag_ms`",
    ),
    (
        "create-repeats",
        "A repeated `create` gives the same machines",
    ),
    ("create-tags", "A machine has the tags of its unit"),
    (
        "machines-run",
        "Machines come to run, with an address and the manifest's `reach`",
    ),
    ("head-only", "A list of the head alone has the head"),
    (
        "set-tags",
        "`set-tags` changes the named tags of one machine, and keeps the others",
    ),
    (
        "list-is-whole",
        "Where the platform fails, `list` fails or says `unknown`",
    ),
    (
        "typed-errors",
        "HTTP 401 is `denied`, 429 `throttled`, and 503 or no reply `transient`",
    ),
    (
        "suspend",
        "Stopped machines stay listed, and start again with their tags",
    ),
    (
        "terminate",
        "`terminate` removes the named machines, and no other",
    ),
    (
        "terminate-repeats",
        "Terminating what is gone is no error, and tagging it is `not-found`",
    ),
    (
        "name-is-reusable",
        "A terminated machine's name can be created again",
    ),
    (
        "isolation",
        "Clusters with like names see and remove only their own machines",
    ),
    (
        "terminate-batch",
        "One `terminate` removes all its machines, also after one that is gone",
    ),
];

pub(crate) struct MachineRules<'a> {
    suite: &'a Suite,
    main: Option<Arc<TestCluster>>,
    /// The head and, if the file has workers, one of them.
    units: Vec<Unit>,
    ids: Vec<String>,
    gone: Vec<String>,
}

fn find<'a>(machines: &'a [Machine], id: &str) -> Result<&'a Machine> {
    machines
        .iter()
        .find(|machine| machine.id == id)
        .map_or_else(|| broken(format!("`{id}` is not listed")), Ok)
}

fn has_tags(machine: &Machine, wanted: &Tags) -> Result<()> {
    match wanted
        .iter()
        .find(|(key, value)| machine.tag(key).unwrap_or_default() != *value)
    {
        Some((key, value)) => {
            let found = machine
                .tag(key)
                .map_or("missing".to_owned(), |found| format!("`{found}`"));
            broken(format!(
                "the tag `{key}` of `{}` should be `{value}`, and is {found}",
                machine.id
            ))
        }
        None => Ok(()),
    }
}

/// Those that are on their way out may linger.
fn exactly(machines: &[Machine], wanted: &[String]) -> Result<()> {
    let live: Vec<_> = machines
        .iter()
        .filter(|machine| machine.state != MachineState::Terminating)
        .cloned()
        .collect();
    if live.len() == wanted.len() && ids(&live) == wanted.iter().map(String::as_str).collect() {
        return Ok(());
    }
    let names = |names: String| {
        if names.is_empty() {
            "nothing".to_owned()
        } else {
            names
        }
    };
    broken(format!(
        "the list should have {}, and has {}",
        names(quoted(wanted)),
        names(quoted(live.iter().map(|one| &one.id)))
    ))
}

impl TestCluster {
    async fn until_state(
        &self,
        ids: &[String],
        state: MachineState,
        what: &str,
    ) -> Result<Vec<Machine>> {
        let has_state = |machines: &[Machine], id: &String| match find(machines, id)? {
            failed if failed.state == MachineState::Failed => broken(format!(
                "`{id}` has failed: {}",
                failed.reason.as_deref().unwrap_or_default()
            )),
            machine => Ok(machine.state == state),
        };
        self.until(what, |machines| {
            ids.iter()
                .try_fold(true, |all, id| Ok(has_state(machines, id)? && all))
        })
        .await
    }

    async fn remove(&self, gone: &[String]) -> Result<Vec<Machine>> {
        self.provider().terminate(gone).await?;
        let left = self
            .until("not all are gone", |machines| {
                Ok(!machines.iter().any(|machine| gone.contains(&machine.id)))
            })
            .await?;
        self.made
            .change(|record| record.ids.retain(|id| !gone.contains(id)))?;
        Ok(left)
    }
}

impl<'a> MachineRules<'a> {
    pub(crate) fn new(suite: &'a Suite) -> Self {
        Self {
            suite,
            main: None,
            units: Vec::new(),
            ids: Vec::new(),
            gone: Vec::new(),
        }
    }

    pub(crate) async fn check(&mut self, rule: &str) -> RuleResult {
        let main = match self.main.clone() {
            Some(main) => main,
            None => self.main.insert(self.suite.subject(0).await?).clone(),
        };
        match rule {
            "lost-reply" => return self.lost_reply(&main).await,
            "list-is-whole" | "typed-errors" => {
                return self.failing_lists(&main, rule == "typed-errors").await;
            }
            "isolation" => return self.isolation(&main).await,
            "suspend" => return self.suspend(&main).await,
            "prepare-repeats" => self.prepare_repeats(&main).await,
            "list-starts-empty" => exactly(&main.list().await?, &[]),
            "create-is-listed" => self.create_is_listed(&main).await,
            "create-repeats" => self.create_repeats(&main).await,
            "create-tags" => self.have_their_tags(&main.list().await?),
            "machines-run" => self.machines_run(&main).await,
            "head-only" => find(&main.provider().list(true, true).await?, &self.ids[0]).map(drop),
            "set-tags" => self.set_tags(&main).await,
            "terminate" => exactly(
                &main.remove(self.last()).await?,
                &self.ids[..self.ids.len() - 1],
            ),
            "terminate-repeats" => self.terminate_repeats(&main).await,
            "name-is-reusable" => self.name_is_reusable(&main).await,
            _ => self.terminate_batch(&main).await,
        }
        .map(|()| None)
    }

    fn last(&self) -> &[String] {
        &self.ids[self.ids.len() - 1..]
    }

    async fn prepare_repeats(&mut self, main: &TestCluster) -> Result<()> {
        let types = &main.cluster().config().available_node_types;
        let worker = types
            .iter()
            .find(|(_, limits)| limits.max_workers > 0)
            .map(|(name, _)| name.as_str());
        self.units = [None]
            .into_iter()
            .chain(worker.map(Some))
            .map(|of| main.unit(of))
            .collect::<Result<_>>()?;
        main.prepare_repeats().await
    }

    /// The next rule shows that the repeat which follows makes no twin.
    async fn lost_reply(&self, main: &TestCluster) -> RuleResult {
        if main.cluster().location.manifest().requests.http.is_empty() {
            return Ok(Some("it uses no HTTP"));
        }
        // A request that only reads may come first, so later ones are struck until one has made a machine.
        // Each is tried twice, since the platform may have throttled it.
        main.made.note_sending(&self.units)?;
        for spares in (0..4).flat_map(|spares| [spares; 2]) {
            let (guest, units) = (main.provider().guest.clone(), self.units.clone());
            let create = main.to_its_end(async move { guest.create(&units, None).await });
            let errors = match main.under(Fault::LostReply, spares, create).await {
                None => break,
                Some(Ok(CallProgress::Done(results))) => {
                    results.into_iter().filter_map(Result::err).collect()
                }
                Some(other) => Vec::from_iter(other.err()),
            };
            if let Some(error) = errors
                .iter()
                .find(|error| !error.may_yet_arrive() || error.kind == ErrorKind::Plugin)
            {
                return if error.kind == ErrorKind::Denied {
                    Err(error.clone())
                } else {
                    broken(format!("it answers `{}`: {error}", kind(error)))
                };
            } else if !main.settled().await?.is_empty() {
                return Ok(None);
            }
        }
        Ok(Some("no request whose reply was lost made a machine"))
    }

    async fn create_is_listed(&mut self, main: &TestCluster) -> Result<()> {
        self.ids = main.create(&self.units).await?;
        let machines = main.settled().await?;
        self.ids
            .iter()
            .try_for_each(|id| find(&machines, id).map(drop))
            .map_err(|error| {
                error.hint(
                    "if the platform lists new machines late, set `list_lag_ms` in the manifest",
                )
            })?;
        let twins = "after a lost reply the host sends `create` again, which must find the first machine: see `create-repeats`";
        exactly(&machines, &self.ids).map_err(|error| error.hint(twins))
    }

    async fn create_repeats(&self, main: &TestCluster) -> Result<()> {
        // Another machine has no record of the keys.
        let rekeyed: Vec<_> = self
            .units
            .iter()
            .map(|unit| Unit {
                key: random_uuid(),
                ..unit.clone()
            })
            .collect();
        for (units, how) in [
            (&self.units, "the same key"),
            (&rekeyed, "the same name and a new key"),
        ] {
            let again = main
                .create(units)
                .await
                .map_err(|error| error.context(format!("with {how}")))?;
            if again != self.ids {
                return broken(format!(
                    "with {how} it gives {} in place of {}",
                    quoted(again),
                    quoted(&self.ids)
                ));
            }
        }
        exactly(&main.settled().await?, &self.ids)
    }

    fn have_their_tags(&self, machines: &[Machine]) -> Result<()> {
        self.ids
            .iter()
            .zip(&self.units)
            .try_for_each(|(id, unit)| has_tags(find(machines, id)?, &unit.tags))
    }

    async fn machines_run(&self, main: &TestCluster) -> Result<()> {
        for machine in main
            .until_state(&self.ids, MachineState::Running, "not all are running")
            .await?
        {
            let needs_way_in = main
                .cluster()
                .location
                .manifest()
                .reach_of(machine.is_head())
                != Reach::None;
            if machine.ip().is_none() {
                return broken(format!(
                    "`{}` is running, but has no host with an `ip`",
                    machine.id
                ));
            } else if needs_way_in
                && machine
                    .hosts
                    .iter()
                    .any(|host| matches!(host.access, Access::None))
            {
                return broken(format!("`{}` is running, but has no `access`", machine.id));
            }
        }
        Ok(())
    }

    async fn set_tags(&mut self, main: &TestCluster) -> Result<()> {
        // An empty value is how the host says that a step is undone.
        for (files, setup) in [("one", "two"), ("three", "")] {
            let changes = tags::from([(tags::FILES, files), (tags::SETUP, setup)]);
            main.provider().set_tags(&self.ids[0], &changes).await?;
            self.units[0].tags.extend(changes);
            for other in &mut self.units[1..] {
                other.tags.entry(tags::FILES.into()).or_default();
            }
            self.have_their_tags(&main.settled().await?)?;
        }
        Ok(())
    }

    async fn failing_lists(&self, main: &TestCluster, by_kind: bool) -> RuleResult {
        let mut skipped = Some("its `list` uses neither HTTP nor SSH");
        // From the first request on, and from the second, as for a later page.
        for ((fault, words, wanted), spares) in FAULTS
            .into_iter()
            .flat_map(|fault| [(fault, 0), (fault, 1)])
        {
            let Some(outcome) = main
                .under(fault, spares, main.provider().guest.list(false))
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
                Ok(machines) if machines.len() < self.ids.len() => {
                    return broken(format!(
                        "for {words} it lists {} of {}, and the rest would be taken for gone",
                        machines.len(),
                        self.ids.len()
                    ));
                }
                _ => {}
            }
        }
        Ok(skipped)
    }

    async fn isolation(&self, main: &TestCluster) -> RuleResult {
        let other = self.suite.subject(1).await?;
        let about = |subject: &TestCluster, error: Error| {
            error.context(format!("for cluster `{}`", subject.cluster().name()))
        };
        exactly(&other.list().await?, &[]).map_err(|error| about(&other, error))?;
        // Where the head has one place, the second cluster can have only a worker.
        for worker_type in self
            .units
            .iter()
            .map(|unit| (!unit.head).then_some(unit.node_type.as_str()))
        {
            let made = match other.create(&[other.unit(worker_type)?]).await {
                Err(error) if matches!(error.kind, ErrorKind::NoCapacity | ErrorKind::Quota) => {
                    continue;
                }
                made => made?,
            };
            exactly(&other.settled().await?, &made).map_err(|error| about(&other, error))?;
            exactly(&main.list().await?, &self.ids).map_err(|error| about(main, error))?;
            other.remove(&made).await?;
            return exactly(&main.list().await?, &self.ids)
                .map(|()| None)
                .map_err(|error| about(main, error));
        }
        Ok(Some("there is no capacity for a second cluster's machine"))
    }

    async fn suspend(&self, main: &TestCluster) -> RuleResult {
        if !main.cluster().location.plugin.can_suspend {
            return Ok(Some("it does not export `suspend`"));
        }
        for (on, state, what) in [
            (false, MachineState::Stopped, "it is not stopped"),
            (true, MachineState::Running, "it does not run again"),
        ] {
            main.provider().power(on, self.last()).await?;
            main.until_state(self.last(), state, what).await?;
            main.provider()
                .power(on, self.last())
                .await
                .map_err(|error| error.context("when it is repeated"))?;
            self.have_their_tags(&main.settled().await?)?;
        }
        Ok(None)
    }

    async fn terminate_repeats(&self, main: &TestCluster) -> Result<()> {
        main.provider()
            .terminate(self.last())
            .await
            .map_err(|error| error.context("for a machine that is gone"))?;
        match main
            .provider()
            .set_tags(&self.last()[0], &tags::from([(tags::FILES, "four")]))
            .await
        {
            Err(error) if error.kind == ErrorKind::NotFound => Ok(()),
            Err(error) => broken(format!("`set-tags` answers `{}`: {error}", kind(&error))),
            Ok(()) => broken("`set-tags` succeeds for a machine that is gone"),
        }
    }

    async fn terminate_batch(&self, main: &TestCluster) -> Result<()> {
        let mut all = self.gone.clone();
        all.retain(|id| !self.ids.contains(id));
        main.remove(&[all, self.ids.clone()].concat())
            .await
            .map(drop)
    }

    async fn name_is_reusable(&mut self, main: &TestCluster) -> Result<()> {
        let again: Vec<_> = self
            .units
            .last()
            .into_iter()
            .map(|unit| Unit {
                key: random_uuid(),
                ..unit.clone()
            })
            .collect();
        self.gone.extend(self.ids.pop());
        self.ids.extend(main.create(&again).await?);
        exactly(&main.settled().await?, &self.ids)
    }
}

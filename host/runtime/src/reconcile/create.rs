//! Creating machines.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::time::Duration;

use raylift_core::api::{ErrorKind, Result};
use raylift_core::config::fill_in;
use raylift_core::config::references::{Syntax, expand_secrets, expand_secrets_in};
use raylift_core::hash::ray_launch_hash;
use raylift_core::names::unit_name;
use raylift_core::plan::{Action, NodeRole, Step, Touched};
use raylift_core::shell::exports;
use raylift_core::tags::{self, Tags};
use raylift_core::tenancy::Usage;
use raylift_plugin::machine::Unit;
use raylift_sys::{lock, random_uuid, secrets};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::Reconciliation;
use super::progress::JoinInfo;
use crate::hosting::requested::RequestedMachine;
use crate::machines::requested::{Requests, slot_of};
use crate::machines::usage::{node_size, size_tag};

/// For this long, a zone that had no capacity is the last choice.
const ZONE_RESTS: Duration = Duration::from_secs(300);

impl Reconciliation {
    pub(crate) fn role(&self, step: &Step) -> &NodeRole {
        let worker = self
            .desired
            .workers
            .iter()
            .find(|role| !step.head && role.node_type == step.node_type);
        worker.unwrap_or(&self.desired.head)
    }

    /// Whether the step makes a worker that is told at once which head to join.
    pub(crate) fn is_made_for_head(&self, step: &Step) -> bool {
        step.action == Action::Create && !step.head && self.role(step).self_starting
    }

    /// The tags that say which node of which cluster a machine is.
    pub(crate) fn identity_tags(&self, step: &Step, cluster_id: &str) -> Tags {
        tags::from([
            (tags::CLUSTER, self.cluster.platform_name().as_str()),
            (tags::KIND, if step.head { "head" } else { "worker" }),
            (tags::NODE_TYPE, &step.node_type),
            (tags::FORMAT, &tags::CURRENT_FORMAT.to_string()),
            (tags::CLUSTER_ID, cluster_id),
            (tags::CREATOR, &self.cluster.creator()),
            (tags::SLOT, &step.slot.to_string()),
            (tags::LAUNCH, &self.role(step).digests.launch),
        ])
    }

    /// All of a node's set-up as one script, for a machine that the host cannot reach.
    fn boot_script(&self, step: &Step, join_info: Option<&JoinInfo>) -> Result<String> {
        let cluster = &self.cluster;
        let recipe = cluster.config().recipe(step.head, &step.node_type);
        let mut env = self.start_env(step, &recipe, None, join_info.filter(|_| !step.head));
        let token = if step.head {
            cluster
                .config()
                .uses_token()
                .then(|| cluster.local_token())
                .transpose()?
        } else {
            join_info.and_then(|join_info| join_info.token.clone())
        };
        env.extend(token.map(|token| ("RAY_AUTH_TOKEN".to_owned(), token.expose().to_owned())));
        let (mut script, revealed) = (
            format!("{}\n", exports(&env)),
            RefCell::new(BTreeSet::new()),
        );
        let reveal = |name: &str| {
            cluster.secrets.reveal(name).inspect(|secret| {
                revealed.borrow_mut().insert(secret.clone());
            })
        };
        for command in recipe
            .initialization
            .iter()
            .chain(&recipe.setup)
            .chain(&recipe.start)
        {
            let command = expand_secrets(command, Syntax::Shell, reveal)
                .map_err(|name| secrets::missing(&name))?;
            script += &format!("(:; {command}\n) || exit\n");
        }
        // For a provider that keeps the script's output, and must take these out of it.
        let revealed = revealed.into_inner();
        let listed = if revealed.is_empty() {
            String::new()
        } else {
            format!("# secrets: {}\n", json!(revealed))
        };
        Ok(format!("#!/bin/bash\n{listed}{script}"))
    }

    pub(crate) fn unit(
        &self,
        step: &Step,
        cluster_id: &str,
        join_info: Option<&JoinInfo>,
    ) -> Result<Unit> {
        let (cluster, role) = (&self.cluster, self.role(step));
        let (config, spec) = (cluster.config(), &cluster.location.spec);
        let mut node_config = Value::Object(
            config.available_node_types[&step.node_type]
                .node_config
                .clone(),
        );
        if let Some(prepared) = spec.prepared.as_ref().filter(|_| step.head) {
            fill_in(&mut node_config, &prepared.head_node_config);
        }
        // With Ray's own hash on the machine, a user can go back to `ray up`.
        let read_key = |typed: &str| {
            let path = spec.path(&cluster.env, typed).ok();
            path.and_then(|path| std::fs::read_to_string(path).ok())
                .unwrap_or_default()
        };
        let ray_hash = ray_launch_hash(&node_config, &config.json()["auth"], read_key);
        expand_secrets_in(&mut node_config, &|name| cluster.secrets.reveal(name))
            .map_err(|name| secrets::missing(&name))?;

        let name = unit_name(
            &cluster.platform_name(),
            cluster_id,
            step.head,
            &step.node_type,
            step.slot,
        );
        let mut tags = self.identity_tags(step, cluster_id);
        let status = if role.self_starting {
            tags::UP_TO_DATE
        } else {
            tags::UNINITIALIZED
        };
        tags.extend(tags::from([
            (tags::NAME, &name),
            (tags::RAY_LAUNCH, &ray_hash),
            (tags::STATUS, status),
        ]));
        tags.extend(size_tag(cluster, &step.node_type));
        tags.extend(
            self.options
                .made_for
                .clone()
                .filter(|_| step.head)
                .map(|run_id| (tags::RUN.to_owned(), run_id)),
        );
        if role.self_starting {
            tags.extend(role.digests.to_tags());
        }
        let boot = role
            .self_starting
            .then(|| self.boot_script(step, join_info))
            .transpose()?;
        Ok(Unit {
            name,
            key: String::new(),
            node_type: step.node_type.clone(),
            head: step.head,
            node_config,
            tags,
            boot,
            zone: None,
            avoid: lock(&self.pending).avoid.clone(),
        })
    }

    /// The first zone of a type that has not just refused, and that `tried` does not have.
    pub(crate) fn zone(&self, node_type: &str, tried: &[String]) -> Option<String> {
        let pending = lock(&self.pending);
        let refused = |zone: &&String| {
            pending
                .full_zones
                .get(&(node_type.to_owned(), (*zone).clone()))
                .copied()
                .filter(|at| at.elapsed() < ZONE_RESTS)
        };
        let zones = self.cluster.config().available_node_types[node_type]
            .zones
            .iter();
        zones
            .filter(|zone| !tried.contains(zone))
            .min_by_key(refused)
            .cloned()
    }

    /// What a machine counts as while the plugin may hide it.
    pub(super) fn requested(&self, step: &Step) -> RequestedMachine {
        RequestedMachine {
            location: self.cluster.location.spec.location.clone(),
            slot: slot_of(step),
            size: node_size(&self.cluster, &step.node_type).unwrap_or(Usage::NODE),
            ..RequestedMachine::default()
        }
    }

    /// A machine that the plugin no longer lists is deleted before another takes its slot.
    async fn create_counted(&self, steps: &[&Step], units: &[Unit]) -> Result<Vec<Result<String>>> {
        let location = &self.cluster.location;
        let Some(requests) = Requests::of(&self.cluster) else {
            return Ok(location.provider.create(units).await);
        };
        let describe = |(step, unit): (&&Step, &Unit)| RequestedMachine {
            name: unit.name.clone(),
            key: unit.key.clone(),
            ..self.requested(step)
        };
        let mut machines: Vec<_> = steps.iter().zip(units).map(describe).collect();
        requests
            .delete_unlisted(location, |old| {
                machines
                    .iter()
                    .any(|new| new.slot == old.slot && new.key != old.key)
            })
            .await?;
        requests.add(&machines)?;
        let (results, mut refused) = (location.provider.create(units).await, Vec::new());
        for (machine, result) in machines.iter_mut().zip(&results) {
            match result {
                Ok(id) => machine.id = Some(id.clone()),
                Err(error) if error.may_yet_arrive() => {}
                Err(_) => refused.push(machine.key.clone()),
            }
        }
        let recorded = requests
            .add(&machines)
            .and_then(|()| requests.remove(|machine| refused.contains(&machine.key)));
        self.cluster.reporter.tolerate(recorded);
        Ok(results)
    }

    async fn send(&self, steps: &[&Step], units: &mut [Unit]) -> Result<Vec<Result<String>>> {
        let (cluster, name) = (&self.cluster, self.cluster.name().as_str());
        // Record the keys first: after a crash, the next try must be known for the same request.
        let names: Vec<_> = units.iter().map(|unit| unit.name.clone()).collect();
        for (unit, key) in units
            .iter_mut()
            .zip(cluster.store.intend(name, &names, random_uuid)?)
        {
            unit.key = key;
        }
        let results = self.create_counted(steps, units).await?;
        let (mut pending, mut refused) = (lock(&self.pending), Vec::new());
        for (unit, result) in units.iter().zip(&results) {
            match result {
                Ok(id) => {
                    pending.create(id, &unit.tags);
                    pending
                        .touched
                        .extend(unit.boot.is_some().then(|| (id.clone(), Touched::Started)));
                }
                Err(error) if error.may_yet_arrive() => {}
                Err(_) => refused.push(unit.name.clone()),
            }
        }
        cluster
            .reporter
            .tolerate(cluster.store.settle(name, &refused));
        Ok(results)
    }

    /// Creates the machines in one batch, and gives the id of each. Only a definite refusal sends
    /// one on to the next zone.
    pub(crate) async fn create(
        &self,
        steps: &[Step],
        cluster_id: &str,
        join_info: Option<&JoinInfo>,
    ) -> Result<Vec<Result<String>>> {
        let unit = |step: &Step| {
            Ok(Unit {
                zone: self.zone(&step.node_type, &[]),
                ..self.unit(step, cluster_id, join_info)?
            })
        };
        let mut units = steps.iter().map(unit).collect::<Result<Vec<_>>>()?;
        let mut results = self.send(&Vec::from_iter(steps), &mut units).await?;
        let mut tried = vec![Vec::new(); units.len()];
        loop {
            let (mut moved, mut notes) = (Vec::new(), BTreeSet::new());
            for (at, unit) in units.iter_mut().enumerate() {
                let (Err(error), Some(zone)) = (&results[at], unit.zone.take()) else {
                    continue;
                };
                if !matches!(error.kind, ErrorKind::NoCapacity | ErrorKind::Quota) {
                    continue;
                }
                lock(&self.pending)
                    .full_zones
                    .insert((unit.node_type.clone(), zone.clone()), Instant::now());
                tried[at].push(zone.clone());
                unit.zone = self.zone(&unit.node_type, &tried[at]);
                if let Some(next) = &unit.zone {
                    notes.insert(format!(
                        "zone `{zone}` has no capacity for `{}`, so `{next}` is tried",
                        unit.node_type
                    ));
                    moved.push((at, unit.clone()));
                }
            }
            if moved.is_empty() {
                return Ok(results);
            }
            notes
                .iter()
                .for_each(|note| self.cluster.reporter.note(note));
            let (places, mut again): (Vec<_>, Vec<_>) = moved.into_iter().unzip();
            let moved: Vec<_> = places.iter().map(|at: &usize| &steps[*at]).collect();
            places
                .into_iter()
                .zip(self.send(&moved, &mut again).await?)
                .for_each(|(at, result)| results[at] = result);
        }
    }
}

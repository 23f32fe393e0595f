//! Launching instances, so that no repeat and no second computer doubles one.
//!
//! EC2 does not keep names unique, so the `ClientToken` does that work. It is a digest of the
//! request, which is the same on every computer, and a number that goes up once a token's
//! instances are gone.

mod batch;
pub(crate) mod request;
mod reuse;

use std::collections::BTreeMap;

use raylift_sdk::json::items;
use raylift_sdk::{Cluster, Created, ErrorKind, Result, Step, Unit, tag};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use self::batch::Batch;
use crate::api::{Api, EC2, Failure, Reply, number};
use crate::config::NodeConfig;
use crate::data::Data;
use crate::instance::{self, Instance, NAME, SLOTS, read_slots};
use crate::{Aws, cloudwatch, quota};

const WAIT_MS: u32 = 1000;
/// As long as the manifest's `list_lag_ms`.
const WAITS_FOR_THE_LIST: u32 = 5;
const WAITS_FOR_A_STOP: u32 = 120;
/// For this long, EC2 may not know a new instance profile, key pair or security group.
const SETTLES_WITHIN_MS: u64 = 60_000;
/// After so many, the call returns, and the host makes another.
const ROUNDS_IN_A_CALL: usize = 8;

type Node = Unit<NodeConfig>;

/// What one `create` remembers between its calls.
#[derive(Default, Serialize, Deserialize)]
struct Progress {
    /// Instance ids, by the name of the unit.
    launched: BTreeMap<String, String>,
    /// Those of them that this `create` has launched itself.
    own: Vec<String>,
    /// By the digest of a request, the number of its next token.
    tokens: BTreeMap<String, u32>,
    /// How often each thing has been waited for.
    waits: BTreeMap<String, u32>,
}

impl Progress {
    fn may_wait(&mut self, what: &str, limit: u32) -> bool {
        let count = self.waits.entry(what.to_owned()).or_default();
        *count += 1;
        *count <= limit
    }
}

struct Creation<'a> {
    cluster: &'a Cluster<'a, Aws>,
    data: Data,
    /// The cluster's instances, the terminated ones too.
    listed: Vec<Instance>,
    progress: Progress,
    refused: BTreeMap<String, raylift_sdk::Error>,
}

pub(crate) fn create(cluster: &Cluster<Aws>, units: &[Node]) -> Result<Step<Created>> {
    let progress = cluster
        .resume
        .as_ref()
        .map(Progress::deserialize)
        .transpose()?;
    let mut creation = Creation {
        cluster,
        data: Data::of(cluster)?,
        listed: instance::of_cluster(cluster, Vec::new())?,
        progress: progress.unwrap_or_default(),
        refused: BTreeMap::new(),
    };
    if let Some((message, wait_ms)) = creation.advance(units)? {
        return Ok(Step::pending(message, wait_ms, json!(creation.progress)));
    }
    let result = |unit: &Node| match creation.progress.launched.get(&unit.name) {
        Some(id) => Ok(id.clone()),
        None => Err(creation.refused[&unit.name].clone()),
    };
    Ok(Step::Done(units.iter().map(result).collect()))
}

impl Creation<'_> {
    fn open<'u>(&self, units: &'u [Node]) -> Vec<&'u Node> {
        let is_settled =
            |name| self.progress.launched.contains_key(name) || self.refused.contains_key(name);
        units
            .iter()
            .filter(|unit| !is_settled(&unit.name))
            .collect()
    }

    /// Returns what to wait for and how long, unless every unit is launched or refused.
    fn advance(&mut self, units: &[Node]) -> Result<Option<(&'static str, u32)>> {
        self.find_by_name(units);
        let is_on_its_way = self.open(units).iter().any(|unit| self.is_claimed(unit));
        if is_on_its_way && self.progress.may_wait("claimed", WAITS_FOR_THE_LIST) {
            return Ok(Some(("waiting for EC2 to list a launch", WAIT_MS)));
        }
        if self.reuse_cached(&self.open(units))
            && self.progress.may_wait("stopping", WAITS_FOR_A_STOP)
        {
            return Ok(Some((
                "waiting for an instance to stop, to use it again",
                WAIT_MS,
            )));
        }
        for _ in 0..ROUNDS_IN_A_CALL {
            let batches = batch::batches(self.cluster, &self.data, &self.open(units))?;
            if batches.is_empty() {
                return Ok(None);
            }
            let call = |batch: &Batch| {
                let mut input = batch.input.clone();
                input["ClientToken"] =
                    format!("{}-{}", batch.digest, self.token_number(batch)).into();
                EC2.call("RunInstances", input)
            };
            let replies = Api::of(self.cluster).send_all(&Vec::from_iter(batches.iter().map(call)));
            let mut wait = None;
            for (batch, reply) in batches.iter().zip(replies) {
                wait = self.take_reply(batch, reply).or(wait);
            }
            if let Some(message) = wait {
                return Ok(Some((message, WAIT_MS)));
            }
        }
        Ok(Some(("launching instances", 0)))
    }

    fn find_by_name(&mut self, units: &[Node]) {
        for unit in self.open(units) {
            let mut named = self
                .listed
                .iter()
                .filter(|it| it.tag(tag::NAME) == unit.name);
            let is_node =
                |it: &&Instance| !it.is_ending() && !it.is_cached(self.cluster, &self.listed);
            if let Some(found) = named.clone().find(is_node) {
                self.progress
                    .launched
                    .insert(unit.name.clone(), found.id.clone());
            } else if let Some(last) = named.next_back().filter(|it| it.is_ending())
                && let Some(cause) = last.cause()
                && self.cluster.resume.is_none()
            {
                Api::of(self.cluster).warn(&format!("EC2 ended the last `{}`: {cause}", unit.name));
                // Within an hour EC2 forgets the instance, and its alarms could no longer be found.
                cloudwatch::remove_alarms(self.cluster, std::slice::from_ref(last));
            }
        }
    }

    /// Whether another call's batch has this unit, and the list shows only a part of that batch.
    fn is_claimed(&self, unit: &Node) -> bool {
        let claims = |other: &Instance| {
            let slot = unit
                .name
                .strip_prefix(other.tag(NAME))
                .and_then(|rest| rest.parse::<u32>().ok());
            !other.is_ending()
                && !self.progress.own.contains(&other.id)
                && slot.is_some_and(|slot| read_slots(other.tag(SLOTS)).any(|it| it == slot))
        };
        self.listed.iter().any(claims)
            && self.listed.iter().all(|it| it.tag(tag::NAME) != unit.name)
    }

    fn token_number(&self, batch: &Batch) -> u32 {
        let after = |instance: &Instance| {
            let number = instance.field("ClientToken").strip_prefix(&batch.digest)?;
            number
                .strip_prefix('-')?
                .parse::<u32>()
                .ok()?
                .checked_add(1)
        };
        let passed = self.progress.tokens.get(&batch.digest).copied();
        self.listed
            .iter()
            .filter_map(after)
            .chain(passed)
            .max()
            .unwrap_or_default()
    }

    fn pass_over_token(&mut self, batch: &Batch) {
        let next = self.token_number(batch) + 1;
        self.progress.tokens.insert(batch.digest.clone(), next);
    }

    /// Returns what to wait for, if anything. A unit for which the reply has no instance stays open.
    fn take_reply(&mut self, batch: &Batch, reply: Reply) -> Option<&'static str> {
        let failure = match reply {
            Ok(reservation) => {
                return self.take_instances(batch, items(&reservation["InstancesSet"]));
            }
            Err(failure) => failure,
        };
        let token = format!("{}-{}", batch.digest, self.token_number(batch));
        match failure.code.as_str() {
            // Another computer has sent the token with its own key pair, just now or long ago.
            "IdempotentParameterMismatch" if self.progress.may_wait(&token, WAITS_FOR_THE_LIST) => {
                return Some("waiting for EC2 to list a launch");
            }
            "IdempotentParameterMismatch" | "IdempotentInstanceTerminated" => {
                self.pass_over_token(batch)
            }
            _ if self.is_too_new(&failure) => {
                return Some("waiting for EC2 to learn of what was prepared");
            }
            _ => self.refuse(batch, quota::explain(self.cluster, &batch.input, failure)),
        }
        None
    }

    fn take_instances(&mut self, batch: &Batch, instances: &[Value]) -> Option<&'static str> {
        if instances.is_empty() {
            let error =
                raylift_sdk::Error::new(ErrorKind::Transient, "EC2's reply has no instance");
            self.refuse(batch, error);
        }
        let mut has_any = false;
        for instance in instances
            .iter()
            .map(Instance::read)
            .filter(|it| !it.is_ending())
        {
            let index = number(&instance.fields["AmiLaunchIndex"]).unwrap_or_default() as usize;
            if let Some(unit) = batch.units.get(index) {
                self.progress.own.push(instance.id.clone());
                self.progress
                    .launched
                    .insert(unit.name.clone(), instance.id);
                has_any = true;
            }
        }
        if !has_any {
            self.pass_over_token(batch);
        }
        None
    }

    fn refuse(&mut self, batch: &Batch, error: raylift_sdk::Error) {
        let refusal = |unit: &&Node| (unit.name.clone(), error.clone());
        self.refused.extend(batch.units.iter().map(refusal));
    }

    fn is_too_new(&self, failure: &Failure) -> bool {
        let prepared = [
            &self.data.head_profile,
            &self.data.worker_profile,
            &self.data.key_name,
        ];
        let group = self.data.group.as_ref().map(|group| &group.id);
        let mut names = prepared.into_iter().flatten().chain(group);
        let codes = [
            "InvalidParameterValue",
            "InvalidKeyPair.NotFound",
            "InvalidGroup.NotFound",
        ];
        self.data.changed_at_ms + SETTLES_WITHIN_MS > self.cluster.host.now_ms()
            && codes.contains(&failure.code.as_str())
            && names.any(|name| failure.error.message.contains(name))
    }
}

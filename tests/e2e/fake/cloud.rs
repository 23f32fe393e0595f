//! A cloud that is awkward on purpose. It lists new machines late and in any order, fails half of
//! each batch, throttles, and loses replies.

use std::collections::{BTreeMap, HashSet};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::{Reply, Request, gcs, reply};

const UNLISTED_FOR: Duration = Duration::from_millis(50);
const BOOTED_AFTER: Duration = Duration::from_millis(80);
const GONE_AFTER: Duration = Duration::from_millis(30);

pub(crate) struct Machine {
    pub(crate) id: String,
    pub(crate) unit: Value,
    pub(crate) addresses: Vec<String>,
    /// In place of what its age would make it.
    pub(crate) state: Option<&'static str>,
    /// Its Ray has died, or was drained.
    pub(crate) ray_ended: bool,
    name: String,
    /// Ray's, from its boot script.
    pub(super) token: Option<String>,
    zone: Value,
    pub(super) created: Instant,
    terminated: Option<Instant>,
}

impl Machine {
    pub(crate) fn node_type(&self) -> &str {
        self.unit["tags"]["ray-user-node-type"].as_str().unwrap()
    }

    pub(crate) fn is_head_of(&self, cluster: &str) -> bool {
        self.node_type() == "head" && self.unit["tags"]["ray-cluster-name"] == cluster
    }

    pub(crate) fn state(&self) -> &'static str {
        let by_age = if self.created.elapsed() < BOOTED_AFTER {
            "pending"
        } else {
            "running"
        };
        if self.terminated.is_some() {
            "terminating"
        } else {
            self.state.unwrap_or(by_age)
        }
    }
}

#[derive(Default)]
pub(crate) struct World {
    pub(crate) machines: Vec<Machine>,
    pub(crate) ever_created: usize,
    /// The ids of machines that run, and that no list shows.
    pub(crate) unlisted: Vec<String>,
    /// Each request's method.
    pub(crate) calls: Vec<String>,
    /// It throttles nothing and loses no reply.
    pub(crate) is_kind: bool,
    pub(crate) subnet: u32,
    pub(crate) quota: Option<usize>,
    /// The state in which new machines stay.
    pub(crate) new_state: Option<&'static str>,
    pub(crate) broken: Option<&'static str>,
    /// The addresses for each new machine in turn.
    pub(crate) hosts: Vec<Vec<String>>,
    pub(crate) public_key: Option<String>,
    pub(crate) jobs: Vec<&'static str>,
    /// What `prepare` adds to the node types.
    pub(crate) node_types: Value,
    /// The node types and the zones that have no capacity.
    pub(crate) full: Vec<&'static str>,
    /// With it, creates fail and replies are lost at random.
    pub(crate) chaos: Option<fastrand::Rng>,
    /// The most machines that were ever billed at once, by node type, and under "" all the workers.
    pub(crate) peaks: BTreeMap<String, usize>,
    /// The machines that were terminated while Ray listed them.
    pub(crate) undrained: Vec<String>,
    pub(crate) ray: gcs::Ray,
    pub(crate) submitted: BTreeMap<String, super::dashboard::Job>,
    refused_once: HashSet<String>,
    operations: Vec<Value>,
}

impl World {
    fn create(&mut self, index: usize, unit: &Value, zone: &Value) -> String {
        let name = unit["name"].as_str().unwrap();
        if let Some(machine) = self
            .machines
            .iter()
            .find(|machine| machine.name == name && machine.zone == *zone)
        {
            return machine.id.clone();
        }
        if !self.is_kind && index % 2 == 1 && self.refused_once.insert(name.into()) {
            return "throttled".into();
        }
        if self.quota.is_some_and(|quota| self.machines.len() >= quota) {
            return "quota".into();
        }
        let is_full =
            |name: &&str| unit["zone"] == *name || unit["tags"]["ray-user-node-type"] == *name;
        if self.full.iter().any(is_full)
            || self
                .chaos
                .as_mut()
                .is_some_and(|chaos| chaos.u8(..100) == 0)
        {
            return "full".into();
        }
        self.ever_created += 1;
        let (id, addresses) = (
            format!("i-{}", self.ever_created),
            if self.hosts.is_empty() {
                Vec::new()
            } else {
                self.hosts.remove(0)
            },
        );
        let token = unit["boot"]
            .as_str()
            .and_then(|boot| Some(boot.split_once("RAY_AUTH_TOKEN=")?.1.get(..64)?.into()));
        let (unit, zone, state) = (unit.clone(), zone.clone(), self.new_state);
        self.machines.push(Machine {
            id: id.clone(),
            unit,
            addresses,
            state,
            ray_ended: false,
            name: name.to_owned(),
            token,
            zone,
            created: Instant::now(),
            terminated: None,
        });
        id
    }

    fn count(&mut self) {
        let mut now = BTreeMap::<_, usize>::new();
        for name in self
            .machines
            .iter()
            .map(Machine::node_type)
            .filter(|name| *name != "head")
        {
            [name, ""]
                .into_iter()
                .for_each(|name| *now.entry(name.to_owned()).or_default() += 1);
        }
        for (name, count) in now {
            let peak = self.peaks.entry(name).or_default();
            *peak = count.max(*peak);
        }
    }

    fn apply(&mut self, method: &str, account: &str, body: &Value) -> Reply {
        self.machines.retain(|machine| {
            machine
                .terminated
                .is_none_or(|at| at.elapsed() < GONE_AFTER)
        });
        let here = |machine: &Machine| {
            machine.zone == body["zone"]
                && machine.unit["tags"]["ray-cluster-name"] == body["cluster"]
        };
        let result = match method {
            "prepare" => {
                self.public_key = body["key"].as_str().map(str::to_owned);
                let changes = Vec::from_iter((self.subnet == 0).then_some("make a subnet"));
                self.subnet += u32::from(self.subnet == 0 && body["read_only"] == false);
                let key = self.public_key.as_ref().map(|_| "main");
                json!({"data": {"subnet": self.subnet}, "account": account, "changes": changes, "ssh_key": key, "head_node_config": {"role": "admin"}, "node_types": self.node_types})
            }
            "list" => {
                let shown = self
                    .machines
                    .iter()
                    .filter(|machine| !self.unlisted.contains(&machine.id))
                    .filter(|machine| here(machine) && machine.created.elapsed() > UNLISTED_FOR);
                let describe = |machine: &Machine| json!({"id": machine.id, "state": machine.state(), "tags": machine.unit["tags"], "addresses": machine.addresses});
                let mut listed: Vec<_> = shown.map(describe).collect();
                fastrand::Rng::with_seed(self.calls.len() as u64).shuffle(&mut listed);
                listed.into()
            }
            "create" if body["subnet"] != self.subnet => {
                return reply("404 Not Found", "no such subnet");
            }
            "create" => {
                let ids = body["units"]
                    .as_array()
                    .unwrap()
                    .iter()
                    .enumerate()
                    .map(|(index, unit)| self.create(index, unit, &body["zone"]))
                    .collect();
                self.operations.push(ids);
                self.count();
                self.chaos
                    .as_mut()
                    .is_none_or(|chaos| chaos.u8(..5) > 0)
                    .then_some(())?;
                // The first reply is lost, after the machines were made.
                (self.is_kind || self.operations.len() > 1)
                    .then_some(json!(self.operations.len() - 1))?
            }
            "operation" => self.operations[body["number"].as_u64().unwrap() as usize].clone(),
            "tag" => {
                let Some(machine) = self
                    .machines
                    .iter_mut()
                    .find(|machine| machine.id == body["id"])
                else {
                    return reply("404 Not Found", "gone");
                };
                machine.unit["tags"]
                    .as_object_mut()
                    .unwrap()
                    .extend(body["tags"].as_object().unwrap().clone());
                Value::Null
            }
            _ => {
                let ids: HashSet<_> = body["ids"]
                    .as_array()
                    .unwrap()
                    .iter()
                    .filter_map(Value::as_str)
                    .collect();
                for machine in self
                    .machines
                    .iter_mut()
                    .filter(|machine| ids.contains(&*machine.id) && here(machine))
                {
                    match method {
                        "stop" => machine.state = Some("stopped"),
                        "start" => {
                            (machine.state, machine.created) = (None, Instant::now() - UNLISTED_FOR)
                        }
                        _ => {
                            self.undrained.extend(
                                (machine.state() == "running" && !machine.ray_ended)
                                    .then(|| machine.id.clone()),
                            );
                            machine.terminated = machine.terminated.or(Some(Instant::now()));
                        }
                    }
                }
                Value::Null
            }
        };
        reply("200 OK", result)
    }

    pub(super) fn handle(&mut self, request: &Request) -> Reply {
        let method = &request.path[1..];
        let Some(account) = request
            .headers
            .lines()
            .find_map(|line| line.strip_prefix("authorization: bearer token-of-"))
        else {
            return reply(
                "401 Unauthorized",
                format!("bad token in {}", request.headers),
            );
        };
        let body = serde_json::from_slice(&request.body).unwrap();
        self.calls.push(method.into());
        match self.calls.len() % 7 {
            _ if self.broken == Some(method) => reply("403 Forbidden", "not today"),
            0 if !self.is_kind => reply("429 Too Many Requests", "slow down"),
            _ => self.apply(method, account, &body),
        }
    }
}

#[derive(Clone)]
pub(crate) struct Cloud {
    world: Arc<Mutex<World>>,
    url: String,
    gcs: String,
}

impl Cloud {
    pub(crate) fn start() -> Self {
        let world = Arc::new(Mutex::new(World::default()));
        Self {
            url: super::dashboard::serve(world.clone()),
            gcs: gcs::serve(world.clone()),
            world,
        }
    }

    pub(crate) fn world(&self) -> MutexGuard<'_, World> {
        self.world.lock().unwrap()
    }

    /// The ids of the machines that are billed.
    pub(crate) fn live(&self) -> Vec<String> {
        self.world()
            .machines
            .iter()
            .filter(|machine| machine.terminated.is_none())
            .map(|machine| machine.id.clone())
            .collect()
    }

    pub(crate) fn calls(&self, method: &str) -> usize {
        self.world()
            .calls
            .iter()
            .filter(|call| *call == method)
            .count()
    }

    pub(crate) fn cluster(&self, workers: u32) -> Value {
        json!({
            "provider": {"type": "fake", "url": self.url, "gcs": self.gcs, "zone": "a"},
            "available_node_types": {"head": {}, "w": {"min_workers": workers, "max_workers": 9}},
            "head_node_type": "head",
        })
    }

    /// The same with a Jobs API.
    pub(crate) fn cluster_for_jobs(&self, workers: u32) -> Value {
        let mut cluster = self.cluster(workers);
        cluster["provider"]["dashboard"] = json!(self.url);
        cluster
    }

    /// Takes this cluster's head away, as a preemption does.
    pub(crate) fn lose_head(&self, cluster: &str) {
        self.world()
            .machines
            .retain(|machine| !machine.is_head_of(cluster));
    }

    /// Ends every job that is running.
    pub(crate) fn end_jobs(&self, exit_code: i32) {
        self.world()
            .submitted
            .values_mut()
            .for_each(|job| job.end(exit_code));
    }

    pub(crate) fn settings(&self) -> String {
        let allow =
            json!({"http": [self.url, self.gcs], "credentials": {"api": [self.url]}, "ssh": true});
        json!({"plugins": {"fake": {"allow": allow}}}).to_string()
    }
}

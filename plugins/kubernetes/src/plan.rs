//! Comparing a file with what is there. It is pure: `diff` shows the result, and `apply` sends it.

use raylift_sdk::Result;
use raylift_sdk::managed::{Change, Effect, State};
use serde_json::{Value, json};

use crate::api::{Kind, SECRET, items, name, text};
use crate::edits::{self, Edit, SCALING, Scope, differences};
use crate::expose::{Exposure, OWNER, owner};
use crate::live::{AUTOSTOP, EXPOSURE, FIELDS, Live, is_same, note};
use crate::manifest::{self, Kept, QUEUE, Wanted};
use crate::merge::{narrow, shape, three_way};
use crate::{Cluster, auth, autostop, kueue, secrets, wrapper};

#[derive(Default)]
pub(crate) struct Plan {
    pub(crate) changes: Vec<Change>,
    /// Whether any object is to be written.
    pub(crate) writes: bool,
    /// The `RayCluster`, or its wrapper, as it is to be applied.
    pub(crate) top: Value,
    /// The `RayCluster` with what others have added to it.
    pub(crate) merged: Value,
    /// It would expose the dashboard with no token, which the file has not accepted.
    pub(crate) is_unprotected: bool,
    /// The pods that must be new.
    pub(crate) restarts: Vec<Scope>,
    /// MCAD applies an edit only when it dispatches, and today's wrapper takes none, so the wrapper is made anew.
    pub(crate) requeues: bool,
    /// Kueue would undo the edit, so it is written while the cluster is out of the queue.
    pub(crate) replaces_workload: bool,
    /// Every object of the file's but the cluster and its wrapper.
    pub(crate) all_extras: Vec<Value>,
    pub(crate) extras: Vec<Value>,
    pub(crate) dropped: Vec<Value>,
}

fn title(object: &Value) -> String {
    format!("{} {}", text(&object["kind"]), name(object))
}

/// Notes in an object which fields raylift sets, for the next merge.
fn with_fields(mut object: Value, wanted: &Value) -> Value {
    object["metadata"]["annotations"][FIELDS] = shape(wanted).to_string().into();
    object
}

/// How a cluster is submitted, in words.
fn submission(is_wrapped: bool, object: &Value) -> String {
    match object["metadata"]["labels"][QUEUE].as_str() {
        _ if is_wrapped => "an AppWrapper".into(),
        Some(queue) => format!("the queue {queue}"),
        None => "no queue".into(),
    }
}

/// What no `apply` can do.
fn refusal(live: &Live, wanted: &Wanted, is_wrapped: bool, label: &str) -> Option<Change> {
    let refuse =
        |path: &str, reason| Some(Change::field(Effect::Refused, path, (), ()).because(reason));
    if is_wrapped && live.extras.iter().any(wrapper::is_wrapper) {
        return refuse(
            "appwrapper",
            "one of this name exists, and holds something else",
        );
    }
    let mut foreign = live
        .extras
        .iter()
        .filter(|object| object["metadata"]["labels"][OWNER] != label);
    if let Some(taken) = foreign.find(|object| wanted.extras.iter().any(|own| is_same(own, object)))
    {
        return refuse(&title(taken), "it exists, and raylift has not made it");
    }
    let was_wrapped = !live.wrapper.is_null();
    let (before, after) = (
        submission(was_wrapped, &live.cluster),
        submission(is_wrapped, &wanted.cluster),
    );
    // Kueue labels a cluster by itself where the namespace has a queue named `default`.
    let is_by_default = [
        &wanted.cluster,
        &note::<Value>(live.top(), FIELDS)["cluster"],
    ]
    .iter()
    .all(|object| object["metadata"]["labels"][QUEUE].is_null());
    let moves =
        !live.top().is_null() && before != after && !(is_by_default && was_wrapped == is_wrapped);
    let reason = "a cluster stays with the queue to which it was submitted";
    moves.then(|| Change::field(Effect::Refused, "queue", before, after).because(reason))
}

/// An autoscaler, or a colleague, may have chosen another number within a group's range.
fn keep_replicas(cluster: &Cluster, wanted: &mut Value, own: &Value) {
    let scales = wanted["spec"]["enableInTreeAutoscaling"] == true;
    for group in wanted["spec"]
        .get_mut("workerGroupSpecs")
        .and_then(Value::as_array_mut)
        .into_iter()
        .flatten()
    {
        let is_typed = cluster
            .node_types
            .get(text(&group["groupName"]))
            .is_some_and(|one| one.node_config.group.contains_key("replicas"));
        let live = items(&own["spec"]["workerGroupSpecs"])
            .iter()
            .find(|live| live["groupName"] == group["groupName"]);
        let Some(live) = live.filter(|_| scales || !is_typed) else {
            continue;
        };
        let [replicas, min, max] = [
            &live["replicas"],
            &group["minReplicas"],
            &group["maxReplicas"],
        ]
        .map(|number| number.as_u64().unwrap_or(0));
        let is_same_range = SCALING[1..].iter().all(|key| live[key] == group[key]);
        group["replicas"] = if is_same_range {
            live["replicas"].clone()
        } else {
            replicas.max(min).min(max).into()
        };
    }
}

impl Plan {
    /// The objects that expose the cluster.
    fn compare_extras(&mut self, live: &Live, wanted: &[Value], label: &str) -> Vec<Change> {
        // An imported file names the cluster's own `Secret` itself.
        let cluster = self.merged.to_string();
        let is_used = |object: &Value| {
            Kind::of(object) == SECRET && cluster.contains(&json!(name(object)).to_string())
        };
        let is_dropped = |object: &&Value| {
            object["metadata"]["labels"][OWNER] == label
                && !is_used(object)
                && !wanted.iter().any(|kept| is_same(kept, object))
        };
        self.dropped = live.extras.iter().filter(is_dropped).cloned().collect();
        let removed =
            |object| Change::field(Effect::Update, &title(object), (), ()).because("removed");
        let mut changes: Vec<_> = self.dropped.iter().map(removed).collect();
        for object in wanted {
            match live.extras.iter().find(|own| is_same(own, object)) {
                Some(own) if Kind::of(object) == SECRET => {
                    let mut keys = [own, object]
                        .into_iter()
                        .filter_map(|one| one["data"].as_object())
                        .flat_map(|data| data.keys());
                    if object["data"].is_object() && keys.any(|key| own["data"][key] != true) {
                        changes.push(
                            Change::field(Effect::Update, &title(object), (), ())
                                .because("its values differ"),
                        );
                        self.extras.push(object.clone());
                    }
                }
                Some(own) => {
                    let merged = three_way(&note(own, FIELDS), object, own, "");
                    let found = differences(&title(object), own, &merged);
                    self.extras.extend(
                        (!found.is_empty()).then(|| with_fields(narrow(object, &merged), object)),
                    );
                    changes.extend(found);
                }
                None => {
                    changes.push(
                        Change::field(Effect::Create, &title(object), (), ())
                            .because("it does not exist"),
                    );
                    self.extras.push(with_fields(object.clone(), object));
                }
            }
        }
        changes
    }

    /// What a change costs depends on whether there are pods, and on who has admitted them.
    fn weigh(&mut self, live: &Live, edits: Vec<Edit>, extras: Vec<Change>) -> Vec<Change> {
        let restarts = |scope: &Scope| matches!(scope, Scope::Group(_) | Scope::AllPods);
        self.restarts = edits
            .iter()
            .map(|edit| edit.scope.clone())
            .filter(restarts)
            .collect();
        let is_dispatched = !live.cluster.is_null() || live.wrapper["status"]["state"] == "Failed";
        let is_sealed = wrapper::is_current(&live.wrapper);
        self.requeues =
            !edits.is_empty() && !live.wrapper.is_null() && (is_dispatched || is_sealed);
        let is_queued = live.is_queued() && live.wrapper.is_null();
        self.replaces_workload = is_queued
            && !live.workloads.is_empty()
            && kueue::would_undo(&live.cluster, &self.merged);
        let readmits = self.requeues
            || self.replaces_workload
            || (is_queued && kueue::requeues(&live.cluster, &self.merged));
        let weigh = |Edit { change, scope }| {
            let why = match scope {
                _ if live.pods.is_empty() => return change,
                _ if readmits => "the cluster queues again, and all pods restart",
                Scope::AllPods => "all pods restart",
                Scope::Group(_) if change.path.split('.').count() == 2 => {
                    return Change {
                        effect: Effect::Restart,
                        ..change
                    };
                }
                Scope::Group(_) => "its pods restart",
                // With `--no-restart` only sizes are applied, so the rest waits too.
                Scope::NoPod | Scope::NewGroup if !self.restarts.is_empty() => "with the restart",
                Scope::NoPod | Scope::NewGroup | Scope::Size => return change,
            };
            let reason = if change.reason.is_empty() {
                why.to_owned()
            } else {
                format!("{}; {why}", change.reason)
            };
            Change {
                effect: Effect::Restart,
                reason,
                ..change
            }
        };
        let extras = extras.into_iter().map(|change| Edit {
            change,
            scope: Scope::NoPod,
        });
        edits.into_iter().chain(extras).map(weigh).collect()
    }

    /// What is left of an earlier `up`, or of a `stop`.
    fn add_leftovers(&mut self, live: &Live) {
        let ends_all = self.requeues || self.restarts.contains(&Scope::AllPods);
        for pod in live
            .pods
            .iter()
            .filter(|pod| !ends_all && live.is_stale(pod) && !pod.is_leaving())
        {
            let effect = if live.group_of(pod).is_some() {
                Effect::Restart
            } else {
                Effect::Update
            };
            let change = Change::field(effect, &format!("Pod {}", pod.metadata.name), (), ());
            self.changes
                .push(change.because("it is from an earlier config"));
        }
        if let (State::Stopped, reason) = live.verdict() {
            self.changes.insert(
                0,
                Change::whole(
                    Effect::Start,
                    format!("it is {}", reason.unwrap_or_default()),
                ),
            );
        }
    }
}

fn only(refused: Change) -> Plan {
    Plan {
        changes: vec![refused],
        ..Plan::default()
    }
}

/// A cluster keeps an open dashboard that it has already, and until all its pods restart also its secrets as plain
/// text and the lack of an authentication mode.
pub(crate) fn plan(cluster: &Cluster, live: &Live) -> Result<Plan> {
    let own = live.submitted(&cluster.name);
    let was_unprotected = live.is_open && !auth::has_token(own);
    let no_token = was_unprotected && !auth::asks_for_token(own);
    let is_foreign = auth::has_foreign_mode(own, &note(live.top(), FIELDS));
    let keeping = |no_auth_mode, plain_secrets| {
        let kept = Kept {
            no_token,
            no_auth_mode,
            plain_secrets,
        };
        let plan = compare(cluster, live, manifest::wanted_keeping(cluster, &kept)?)?;
        let refused = Change::field(Effect::Refused, "auth_mode", (), ());
        Result::Ok(match plan.is_unprotected && !was_unprotected {
            true => only(refused.because(auth::NEEDS_PROTECTION)),
            false => plan,
        })
    };
    // The lack of a token may be why it crashes.
    let works_without = !own.is_null() && !auth::has_mode(own) && !live.head_crashes;
    let gentle = keeping(is_foreign || works_without, secrets::plain_values(own))?;
    let has_no_pods = live.pods.is_empty() && live.verdict().0 == State::Stopped;
    if has_no_pods || gentle.requeues || gentle.restarts.contains(&Scope::AllPods) {
        keeping(is_foreign, Default::default())
    } else {
        Ok(gentle)
    }
}

fn compare(cluster: &Cluster, live: &Live, wanted: Wanted) -> Result<Plan> {
    let namespace = text(&cluster.data["namespace"]);
    let (label, wrapper) = (
        owner(&cluster.name, namespace),
        wrapper::empty(cluster, &wanted.cluster, live.priority),
    );
    if let Some(refused) = refusal(live, &wanted, wrapper.is_some(), &label) {
        return Ok(only(refused));
    }
    let Wanted {
        cluster: mut wanted,
        extras,
        ..
    } = wanted;
    let secret = live
        .extras
        .iter()
        .find(|own| Kind::of(own) == SECRET && name(own) == secrets::secret_name(&cluster.name));
    let stored = secret
        .and_then(|secret| secret["data"].as_object())
        .into_iter()
        .flatten();
    let changed_secrets: Vec<_> = stored
        .filter(|(key, is_same)| **is_same == false && secrets::is_read_by(&wanted, key))
        .collect();
    let (mut plan, mut shell) = (
        Plan {
            merged: wanted.clone(),
            all_extras: extras.clone(),
            ..Plan::default()
        },
        wrapper.clone(),
    );
    let extras = plan.compare_extras(live, &extras, &label);

    let own = live.submitted(&cluster.name);
    if own.is_null() {
        let reason = format!(
            "it does not exist; namespace {namespace}, {}",
            submission(wrapper.is_some(), &wanted)
        );
        plan.changes = [Change::whole(Effect::Create, reason)]
            .into_iter()
            .chain(extras)
            .collect();
    } else {
        wanted["apiVersion"] = own["apiVersion"].clone();
        if own["metadata"]["namespace"].is_null() {
            wanted["metadata"]
                .as_object_mut()
                .map(|metadata| metadata.remove("namespace"));
        }
        keep_replicas(cluster, &mut wanted, own);
        let last: Value = note(live.top(), FIELDS);
        plan.merged = three_way(&last["cluster"], &wanted, own, "");
        kueue::gate_new_groups(&mut plan.merged);
        let mut edits = edits::between(own, &plan.merged);
        edits.extend(
            changed_secrets
                .iter()
                .map(|(key, _)| edits::for_secret(&plan.merged, key)),
        );
        if let Some(shell) = &mut shell {
            shell["metadata"]["name"] = name(&live.wrapper).into();
            wrapper::keep_backoff(shell, &live.wrapper);
            let merged = three_way(&last["wrapper"], shell, &live.wrapper, "");
            let changes = differences("appwrapper", &live.wrapper, &merged);
            edits.extend(changes.into_iter().map(|change| Edit {
                change,
                scope: Scope::NoPod,
            }));
            shell["spec"] = merged["spec"].clone();
        }
        plan.changes = plan.weigh(live, edits, extras);
    }
    // The token is looked for after the merge, since a variable that someone else has set stays.
    plan.is_unprotected = auth::must_have_token(cluster, &wanted) && !auth::has_token(&plan.merged);
    plan.writes = !plan.changes.is_empty();
    plan.add_leftovers(live);

    let top = shell.map_or_else(
        || narrow(&wanted, &plan.merged),
        |shell| wrapper::around(shell, &plan.merged),
    );
    plan.top = with_fields(
        top,
        &json!({"cluster": wanted, "wrapper": wrapper.unwrap_or(json!({}))}),
    );
    if let rule @ Value::Object(_) = autostop::typed(cluster) {
        plan.top["metadata"]["annotations"][AUTOSTOP] = rule.to_string().into();
    }
    let exposure = Exposure::of(&cluster.provider);
    if !exposure.is_none() {
        plan.top["metadata"]["annotations"][EXPOSURE] = exposure.keys().to_string().into();
    }
    Ok(plan)
}

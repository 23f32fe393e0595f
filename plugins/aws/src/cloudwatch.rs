//! `provider.cloudwatch`: an agent and alarms for each node, and a dashboard for the cluster.
//!
//! As in Ray, the agent's and the alarms' settings are kept in SSM parameters, where the head can read them.

use raylift_sdk::json::{items, text};
use raylift_sdk::{Cluster, Result, Step, Tags, tag};
use serde_json::{Value, json};

use crate::Aws;
use crate::api::{Api, CLOUDWATCH, Call, SSM, Tolerate, digest};
use crate::config::{CloudWatchPart, invalid};
use crate::data::Changes;
use crate::instance::{self, Instance, tagging};

/// A digest of the settings that an instance has been given.
const APPLIED: &str = "raylift-cloudwatch";
const INSTANCE_ID: &str = "{instance_id}";

fn part<'a>(cluster: &'a Cluster<Aws>, kind: &str) -> Option<&'a CloudWatchPart> {
    let section = cluster.provider.cloudwatch.as_ref()?;
    let part = match kind {
        "agent" => &section.agent,
        "alarm" => &section.alarm,
        _ => &section.dashboard,
    };
    part.as_ref()
        .filter(|part| !part.config.is_null() && part.config != "")
}

pub(crate) fn has_agent(cluster: &Cluster<Aws>) -> bool {
    part(cluster, "agent").is_some()
}

pub(crate) fn is_used(cluster: &Cluster<Aws>) -> bool {
    ["agent", "alarm", "dashboard"]
        .iter()
        .any(|kind| part(cluster, kind).is_some())
}

fn parameter_name(cluster: &Cluster<Aws>, kind: &str) -> String {
    format!("AmazonCloudWatch-ray_{kind}_config_{}", cluster.name)
}

fn dashboard_name(cluster: &Cluster<Aws>) -> String {
    let name = part(cluster, "dashboard").and_then(|part| part.name.as_ref());
    format!("{}-{}", cluster.name, name.unwrap_or(&cluster.name))
}

/// Puts `value` in place of `variable` in every text.
fn substitute(document: &Value, variable: &str, value: &str) -> Value {
    let within = |inner| substitute(inner, variable, value);
    match document {
        Value::String(text) => text.replace(variable, value).into(),
        Value::Array(items) => items.iter().map(within).collect(),
        Value::Object(members) => members
            .iter()
            .map(|(key, inner)| (key.clone(), within(inner)))
            .collect(),
        other => other.clone(),
    }
}

/// The contents of a part's file, which only `prepare` is given.
fn from_file(cluster: &Cluster<Aws>, kind: &str) -> Result<Value> {
    let Some(CloudWatchPart { config, .. }) = part(cluster, kind) else {
        return Ok(Value::Null);
    };
    let key = format!("`provider.cloudwatch.{kind}.config`");
    if config.is_string() {
        return Err(
            invalid(format!("the plugin may not read the file that {key} names"))
                .hint("write the JSON in place of the path, as a server's tenant must"),
        );
    } else if kind != "agent"
        && !config
            .as_array()
            .is_some_and(|all| all.iter().all(Value::is_object))
    {
        return Err(invalid(format!("{key} must be a list of objects")));
    }
    let named = substitute(config, "{cluster_name}", &cluster.name);
    Ok(substitute(&named, "{region}", &cluster.provider.region))
}

fn stored(cluster: &Cluster<Aws>, kind: &str) -> Result<Value> {
    if part(cluster, kind).is_none() {
        return Ok(Value::Null);
    }
    let call = SSM.call(
        "GetParameter",
        json!({"Name": parameter_name(cluster, kind)}),
    );
    let reply = Api::of(cluster)
        .send(call)
        .tolerate(&["ParameterNotFound"])?
        .unwrap_or_default();
    Ok(serde_json::from_str(text(&reply["Parameter"]["Value"])).unwrap_or_default())
}

struct Settings {
    agent: Value,
    alarms: Value,
    widgets: Value,
}

impl Settings {
    fn digest_for(&self, instance: &Instance) -> String {
        let widgets = instance.is_head().then_some(&self.widgets);
        digest(&json!([self.agent, self.alarms, widgets]).to_string())
    }

    fn put_alarms_and_dashboard(&self, cluster: &Cluster<Aws>, instance: &Instance) -> Result<()> {
        let alarms = substitute(&self.alarms, INSTANCE_ID, &instance.id);
        let alarm = |alarm: &Value| CLOUDWATCH.call("PutMetricAlarm", alarm.clone());
        let mut calls: Vec<_> = items(&alarms).iter().map(alarm).collect();
        if instance.is_head() && !self.widgets.is_null() {
            let body = json!({"widgets": substitute(&self.widgets, INSTANCE_ID, &instance.id)});
            let input = json!({"DashboardName": dashboard_name(cluster), "DashboardBody": body.to_string()});
            calls.push(CLOUDWATCH.call("PutDashboard", input));
        }
        let replies = Api::of(cluster).send_all(&calls);
        Ok(replies.into_iter().try_for_each(|reply| reply.map(drop))?)
    }

    fn mark_applied(&self, instance: &Instance) -> Call {
        tagging(
            instance,
            &Tags::from([(APPLIED.to_owned(), self.digest_for(instance))]),
        )
    }
}

fn restarting_agent(cluster: &Cluster<Aws>, instance: &Instance) -> Call {
    let parameters = json!({
        "action": ["configure"],
        "mode": ["ec2"],
        "optionalConfigurationSource": ["ssm"],
        "optionalConfigurationLocation": [parameter_name(cluster, "agent")],
        "optionalRestart": ["yes"],
    });
    let document = "AmazonCloudWatch-ManageAgent";
    SSM.call(
        "SendCommand",
        json!({"InstanceIds": [instance.id], "DocumentName": document, "Parameters": parameters}),
    )
}

/// Stores the settings, and gives edited ones to the nodes that are set up. Returns the dashboard's widgets.
pub(crate) fn prepare(
    cluster: &Cluster<Aws>,
    instances: &[Instance],
    changes: &mut Changes,
) -> Result<Value> {
    let settings = Settings {
        agent: from_file(cluster, "agent")?,
        alarms: from_file(cluster, "alarm")?,
        widgets: from_file(cluster, "dashboard")?,
    };
    let api = Api::of(cluster);
    for (kind, wanted) in [("agent", &settings.agent), ("alarm", &settings.alarms)] {
        let name = parameter_name(cluster, kind);
        if stored(cluster, kind)? != *wanted
            && changes.add(format!("store the SSM parameter `{name}`"))
        {
            if kind == "alarm" {
                remove_alarms(cluster, instances);
            }
            let value = wanted.to_string();
            let input = json!({"Name": name, "Value": value, "Type": "String", "Overwrite": true, "Tier": "Intelligent-Tiering"});
            api.send(SSM.call("PutParameter", input))?;
        }
    }
    for instance in instances {
        let is_due = instance.state() == "running"
            && instance.tag(tag::STATUS) == tag::UP_TO_DATE
            && instance.tag(APPLIED) != settings.digest_for(instance);
        if is_due
            && changes.add(format!(
                "apply the CloudWatch settings to `{}`",
                instance.id
            ))
        {
            settings.put_alarms_and_dashboard(cluster, instance)?;
            let restarted =
                has_agent(cluster).then(|| api.send(restarting_agent(cluster, instance)));
            match restarted {
                Some(Err(failure)) => warn_of(cluster, instance, &failure.error.message),
                _ => drop(api.send(settings.mark_applied(instance))?),
            }
        }
    }
    Ok(settings.widgets)
}

fn warn_of(cluster: &Cluster<Aws>, instance: &Instance, problem: &str) {
    Api::of(cluster).warn(&format!(
        "CloudWatch is not set up for `{}`: {problem}",
        instance.id
    ));
}

/// For a node that has just been set up. It can work without CloudWatch, so a failure is only a warning.
pub(crate) fn set_up_node(cluster: &Cluster<Aws>, instance: &Instance) -> Step<()> {
    if !is_used(cluster) {
        return Step::Done(());
    }
    try_to_set_up(cluster, instance).unwrap_or_else(|error| {
        warn_of(cluster, instance, &error.message);
        Step::Done(())
    })
}

fn try_to_set_up(cluster: &Cluster<Aws>, instance: &Instance) -> Result<Step<()>> {
    let settings = Settings {
        agent: stored(cluster, "agent")?,
        alarms: stored(cluster, "alarm")?,
        widgets: cluster.data["dashboard"].clone(),
    };
    if instance.tag(APPLIED) == settings.digest_for(instance) {
        return Ok(Step::Done(()));
    } else if cluster.resume.is_none() {
        settings.put_alarms_and_dashboard(cluster, instance)?;
    }
    if has_agent(cluster)
        && let pending @ Step::Pending { .. } = start_agent(cluster, instance)?
    {
        return Ok(pending);
    }
    Api::of(cluster).send(settings.mark_applied(instance))?;
    Ok(Step::Done(()))
}

fn start_agent(cluster: &Cluster<Aws>, instance: &Instance) -> Result<Step<()>> {
    let (api, mut state) = (
        Api::of(cluster),
        cluster.resume.clone().unwrap_or(json!({"tries": 0})),
    );
    if state["command"].is_null() {
        // A new instance takes a while to register with Systems Manager.
        let sent = api
            .send(restarting_agent(cluster, instance))
            .tolerate(&["InvalidInstanceId"])?;
        state["command"] = sent.unwrap_or_default()["Command"]["CommandId"].clone();
    }
    if state["command"].is_string() {
        let input = json!({"CommandId": state["command"], "InstanceId": instance.id});
        let reply = api.send(SSM.call("GetCommandInvocation", input));
        let reply = reply
            .tolerate(&["InvocationDoesNotExist"])?
            .unwrap_or_default();
        match text(&reply["Status"]) {
            "Success" => return Ok(Step::Done(())),
            "" | "Pending" | "InProgress" | "Delayed" => {}
            _ => {
                let said = text(&reply["StandardErrorContent"]).trim();
                return Err(invalid(format!(
                    "its agent does not start, or is not in the image: {said}"
                )));
            }
        }
    }
    let retryer = part(cluster, "agent").and_then(|part| part.retryer.as_ref());
    let limit = retryer
        .and_then(|retryer| retryer.max_attempts)
        .unwrap_or(24);
    let delay_s = retryer
        .and_then(|retryer| retryer.delay_seconds)
        .unwrap_or(5.0);
    let tries = state["tries"].as_u64().unwrap_or_default() + 1;
    if tries >= limit.into() {
        return Err(invalid("it does not answer Systems Manager"));
    }
    state["tries"] = tries.into();
    Ok(Step::pending(
        "starting the CloudWatch agent",
        (delay_s * 1000.0) as u32,
        state,
    ))
}

fn delete_alarms(cluster: &Cluster<Aws>, names: impl Fn(&str) -> Vec<String>) -> Result<()> {
    let alarms = stored(cluster, "alarm")?;
    let names = items(&alarms)
        .iter()
        .flat_map(|alarm| names(text(&alarm["AlarmName"])));
    // One by one, since a name that is missing may fail its batch.
    let deleting = |name| CLOUDWATCH.call("DeleteAlarms", json!({"AlarmNames": [name]}));
    let replies = Api::of(cluster).send_all(&Vec::from_iter(names.map(deleting)));
    let missing = ["ResourceNotFound", "ResourceNotFoundException"];
    Ok(replies
        .into_iter()
        .try_for_each(|reply| reply.tolerate(&missing).map(drop))?)
}

/// Deletes the alarms that are named for these instances.
pub(crate) fn remove_alarms(cluster: &Cluster<Aws>, instances: &[Instance]) {
    let names = |name: &str| {
        let named = instances.iter().filter(|_| name.contains(INSTANCE_ID));
        named
            .map(|instance| name.replace(INSTANCE_ID, &instance.id))
            .collect()
    };
    if let Err(error) = delete_alarms(cluster, names) {
        Api::of(cluster).warn(&format!(
            "some alarms stay, and are still billed: {}",
            error.message
        ));
    }
}

/// Alarms go with the last instance. The dashboard and the logs stay, for the user to read.
pub(crate) fn clean_up(cluster: &Cluster<Aws>) -> Result<Vec<String>> {
    if !is_used(cluster) {
        return Ok(Vec::new());
    }
    let instances = instance::of_cluster(cluster, Vec::new())?;
    let (ended, kept): (Vec<_>, Vec<_>) = instances.into_iter().partition(Instance::is_ending);
    // EC2 has ended spot instances without `terminate`.
    remove_alarms(cluster, &ended);
    if !kept.is_empty() {
        let what = "the cluster's alarms, dashboard and logs in CloudWatch";
        return Ok(vec![what.to_owned()]);
    }
    delete_alarms(cluster, |name| {
        Vec::from_iter((!name.contains(INSTANCE_ID)).then(|| name.to_owned()))
    })?;
    let (api, mut billed) = (Api::of(cluster), Vec::new());
    let names = ["agent", "alarm"].map(|kind| parameter_name(cluster, kind));
    let deleted = api.send(SSM.call("DeleteParameters", json!({"Names": names})))?;
    if items(&deleted["DeletedParameters"])
        .iter()
        .any(|name| *name == names[0])
    {
        billed.push("any log groups that the CloudWatch agent has written".to_owned());
    }
    if part(cluster, "dashboard").is_some() {
        let name = dashboard_name(cluster);
        let found = api.send(CLOUDWATCH.call("GetDashboard", json!({"DashboardName": name})));
        let found = found.tolerate(&["ResourceNotFound", "DashboardNotFoundError"])?;
        billed.extend(found.map(|_| format!("the CloudWatch dashboard `{name}`")));
    }
    Ok(billed)
}

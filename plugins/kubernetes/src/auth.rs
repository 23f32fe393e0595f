//! Ray's token: when a cluster gets one, and where its clients find it.

use raylift_sdk::Result;
use serde_json::{Value, json};

use crate::api::{self, Api, items, name, text};
use crate::expose::Exposure;
use crate::merge::overlay;
use crate::{Cluster, pods, tls};

/// The first version of Ray that takes a token.
pub(crate) const FIRST_VERSION: [u32; 2] = [2, 52];
/// From this version on, Ray does not start without a token unless it is told to.
const ON_BY_DEFAULT: [u32; 2] = [2, 61];
const MODE: &str = "RAY_AUTH_MODE";
pub(crate) const NEEDS_PROTECTION: &str = "anyone who reaches an exposed dashboard could run code, and a token needs Ray 2.52, KubeRay 1.5.1 or newer, and no other value in the head's `RAY_AUTH_MODE`; set `provider.ray_version`, use `route: {oauth: true}`, or accept that with `auth_mode: disabled`";

pub(crate) enum Token {
    Value(String),
    /// Ray asks Kubernetes whose it is, so the user's own login is the token.
    Login,
}

/// The major and minor numbers at the start of a version or an image tag.
pub(crate) fn version(text: &str) -> Option<[u32; 2]> {
    let mut numbers = text
        .trim_start_matches('v')
        .split(['.', '-'])
        .map(str::parse);
    Some([numbers.next()?.ok()?, numbers.next()?.ok()?])
}

fn head_container(object: &Value) -> &Value {
    pods::container(&object["spec"]["headGroupSpec"]["template"])
}

fn variable<'a>(object: &'a Value, name: &str) -> Option<&'a Value> {
    items(&head_container(object)["env"])
        .iter()
        .find(|variable| variable["name"] == name)
}

/// Whether KubeRay or the head's own variable asks for a token.
pub(crate) fn asks_for_token(object: &Value) -> bool {
    object["spec"]["authOptions"]["mode"] == "token" || has_token(object)
}

/// Whether Ray is sure to demand a token. The head's own variable wins over `authOptions`.
pub(crate) fn has_token(object: &Value) -> bool {
    let of_kuberay = &object["spec"]["authOptions"]["mode"];
    *variable(object, MODE).map_or(of_kuberay, |mode| &mode["value"]) == "token"
}

pub(crate) fn has_mode_variable(object: &Value) -> bool {
    variable(object, MODE).is_some()
}

fn is_disabled(cluster: &Cluster, object: &Value) -> bool {
    cluster.config["auth_mode"] == "disabled" || object["spec"]["authOptions"]["mode"] == "disabled"
}

/// Whether the file exposes the dashboard, and has not accepted that it has no token. `object` must be made from
/// the file alone, since what someone else has set on a cluster is not the user's consent.
pub(crate) fn must_have_token(cluster: &Cluster, object: &Value) -> bool {
    Exposure::of(&cluster.provider).is_open() && !is_disabled(cluster, object)
}

/// Ray's own images have the version as their tag.
fn ray_version(object: &Value) -> Option<&str> {
    let tag = text(&head_container(object)["image"]).rsplit_once(':');
    let tag = tag
        .filter(|(image, _)| image.contains("rayproject/"))
        .and_then(|(_, tag)| tag.split('-').next());
    object["spec"]["rayVersion"].as_str().or(tag)
}

/// Gives a `RayCluster` a token, if its Ray is known to take one and no variable would turn that off.
pub(crate) fn add_default(object: &mut Value) -> bool {
    let known = ray_version(object).filter(|known| version(known) >= Some(FIRST_VERSION));
    let Some(known) = known.filter(|_| !has_mode_variable(object)) else {
        return false;
    };
    let fields = json!({"rayVersion": known, "authOptions": {"mode": "token"}});
    overlay(&mut object["spec"], &fields);
    true
}

/// Whether someone else has set the mode. `own_fields` are those that raylift has set.
pub(crate) fn has_foreign_mode(object: &Value, own_fields: &Value) -> bool {
    has_mode_variable(object) && !own_fields.to_string().contains(MODE)
}

/// Whether its pods are told to use a token or to do without.
pub(crate) fn has_mode(object: &Value) -> bool {
    has_token(object) || has_mode_variable(object)
}

fn turn_off(container: &mut Value) {
    let mut variables = items(&container["env"]).to_vec();
    if variables.iter().all(|variable| variable["name"] != MODE) {
        variables.extend(pods::variables([(MODE, "disabled")]));
        container["env"] = variables.into();
    }
}

/// A Ray that takes a token gets one. Behind OAuth, it gets one only if it would not start without.
pub(crate) fn choose_mode(cluster: &Cluster, object: &mut Value) {
    if has_mode(object) {
        return;
    }
    let may_demand_one = ray_version(object)
        .and_then(version)
        .is_none_or(|known| known >= ON_BY_DEFAULT);
    if is_disabled(cluster, object) {
        // KubeRay passes on only the mode `token`.
        if may_demand_one {
            turn_off_everywhere(&mut object["spec"]);
        }
    } else if may_demand_one || !has_oauth(cluster) {
        add_default(object);
    }
}

fn has_oauth(cluster: &Cluster) -> bool {
    cluster.provider.route.as_ref().is_some_and(|it| it.oauth)
}

/// Whether a new cluster gets no token although the file has not chosen that, as its Ray is old or unknown.
pub(crate) fn misses_default(cluster: &Cluster, object: &Value) -> bool {
    !has_mode(object) && !is_disabled(cluster, object) && !has_oauth(cluster)
}

fn turn_off_everywhere(spec: &mut Value) {
    let workers =
        (0..items(&spec["workerGroupSpecs"]).len()).map(|at| format!("/workerGroupSpecs/{at}"));
    for group in workers.chain(["/headGroupSpec".to_owned()]) {
        let container = spec.pointer_mut(&format!("{group}/template/spec/containers/0"));
        container
            .filter(|it| it.is_object())
            .into_iter()
            .for_each(turn_off);
    }
    let options = &spec["autoscalerOptions"];
    if spec["enableInTreeAutoscaling"] == true && (options.is_null() || options.is_object()) {
        turn_off(&mut spec["autoscalerOptions"]);
    }
}

/// The variable that gives another container of the head Ray's token.
pub(crate) fn token_variable(object: &Value) -> Option<Value> {
    let secret = object["spec"]["authOptions"]["secretName"]
        .as_str()
        .map_or(pods::short(name(object)), str::to_owned);
    let of_kuberay = json!({"name": "RAY_AUTH_TOKEN", "valueFrom": {"secretKeyRef": {"name": secret, "key": "auth_token"}}});
    asks_for_token(object).then(|| {
        variable(object, "RAY_AUTH_TOKEN")
            .cloned()
            .unwrap_or(of_kuberay)
    })
}

/// None where the cluster has no token, or the user may not read it. Ray's refusal then says so.
pub(crate) fn token(api: &Api, object: &Value) -> Result<Option<Token>> {
    let options = &object["spec"]["authOptions"];
    let read = |secret: &str, key: &str| {
        Ok(api
            .get(api::SECRET, secret)?
            .optional()
            .and_then(|secret| tls::read(&secret, key))
            .map(Token::Value))
    };
    let Some(own) = token_variable(object) else {
        return Ok(None);
    };
    // The pod's own variable wins over KubeRay's.
    if options["enableK8sTokenAuth"] == true && variable(object, "RAY_AUTH_TOKEN").is_none() {
        return Ok(Some(Token::Login));
    }
    match (own["value"].as_str(), &own["valueFrom"]["secretKeyRef"]) {
        (Some(value), _) => Ok(Some(Token::Value(value.to_owned()))),
        (None, Value::Null) => Ok(None),
        (None, source) => read(text(&source["name"]), text(&source["key"])),
    }
}

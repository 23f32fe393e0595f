//! What a cluster file needs the user to be allowed, and asking the API server about it.

use raylift_sdk::http::{Request, Response, url};
use raylift_sdk::{Check, Error, ErrorKind, Result};
use serde_json::{Value, json};

use crate::api::{self, Api, CREDENTIAL, Kind, Reply};
use crate::{Cluster, manifest};

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Rule {
    group: &'static str,
    resource: &'static str,
    verbs: &'static [&'static str],
}

const MANAGE: &[&str] = &["get", "create", "patch", "delete"];
const MANAGE_AND_LIST: &[&str] = &["get", "list", "create", "patch", "delete"];
pub(crate) const EXEC: Rule = rule("", "pods/exec", &["get", "create"]);
/// A cluster can be launched without these, and some commands then fail.
const OPTIONAL: [Rule; 3] = [
    rule("", "pods/portforward", &["get", "create"]),
    EXEC,
    rule("", "pods/log", &["get"]),
];

const fn rule(group: &'static str, resource: &'static str, verbs: &'static [&'static str]) -> Rule {
    Rule {
        group,
        resource,
        verbs,
    }
}

impl Rule {
    fn on(kind: Kind, verbs: &'static [&'static str]) -> Self {
        rule(kind.group(), kind.plural, verbs)
    }

    /// One request for each verb.
    pub(crate) fn reviews(self, api: &Api) -> impl Iterator<Item = Request> {
        let (resource, subresource) = self.resource.split_once('/').unwrap_or((self.resource, ""));
        self.verbs.iter().map(move |verb| {
            let attributes = json!({
                "namespace": api.namespace, "group": self.group, "resource": resource, "subresource": subresource, "verb": verb,
            });
            Request::post(url(&api.server, &["apis", "authorization.k8s.io", "v1", "selfsubjectaccessreviews"]))
                .credential(CREDENTIAL)
                .json(&json!({"spec": {"resourceAttributes": attributes}}))
        })
    }
}

pub(crate) fn is_refusal(review: Reply<Response>) -> bool {
    let review = review
        .optional()
        .and_then(|reply| reply.json::<Value>().ok());
    review.is_some_and(|review| review["status"]["allowed"] == false)
}

/// The rules that the user lacks, each with only the verbs that are missing.
fn missing(api: &Api, rules: &[Rule]) -> Result<Vec<(Rule, Vec<&'static str>)>> {
    let requests: Vec<_> = rules.iter().flat_map(|rule| rule.reviews(api)).collect();
    let (mut replies, mut found) = (api.send_all(&requests).into_iter(), Vec::new());
    for rule in rules {
        let mut verbs = Vec::new();
        for (verb, reply) in rule.verbs.iter().zip(&mut replies) {
            verbs.extend(is_refusal(Reply::Found(reply?)).then_some(*verb));
        }
        found.extend((!verbs.is_empty()).then_some((*rule, verbs)));
    }
    Ok(found)
}

pub(crate) fn may_manage(api: &Api, kinds: &[Kind]) -> Result<bool> {
    let rules: Vec<_> = kinds.iter().map(|kind| Rule::on(*kind, MANAGE)).collect();
    Ok(missing(api, &rules)?.is_empty())
}

fn required(cluster: &Cluster) -> Result<Vec<Rule>> {
    let (config, wanted) = (&cluster.provider, manifest::wanted(cluster)?);
    let mut rules = vec![
        Rule::on(api::RAY_CLUSTER, MANAGE_AND_LIST),
        Rule::on(api::POD, &["list", "delete"]),
        Rule::on(api::EVENT, &["list"]),
    ];
    if config.queue.is_some() {
        rules.extend([
            Rule::on(api::LOCAL_QUEUE, &["get", "list"]),
            Rule::on(api::WORKLOAD, &["list", "patch", "delete"]),
        ]);
    }
    rules.extend(
        config
            .appwrapper
            .as_ref()
            .map(|_| Rule::on(api::WRAPPER, MANAGE_AND_LIST)),
    );
    rules.extend(
        config
            .route
            .as_ref()
            .map(|_| rule("route.openshift.io", "routes/custom-host", &["create"])),
    );
    for kind in wanted
        .extras
        .iter()
        .map(Kind::of)
        .filter(|kind| kind.is_namespaced)
    {
        let rule = Rule::on(
            kind,
            if [api::INGRESS, api::ROUTE].contains(&kind) {
                MANAGE_AND_LIST
            } else {
                MANAGE
            },
        );
        rules.extend((!rules.contains(&rule)).then_some(rule));
    }
    if wanted.cluster["spec"]["authOptions"]["mode"] == "token"
        && !rules.contains(&Rule::on(api::SECRET, MANAGE))
    {
        rules.push(Rule::on(api::SECRET, &["get"]));
    }
    Ok(rules)
}

pub(crate) fn check(cluster: &Cluster) -> Result<Check> {
    let api = Api::of(cluster)?;
    let missing = missing(&api, &[&required(cluster)?[..], &OPTIONAL].concat())?;
    if missing.is_empty() {
        return Ok(Check::new(
            "permissions",
            Ok(format!(
                "you have all that the file needs in namespace {}",
                api.namespace
            )),
        ));
    }
    let resources: Vec<_> = missing
        .iter()
        .map(|(rule, _)| format!("`{}`", rule.resource))
        .collect();
    let line = |(rule, verbs): &(Rule, Vec<&str>)| {
        format!(
            "  - {{apiGroups: [\"{}\"], resources: [{}], verbs: [{}]}}\n",
            rule.group,
            rule.resource,
            verbs.join(", ")
        )
    };
    let name = format!("raylift-{}", cluster.name);
    let hint = format!(
        "ask an administrator to apply this Role, and to bind it to you:\n\
         apiVersion: rbac.authorization.k8s.io/v1\nkind: Role\nmetadata: {{name: {name}, namespace: {}}}\nrules:\n{}",
        api.namespace,
        missing.iter().map(line).collect::<String>()
    );
    let error = Error::new(
        ErrorKind::Denied,
        format!("you lack permissions on {}", resources.join(", ")),
    )
    .hint(hint);
    let check = Check::new("permissions", Err(error));
    Ok(if missing.iter().all(|(rule, _)| OPTIONAL.contains(rule)) {
        check.only_warns()
    } else {
        check
    })
}

//! `normalize`: what a schema cannot say.

use raylift_sdk::Normalized;

use crate::config::{Config, Raw, Wrapper};
use crate::manifest::{self, PRIORITY, QUEUE};
use crate::merge::quantity;
use crate::{Cluster, auth, autostop, pods, refusals, scaling, secrets};

/// KubeRay's limit, which leaves room for the names that it derives.
const MAX_NAME: usize = 53;

pub(crate) fn is_label(text: &str) -> bool {
    let is_inner = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    (1..=63).contains(&text.len())
        && text.chars().all(is_inner)
        && !text.starts_with('-')
        && !text.ends_with('-')
}

fn is_domain(text: &str) -> bool {
    text.len() <= 253 && text.split('.').all(is_label)
}

pub(crate) fn check(cluster: &Cluster) -> Normalized {
    let (config, name, mut found) = (&cluster.provider, &cluster.name, Normalized::default());
    if !is_label(name) || name.len() > MAX_NAME || name.starts_with(|c: char| c.is_ascii_digit()) {
        let hint = format!("start with a letter, and use up to {MAX_NAME} of `a-z`, `0-9` and `-`");
        found.error(
            "/cluster_name",
            "this cannot be the name of a `RayCluster`",
            &hint,
        );
    }
    if config
        .namespace
        .as_ref()
        .is_some_and(|namespace| !is_label(namespace))
    {
        found.error(
            "/provider/namespace",
            "this cannot be a namespace",
            "use `a-z`, `0-9` and `-`",
        );
    }
    owned(
        &config.spec,
        "/provider/spec",
        &["headGroupSpec", "workerGroupSpecs", "suspend"],
        &mut found,
    );
    if let Some(wrapper) = &config.appwrapper {
        owned(
            &wrapper.spec,
            "/provider/appwrapper/spec",
            &Wrapper::OWNED,
            &mut found,
        );
    }
    for key in [QUEUE, PRIORITY]
        .into_iter()
        .filter(|key| config.labels.contains_key(*key))
    {
        found.error(
            "/provider/labels",
            format!("raylift sets `{key}`"),
            "write `queue: {name: …, priority_class: …}`",
        );
    }
    if cluster.node_types.contains_key(cluster.head_node_type()) {
        let object = manifest::ray_cluster(cluster, None);
        let at = if cluster.config["auth_mode"] == "token" {
            "/auth_mode"
        } else {
            "/provider/spec"
        };
        refusals::of_spec(&object["spec"])
            .into_iter()
            .for_each(|problem| found.error(at, problem, ""));
    } else if cluster.config["auth_mode"] == "token"
        && config.ray_version.as_deref().and_then(auth::version) < Some(auth::FIRST_VERSION)
    {
        found.error(
            "/auth_mode",
            "KubeRay gives a token only to a cluster whose `ray_version` is 2.52.0 or newer",
            "",
        );
    }
    secrets(cluster, &mut found);
    login(config, &mut found);
    node_types(cluster, &mut found);
    scaling::check(cluster, &mut found);
    autostop::check(cluster, &mut found);
    exposure(cluster, &mut found);
    found
}

fn owned(section: &Raw, at: &str, keys: &[&str], found: &mut Normalized) {
    for key in keys.iter().filter(|key| section.contains_key(**key)) {
        found.error(
            &format!("{at}/{key}"),
            format!("raylift sets `{key}` itself"),
            "",
        );
    }
}

fn secrets(cluster: &Cluster, found: &mut Normalized) {
    let login = [
        "kubeconfig",
        "context",
        "server",
        "token",
        "certificate_authority",
    ]
    .map(|key| format!("/provider/{key}"));
    let sections = ["/provider", "/available_node_types"];
    let places = sections
        .iter()
        .filter_map(|at| Some(secrets::misplaced(cluster.config.pointer(at)?, at)))
        .flatten();
    for at in places.filter(|at| !login.contains(at)) {
        let hint = "put it in a variable under `env`, which raylift keeps in a Secret; `ray_start_params` can then use `$NAME`";
        found.error(
            &at,
            "a secret here would be plain text in the `RayCluster`",
            hint,
        );
    }
}

fn login(config: &Config, found: &mut Normalized) {
    let (direct, from_file) = (
        [
            (
                "certificate_authority",
                config.certificate_authority.is_some(),
            ),
            (
                "insecure_skip_tls_verify",
                config.insecure_skip_tls_verify.is_some(),
            ),
        ],
        [
            ("kubeconfig", config.kubeconfig.is_some()),
            ("context", config.context.is_some()),
        ],
    );
    let (unused, why) = if config.server.is_some() {
        (from_file, "beside")
    } else {
        (direct, "without")
    };
    for (key, _) in unused.iter().filter(|(_, given)| *given) {
        found.error(
            &format!("/provider/{key}"),
            format!("`{key}` has no use {why} `server`"),
            "",
        );
    }
    if config.server.is_some() && config.token.is_none() {
        found.error(
            "/provider/server",
            "`server` needs a `token`",
            "write `token: ${secret:NAME}`",
        );
    }
}

fn node_types(cluster: &Cluster, found: &mut Normalized) {
    let needs_image = || "write `image: rayproject/ray:2.61.0` in `provider`";
    if cluster.node_types.is_empty() && cluster.provider.image.as_ref().is_none_or(String::is_empty)
    {
        found.error("/provider", "the cluster needs an `image`", needs_image());
    }
    for (name, node_type) in &cluster.node_types {
        let (config, at, is_head) = (
            &node_type.node_config,
            Normalized::node_type(name),
            name == cluster.head_node_type(),
        );
        if pods::container(&pods::template(cluster, name, is_head))["image"]
            .as_str()
            .is_none_or(str::is_empty)
        {
            found.error(&at, format!("`{name}` needs an `image`"), needs_image());
        }
        if (!is_head || node_type.max_workers > 0)
            && !(is_domain(&name.to_lowercase()) && name.len() <= 63)
        {
            found.error(
                &at,
                format!("`{name}` cannot be part of a pod's name"),
                "use letters, digits and `-`",
            );
        }
        let has_workers = !is_head || node_type.max_workers > 0;
        if has_workers
            && cluster.provider.queue.is_some()
            && cluster.provider.appwrapper.is_none()
            && name.contains('.')
        {
            found.error(
                &at,
                "Kueue never admits a worker type with a dot in its name",
                "use `-` in its place",
            );
        }
        for (resource, _) in node_type
            .resources
            .iter()
            .filter(|(_, amount)| amount.fract() != 0.0)
        {
            let message = format!("Ray on Kubernetes takes only a whole amount of `{resource}`");
            found.error(
                &format!("{at}/resources"),
                message,
                "`requests` and `limits` take fractions of a CPU",
            );
        }
        if is_head && config.hosts.is_some_and(|hosts| hosts > 1) {
            found.error(
                &format!("{at}/node_config/hosts"),
                "the head is one pod",
                "",
            );
        }
        // KubeRay pastes them into a shell command.
        let is_plain = |c: char| c.is_alphanumeric() || "-_.:/".contains(c);
        for resource in node_type
            .resources
            .keys()
            .filter(|resource| !resource.chars().all(is_plain))
        {
            let message = format!("`{resource}` cannot be a resource here");
            found.error(
                &format!("{at}/resources"),
                message,
                "use letters, digits and `-_.:/`",
            );
        }
        for (section, amounts) in [("requests", &config.requests), ("limits", &config.limits)] {
            for (resource, _) in amounts
                .iter()
                .filter(|(_, amount)| quantity(&amount.text().into()).is_none())
            {
                let message = format!("the amount of `{resource}` is not a quantity");
                found.error(
                    &format!("{at}/node_config/{section}"),
                    message,
                    "write it like `2`, `500m` or `8Gi`",
                );
            }
        }
        let resources =
            pods::container(&pods::template(cluster, name, is_head))["resources"].clone();
        for (resource, amount) in resources["requests"].as_object().into_iter().flatten() {
            let (request, limit) = (quantity(amount), quantity(&resources["limits"][resource]));
            // Kubernetes would refuse the pods, but only after the old ones have gone.
            if resource.contains('/') && request != limit && request > Some(0.0) {
                found.error(
                    &format!("{at}/node_config"),
                    format!("`{resource}` needs a limit that equals its request"),
                    "",
                );
            } else if limit.is_some() && request > limit {
                found.error(
                    &format!("{at}/node_config"),
                    format!("the request for `{resource}` is above its limit"),
                    "",
                );
            }
        }
        if let Some(problem) = refusals::of_group(&manifest::group(cluster, name, is_head)) {
            found.error(&format!("{at}/node_config"), problem, "");
        }
        let keys = [
            "groupName",
            "minReplicas",
            "maxReplicas",
            "numOfHosts",
            "rayStartParams",
            "template",
            "scaleStrategy",
        ];
        owned(
            &config.group,
            &format!("{at}/node_config/group"),
            &keys,
            found,
        );
        if node_type.max_workers > i32::MAX as u32 {
            found.error(
                &format!("{at}/max_workers"),
                format!("KubeRay counts up to {}", i32::MAX),
                "",
            );
        }
    }
}

fn exposure(cluster: &Cluster, found: &mut Normalized) {
    let config = &cluster.provider;
    let (ingress, route) = (
        config.ingress.clone().unwrap_or_default(),
        config.route.clone().unwrap_or_default(),
    );
    for (path, host) in [
        ("ingress/domain", &ingress.domain),
        ("ingress/host", &ingress.host),
        ("route/domain", &route.domain),
    ] {
        if host.as_ref().is_some_and(|host| !is_domain(host)) {
            found.error(
                &format!("/provider/{path}"),
                "this is not a host name",
                "write it like `apps.example.com`",
            );
        }
    }
    if config.ingress.is_some() && config.route.is_some() {
        found.error(
            "/provider/route",
            "`ingress` exposes the dashboard already",
            "keep one",
        );
    } else if config.ingress.is_some()
        && ingress.domain.is_none()
        && ingress.host.is_none()
        && ingress.path.is_none()
    {
        found.error(
            "/provider/ingress",
            "`ingress` needs a `domain`, a `host` or a `path`",
            "",
        );
    }
    if route.oauth_image.is_some() && !route.oauth {
        found.error(
            "/provider/route/oauth_image",
            "`oauth_image` has no use without `oauth: true`",
            "",
        );
    }
    if config.expose_client && ingress.domain.is_none() && route.domain.is_none() {
        found.error(
            "/provider/expose_client",
            "the client's host needs the `domain` of `ingress` or `route`",
            "on OpenShift: oc get ingresses.config cluster -o jsonpath='{.spec.domain}'",
        );
    }
}

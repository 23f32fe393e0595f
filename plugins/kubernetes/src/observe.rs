//! `prepare` and `observe`. Nothing here changes anything.

use raylift_sdk::http::{Request, url};
use raylift_sdk::managed::{Effect, Observation, Purpose, State};
use raylift_sdk::{Endpoint, Error, ErrorKind, Level, Prepared, Result, Route, UrlRoute};
use serde_json::{Value, json};

use crate::api::{self, Api, CREDENTIAL, Place, Reply, name};
use crate::auth::{self, Token};
use crate::config::WrapperVersion;
use crate::expose::{Exposure, dashboard_behind};
use crate::live::{EXPOSURE, Live, note, served_wrapper};
use crate::manifest::{self, QUEUE};
use crate::{Cluster, apply, autostop, permissions, plan, pods, secrets, tls};

fn priority_class<'a>(cluster: &'a Cluster) -> Option<&'a String> {
    cluster
        .provider
        .appwrapper
        .as_ref()?
        .priority_class
        .as_ref()
}

fn value_of(class: &Value) -> Option<i32> {
    class["value"].as_i64()?.try_into().ok()
}

pub(crate) fn prepare(cluster: &Cluster) -> Result<Prepared> {
    let api = Api::login(cluster.host, cluster.provider.namespace.as_deref())?;
    let review = json!({"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"});
    let request = Request::post(url(
        &api.server,
        &["apis", "authentication.k8s.io", "v1", "selfsubjectreviews"],
    ));
    // Kubernetes before 1.28 does not say who a user is.
    let user = match cluster
        .host
        .send(&[request.credential(CREDENTIAL).json(&review)])
        .remove(0)?
    {
        response if [403, 404].contains(&response.status) => Value::Null,
        response => api::checked(response)?.json()?,
    };
    // For `render`, which may ask nothing. A plan reads it afresh.
    let class = priority_class(cluster)
        .map(|class| api.get(api::POD_PRIORITY, class))
        .transpose()?;
    let priority = class.and_then(Reply::optional).as_ref().and_then(value_of);
    let mut wrapper_version = None;
    if cluster.provider.appwrapper.is_some() {
        wrapper_version = served_wrapper([
            api.get(api::WRAPPER, &cluster.name)?,
            api.get(api::WRAPPER_V2, &cluster.name)?,
        ])
        .0;
    }
    let stores_jobs = autostop::is_for_run(cluster)
        && autostop::can_ask_ray(cluster)
        && permissions::may_manage(&api, &autostop::KINDS)?;
    // Each pod of a worker is a node, and counts so against a tenant's limits.
    let pods = |(name, of_type): (&String, &raylift_sdk::NodeType<crate::config::NodeConfig>)| {
        Some((
            name.clone(),
            json!({"host_resources": vec![json!({}); of_type.node_config.hosts? as usize]}),
        ))
    };
    Ok(Prepared {
        node_types: Value::Object(cluster.node_types.iter().filter_map(pods).collect()),
        account: user["status"]["userInfo"]["username"]
            .as_str()
            .map(str::to_owned),
        location: Some(format!("namespace {} at {}", api.namespace, api.server)),
        data: json!(Place {
            server: api.server,
            namespace: api.namespace,
            priority,
            wrapper_version,
            stores_jobs
        }),
        ..Prepared::default()
    })
}

pub(crate) fn observe(cluster: &Cluster, purpose: Purpose) -> Result<Observation<Live>> {
    let api = Api::of(cluster)?;
    let mut live = Live::read(&api, &cluster.name, cluster.provider.appwrapper.is_some())?;
    let seen = describe(cluster, &api, &live, purpose)?;
    if purpose != Purpose::Plan {
        return Ok(seen);
    } else if live.is_leaving() {
        return Err(Error::new(
            ErrorKind::Transient,
            "the cluster is still being deleted",
        ));
    }
    let (served, version) = (live.wrapper_version, WrapperVersion::wanted(cluster));
    if WrapperVersion::typed(cluster).is_none()
        && served
            .zip(version)
            .is_some_and(|(served, version)| served != version)
    {
        // The host then prepares again.
        return Err(Error::new(
            ErrorKind::NotFound,
            "the API server has another kind of AppWrapper now",
        ));
    }
    let wanted = manifest::wanted(cluster)?;
    live.read_extras(&api, &cluster.name, &wanted.extras, true)?;
    require_named(cluster, &api, &mut live)?;
    let plan = plan::plan(cluster, &live)?;
    let has = |effect| plan.changes.iter().any(|change| change.effect == effect);
    if has(Effect::Restart) && !plan.requeues && live.refusals.is_none() {
        let message = "before it restarts pods, raylift must see whether KubeRay refuses the change, and you may not list the Events that would tell";
        return Err(Error::new(ErrorKind::Denied, message).hint(
            "add `list` on `events` to your Role, as in docs/reference/providers/kubernetes.md",
        ));
    }
    if !has(Effect::Refused) {
        warn_of_what_is_kept(cluster, &plan);
        warn_of_what_is_new(cluster, &live, &plan);
    }
    if plan.writes && !has(Effect::Refused) {
        live.require_free()?;
        require_own_address(&live, &plan.extras)?;
        apply::rehearse(&api, &live, &plan)?;
    }
    Ok(Observation {
        snapshot: live,
        ..seen
    })
}

fn warn_of_what_is_kept(cluster: &Cluster, plan: &plan::Plan) {
    let planned = &plan.merged;
    let warn = |message| cluster.host.log(Level::Warning, message);
    if autostop::is_for_run(cluster) && !autostop::is_in(planned) {
        warn(
            "this cluster cannot remove itself while this machine is off; docs/reference/providers/kubernetes.md lists the permissions for autostop",
        );
    }
    if plan.is_unprotected {
        warn(match auth::has_mode_variable(planned) {
            true => {
                "whoever reaches the dashboard can run code on the cluster, since the head's `RAY_AUTH_MODE` turns the token off"
            }
            false => {
                "whoever reaches the dashboard can run code on the cluster; `auth_mode: token` restarts it with a token"
            }
        });
    }
    if !secrets::extract(cluster, &mut planned.clone(), &Default::default()).is_empty() {
        warn(
            "the `RayCluster` has a secret as plain text; `stop` and then `up` moves it into a Secret",
        );
    }
}

fn warn_of_what_is_new(cluster: &Cluster, live: &Live, plan: &plan::Plan) {
    let warn = |message| cluster.host.log(Level::Warning, message);
    if live.submitted(&cluster.name).is_null() && auth::misses_default(cluster, &plan.merged) {
        warn(
            "the cluster gets no token, so any pod that reaches it can run code on it; use Ray 2.52 or newer and set `provider.ray_version`, or accept that with `auth_mode: disabled`",
        );
    }
    let is_plain = |(url, _): (String, bool)| url.starts_with("http:");
    if auth::has_token(&plan.merged)
        && plan
            .extras
            .iter()
            .filter_map(dashboard_behind)
            .any(is_plain)
    {
        warn(
            "the Ingress has no `tls_secret`, so a token that you enter in a browser travels unencrypted",
        );
    }
}

/// Nothing would refuse a second door at an address, and jobs would then go to either cluster.
fn require_own_address(live: &Live, wanted: &[Value]) -> Result<()> {
    let address = |door| Some(dashboard_behind(door)?.0.split_once("://")?.1.to_owned());
    for own in wanted.iter().filter_map(address) {
        if let Some(other) = live
            .other_doors
            .iter()
            .find(|other| address(other).as_ref() == Some(&own))
        {
            let message = format!("`{}` has another cluster's dashboard at {own}", name(other));
            return Err(Error::new(ErrorKind::InvalidConfig, message)
                .hint("give this one another `host` or `path`"));
        }
    }
    Ok(())
}

/// The queue and the priority classes, which nothing would refuse: the cluster would only wait for ever.
fn require_named(cluster: &Cluster, api: &Api, live: &mut Live) -> Result<()> {
    let (config, queue) = (&cluster.provider, cluster.provider.queue.as_ref());
    let named = [
        (api::LOCAL_QUEUE, queue.map(|queue| &queue.name)),
        (
            api::QUEUE_PRIORITY,
            queue.and_then(|queue| queue.priority_class.as_ref()),
        ),
        (api::POD_PRIORITY, priority_class(cluster)),
    ];
    for (kind, name) in named
        .into_iter()
        .filter_map(|(kind, name)| Some((kind, name?)))
    {
        let needs_value = kind == api::POD_PRIORITY
            && WrapperVersion::wanted(cluster) == Some(WrapperVersion::V1beta1)
            && config
                .appwrapper
                .as_ref()
                .is_some_and(|own| own.priority.is_none());
        let found = match api.get(kind, name)? {
            Reply::Forbidden(error) if !needs_value => {
                cluster.host.log(
                    Level::Info,
                    &format!("cannot check that `{name}` exists: {}", error.message),
                );
                continue;
            }
            reply => reply.needed()?,
        };
        let Some(found) = found else {
            let all: Vec<Value> = api.list(kind, "")?.optional().unwrap_or_default();
            let all: Vec<_> = all
                .iter()
                .map(|one| format!("`{}`", api::name(one)))
                .collect();
            let place = if kind == api::LOCAL_QUEUE {
                format!(" in namespace {}", api.namespace)
            } else {
                String::new()
            };
            let error = Error::new(
                ErrorKind::InvalidConfig,
                format!("there is no {} `{name}`{place}", kind.name),
            );
            return Err(if all.is_empty() {
                error
            } else {
                error.hint(format!("it has {}", all.join(", ")))
            });
        };
        live.priority = value_of(&found).filter(|_| needs_value);
    }
    Ok(())
}

fn secret(api: &Api, name: &str) -> Result<Value> {
    Ok(api
        .get(api::SECRET, name)?
        .known()?
        .unwrap_or(api::SECRET.object(name, None)))
}

fn describe(
    cluster: &Cluster,
    api: &Api,
    live: &Live,
    purpose: Purpose,
) -> Result<Observation<Live>> {
    let (state, reason) = live.verdict();
    let mut seen = Observation {
        tags: live.tags(),
        ..Observation::new(state, reason)
    };
    if state == State::Absent {
        return Ok(seen);
    }
    seen.nodes = live
        .pods
        .iter()
        .map(|pod| pod.node(cluster.head_node_type()))
        .collect();
    seen.nodes.sort_by_key(|node| !node.head);
    seen.least_nodes = live.least_pods().try_into().unwrap_or(u32::MAX);
    seen.detail("Namespace", &api.namespace);
    live.suspendable()["metadata"]["labels"][QUEUE]
        .as_str()
        .into_iter()
        .for_each(|queue| seen.detail("Queue", queue));
    if !live.wrapper.is_null() {
        seen.detail("AppWrapper", name(&live.wrapper));
    }
    if let Some(rule) = autostop::describe(&note(live.top(), crate::live::AUTOSTOP)) {
        seen.detail("Autostop", rule);
    }
    if let Some((pod, crash)) = live
        .pods
        .iter()
        .find_map(|pod| Some((&pod.metadata.name, pod.last_crash()?)))
    {
        seen.detail("Crashed", format!("pod `{pod}`: {crash}"));
    }
    if live.has_head() {
        ways_in(cluster, api, live, &mut seen, purpose)?;
    }
    Ok(seen)
}

fn ways_in(
    cluster: &Cluster,
    api: &Api,
    live: &Live,
    seen: &mut Observation<Live>,
    purpose: Purpose,
) -> Result<()> {
    let (service, token) = (
        pods::head_service(&live.cluster),
        auth::token(api, &live.cluster)?,
    );
    let (dashboard_port, client_port) = (
        pods::dashboard_port(&live.cluster),
        pods::client_port(&live.cluster),
    );
    // Port-forward needs only the kubelet's port, which the API server can reach on every cluster.
    for (name, port) in [("dashboard", dashboard_port), ("client", client_port)] {
        seen.endpoints.push(Endpoint {
            name: name.into(),
            route: Route::Port(port),
        });
    }
    // The API server's proxy drops `Authorization`.
    let with_token = |route: UrlRoute| match &token {
        Some(Token::Value(token)) => route.header("X-Ray-Authorization", format!("Bearer {token}")),
        Some(Token::Login) => route
            .credential(CREDENTIAL)
            .header("X-Ray-Authorization", "Bearer ${credential}"),
        None => route,
    };
    let client = |address| Endpoint {
        name: "client".into(),
        route: Route::Url(with_token(UrlRoute::new(address))),
    };
    let inside = format!("{service}.{}.svc", api.namespace);
    let mut torchx = format!("{inside}:{dashboard_port}");
    for (url, has_oauth) in live.doors.iter().filter_map(dashboard_behind) {
        torchx = url
            .split_once("://")
            .map_or("", |(_, rest)| rest)
            .to_owned();
        if has_oauth || token.is_some() {
            seen.detail("In a browser", &url);
        }
        // No token goes out in the clear where there is another way.
        if token.is_none() || url.starts_with("https:") {
            let route = with_token(UrlRoute::new(url));
            seen.dashboard(if has_oauth {
                route.credential(CREDENTIAL)
            } else {
                route
            });
        }
    }
    if pods::is_on_head_service(&live.cluster, dashboard_port) {
        let proxy = format!("{}:{dashboard_port}/proxy", api.url(api::SERVICE, &service));
        seen.dashboard(with_token(UrlRoute::new(proxy).credential(CREDENTIAL)));
    }
    seen.detail(
        "TorchX",
        format!("cluster_name={},dashboard_address={torchx}", cluster.name),
    );

    let inside = format!("ray://{inside}:{client_port}");
    let Some(host) =
        note::<Exposure>(live.top(), EXPOSURE).client_host(&live.cluster, &api.namespace)
    else {
        seen.endpoints.push(client(inside));
        return Ok(());
    };
    seen.detail("From a pod", inside);
    seen.endpoints.push(client(format!("ray://{host}:443")));
    if purpose == Purpose::Client {
        seen.client_tls = Some(tls::client(
            cluster.host,
            &secret(api, &tls::authority_name(&cluster.name))?,
        )?);
    }
    Ok(())
}

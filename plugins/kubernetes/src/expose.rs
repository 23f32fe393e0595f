//! The ways in from outside: an `Ingress` or a `Route`, OpenShift's OAuth proxy, and the Ray client.

use raylift_sdk::managed::fingerprint;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::api::{ACCOUNT, BINDING, INGRESS, Kind, ROUTE, SECRET, SERVICE, items, name, text};
use crate::config::{Config, Ingress, Route};
use crate::pods::{self, CLIENT_PORT, DASHBOARD_PORT, fill, head_service};
use crate::tls;

/// On each such object, with the cluster as its value. `down` deletes no other.
pub(crate) const OWNER: &str = "raylift.dev/cluster";
/// ingress-nginx takes 1 MB by default, and Ray a working directory of 100 MiB.
const BODY_SIZE: (&str, &str) = ("nginx.ingress.kubernetes.io/proxy-body-size", "100m");
pub(crate) const OAUTH_PORT: &str = "oauth-proxy";
const OAUTH_IMAGE: &str = "registry.redhat.io/openshift4/ose-oauth-proxy:v4.14";

/// The keys of `provider` that say so. They are kept on the cluster, which so knows its own objects.
#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct Exposure {
    ingress: Option<Ingress>,
    route: Option<Route>,
    expose_client: bool,
}

/// The value of [`OWNER`].
pub(crate) fn owner(cluster: &str, namespace: &str) -> String {
    label(&format!("{namespace}.{cluster}"))
}

/// At most the 63 characters of a label, in a host name or on an object.
fn label(text: &str) -> String {
    if text.len() <= 63 {
        text.to_owned()
    } else {
        format!("{text:.54}0{:.8}", fingerprint(&text.into()))
    }
}

/// Makes the objects of one cluster.
struct Maker<'a> {
    cluster: &'a str,
    namespace: &'a str,
    ray_cluster: &'a Value,
}

impl<'a> Maker<'a> {
    fn new(object: &'a Value, namespace: &'a str) -> Self {
        Self {
            cluster: name(object),
            namespace,
            ray_cluster: object,
        }
    }

    fn object(&self, kind: Kind, name: &str) -> Value {
        let mut object = kind.object(name, Some(self.namespace));
        object["metadata"]["labels"] = json!({OWNER: owner(self.cluster, self.namespace)});
        object
    }

    fn host(&self, what: &str, domain: Option<&String>) -> Option<String> {
        Some(format!(
            "{}.{}",
            label(&format!("{what}-{}-{}", self.cluster, self.namespace)),
            domain?
        ))
    }

    /// KubeRay's Service, if that has the head's port under its default number.
    fn head_service_with(&self, port: u16, default: u16) -> Option<String> {
        (port == default && pods::is_on_head_service(self.ray_cluster, port))
            .then(|| head_service(self.ray_cluster))
    }

    fn own_service(&self) -> Value {
        let port = |name, port: u16, target: u16| json!({"name": name, "protocol": "TCP", "port": port, "targetPort": target});
        let mut service = self.object(SERVICE, &format!("{}-raylift", self.cluster));
        service["spec"] = json!({
            "selector": {"ray.io/cluster": self.cluster, "ray.io/node-type": "head"},
            "ports": [
                port("dashboard", DASHBOARD_PORT, pods::dashboard_port(self.ray_cluster)),
                port("client", CLIENT_PORT, pods::client_port(self.ray_cluster)),
            ],
        });
        service
    }

    fn ingress(&self, what: &str, service: &str, port: u16, options: &Ingress) -> Value {
        let mut object = self.object(
            INGRESS,
            options
                .name
                .as_ref()
                .unwrap_or(&format!("{what}-{}", self.cluster)),
        );
        fill(
            &mut object["metadata"],
            [("annotations", json!(options.annotations))],
        );
        let host = options
            .host
            .clone()
            .or(self.host(what, options.domain.as_ref()));
        let mut rule = json!({});
        fill(&mut rule, [("host", json!(host))]);
        rule["http"] = json!({"paths": [{
            "path": options.path.as_deref().unwrap_or("/"),
            "pathType": options.path_type.as_deref().unwrap_or("Prefix"),
            "backend": {"service": {"name": service, "port": {"number": port}}},
        }]});
        let tls = options
            .tls_secret
            .as_ref()
            .map(|secret| json!([{"hosts": Vec::from_iter(host), "secretName": secret}]));
        fill(
            &mut object["spec"],
            [
                ("ingressClassName", json!(options.class)),
                ("tls", json!(tls)),
                ("rules", json!([rule])),
            ],
        );
        object
    }

    fn route(
        &self,
        what: &str,
        options: &Route,
        service: &str,
        port: Value,
        termination: &str,
    ) -> Value {
        let mut object = self.object(ROUTE, &format!("{what}-{}", self.cluster));
        object["spec"] = json!({
            "to": {"kind": "Service", "name": service},
            "port": {"targetPort": port},
            "tls": {"termination": termination, "insecureEdgeTerminationPolicy": "Redirect"},
        });
        fill(
            &mut object["spec"],
            [("host", json!(self.host(what, options.domain.as_ref())))],
        );
        object
    }

    /// Of the proxy's account, and of the `Secret` with the key for its cookies.
    fn proxy(&self) -> String {
        format!("{}-oauth-proxy", self.cluster)
    }

    /// OpenShift makes this `Secret`, and removes it with the `Service`.
    fn serving_certificate(&self) -> String {
        format!("{}-proxy-tls-secret", self.cluster)
    }

    fn oauth(&self, options: &Route) -> [Value; 5] {
        let mut service = self.object(SERVICE, &format!("{}-oauth", self.cluster));
        service["metadata"]["annotations"] = json!({"service.beta.openshift.io/serving-cert-secret-name": self.serving_certificate()});
        service["spec"] = json!({
            "selector": {"ray.io/cluster": self.cluster, "ray.io/node-type": "head"},
            "ports": [{"name": OAUTH_PORT, "protocol": "TCP", "port": 443, "targetPort": 8443}],
        });
        let route = self.route(
            "ray-dashboard",
            options,
            name(&service),
            OAUTH_PORT.into(),
            "reencrypt",
        );
        let reference = json!({"kind": "OAuthRedirectReference", "apiVersion": "v1", "reference": {"kind": "Route", "name": name(&route)}});
        let mut account = self.object(ACCOUNT, &self.proxy());
        account["metadata"]["annotations"] = json!({"serviceaccounts.openshift.io/oauth-redirectreference.first": reference.to_string()});
        // It lets the proxy ask whose a token is. It has no namespace, so its name must.
        let mut binding = self.object(
            BINDING,
            &format!("raylift.{}.{}", self.namespace, self.cluster),
        );
        binding["roleRef"] = json!({"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "system:auth-delegator"});
        binding["subjects"] =
            json!([{"kind": "ServiceAccount", "name": self.proxy(), "namespace": self.namespace}]);
        [
            account,
            binding,
            self.object(SECRET, &self.proxy()),
            service,
            route,
        ]
    }

    /// A part of the head's template.
    fn sidecar(&self, options: &Route) -> Value {
        let may_see_pods = json!({"resource": "pods", "namespace": self.namespace, "verb": "get"});
        let args = [
            "--https-address=:8443".to_owned(),
            "--provider=openshift".into(),
            format!("--openshift-service-account={}", self.proxy()),
            format!(
                "--upstream=http://localhost:{}",
                pods::dashboard_port(self.ray_cluster)
            ),
            "--tls-cert=/etc/tls/private/tls.crt".into(),
            "--tls-key=/etc/tls/private/tls.key".into(),
            "--cookie-secret-file=/etc/oauth/cookie".into(),
            // The one is for tokens, and the other for browsers.
            format!("--openshift-delegate-urls={}", json!({"/": may_see_pods})),
            format!("--openshift-sar={may_see_pods}"),
        ];
        let proxy = json!({
            "name": "oauth-proxy",
            "image": options.oauth_image.as_deref().unwrap_or(OAUTH_IMAGE),
            "args": args,
            "ports": [{"name": OAUTH_PORT, "containerPort": 8443}],
            "volumeMounts": [
                {"name": "proxy-tls-secret", "mountPath": "/etc/tls/private", "readOnly": true},
                {"name": "oauth-cookie", "mountPath": "/etc/oauth", "readOnly": true},
            ],
        });
        json!({"spec": {"serviceAccountName": self.proxy(), "containers": [{}, proxy], "volumes": [
            {"name": "proxy-tls-secret", "secret": {"secretName": self.serving_certificate()}},
            {"name": "oauth-cookie", "secret": {"secretName": self.proxy()}},
        ]}})
    }
}

impl Exposure {
    pub(crate) fn of(config: &Config) -> Self {
        Self {
            ingress: config.ingress.clone(),
            route: config.route.clone(),
            expose_client: config.expose_client,
        }
    }

    pub(crate) fn is_none(&self) -> bool {
        self.ingress.is_none() && self.route.is_none()
    }

    /// Whether the dashboard is exposed with no OAuth proxy before it.
    pub(crate) fn is_open(&self) -> bool {
        self.ingress.is_some() || self.route.as_ref().is_some_and(|route| !route.oauth)
    }

    /// As keys of `provider`.
    pub(crate) fn keys(&self) -> Value {
        let mut keys = json!(self);
        for section in keys
            .as_object_mut()
            .into_iter()
            .flat_map(|keys| keys.values_mut())
            .filter_map(Value::as_object_mut)
        {
            section.retain(|_, value| ![Value::Null, json!(false), json!({})].contains(value));
        }
        keys.as_object_mut()
            .into_iter()
            .for_each(|keys| keys.retain(|_, value| value.is_object() || *value == true));
        keys
    }

    pub(crate) fn client_host(&self, object: &Value, namespace: &str) -> Option<String> {
        let domain = self
            .ingress
            .as_ref()
            .and_then(|ingress| ingress.domain.as_ref());
        let domain = domain.or(self.route.as_ref().and_then(|route| route.domain.as_ref()));
        Maker::new(object, namespace).host("rayclient", domain.filter(|_| self.expose_client))
    }

    /// Adds to a `RayCluster` what its pods need for it.
    pub(crate) fn equip(&self, object: &mut Value, namespace: &str) {
        if let Some(route) = self.route.as_ref().filter(|route| route.oauth) {
            let sidecar = Maker::new(object, namespace).sidecar(route);
            pods::add(&mut object["spec"]["headGroupSpec"]["template"], &sidecar);
        }
        if let Some(host) = self.client_host(object, namespace) {
            tls::equip(object, namespace, &host);
        }
    }

    pub(crate) fn objects(&self, object: &Value, namespace: &str) -> Vec<Value> {
        let (maker, mut objects) = (Maker::new(object, namespace), Vec::new());
        if self.expose_client {
            objects.push(maker.object(
                SECRET,
                &tls::authority_name(text(&object["metadata"]["name"])),
            ));
        }
        let own = maker.own_service();
        let dashboard = maker.head_service_with(pods::dashboard_port(object), DASHBOARD_PORT);
        // KubeRay's Service is headless, and ingress-nginx passes TLS through only to a cluster IP.
        let client = maker
            .head_service_with(pods::client_port(object), CLIENT_PORT)
            .filter(|_| self.ingress.is_none());
        if (self.is_open() && dashboard.is_none()) || (self.expose_client && client.is_none()) {
            objects.push(own.clone());
        }
        if let Some(options) = &self.ingress {
            let mut for_uploads = options.clone();
            for_uploads
                .annotations
                .entry(BODY_SIZE.0.into())
                .or_insert(BODY_SIZE.1.into());
            let service = dashboard.as_deref().unwrap_or(name(&own));
            objects.push(maker.ingress("ray-dashboard", service, DASHBOARD_PORT, &for_uploads));
            // Ray checks the client's certificate itself, so TLS must reach it untouched.
            let passing = [
                ("nginx.ingress.kubernetes.io/ssl-passthrough", "true"),
                ("nginx.ingress.kubernetes.io/ssl-redirect", "true"),
                ("route.openshift.io/termination", "passthrough"),
            ];
            let client = Ingress {
                annotations: passing
                    .map(|(key, value)| (key.into(), value.into()))
                    .into(),
                path: Some(String::new()),
                path_type: Some("ImplementationSpecific".into()),
                domain: options.domain.clone(),
                class: options.class.clone(),
                ..Ingress::default()
            };
            objects.extend(
                self.expose_client
                    .then(|| maker.ingress("rayclient", name(&own), CLIENT_PORT, &client)),
            );
        }
        if let Some(options) = &self.route {
            // A Route's number is the pod's port, and a name is the Service's.
            let to_head = |what,
                           service: &Option<String>,
                           (port_name, port): (&str, u16),
                           termination| match service {
                Some(service) => maker.route(what, options, service, port.into(), termination),
                None => maker.route(what, options, name(&own), port_name.into(), termination),
            };
            if options.oauth {
                objects.extend(maker.oauth(options))
            } else {
                objects.push(to_head(
                    "ray-dashboard",
                    &dashboard,
                    ("dashboard", DASHBOARD_PORT),
                    "edge",
                ))
            }
            objects
                .extend(self.expose_client.then(|| {
                    to_head("rayclient", &client, ("client", CLIENT_PORT), "passthrough")
                }));
        }
        objects
    }
}

/// The URL at which an `Ingress` or a `Route` has the dashboard, and whether OAuth guards it.
pub(crate) fn dashboard_behind(door: &Value) -> Option<(String, bool)> {
    let is_dashboard =
        |port: &Value| *port == DASHBOARD_PORT || *port == "dashboard" || *port == OAUTH_PORT;
    let spec = &door["spec"];
    let (host, path, port) = match spec.get("to") {
        Some(_) => (
            spec["host"]
                .as_str()
                .or(door["status"]["ingress"][0]["host"].as_str())?,
            &spec["path"],
            &spec["port"]["targetPort"],
        ),
        None => items(&spec["rules"]).iter().find_map(|rule| {
            items(&rule["http"]["paths"]).iter().find_map(|path| {
                let port = path["backend"]["service"]["port"]
                    .as_object()?
                    .values()
                    .find(|port| is_dashboard(port))?;
                Some((rule["host"].as_str()?, &path["path"], port))
            })
        })?,
    };
    let is_secure = !spec["tls"].is_null()
        || door["metadata"]["annotations"]["route.openshift.io/termination"].is_string();
    // A path may end in a pattern, for a rewrite.
    let path = text(path)
        .split('(')
        .next()
        .unwrap_or_default()
        .trim_end_matches('/');
    is_dashboard(port).then(|| {
        (
            format!(
                "{}://{host}{path}",
                if is_secure { "https" } else { "http" }
            ),
            *port == OAUTH_PORT,
        )
    })
}

//! What a cluster file may say. These types are also its schema.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

pub(crate) type Texts = BTreeMap<String, String>;
/// Something in Kubernetes' own keys, which the API server checks.
pub(crate) type Raw = Map<String, Value>;

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[allow(dead_code, reason = "the host reads the keys of the login")]
pub struct Config {
    /// A kubeconfig, in place of `KUBECONFIG` or `~/.kube/config`.
    pub(crate) kubeconfig: Option<String>,
    /// One of its contexts, in place of the current one.
    pub(crate) context: Option<String>,
    /// The API server's address, in place of a kubeconfig. It needs `token`.
    pub(crate) server: Option<String>,
    /// With `server`: a bearer token. The plugin gets only a handle in its place.
    pub(crate) token: Option<String>,
    /// With `server`: a file with the certificates to trust.
    pub(crate) certificate_authority: Option<String>,
    /// With `server`: trust any certificate.
    pub(crate) insecure_skip_tls_verify: Option<bool>,
    /// By default, the context's, or else the pod's own.
    pub(crate) namespace: Option<String>,

    /// The image of every node type that names none.
    pub(crate) image: Option<String>,
    /// The `Secret`s with the registries' logins.
    pub(crate) image_pull_secrets: Vec<String>,
    /// The version of Ray in the image. KubeRay needs it for Ray's token.
    pub(crate) ray_version: Option<String>,
    /// Variables of every Ray container.
    pub(crate) env: Texts,
    /// Volumes of every pod.
    pub(crate) volumes: Vec<Raw>,
    /// Mounts of every Ray container.
    pub(crate) volume_mounts: Vec<Raw>,
    /// Tolerations of every pod.
    pub(crate) tolerations: Vec<Raw>,
    /// Labels of the `RayCluster`.
    pub(crate) labels: Texts,
    /// Annotations of the `RayCluster`.
    pub(crate) annotations: Texts,
    /// Whether KubeRay's autoscaler runs. By default it does where a node type has a range.
    pub(crate) autoscaling: Option<bool>,
    /// Keep the GCS's state in Redis, so that the cluster outlasts its head.
    pub(crate) gcs_fault_tolerance: Option<FaultTolerance>,
    /// More fields of the `RayCluster`'s `spec`.
    pub(crate) spec: Raw,

    /// Submit the cluster to Kueue.
    pub(crate) queue: Option<Queue>,
    /// Submit the cluster inside an `AppWrapper`.
    pub(crate) appwrapper: Option<Wrapper>,
    /// Expose the dashboard by an `Ingress`.
    pub(crate) ingress: Option<Ingress>,
    /// Expose the dashboard by an OpenShift `Route`.
    pub(crate) route: Option<Route>,
    /// Also expose the Ray client's port, and turn on TLS within Ray.
    pub(crate) expose_client: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Queue {
    /// A `LocalQueue` of the namespace.
    pub(crate) name: String,
    /// A `WorkloadPriorityClass`.
    pub(crate) priority_class: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct FaultTolerance {
    /// Such as `redis:6379`, or with TLS `rediss://redis:6379`.
    pub(crate) redis_address: String,
    /// The user in Redis.
    pub(crate) redis_username: Option<String>,
    /// Write `${secret:NAME}`, and it is kept in a `Secret`.
    pub(crate) redis_password: Option<String>,
    /// The name of the cluster's data in Redis. By default, each new `RayCluster` has its own.
    pub(crate) storage_namespace: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum WrapperVersion {
    V1beta1,
    V1beta2,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Wrapper {
    /// `v1beta1` is MCAD's. By default, the one that the API server has.
    pub(crate) version: Option<WrapperVersion>,
    /// A `PriorityClass`, for the pods and for the order of dispatch.
    pub(crate) priority_class: Option<String>,
    /// The priority of dispatch, in place of that class's value.
    pub(crate) priority: Option<i32>,
    /// Has InstaScale get machines of these types: the head's first, and then each group's.
    pub(crate) machine_types: Vec<String>,
    /// More fields of the `AppWrapper`'s `spec`, such as `schedulingSpec`.
    pub(crate) spec: Raw,
}

impl Wrapper {
    /// The fields of its `spec` that raylift sets.
    pub(crate) const OWNED: [&str; 4] = ["resources", "priority", "components", "suspend"];
}

#[derive(Clone, Default, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Ingress {
    /// The host is `ray-dashboard-NAME-NAMESPACE.DOMAIN`.
    pub(crate) domain: Option<String>,
    /// The whole host, in place of `domain`.
    pub(crate) host: Option<String>,
    /// By default, `ray-dashboard-NAME`.
    pub(crate) name: Option<String>,
    /// The `ingressClassName`. By default, the cluster's default class serves it.
    pub(crate) class: Option<String>,
    /// By default, `/`.
    pub(crate) path: Option<String>,
    /// By default, `Prefix`.
    pub(crate) path_type: Option<String>,
    /// Annotations of the `Ingress`, for its controller.
    pub(crate) annotations: Texts,
    /// A `Secret` with the host's certificate.
    pub(crate) tls_secret: Option<String>,
}

#[derive(Clone, Default, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Route {
    /// The router's domain, such as `apps.example.com`. Without it, OpenShift chooses the host.
    pub(crate) domain: Option<String>,
    /// Let in only those whom OpenShift lets see the namespace's pods.
    pub(crate) oauth: bool,
    /// The image of the OAuth proxy, in place of Red Hat's.
    pub(crate) oauth_image: Option<String>,
}

/// Kubernetes takes `2` and `"2"` alike.
#[derive(Clone, Deserialize, Serialize, JsonSchema)]
#[serde(untagged)]
pub(crate) enum Scalar {
    Text(String),
    Number(f64),
    Switch(bool),
}

impl Scalar {
    pub(crate) fn text(&self) -> String {
        match self {
            Self::Text(text) => text.clone(),
            Self::Number(number) => number.to_string(),
            Self::Switch(on) => on.to_string(),
        }
    }
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct NodeConfig {
    /// In place of `provider.image`.
    pub(crate) image: Option<String>,
    /// Of the Ray container. `resources` fills in `cpu`, `nvidia.com/gpu` and `google.com/tpu`.
    pub(crate) requests: BTreeMap<String, Scalar>,
    /// Of the Ray container. `resources` fills them in as it does `requests`.
    pub(crate) limits: BTreeMap<String, Scalar>,
    /// Added to `provider.env`.
    pub(crate) env: Texts,
    /// Added to `provider.volumes`.
    pub(crate) volumes: Vec<Raw>,
    /// Added to `provider.volume_mounts`.
    pub(crate) volume_mounts: Vec<Raw>,
    /// Added to `provider.tolerations`.
    pub(crate) tolerations: Vec<Raw>,
    /// Of the pods.
    pub(crate) labels: Texts,
    /// The labels that a pod needs of its Kubernetes node.
    pub(crate) node_selector: Texts,
    /// The pods of one worker, as for a TPU slice.
    #[schemars(range(min = 1, max = 100_000))]
    pub(crate) hosts: Option<u32>,
    /// Flags of `ray start`, without their dashes.
    pub(crate) ray_start_params: BTreeMap<String, Scalar>,
    /// A pod template, merged over all of the above. Its first container is Ray's.
    pub(crate) template: Raw,
    /// More fields of the head's or the worker group's spec.
    pub(crate) group: Raw,
}

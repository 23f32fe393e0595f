//! Requests to the API server, and its errors.

use raylift_sdk::http::{Next, Request, Response, follow, url};
pub(crate) use raylift_sdk::json::{items, text};
use raylift_sdk::{Error, ErrorKind, Host, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::Cluster;
use crate::config::WrapperVersion;

pub(crate) const CREDENTIAL: &str = "kube";
pub(crate) const SEE_DOCTOR: &str =
    "`raylift doctor` prints a Role with the permissions that you lack";
const MANAGER: &str = "raylift";
const PAGE_SIZE: u32 = 500;

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Kind {
    pub(crate) name: &'static str,
    pub(crate) version: &'static str,
    pub(crate) plural: &'static str,
    pub(crate) is_namespaced: bool,
    /// What installs it.
    source: &'static str,
}

const fn kind(
    name: &'static str,
    version: &'static str,
    plural: &'static str,
    source: &'static str,
) -> Kind {
    Kind {
        name,
        version,
        plural,
        source,
        is_namespaced: true,
    }
}

const fn global(
    name: &'static str,
    version: &'static str,
    plural: &'static str,
    source: &'static str,
) -> Kind {
    Kind {
        is_namespaced: false,
        ..kind(name, version, plural, source)
    }
}

pub(crate) const RAY_CLUSTER: Kind = kind(
    "RayCluster",
    "ray.io/v1",
    "rayclusters",
    "KubeRay 1.1 or newer",
);
pub(crate) const WRAPPER: Kind = kind(
    "AppWrapper",
    "workload.codeflare.dev/v1beta1",
    "appwrappers",
    "MCAD; today's AppWrapper has `version: v1beta2`",
);
pub(crate) const WRAPPER_V2: Kind = kind(
    "AppWrapper",
    "workload.codeflare.dev/v1beta2",
    "appwrappers",
    "the AppWrapper controller",
);
pub(crate) const CONFIG_MAP: Kind = kind("ConfigMap", "v1", "configmaps", "Kubernetes");
pub(crate) const ROLE: Kind = kind("Role", BINDING.version, "roles", "Kubernetes");
pub(crate) const ROLE_BINDING: Kind =
    kind("RoleBinding", BINDING.version, "rolebindings", "Kubernetes");
pub(crate) const WORKLOAD: Kind = kind("Workload", KUEUE[0], "workloads", "Kueue");
pub(crate) const LOCAL_QUEUE: Kind = kind("LocalQueue", KUEUE[0], "localqueues", "Kueue");
pub(crate) const QUEUE_PRIORITY: Kind = global(
    "WorkloadPriorityClass",
    KUEUE[0],
    "workloadpriorityclasses",
    "Kueue",
);
pub(crate) const POD_PRIORITY: Kind = global(
    "PriorityClass",
    "scheduling.k8s.io/v1",
    "priorityclasses",
    "Kubernetes",
);
pub(crate) const ROUTE: Kind = kind("Route", "route.openshift.io/v1", "routes", "OpenShift");
pub(crate) const INGRESS: Kind = kind("Ingress", "networking.k8s.io/v1", "ingresses", "Kubernetes");
pub(crate) const POD: Kind = kind("Pod", "v1", "pods", "Kubernetes");
pub(crate) const EVENT: Kind = kind("Event", "v1", "events", "Kubernetes");
pub(crate) const SECRET: Kind = kind("Secret", "v1", "secrets", "Kubernetes");
pub(crate) const SERVICE: Kind = kind("Service", "v1", "services", "Kubernetes");
pub(crate) const ACCOUNT: Kind = kind("ServiceAccount", "v1", "serviceaccounts", "Kubernetes");
pub(crate) const BINDING: Kind = global(
    "ClusterRoleBinding",
    "rbac.authorization.k8s.io/v1",
    "clusterrolebindings",
    "Kubernetes",
);
/// Kueue has served the first since 0.15.
const KUEUE: [&str; 2] = ["kueue.x-k8s.io/v1beta2", "kueue.x-k8s.io/v1beta1"];

impl Kind {
    /// Of an object that raylift has made, or read by its kind.
    pub(crate) fn of(object: &Value) -> Self {
        if object["apiVersion"] == WRAPPER_V2.version {
            return WRAPPER_V2;
        }
        let all = [
            WRAPPER,
            WORKLOAD,
            ROUTE,
            INGRESS,
            POD,
            SECRET,
            SERVICE,
            ACCOUNT,
            BINDING,
            CONFIG_MAP,
            ROLE,
            ROLE_BINDING,
        ];
        all.into_iter()
            .find(|kind| object["kind"] == kind.name)
            .unwrap_or(RAY_CLUSTER)
    }

    /// With no namespace, it goes to that of the request.
    pub(crate) fn object(self, name: &str, namespace: Option<&str>) -> Value {
        let mut object =
            json!({"apiVersion": self.version, "kind": self.name, "metadata": {"name": name}});
        if let Some(namespace) = namespace.filter(|_| self.is_namespaced) {
            object["metadata"]["namespace"] = namespace.into();
        }
        object
    }

    pub(crate) fn group(self) -> &'static str {
        self.version.split_once('/').map_or("", |(group, _)| group)
    }

    fn missing(self) -> Error {
        let (group, version) = self.version.split_once('/').unwrap_or_default();
        let message = format!(
            "the cluster lacks the CRD `{}.{group}` ({version})",
            self.plural
        );
        Error::new(ErrorKind::InvalidConfig, message).hint(format!("it comes with {}", self.source))
    }
}

pub(crate) fn name(object: &Value) -> &str {
    text(&object["metadata"]["name"])
}

/// What `prepare` has found.
#[derive(Deserialize, Serialize)]
pub(crate) struct Place {
    pub(crate) server: String,
    pub(crate) namespace: String,
    /// The value of the wrapper's priority class.
    pub(crate) priority: Option<i32>,
    /// The kind of `AppWrapper` that the API server has, where the file asks for one.
    pub(crate) wrapper_version: Option<WrapperVersion>,
    /// The cluster is a run's, and can end by itself.
    #[serde(default)]
    pub(crate) stores_jobs: bool,
}

pub(crate) struct Api<'a> {
    host: &'a dyn Host,
    pub(crate) server: String,
    /// Empty for all.
    pub(crate) namespace: String,
}

/// The answer to a `get` or a `list`.
pub(crate) enum Reply<T> {
    Found(T),
    Missing,
    /// The server does not know the kind.
    NoKind(Error),
    Forbidden(Error),
}

impl<T> Reply<T> {
    /// For a look at what may not be installed. Not knowing is still an error.
    pub(crate) fn known(self) -> Result<Option<T>> {
        match self {
            Self::Found(found) => Ok(Some(found)),
            Self::Missing | Self::NoKind(_) => Ok(None),
            Self::Forbidden(error) => Err(error),
        }
    }

    /// For what the file needs.
    pub(crate) fn needed(self) -> Result<Option<T>> {
        if let Self::NoKind(error) = self {
            Err(error)
        } else {
            self.known()
        }
    }

    /// For what would only be good to know.
    pub(crate) fn optional(self) -> Option<T> {
        self.known().ok().flatten()
    }
}

#[derive(Deserialize)]
struct Page<T> {
    items: Option<Vec<T>>,
    metadata: Value,
}

/// An error in the server's own words, which for a 403 name the user, the verb and the resource.
pub(crate) fn checked(response: Response) -> Result<Response> {
    let code = response.status;
    response
        .success_or(|status| status["message"].as_str())
        .map_err(|error| {
            match code {
                401 => Error::new(
                    error.kind,
                    "the API server refuses your login: it may have expired",
                )
                .hint("log in again"),
                403 if error.message.contains("exceeded quota") => Error {
                    kind: ErrorKind::Quota,
                    ..error
                },
                403 if error.message.contains(" cannot ")
                    && error.message.contains(" in the namespace ") =>
                {
                    error.hint(SEE_DOCTOR)
                }
                // Another has just changed it, or a list has outlived its token. The host looks again.
                409 | 410 => Error {
                    kind: ErrorKind::Transient,
                    ..error
                },
                // That is how a server-side apply refuses an unknown field.
                500 if error.message.contains("failed to create typed patch") => Error {
                    kind: ErrorKind::InvalidConfig,
                    ..error
                },
                _ => error,
            }
        })
}

impl<'a> Api<'a> {
    pub(crate) fn login(host: &'a dyn Host, namespace: Option<&str>) -> Result<Self> {
        let login = host.credential(CREDENTIAL)?;
        let namespace = namespace
            .or(login.namespace.as_deref())
            .unwrap_or("default")
            .to_owned();
        Ok(Self {
            host,
            server: login.server.unwrap_or_default(),
            namespace,
        })
    }

    pub(crate) fn of(cluster: &Cluster<'a>) -> Result<Self> {
        let Place {
            server, namespace, ..
        } = Place::deserialize(&cluster.data)?;
        Ok(Self {
            host: cluster.host,
            server,
            namespace,
        })
    }

    /// With no name, of the collection.
    pub(crate) fn url(&self, kind: Kind, name: &str) -> String {
        let mut path = vec![if kind.version.contains('/') {
            "apis"
        } else {
            "api"
        }];
        path.extend(kind.version.split('/'));
        if kind.is_namespaced && !self.namespace.is_empty() {
            path.extend(["namespaces", &self.namespace]);
        }
        path.extend(
            [kind.plural, name]
                .into_iter()
                .filter(|segment| !segment.is_empty()),
        );
        url(&self.server, &path)
    }

    pub(crate) fn request(&self, method: &str, kind: Kind, name: &str) -> Request {
        Request::new(method, self.url(kind, name)).credential(CREDENTIAL)
    }

    pub(crate) fn listing(&self, kind: Kind, selector: &str) -> Request {
        let request = self.request("GET", kind, "").query("limit", PAGE_SIZE);
        if selector.is_empty() {
            request
        } else {
            request.query("labelSelector", selector)
        }
    }

    /// Sends them at once, and gives a result for each.
    pub(crate) fn send_all(&self, requests: &[Request]) -> Vec<Result<Response>> {
        self.host
            .send(requests)
            .into_iter()
            .map(|response| checked(response?))
            .collect()
    }

    pub(crate) fn send(&self, request: Request) -> Result<Response> {
        self.send_all(&[request]).remove(0)
    }

    /// Reads them at once.
    pub(crate) fn read_all(&self, requests: &[(Kind, Request)]) -> Result<Vec<Reply<Response>>> {
        let sent: Vec<_> = requests
            .iter()
            .map(|(_, request)| request.clone())
            .collect();
        let read =
            |((kind, request), response): (&(Kind, Request), Result<Response>)| match response? {
                response if response.status == 403 => checked(response)
                    .map(Reply::Found)
                    .or_else(|error| Ok(Reply::Forbidden(error))),
                response if response.status != 404 => checked(response).map(Reply::Found),
                response
                    if response
                        .json::<Value>()
                        .is_ok_and(|status| status["details"]["name"].is_string()) =>
                {
                    Ok(Reply::Missing)
                }
                _ if kind.version == KUEUE[0] => {
                    let older = Request {
                        url: request.url.replacen(KUEUE[0], KUEUE[1], 1),
                        ..request.clone()
                    };
                    Ok(self
                        .read_all(&[(
                            Kind {
                                version: KUEUE[1],
                                ..*kind
                            },
                            older,
                        )])?
                        .remove(0))
                }
                _ => Ok(Reply::NoKind(kind.missing())),
            };
        requests
            .iter()
            .zip(self.host.send(&sent))
            .map(read)
            .collect()
    }

    pub(crate) fn get(&self, kind: Kind, name: &str) -> Result<Reply<Value>> {
        self.read_all(&[(kind, self.request("GET", kind, name))])?
            .remove(0)
            .then(|response| response.json())
    }

    pub(crate) fn list<T: DeserializeOwned>(
        &self,
        kind: Kind,
        selector: &str,
    ) -> Result<Reply<Vec<T>>> {
        let first = self
            .read_all(&[(kind, self.listing(kind, selector))])?
            .remove(0);
        first.then(|first| self.pages(kind, selector, first))
    }

    /// The items of a list's first page, and of all that follow it.
    pub(crate) fn pages<T: DeserializeOwned>(
        &self,
        kind: Kind,
        selector: &str,
        first: Response,
    ) -> Result<Vec<T>> {
        let mut first = Some(first);
        follow(self.listing(kind, selector), |request| {
            let gone = || Error::new(ErrorKind::Transient, "a list has ended halfway");
            let next = || {
                self.read_all(&[(kind, request)])?
                    .remove(0)
                    .needed()?
                    .ok_or_else(gone)
            };
            let page: Page<T> = first.take().map_or_else(next, Ok)?.json()?;
            Ok((
                page.items.unwrap_or_default(),
                Next::query("continue", page.metadata["continue"].as_str()),
            ))
        })
    }

    fn patching(&self, object: &Value, body: &Value, media: &str) -> Request {
        let (kind, manager) = (
            Kind::of(object),
            if media.starts_with("apply") {
                MANAGER
            } else {
                "raylift-patch"
            },
        );
        let version = KUEUE
            .into_iter()
            .find(|version| object["apiVersion"] == *version)
            .unwrap_or(kind.version);
        let request = self
            .request("PATCH", Kind { version, ..kind }, name(object))
            .query("fieldManager", manager);
        Request {
            body: body.to_string().into(),
            ..request
        }
        .header("content-type", &format!("application/{media}"))
    }

    /// A server-side apply. It takes the fields that it sets from whoever had them.
    pub(crate) fn applying(&self, object: &Value) -> Request {
        self.patching(object, object, "apply-patch+yaml")
            .query("force", true)
            .query("fieldValidation", "Strict")
    }

    pub(crate) fn patch(&self, object: &Value, body: &Value) -> Result<()> {
        self.send(self.patching(object, body, "merge-patch+json"))
            .map(drop)
    }

    /// With an owner, Kubernetes deletes these objects once that is gone. With none, they have no owner any more.
    pub(crate) fn set_owner<'v>(
        &self,
        objects: impl IntoIterator<Item = &'v Value>,
        owner: Option<&Value>,
    ) -> Result<()> {
        let references = owner.map(|owner| {
            json!([{"apiVersion": owner["apiVersion"], "kind": owner["kind"], "name": name(owner), "uid": owner["metadata"]["uid"]}])
        });
        let body = json!({"metadata": {"ownerReferences": references}});
        let objects = objects
            .into_iter()
            .filter(|object| Kind::of(object).is_namespaced);
        let requests: Vec<_> = objects
            .map(|object| self.patching(object, &body, "merge-patch+json"))
            .collect();
        self.send_all(&requests)
            .into_iter()
            .try_for_each(|result| result.map(drop).or_else(Error::allow_not_found))
    }

    /// Deletes these very objects, and no later ones of their names. It tries all before it reports an error.
    pub(crate) fn delete_all<'v>(
        &self,
        objects: impl IntoIterator<Item = &'v Value>,
    ) -> Result<()> {
        let deleting = |object: &Value| {
            let options = json!({"preconditions": {"uid": object["metadata"]["uid"]}, "propagationPolicy": "Background"});
            self.request("DELETE", Kind::of(object), name(object))
                .json(&options)
        };
        let results = self.send_all(&objects.into_iter().map(deleting).collect::<Vec<_>>());
        results
            .into_iter()
            .try_for_each(|result| result.map(drop).or_else(Error::allow_not_found))
    }
}

impl Reply<Response> {
    pub(crate) fn then<T>(self, read: impl FnOnce(Response) -> Result<T>) -> Result<Reply<T>> {
        Ok(match self {
            Self::Found(response) => Reply::Found(read(response)?),
            Self::Missing => Reply::Missing,
            Self::NoKind(error) => Reply::NoKind(error),
            Self::Forbidden(error) => Reply::Forbidden(error),
        })
    }
}

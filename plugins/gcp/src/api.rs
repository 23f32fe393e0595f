//! Google's APIs: their addresses, pages, operations and errors.

use raylift_sdk::http::{Request, Response, url};
pub(crate) use raylift_sdk::json::{items, text};
use raylift_sdk::{Cluster, Error, ErrorKind, Host, Result, Step};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::Gcp;
use crate::config::Endpoints;

pub(crate) struct Api<'a> {
    pub(crate) host: &'a dyn Host,
    pub(crate) project: &'a str,
    pub(crate) endpoints: &'a Endpoints,
}

/// An error, with what Google says of its cause.
#[derive(Debug, Clone)]
pub(crate) struct Failure {
    /// 0 where no reply came.
    pub(crate) status: u16,
    pub(crate) error: Error,
}

pub(crate) type Reply = Result<Value, Failure>;

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        failure.error
    }
}

const TURN_ON: &str =
    "turn the API on with `gcloud services enable`; a new project first needs a billing account";

/// The HTTP status for each of gRPC's codes, which the TPU API's operations have.
const STATUS_OF_CODE: [u16; 17] = [
    200, 499, 500, 400, 504, 404, 409, 403, 429, 400, 409, 400, 501, 500, 503, 500, 401,
];

impl Failure {
    /// `error` is the object of that name in a reply or an operation.
    pub(crate) fn of(status: u16, error: &Value) -> Self {
        let parts = ["errors", "details"]
            .into_iter()
            .filter_map(|key| error[key].as_array())
            .flatten();
        let reasons = parts
            .flat_map(|part| [&part["reason"], &part["code"]])
            .filter_map(Value::as_str);
        let reasons = reasons
            .collect::<Vec<_>>()
            .join(" ")
            .to_lowercase()
            .replace('_', "");
        let words = error["message"]
            .as_str()
            .or(error["errors"][0]["message"].as_str())
            .or(error.as_str());
        let words = words.unwrap_or("no reason is given").trim();
        let says = |text: &str| words.to_lowercase().contains(text);
        let (kind, hint) = match status {
            _ if reasons.contains("ratelimitexceeded") || says("per minute") => {
                (ErrorKind::Throttled, None)
            }
            _ if reasons.contains("resourcepoolexhausted")
                || says("no more capacity")
                || says("insufficient capacity") =>
            {
                (
                    ErrorKind::NoCapacity,
                    Some("try later, or list more zones in `provider.fallback_zones`"),
                )
            }
            _ if reasons.contains("quotaexceeded") || (says("quota") && says("exceeded")) => (
                ErrorKind::Quota,
                Some(
                    "ask for more at https://console.cloud.google.com/iam-admin/quotas, or lower the number of workers",
                ),
            ),
            403 if reasons.contains("accessnotconfigured")
                || reasons.contains("servicedisabled") =>
            {
                (ErrorKind::Denied, Some(TURN_ON))
            }
            403 => (
                ErrorKind::Denied,
                Some(
                    "check `provider.project_id`, and ask the project's owner for a role with that permission",
                ),
            ),
            401 => (
                ErrorKind::Denied,
                Some(
                    "log in again with `gcloud auth application-default login`, or renew `gcp_credentials`",
                ),
            ),
            400 => (ErrorKind::InvalidConfig, None),
            404 => (ErrorKind::NotFound, None),
            429 => (ErrorKind::Throttled, None),
            408 | 409 | 412 | 500.. => (ErrorKind::Transient, None),
            _ => (ErrorKind::Other, None),
        };
        let mut error = Error::new(
            kind,
            format!(
                "{} (HTTP {status})",
                words.chars().take(1000).collect::<String>()
            ),
        );
        error.hint = hint.map(str::to_owned);
        Self { status, error }
    }

    pub(crate) fn may_pass(&self) -> bool {
        matches!(self.error.kind, ErrorKind::Transient | ErrorKind::Throttled)
    }

    /// The resource is in the middle of another change.
    pub(crate) fn is_busy(&self) -> bool {
        let says = |text: &str| self.error.message.contains(text);
        self.status == 412
            || says("unable to queue the operation")
            || says("is not ready")
            || says("is not supported when state is")
    }

    /// The project has this API turned off.
    pub(crate) fn is_disabled(&self) -> bool {
        self.error.hint.as_deref() == Some(TURN_ON)
    }

    /// This caller may not look, which says nothing of what is there.
    pub(crate) fn is_forbidden(&self) -> bool {
        self.status == 403 && self.error.kind == ErrorKind::Denied
    }
}

fn read(response: Result<Response>) -> Reply {
    let response = response.map_err(|error| Failure { status: 0, error })?;
    let body = response.json::<Value>();
    if (200..300).contains(&response.status) {
        // Something between here and Google has answered, so the outcome is unknown.
        return body.map_err(|error| Failure {
            status: 0,
            error: Error {
                kind: ErrorKind::Transient,
                ..error
            },
        });
    }
    let said = body.map_or_else(
        |_| String::from_utf8_lossy(&response.body).into(),
        |mut body| body.get_mut("error").map(Value::take).unwrap_or(body),
    );
    let mut failure = Failure::of(response.status, &said);
    failure.error.retry_after_ms = response.retry_after_ms();
    Err(failure)
}

/// The URL at which to ask about work that Google has accepted.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Operation(String);

impl Operation {
    pub(crate) fn poll(&self) -> Request {
        Request::get(&self.0).credential("google")
    }

    /// None while it runs.
    pub(crate) fn outcome(operation: &Value) -> Option<Result<(), Failure>> {
        let (error, code) = (&operation["error"], operation["error"]["code"].as_u64());
        let status = operation["httpErrorStatusCode"]
            .as_u64()
            .map(|status| status as u16);
        let status = status
            .or(code.and_then(|code| STATUS_OF_CODE.get(code as usize).copied()))
            .unwrap_or(500);
        (operation["status"] == "DONE" || operation["done"] == true).then(|| {
            if error.is_null() {
                Ok(())
            } else {
                Err(Failure::of(status, error))
            }
        })
    }
}

/// Asks again soon at first, and then at most every two seconds.
pub(crate) fn pending<T>(message: String, round: u32, state: &impl Serialize) -> Result<Step<T>> {
    Ok(Step::Pending {
        message,
        wait_ms: (100 << round.min(5)).min(2000),
        state: json!(state),
        queued: false,
    })
}

/// The last part of a resource's name or URL.
pub(crate) fn last_part(value: &Value) -> &str {
    text(value).rsplit('/').next().unwrap_or_default()
}

impl<'a> Api<'a> {
    pub(crate) fn of(cluster: &'a Cluster<Gcp>) -> Result<Self> {
        let unset = || {
            Error::new(ErrorKind::InvalidConfig, "`provider.project_id` is not set")
                .hint("`gcloud projects list` shows your projects")
        };
        let project = cluster.provider.project_id.as_deref().ok_or_else(unset)?;
        Ok(Self {
            host: cluster.host,
            project,
            endpoints: &cluster.provider.endpoints,
        })
    }

    /// A colon in a segment starts a custom method, as in `nodes/a:stop`, so it is not encoded.
    fn request(method: &str, root: &Option<String>, service: &str, path: &[&[&str]]) -> Request {
        let root = root
            .clone()
            .unwrap_or_else(|| format!("https://{service}.googleapis.com"));
        Request::new(method, url(&root, &path.concat()).replace("%3A", ":")).credential("google")
    }

    pub(crate) fn compute(&self, method: &str, path: &[&str]) -> Request {
        Self::request(
            method,
            &self.endpoints.compute,
            "compute",
            &[&["compute", "v1", "projects", self.project], path],
        )
    }

    /// Ray uses the alpha API too, so a `node_config` may have its fields.
    pub(crate) fn tpu(&self, method: &str, path: &[&str]) -> Request {
        Self::request(
            method,
            &self.endpoints.tpu,
            "tpu",
            &[&["v2alpha1", "projects", self.project, "locations"], path],
        )
    }

    pub(crate) fn accounts(&self, method: &str, path: &[&str]) -> Request {
        Self::request(
            method,
            &self.endpoints.iam,
            "iam",
            &[&["v1", "projects", self.project, "serviceAccounts"], path],
        )
    }

    pub(crate) fn manager(&self, method: &str, path: &[&str]) -> Request {
        Self::request(
            method,
            &self.endpoints.cloudresourcemanager,
            "cloudresourcemanager",
            &[&["v1"], path],
        )
    }

    /// Compute Engine's part of the billing catalogue.
    pub(crate) fn skus(&self) -> Request {
        let path: &[&str] = &["v1", "services", "6F81-5844-456A", "skus"];
        Self::request("GET", &self.endpoints.cloudbilling, "cloudbilling", &[path])
    }

    /// By its name and not its `selfLink`, which leads past a private endpoint.
    pub(crate) fn operation(&self, started: &Value) -> Operation {
        let name = last_part(&started["name"]);
        let request = match (
            text(&started["name"])
                .split('/')
                .collect::<Vec<_>>()
                .as_slice(),
            last_part(&started["zone"]),
        ) {
            ([_, _, "locations", zone, ..], _) => self.tpu("GET", &[zone, "operations", name]),
            (["operations", _], _) => self.manager("GET", &["operations", name]),
            (_, "") => self.compute("GET", &["global", "operations", name]),
            (_, zone) => self.compute("GET", &["zones", zone, "operations", name]),
        };
        Operation(request.url)
    }

    pub(crate) fn all(&self, requests: impl IntoIterator<Item = Request>) -> Vec<Reply> {
        let requests: Vec<_> = requests.into_iter().collect();
        if requests.is_empty() {
            Vec::new()
        } else {
            self.host.send(&requests).into_iter().map(read).collect()
        }
    }

    /// At once, with a reply wherever there is a request.
    pub(crate) fn some<const N: usize>(
        &self,
        requests: [Option<Request>; N],
    ) -> [Option<Reply>; N] {
        let mut replies = self.all(requests.iter().flatten().cloned()).into_iter();
        requests.map(|request| request.and_then(|_| replies.next()))
    }

    /// Every page of each list. The lists are read side by side.
    pub(crate) fn lists(&self, firsts: &[Request]) -> Vec<Result<Vec<Value>, Failure>> {
        let mut lists: Vec<Result<Vec<Value>, Failure>> = vec![Ok(Vec::new()); firsts.len()];
        let mut open: Vec<_> = firsts.iter().cloned().enumerate().collect();
        while !open.is_empty() {
            let (places, requests): (Vec<_>, Vec<_>) =
                std::mem::take(&mut open).into_iter().unzip();
            for (at, reply) in places.into_iter().zip(self.all(requests)) {
                match (reply, &mut lists[at]) {
                    (Ok(page), Ok(pages)) => {
                        let token =
                            Some(text(&page["nextPageToken"])).filter(|token| !token.is_empty());
                        open.extend(
                            token.map(|token| (at, firsts[at].clone().query("pageToken", token))),
                        );
                        pages.push(page);
                    }
                    (reply, list) => *list = reply.map(|_| Vec::new()),
                }
            }
        }
        lists
    }
}

//! Google's APIs: their addresses, pages and operations.

use raylift_sdk::http::{Request, Response, url};
pub(crate) use raylift_sdk::json::{items, text};
use raylift_sdk::{Cluster, Error, ErrorKind, Host, Result, Step};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::Gcp;
use crate::config::Endpoints;
use crate::failure::Cause;
pub(crate) use crate::failure::Failure;

pub(crate) struct Api<'a> {
    pub(crate) host: &'a dyn Host,
    pub(crate) project: &'a str,
    pub(crate) endpoints: &'a Endpoints,
}

pub(crate) type Reply = Result<Value, Failure>;

fn read(response: Result<Response>) -> Reply {
    let response = response.map_err(Failure::unanswered)?;
    let body = response.json::<Value>();
    if (200..300).contains(&response.status) {
        // Something between here and Google has answered, so the outcome is unknown.
        return body.map_err(|error| {
            Failure::unanswered(Error {
                kind: ErrorKind::Transient,
                ..error
            })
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

/// The HTTP status for each of gRPC's codes, which the TPU API's operations have.
const STATUS_OF_CODE: [u16; 17] = [
    200, 499, 500, 400, 504, 404, 409, 403, 429, 400, 409, 400, 501, 500, 503, 500, 401,
];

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

/// The name that follows `collection` in a resource's URL, such as its project's.
pub(crate) fn part_after<'a>(link: &'a str, collection: &str) -> Option<&'a str> {
    link.split('/')
        .skip_while(|part| *part != collection)
        .nth(1)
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

    /// The same APIs, for the project that shares its network with this one, or that has an image.
    pub(crate) fn in_project<'b>(&'b self, project: &'b str) -> Api<'b> {
        Api {
            host: self.host,
            project,
            endpoints: self.endpoints,
        }
    }

    /// A request about the OS Login account of the user with this email address.
    pub(crate) fn os_login(&self, method: &str, path: &[&str]) -> Request {
        Self::request(
            method,
            &self.endpoints.oslogin,
            "oslogin",
            &[&["v1", "users"], path],
        )
        .query("projectId", self.project)
    }

    /// Adds what depends on the request and the time.
    fn advise(&self, mut failure: Failure, request: &Request) -> Failure {
        match failure.cause {
            Cause::ApiIsOff => {
                let has = |part: &str| request.url.contains(part);
                let service = [
                    ("/compute/v1/", "compute"),
                    ("/v2alpha1/", "tpu"),
                    ("/serviceAccounts", "iam"),
                    ("/v1/users/", "oslogin"),
                    ("/v1/services/", "cloudbilling"),
                ];
                let service = service.into_iter().find(|(part, _)| has(part));
                failure.error.hint = Some(format!(
                    "run `gcloud services enable {}.googleapis.com --project {}`; a new project first needs a billing account",
                    service.map_or("cloudresourcemanager", |(_, name)| name),
                    self.project
                ));
            }
            // Such a quota is refilled at the next full minute.
            Cause::QuotaPerMinute if failure.error.retry_after_ms.is_none() => {
                failure.error.retry_after_ms = Some(61_000 - (self.host.now_ms() % 60_000) as u32);
            }
            _ => {}
        }
        failure
    }

    pub(crate) fn one(&self, request: Request) -> Reply {
        self.all([request]).remove(0)
    }

    pub(crate) fn all(&self, requests: impl IntoIterator<Item = Request>) -> Vec<Reply> {
        let requests: Vec<_> = requests.into_iter().collect();
        if requests.is_empty() {
            Vec::new()
        } else {
            let replies = self.host.send(&requests).into_iter().map(read);
            let advise = |(reply, request): (Reply, &Request)| {
                reply.map_err(|failure| self.advise(failure, request))
            };
            replies.zip(&requests).map(advise).collect()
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

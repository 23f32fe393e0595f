//! Logging in to Kubernetes: a kubeconfig's context, a server and a token, or a pod's own account.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use data_encoding::BASE64;
use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::hash::digest;
use raylift_core::text::{Secret, neutralise, quoted};
use raylift_core::yaml;
use raylift_sys::network::Tls;
use raylift_sys::{Environment, Scope, files, lock, secrets};
use serde_json::{Value, json};

use super::program::{can_ask, output_of};
use super::{Credential, LoginSources, REUSE_FOR};

const POD_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
/// The kubelet replaces a pod's token well before it runs out.
const REREAD_AFTER: Duration = Duration::from_secs(60);
const MARGIN: Duration = Duration::from_secs(10);

/// What each login program has printed in this process. A program may ask the user, who should answer only once.
static ISSUED: Mutex<BTreeMap<String, Value>> = Mutex::new(BTreeMap::new());

/// For a token that the server has refused.
pub(super) fn forget_issued(token: &Secret) {
    lock(&ISSUED)
        .retain(|_, issued| text(&issued["token"]).unwrap_or_default().trim() != token.expose());
}

fn time_left(issued: &Value) -> Option<Duration> {
    let expiry = humantime::parse_rfc3339_weak(text(&issued["expirationTimestamp"])?).ok()?;
    Some(
        expiry
            .duration_since(SystemTime::now() + MARGIN)
            .unwrap_or_default(),
    )
}

/// A cluster or a user, in a kubeconfig's key names.
#[derive(Default)]
struct KubeconfigEntry {
    keys: Value,
    /// Where its relative paths start.
    directory: PathBuf,
}

pub(super) struct KubeLogin {
    pub(super) server: String,
    pub(super) namespace: Option<String>,
    pub(super) context: Option<String>,
    /// In words.
    origin: String,
    cluster: KubeconfigEntry,
    user: KubeconfigEntry,
}

fn text(value: &Value) -> Option<&str> {
    value.as_str().filter(|text| !text.is_empty())
}

fn invalid(message: String) -> Error {
    Error::new(ErrorKind::InvalidConfig, neutralise(&message))
}

impl KubeconfigEntry {
    fn file(&self, env: &Environment, key: &str) -> Result<Option<String>> {
        let read = |path| {
            let path = env.local()?.working_dir.join(&self.directory).join(path);
            fs_err::read_to_string(path).map_err(|error| invalid(format!("`{key}`: {error}")))
        };
        text(&self.keys[key]).map(read).transpose()
    }

    /// From `KEY-data`, or else from the file at `KEY`.
    fn pem(&self, env: &Environment, key: &str) -> Result<Option<String>> {
        let Some(data) = text(&self.keys[format!("{key}-data")]) else {
            return self.file(env, key);
        };
        let bytes = BASE64
            .decode(data.split_whitespace().collect::<String>().as_bytes())
            .ok();
        let pem = bytes.and_then(|bytes| String::from_utf8(bytes).ok());
        pem.map(Some).ok_or_else(|| {
            invalid(format!(
                "`{key}-data` in the kubeconfig is not PEM in base64"
            ))
        })
    }
}

/// The files of `KUBECONFIG`. As for kubectl, the first that has a name or a value wins.
struct Kubeconfig(Vec<(PathBuf, Value)>);

impl Kubeconfig {
    fn of_tenant(sources: &LoginSources) -> Result<Self> {
        let stored = sources
            .secrets
            .get("KUBECONFIG")?
            .ok_or_else(|| secrets::missing("KUBECONFIG"))?;
        let file = yaml::from_bytes(stored.expose().as_bytes())
            .map_err(|why| invalid(format!("in the secret `KUBECONFIG`, {why}")))?;
        Ok(Self(vec![(PathBuf::new(), file)]))
    }

    fn read(sources: &LoginSources, named: Option<&str>) -> Result<Self> {
        let env = match &sources.env.scope {
            Scope::User(user) => user,
            Scope::Tenant(_) => return Self::of_tenant(sources),
        };
        let listed = env.variable("KUBECONFIG").filter(|paths| !paths.is_empty());
        let listed = listed
            .as_deref()
            .unwrap_or("~/.kube/config")
            .split(':')
            .filter(|path| !path.is_empty());
        let mut found = Vec::new();
        for path in named
            .map_or(listed.collect(), |path| vec![path])
            .into_iter()
            .map(|path| env.resolve(path))
        {
            let wrong = |why: String| {
                invalid(format!(
                    "cannot read the kubeconfig `{}`: {why}",
                    path.display()
                ))
            };
            match files::optional(std::fs::read(&path)).map_err(|error| wrong(error.to_string()))? {
                Some(bytes) => found.push((path.clone(), yaml::from_bytes(&bytes).map_err(wrong)?)),
                None if named.is_some() => return Err(wrong("there is no such file".into())),
                None => {}
            }
        }
        Ok(Self(found))
    }

    fn all(&self, kind: &str) -> impl Iterator<Item = (&Path, &Value)> {
        let lists = self
            .0
            .iter()
            .map(move |(path, file)| (path, file[format!("{kind}s")].as_array()));
        lists.flat_map(|(path, list)| {
            list.into_iter()
                .flatten()
                .map(move |item| (path.as_path(), item))
        })
    }

    fn entry(&self, kind: &str, name: &str) -> Result<KubeconfigEntry> {
        let Some((path, item)) = self.all(kind).find(|(_, item)| item["name"] == name) else {
            let known = quoted(self.all(kind).filter_map(|(_, item)| item["name"].as_str()));
            let hint = if known.is_empty() {
                "it has none".into()
            } else {
                format!("it has {}", neutralise(&known))
            };
            return Err(invalid(format!("the kubeconfig has no {kind} `{name}`")).hint(hint));
        };
        Ok(KubeconfigEntry {
            keys: item[kind].clone(),
            directory: path.parent().unwrap_or(path).to_owned(),
        })
    }
}

impl KubeLogin {
    /// `section` is the cluster file's, and `pinned` the context with which the cluster was launched.
    pub(super) fn find(
        sources: &LoginSources,
        section: &Value,
        token: Option<String>,
        pinned: Option<&str>,
    ) -> Result<Self> {
        let env = &sources.env;
        let here = |keys| KubeconfigEntry {
            keys,
            directory: PathBuf::new(),
        };
        let mut login = match (text(&section["server"]), &token) {
            // The user's own login never goes to a server that a file has chosen.
            (Some(_), None) => {
                return Err(invalid(
                    "a `server` in the cluster file needs a `token` there".into(),
                ));
            }
            (Some(server), Some(_)) => {
                // A tenant's is refused below.
                let resolve = |path| {
                    env.local()
                        .map_or(PathBuf::from(path), |user| user.resolve(path))
                };
                let authority = text(&section["certificate_authority"]).map(resolve);
                let cluster = json!({
                    "server": server,
                    "certificate-authority": authority,
                    "insecure-skip-tls-verify": section["insecure_skip_tls_verify"],
                });
                Self::new(
                    "the cluster file".into(),
                    here(cluster),
                    KubeconfigEntry::default(),
                )?
            }
            (None, _) => Self::ambient(sources, section, pinned)?,
        };
        if let Some(token) = token {
            (login.user, login.origin) = (here(json!({"token": token})), "the cluster file".into());
        }
        if env.tenant().is_some() {
            return login.without_files_or_programs();
        }
        let own = || std::fs::read_to_string(Path::new(POD_ACCOUNT).join("namespace")).ok();
        login.namespace = login.namespace.or_else(|| Some(own()?.trim().to_owned()));
        Ok(login)
    }

    fn without_files_or_programs(self) -> Result<Self> {
        let keys = [
            "certificate-authority",
            "exec",
            "tokenFile",
            "client-certificate",
            "client-key",
            "proxy-url",
        ];
        match keys.iter().find(|key| !self.cluster.keys[key].is_null() || !self.user.keys[key].is_null()) {
            Some(key) => Err(Error::new(ErrorKind::Denied, format!("{} has `{key}`, and a server reads no file, runs no program and takes no proxy for a tenant", self.origin))
                .hint("store a kubeconfig with a token or a certificate: `kubectl config view --minify --flatten | raylift secret set KUBECONFIG`")),
            None => Ok(self),
        }
    }

    fn ambient(sources: &LoginSources, section: &Value, pinned: Option<&str>) -> Result<Self> {
        let env = &sources.env;
        let file = Kubeconfig::read(sources, text(&section["kubeconfig"]))?;
        let current = file
            .0
            .iter()
            .find_map(|(_, file)| text(&file["current-context"]));
        let Some(name) = text(&section["context"]).or(pinned).or(current) else {
            return Self::of_pod(env);
        };
        let context = file.entry("context", name)?.keys;
        let user = text(&context["user"])
            .map(|user| file.entry("user", user))
            .transpose()?
            .unwrap_or_default();
        let cluster = file.entry("cluster", text(&context["cluster"]).unwrap_or_default())?;
        Ok(Self {
            namespace: text(&context["namespace"]).map(str::to_owned),
            context: Some(name.to_owned()),
            ..Self::new(format!("the context `{}`", neutralise(name)), cluster, user)?
        })
    }

    fn of_pod(env: &Environment) -> Result<Self> {
        let address = env
            .variable("KUBERNETES_SERVICE_HOST")
            .zip(env.variable("KUBERNETES_SERVICE_PORT"));
        let Some((host, port)) = address else {
            return Err(Error::new(ErrorKind::NotFound, "you are not logged in to Kubernetes")
                .hint("choose a context in your kubeconfig, or give `server` and `token` in the cluster file"));
        };
        let server = if host.contains(':') {
            format!("https://[{host}]:{port}")
        } else {
            format!("https://{host}:{port}")
        };
        let entry = |keys| KubeconfigEntry {
            keys,
            directory: POD_ACCOUNT.into(),
        };
        let cluster = entry(json!({"server": server, "certificate-authority": "ca.crt"}));
        Self::new(
            "the pod's own account".into(),
            cluster,
            entry(json!({"tokenFile": "token"})),
        )
    }

    fn new(origin: String, cluster: KubeconfigEntry, user: KubeconfigEntry) -> Result<Self> {
        let is_known = |proxy: &str| {
            ["http://", "socks5://"]
                .iter()
                .any(|scheme| proxy.starts_with(scheme))
        };
        if text(&user.keys["username"]).is_some() {
            return Err(invalid(format!(
                "{origin} has `username`, which raylift does not support"
            )));
        } else if !text(&cluster.keys["proxy-url"]).is_none_or(is_known) {
            return Err(invalid(format!(
                "the `proxy-url` of {origin} must start with `http://` or `socks5://`"
            )));
        }
        let typed = text(&cluster.keys["server"]).unwrap_or_default();
        let server = super::address(&if typed.contains("://") {
            typed.to_owned()
        } else {
            format!("https://{typed}")
        });
        let server =
            server.ok_or_else(|| invalid(format!("the server of {origin} is not an address")))?;
        Ok(Self {
            server,
            namespace: None,
            context: None,
            origin,
            cluster,
            user,
        })
    }

    /// Tells one login from another, and runs nothing.
    pub(super) fn identity(&self) -> String {
        digest(&json!([self.server, self.namespace, self.user.keys]))
    }

    /// Runs the user's login program, and gives the `status` that it prints.
    async fn execute(&self, sources: &LoginSources, authority: Option<&str>) -> Result<Value> {
        let (env, exec) = (&sources.env, &self.user.keys["exec"]);
        let Some(program) = text(&exec["command"]) else {
            return Ok(Value::Null);
        };
        let terminal = can_ask().filter(|_| exec["interactiveMode"] != "Never");
        let spec = json!({"interactive": terminal.is_some()});
        let mut request =
            json!({"apiVersion": exec["apiVersion"], "kind": "ExecCredential", "spec": spec});
        if exec["provideClusterInfo"] == true {
            let authority = authority.map(|pem| BASE64.encode(pem.as_bytes()));
            request["spec"]["cluster"] =
                json!({"server": self.server, "certificate-authority-data": authority});
        }
        let mut command = env.local()?.command(if program.contains('/') {
            self.user.directory.join(program)
        } else {
            program.into()
        });
        command.args(
            exec["args"]
                .as_array()
                .into_iter()
                .flatten()
                .filter_map(Value::as_str),
        );
        let variables = exec["env"].as_array().into_iter().flatten();
        command.envs(variables.filter_map(|one| one["name"].as_str().zip(one["value"].as_str())));
        command.env("KUBERNETES_EXEC_INFO", request.to_string());
        if let Some(terminal) = terminal {
            command.stdin(terminal);
        }
        let printed = output_of(&sources.reporter, program, command)
            .await
            .map_err(|mut error| {
                error.hint = text(&exec["installHint"]).map(neutralise);
                error
            })?;
        let status = serde_json::from_str::<Value>(&printed)
            .ok()
            .and_then(|reply| reply.get("status").cloned());
        status.ok_or_else(|| {
            Error::new(
                ErrorKind::Denied,
                format!("`{program}` printed no `ExecCredential`"),
            )
        })
    }

    /// As for kubectl, which also leaves it to a SOCKS proxy to resolve the server's name.
    fn proxy(&self, sources: &LoginSources) -> Option<Secret> {
        let of_variables = || {
            sources
                .network
                .proxy_of_variables(&self.server.parse().ok()?)
        };
        let proxy = text(&self.cluster.keys["proxy-url"])
            .map(str::to_owned)
            .or_else(of_variables)?;
        Some(Secret::new(proxy.replacen("socks5://", "socks5h://", 1)))
    }

    pub(super) async fn credential(&self, sources: &LoginSources) -> Result<Credential> {
        let env = &sources.env;
        let (user, authority) = (
            &self.user.keys,
            self.cluster.pem(env, "certificate-authority")?,
        );
        let earlier = (env.local().ok()).and_then(|_| lock(&ISSUED).get(&self.identity()).cloned());
        let issued = match earlier.filter(|issued| time_left(issued) != Some(Duration::ZERO)) {
            Some(issued) => issued,
            None => self.execute(sources, authority.as_deref()).await?,
        };
        if !issued.is_null() {
            lock(&ISSUED).insert(self.identity(), issued.clone());
        }
        let from_file = self.user.file(env, "tokenFile")?;
        let token = (text(&issued["token"])
            .or(from_file.as_deref())
            .or(text(&user["token"])))
        .or(text(&user["auth-provider"]["config"]["id-token"]));
        let identity =
            match text(&issued["clientCertificateData"]).zip(text(&issued["clientKeyData"])) {
                Some((certificate, key)) => Some((certificate.to_owned(), key.to_owned())),
                None => self
                    .user
                    .pem(env, "client-certificate")?
                    .zip(self.user.pem(env, "client-key")?),
            };
        let left = time_left(&issued);
        let groups = user["as-groups"]
            .as_array()
            .into_iter()
            .flatten()
            .map(|group| ("impersonate-group", group));
        let headers = groups.chain([
            ("impersonate-user", &user["as"]),
            ("impersonate-uid", &user["as-uid"]),
        ]);
        let tls = Tls {
            authority,
            identity: identity.map(|(certificate, key)| (certificate, Secret::new(key))),
            server_name: text(&self.cluster.keys["tls-server-name"]).map(str::to_owned),
            insecure: self.cluster.keys["insecure-skip-tls-verify"] == true,
            proxy: self.proxy(sources),
        };
        Ok(Credential {
            value: Secret::new(token.unwrap_or_default().trim()),
            source: self.origin.clone(),
            // A clock that is ahead must not run the program for each request.
            lasts: left
                .unwrap_or(if from_file.is_some() {
                    REREAD_AFTER
                } else {
                    REUSE_FOR
                })
                .max(MARGIN),
            renewable: true,
            headers: headers
                .filter_map(|(name, value)| Some((name, text(value)?.to_owned())))
                .collect(),
            tls: Some((self.server.clone(), tls)),
            aws: None,
        })
    }
}

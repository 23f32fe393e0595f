//! Which login to use, in the order of the AWS CLI.
//!
//! The library's own chain passes over a login that fails, and would go on with another identity.

use std::collections::HashMap;
use std::sync::Arc;

use futures_util::FutureExt;
use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::text::{Secret, neutralise};
use raylift_sys::Scope;
use reqsign_aws_v4::{Profile, SharedConfig};
use reqsign_core::Context;
use serde_json::{Value, json};

use super::context::file_context;
use super::{Keys, LoginSources};

/// A tenant has secrets of these names in place of variables. None names a file, a program or the server's role.
const TENANT_SECRETS: [&str; 5] = [
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "AWS_REGION",
    "AWS_ENDPOINT_URL",
];

pub(super) enum Source {
    Keys(Keys),
    Role(Box<Self>, Role),
    /// With the path of the token's file.
    WebIdentity(String, Role),
    Sso(Profile),
    /// A shell command that prints keys.
    Process(String),
    /// With the address that tells one container's login from another's.
    Container(String),
    Instance,
}

pub(super) struct Role {
    pub(super) arn: String,
    pub(super) session_name: Option<String>,
    pub(super) external_id: Option<String>,
    pub(super) duration_s: Option<u32>,
}

fn invalid(message: String) -> Error {
    Error::new(ErrorKind::InvalidConfig, neutralise(&message))
}

/// Reads a pair of keys from settings with the names of an AWS profile's.
fn keys_in(origin: &str, get: impl Fn(&str) -> Option<String>) -> Result<Option<Source>> {
    let names = ["aws_access_key_id", "aws_secret_access_key"];
    match names.map(&get) {
        [Some(id), Some(secret)] => Ok(Some(Source::Keys(Keys {
            id,
            secret: Secret::new(secret),
            session_token: get("aws_session_token").map(Secret::new),
            expires: None,
        }))),
        [None, None] => Ok(None),
        _ => Err(invalid(format!(
            "there is only one of an AWS access key id and its secret in {origin}"
        ))),
    }
}

fn filled(value: Option<&str>) -> Option<String> {
    Some(value?.trim().to_owned()).filter(|value| !value.is_empty())
}

impl Source {
    /// Ray passes this mapping to boto3, which would also take an address from it.
    pub(super) fn given(given: &str) -> Result<Self> {
        let origin = "`provider.aws_credentials`";
        let section: Value = serde_json::from_str(given).unwrap_or_default();
        let known = [
            "aws_access_key_id",
            "aws_secret_access_key",
            "aws_session_token",
        ];
        let mut keys = section.as_object().into_iter().flat_map(|map| map.keys());
        if keys.any(|key| !known.contains(&key.as_str())) {
            let message = format!("{origin} may have only `{}`", known.join("`, `"));
            return Err(invalid(message)
                .hint("a cluster file cannot choose where keys are sent; set `AWS_ENDPOINT_URL`"));
        }
        keys_in(origin, |name| filled(section[name].as_str()))?
            .ok_or_else(|| invalid(format!("{origin} needs `{}` and `{}`", known[0], known[1])))
    }

    pub(super) fn identity(&self) -> Value {
        match self {
            Self::Keys(keys) => json!(keys.id),
            Self::Role(source, role) => json!([source.identity(), role.arn, role.session_name]),
            Self::WebIdentity(path, role) => json!([path, role.arn]),
            Self::Sso(profile) => json!(
                [
                    "sso_session",
                    "sso_start_url",
                    "sso_account_id",
                    "sso_role_name"
                ]
                .map(|key| profile.get(key))
            ),
            Self::Process(text) | Self::Container(text) => json!(text),
            Self::Instance => Value::Null,
        }
    }
}

/// Only an EC2 instance has the metadata service. Elsewhere its address may be anyone's.
fn is_on_ec2() -> bool {
    ["sys_vendor", "bios_version"].iter().any(|name| {
        std::fs::read_to_string(format!("/sys/class/dmi/id/{name}"))
            .is_ok_and(|text| text.to_lowercase().contains("amazon"))
    })
}

/// The AWS variables, and the profile that they select.
#[derive(Clone)]
pub(super) struct Settings {
    variables: Arc<HashMap<String, String>>,
    pub(super) files: Context,
    pub(super) profile: Arc<Profile>,
}

fn load(files: &Context, name: &str) -> Result<Profile> {
    let config = SharedConfig::new().with_profile(name);
    let loaded = config.load(files).now_or_never();
    loaded
        .expect("files are read without waiting")
        .map_err(|error| {
            invalid(format!("cannot read your AWS profiles: {error}"))
                .hint("check `~/.aws/config` and `~/.aws/credentials`")
        })
}

impl Settings {
    pub(super) fn read(sources: &LoginSources) -> Result<Self> {
        let mut variables = HashMap::new();
        match &sources.env.scope {
            Scope::User(user) => variables.extend(user.variables.clone()),
            Scope::Tenant(_) => {
                for name in TENANT_SECRETS {
                    let secret = sources.secrets.get(name)?;
                    variables.extend(secret.map(|secret| (name.into(), secret.expose().into())));
                }
            }
        }
        variables.retain(|name, value| name.starts_with("AWS_") && !value.trim().is_empty());
        let name = ["AWS_PROFILE", "AWS_DEFAULT_PROFILE"]
            .iter()
            .find_map(|name| variables.get(*name));
        let files = file_context(&sources.env, variables.clone());
        Ok(Self {
            profile: Arc::new(load(&files, name.map_or("default", String::as_str))?),
            variables: Arc::new(variables),
            files,
        })
    }

    fn variable(&self, name: &str) -> Option<String> {
        filled(self.variables.get(name).map(String::as_str))
    }

    /// The address that the user has set for a service, or for all of them.
    pub(super) fn endpoint_url(&self, suffix: &str) -> Option<String> {
        let ignores = self
            .variable("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS")
            .or_else(|| filled(self.profile.get("ignore_configured_endpoint_urls")));
        self.variable(&format!("AWS_ENDPOINT_URL_{suffix}"))
            .or_else(|| filled(self.profile.endpoint_url()))
            .filter(|_| ignores.is_none_or(|value| !value.eq_ignore_ascii_case("true")))
    }

    fn keys_in_variables(&self) -> Result<Option<Source>> {
        keys_in("the AWS variables", |name| {
            self.variable(&name.to_uppercase())
        })
    }

    fn container(&self) -> Option<Source> {
        self.variable("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI")
            .or_else(|| self.variable("AWS_CONTAINER_CREDENTIALS_FULL_URI"))
            .map(Source::Container)
    }

    /// The first login that is set, and where it is from in words.
    pub(super) fn source(&self, sources: &LoginSources) -> Result<(Source, String)> {
        let keys = self.keys_in_variables()?;
        if sources.env.tenant().is_some() {
            let missing = || {
                Error::new(ErrorKind::NotFound, "this tenant has no AWS login").hint(
                    "run `raylift secret set` for AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
                )
            };
            return Ok((keys.ok_or_else(missing)?, "the tenant's secrets".into()));
        }
        if let Some(keys) = keys {
            return Ok((keys, "the variable `AWS_ACCESS_KEY_ID`".into()));
        }
        let name = self.profile.name();
        let token_file = self.variable("AWS_WEB_IDENTITY_TOKEN_FILE");
        if let Some((path, arn)) = token_file.zip(self.variable("AWS_ROLE_ARN"))
            && self.profile.get("role_arn").is_none()
        {
            let role = Role {
                arn,
                session_name: self.variable("AWS_ROLE_SESSION_NAME"),
                external_id: None,
                duration_s: None,
            };
            let origin = "the variable `AWS_WEB_IDENTITY_TOKEN_FILE`";
            return Ok((Source::WebIdentity(path, role), origin.into()));
        }
        if let Some(source) = self.of_profile(&self.profile, &mut Vec::new())? {
            return Ok((source, format!("the profile `{name}`")));
        }
        // A slip in the name must not lead to another identity.
        if name != "default"
            && !["region", "output"]
                .iter()
                .any(|key| self.profile.get(key).is_some())
        {
            return Err(invalid(format!(
                "the AWS profile `{name}` does not exist, or is empty"
            ))
            .hint("check `AWS_PROFILE`; `aws configure list-profiles` shows the names"));
        }
        if let Some(container) = self.container() {
            return Ok((container, "this container's role".into()));
        }
        let is_disabled = self
            .variable("AWS_EC2_METADATA_DISABLED")
            .is_some_and(|value| value.eq_ignore_ascii_case("true"));
        let is_named = self.variable("AWS_EC2_METADATA_SERVICE_ENDPOINT").is_some();
        if !is_disabled && (is_named || is_on_ec2()) {
            return Ok((Source::Instance, "this instance's role".into()));
        }
        Err(Error::new(ErrorKind::NotFound, "you are not logged in to AWS").hint(
            "run `aws configure` or `aws configure sso`, or set AWS_PROFILE or AWS_ACCESS_KEY_ID",
        ))
    }

    /// `chain` has the profiles whose roles lead to this one.
    fn of_profile(&self, profile: &Profile, chain: &mut Vec<String>) -> Result<Option<Source>> {
        let (name, get) = (profile.name(), |key: &str| filled(profile.get(key)));
        let keys = || keys_in(&format!("the profile `{name}`"), get);
        if !chain.is_empty()
            && let Some(keys) = keys()?
        {
            return Ok(Some(keys));
        }
        // The CLI keeps these sessions in a cache of its own, and renews them.
        if (get("role_arn").and(get("mfa_serial")))
            .or(get("login_session"))
            .is_some()
        {
            let name = raylift_core::shell::quote(name);
            let command = format!("aws configure export-credentials --profile {name}");
            return Ok(Some(Source::Process(command)));
        }
        if let Some(arn) = get("role_arn") {
            return self.role_of(profile, arn, chain).map(Some);
        }
        if get("sso_session").or(get("sso_start_url")).is_some() {
            return Ok(Some(Source::Sso(profile.clone())));
        }
        Ok(keys()?.or(get("credential_process").map(Source::Process)))
    }

    fn role_of(&self, profile: &Profile, arn: String, chain: &mut Vec<String>) -> Result<Source> {
        let (name, get) = (profile.name(), |key: &str| filled(profile.get(key)));
        let problem = |what: &str| invalid(format!("the AWS profile `{name}` {what}"));
        if chain.iter().any(|earlier| earlier == name) {
            return Err(problem("leads back to itself through `source_profile`"));
        }
        chain.push(name.to_owned());
        let role = Role {
            arn,
            session_name: get("role_session_name"),
            external_id: get("external_id"),
            duration_s: get("duration_seconds").and_then(|text| text.parse().ok()),
        };
        if let Some(path) = get("web_identity_token_file") {
            return Ok(Source::WebIdentity(path, role));
        }
        let source = match (get("source_profile"), get("credential_source").as_deref()) {
            (Some(other), None) => self.of_profile(&load(&self.files, &other)?, chain)?,
            (None, Some("Environment")) => self.keys_in_variables()?,
            (None, Some("EcsContainer")) => self.container(),
            (None, Some("Ec2InstanceMetadata")) => Some(Source::Instance),
            _ => {
                return Err(problem(
                    "needs either `source_profile` or a valid `credential_source`",
                ));
            }
        };
        let source = source.ok_or_else(|| problem("has a role whose source has no login"))?;
        Ok(Source::Role(Box::new(source), role))
    }
}

//! Cluster environments. Each revision of one is a build of an image.

use raylift_sdk::managed::fingerprint;
use raylift_sdk::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::api::{Api, Id, essence, not_found};
use crate::config::{Config, NameOr, RaySource, numbered};
use crate::place::Place;
use crate::session::Named;

const LOG_LINES: usize = 20;

#[derive(Clone, Deserialize, Serialize)]
pub(crate) struct Build {
    pub(crate) id: String,
    application_template: Named,
    revision: u32,
    pub(crate) status: String,
    error_message: Option<String>,
    /// What is installed. An image that was brought from elsewhere has none.
    #[serde(default)]
    pub(crate) config_json: Value,
}

/// An environment that the file describes, and which is built unless it has been.
#[derive(Clone, Deserialize, Serialize)]
pub(crate) struct Recipe {
    pub(crate) name: String,
    pub(crate) contents: Value,
    reuse: Reuse,
}

/// Which earlier build of that name will do.
#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
enum Reuse {
    Equal,
    /// The name says all that matters.
    Any,
    Never,
}

#[derive(Clone, Deserialize, Serialize)]
pub(crate) enum Wanted {
    Built(Build),
    ToBuild(Recipe),
}

impl Build {
    pub(crate) fn get(api: &Api, id: &str) -> Result<Self> {
        api.one(api.get("/api/v2/builds/{}", &[id]))
    }

    pub(crate) fn label(&self) -> String {
        format!("{}:{}", self.application_template.name, self.revision)
    }

    fn is_lost(&self) -> bool {
        ["failed", "pending_cancellation", "canceled"].contains(&self.status.as_str())
    }

    /// A build that has failed or was cancelled is an error, with the end of its log.
    pub(crate) fn has_succeeded(&self, api: &Api, place: &Place) -> Result<bool> {
        if !self.is_lost() {
            return Ok(self.status == "succeeded");
        }
        let how = if self.status == "failed" {
            "failed"
        } else {
            "was cancelled"
        };
        let why = self
            .error_message
            .as_ref()
            .map(|why| format!(": {why}"))
            .unwrap_or_default();
        // Without its log, the link must do.
        let log: Value = api
            .one(api.get("/api/v2/builds/{}/logs", &[&self.id]))
            .unwrap_or_default();
        let lines: Vec<_> = log["logs"].as_str().unwrap_or_default().lines().collect();
        let end: String = lines[lines.len().saturating_sub(LOG_LINES)..]
            .iter()
            .map(|line| format!("\n{line:.160}"))
            .collect();
        let error = Error::new(
            ErrorKind::Other,
            format!(
                "the build of environment `{}` {how}{why}{end}",
                self.label()
            ),
        );
        Err(error.hint(format!("see {}", self.link(place))))
    }

    pub(crate) fn link(&self, place: &Place) -> String {
        place.link("app-config-details", &self.id)
    }
}

/// The id of the environment of this name, and its builds from the newest on.
fn find(api: &Api, name: &str) -> Result<Option<(String, Vec<Build>)>> {
    let alike: Vec<Named> = api.all(
        api.get("/api/v2/application_templates/", &[])
            .query("name_contains", name),
    )?;
    let Some(Named { id, .. }) = alike
        .into_iter()
        .find(|environment| environment.name == name)
    else {
        return Ok(None);
    };
    let mut builds: Vec<Build> = api.all(
        api.get("/api/v2/builds/", &[])
            .query("application_template_id", &id),
    )?;
    builds.sort_by_key(|build| std::cmp::Reverse(build.revision));
    Ok(Some((id, builds)))
}

fn by_name(api: &Api, typed: &str) -> Result<Build> {
    let (name, revision) = numbered(typed).unwrap_or((typed, None));
    let hint = format!("see {}/configurations/?tab=cluster-env", api.base);
    let (_, builds) = find(api, name)?
        .ok_or_else(|| not_found(format!("there is no environment `{name}`")).hint(hint))?;
    let newest = builds.first().map_or("it has none".into(), |build| {
        format!("its newest is {}", build.revision)
    });
    let found = builds
        .into_iter()
        .find(|build| revision.is_none_or(|revision| revision == build.revision));
    found.ok_or_else(|| {
        not_found(format!(
            "environment `{name}` has no revision {}",
            revision.unwrap_or(1)
        ))
        .hint(newest)
    })
}

/// "3.11" as Anyscale spells it.
fn python_tag(version: &str) -> String {
    format!("py{}", version.split('.').take(2).collect::<String>())
}

fn default_for(api: &Api, python: &str, ray: &str) -> Result<Build> {
    let request = api.get("/api/v2/builds/default/{}/{}", &[&python_tag(python), ray]);
    api.named(
        request,
        format!("there is no default environment for Ray {ray} on Python {python}"),
    )
}

impl Recipe {
    pub(crate) fn of(config: &Config) -> Option<Self> {
        let Some(NameOr::Inline(inline)) = &config.environment else {
            return Some(Self::from_source(
                config.ray_source.as_ref()?,
                config.python_version.as_deref(),
            ));
        };
        let contents = essence(&json!(inline));
        let name = inline
            .name
            .as_ref()
            .map_or(format!("raylift-{}", fingerprint(&contents)), |name| {
                name.replace(':', "-")
            });
        Some(Self {
            name,
            contents,
            reuse: Reuse::Equal,
        })
    }

    fn from_source(source: &RaySource, python: Option<&str>) -> Self {
        let (mut name, mut steps) = ("ray-build".to_owned(), Vec::new());
        if let Some(number) = source.pull_request {
            name += &format!("-{number}");
            steps.push(format!(
                "git -C ray fetch origin pull/{number}/head && git -C ray checkout FETCH_HEAD"
            ));
        }
        if let Some(commit) = &source.commit {
            name += &format!("-{commit}");
            steps.push(format!("git -C ray checkout {commit}"));
        }
        let image = source
            .base_image
            .clone()
            .or(python.map(|python| format!("anyscale/ray:nightly-{}", python_tag(python))));
        name.extend(
            image
                .as_ref()
                .map(|image| format!("-{:.6}", fingerprint(&json!(image)))),
        );
        // Anyscale caches each step by its text, and a cached clone would lack newer commits.
        let fetch = [
            format!("echo {name}"),
            "git clone https://github.com/ray-project/ray.git".into(),
        ];
        let build = [
            "pip uninstall -y ray",
            "ray/ci/env/install-bazel.sh && PATH=$HOME/bin:$PATH pip install -e ray/python",
        ];
        let contents = json!({
            "base_image": image.unwrap_or("anyscale/ray:nightly-py311".into()),
            "debian_packages": ["build-essential", "curl", "git", "pkg-config", "psmisc", "unzip"],
            "post_build_cmds": fetch.into_iter().chain(steps).chain(build.map(String::from)).collect::<Vec<_>>(),
        });
        Self {
            name,
            contents,
            reuse: if source.force_rebuild {
                Reuse::Never
            } else {
                Reuse::Any
            },
        }
    }

    pub(crate) fn is_forced(&self) -> bool {
        self.reuse == Reuse::Never
    }

    fn pick(&self, builds: Vec<Build>) -> Option<Build> {
        let fits = |build: &Build| match self.reuse {
            Reuse::Equal => essence(&build.config_json) == self.contents,
            reuse => reuse == Reuse::Any,
        };
        builds
            .into_iter()
            .find(|build| fits(build) && !build.is_lost())
    }

    /// A forced build is marked with the `key` of this `up`, by which a repeat finds it.
    pub(crate) fn build(mut self, api: &Api, place: &Place, key: &str) -> Result<Build> {
        if self.is_forced() {
            self.contents["post_build_cmds"][0] = format!("echo {} {key}", self.name).into();
            self.reuse = Reuse::Equal;
        }
        let Some((id, builds)) = find(api, &self.name)? else {
            let body = json!({"name": self.name, "project_id": place.project_id, "config_json": self.contents});
            let Id { id } = api.one(api.post("/api/v2/application_templates/", &[], &body))?;
            let first = api
                .all(
                    api.get("/api/v2/builds/", &[])
                        .query("application_template_id", id),
                )?
                .pop();
            return first.ok_or_else(|| {
                Error::new(ErrorKind::Transient, "the new environment has no build yet")
            });
        };
        let body = json!({"application_template_id": id, "config_json": self.contents});
        self.pick(builds)
            .map_or_else(|| api.one(api.post("/api/v2/builds/", &[], &body)), Ok)
    }
}

/// None where the file is silent.
pub(crate) fn wanted(config: &Config, api: &Api) -> Result<Option<Wanted>> {
    if let Some(recipe) = Recipe::of(config) {
        let earlier = if recipe.is_forced() {
            None
        } else {
            find(api, &recipe.name)?
        };
        let earlier = earlier.and_then(|(_, builds)| recipe.pick(builds));
        return Ok(Some(earlier.map_or(Wanted::ToBuild(recipe), Wanted::Built)));
    }
    let build = match (
        &config.environment,
        &config.python_version,
        &config.ray_version,
    ) {
        (Some(NameOr::Name(typed)), ..) => by_name(api, typed)?,
        (_, Some(python), Some(ray)) => default_for(api, python, ray)?,
        _ => return Ok(None),
    };
    Ok(Some(Wanted::Built(build)))
}

impl Wanted {
    pub(crate) fn label(&self) -> String {
        match self {
            Self::Built(build) => build.label(),
            Self::ToBuild(recipe) => format!("a new build of {}", recipe.name),
        }
    }
}

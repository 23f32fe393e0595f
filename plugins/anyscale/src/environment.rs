//! Cluster environments. Each revision of one is a build of an image.

use raylift_sdk::managed::fingerprint;
use raylift_sdk::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::api::{Api, Id, essence, not_found};
use crate::config::{Config, NameOr, RaySource, numbered};
use crate::image::{Image, OWN_PREFIX, owning_cloud};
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
    pub(crate) containerfile: Option<String>,
    pub(crate) docker_image_name: Option<String>,
    pub(crate) ray_version: Option<String>,
    /// The name of a secret in the cloud's own store.
    pub(crate) registry_login_secret: Option<String>,
}

/// An environment that the file describes, and which is built unless it has been.
#[derive(Clone, Deserialize, Serialize)]
pub(crate) struct Recipe {
    pub(crate) name: String,
    /// The lists of packages, or the text of a Containerfile.
    pub(crate) contents: Value,
    ray_version: Option<String>,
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
    Image(Image),
}

impl Build {
    pub(crate) fn get(api: &Api, id: &str) -> Result<Self> {
        api.one(api.get("/api/v2/builds/{}", &[id]))
    }

    pub(crate) fn label(&self) -> String {
        format!("{}:{}", self.application_template.name, self.revision)
    }

    fn is_of(&self, image: &Image) -> bool {
        let agrees = |wanted: &Option<String>, own| wanted.is_none() || wanted == own;
        self.docker_image_name.as_ref() == Some(&image.image_uri)
            && agrees(&image.ray_version, &self.ray_version)
            && agrees(&image.registry_login_secret, &self.registry_login_secret)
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
        place.link(&format!(
            "v2/container-images/{}/versions/{}",
            self.application_template.id, self.id
        ))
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
    let hint = "`anyscale image list` shows yours";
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
        if let Some(text) = &config.containerfile {
            return Some(Self {
                name: format!(
                    "raylift-{}",
                    fingerprint(&json!([text, config.ray_version]))
                ),
                contents: text.as_str().into(),
                ray_version: config.ray_version.clone(),
                reuse: Reuse::Equal,
            });
        }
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
            ray_version: None,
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
            ray_version: None,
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

    /// Adds what is to be built to a request for an environment or for a revision of one.
    pub(crate) fn body(&self, mut body: Value) -> Value {
        body[if self.contents.is_string() {
            "containerfile"
        } else {
            "config_json"
        }] = self.contents.clone();
        body
    }

    fn has_containerfile_of(&self, build: &Build) -> bool {
        let texts = self.contents.as_str().zip(build.containerfile.as_deref());
        texts.is_some_and(|(wanted, own)| wanted.trim().lines().eq(own.trim().lines()))
            && (self.ray_version.is_none() || self.ray_version == build.ray_version)
    }

    fn pick(&self, builds: Vec<Build>) -> Option<Build> {
        let fits = |build: &Build| match self.reuse {
            Reuse::Equal if self.contents.is_string() => self.has_containerfile_of(build),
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
            let mut body = self.body(json!({"name": self.name, "project_id": place.project_id}));
            if let Some(cloud_id) = owning_cloud(api, &place.cloud_id)? {
                body["cloud_id"] = cloud_id.into();
            }
            // Only a request for a revision can name Ray's version, so the environment then starts with none.
            if self.ray_version.is_some() {
                body.as_object_mut()
                    .map(|body| body.shift_remove("containerfile"));
            }
            let Id { id } = api.one(api.post("/api/v2/application_templates/", &[], &body))?;
            if self.ray_version.is_some() {
                return self.add_revision(api, &id);
            }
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
        self.pick(builds)
            .map_or_else(|| self.add_revision(api, &id), Ok)
    }

    fn add_revision(&self, api: &Api, environment_id: &str) -> Result<Build> {
        let body = essence(
            &json!({"application_template_id": environment_id, "ray_version": self.ray_version}),
        );
        api.one(api.post("/api/v2/builds/", &[], &self.body(body)))
    }
}

/// None where the file is silent. `own` is the workspace's build, which may have been made under any name.
pub(crate) fn wanted(config: &Config, api: &Api, own: Option<&Build>) -> Result<Option<Wanted>> {
    if let Some(image) = Image::of(config) {
        return Ok(Some(
            own.filter(|own| own.is_of(&image))
                .cloned()
                .map_or(Wanted::Image(image), Wanted::Built),
        ));
    }
    if let Some(typed) = config
        .image_uri
        .as_ref()
        .and_then(|uri| uri.strip_prefix(OWN_PREFIX))
    {
        return by_name(api, typed).map(Wanted::Built).map(Some);
    }
    if let Some(recipe) = Recipe::of(config) {
        if let Some(own) = own.filter(|own| recipe.has_containerfile_of(own)) {
            return Ok(Some(Wanted::Built(own.clone())));
        }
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
            Self::Image(image) => image.image_uri.clone(),
            Self::ToBuild(recipe) => format!("a new build of {}", recipe.name),
        }
    }
}

//! `prepare`: which project and cloud the names in the file mean. The host caches the answer.

use raylift_sdk::{Prepared, Result};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::api::{Api, Id, not_found};
use crate::config::{Config, NameOr};
use crate::{Cluster, compute};

#[derive(Deserialize, Serialize)]
pub(crate) struct Place {
    host: String,
    pub(crate) project_id: String,
    pub(crate) project_name: String,
    /// Where a new cluster goes, unless its compute config says otherwise.
    pub(crate) cloud_id: String,
}

#[derive(Deserialize)]
pub(crate) struct Project {
    pub(crate) id: String,
    pub(crate) name: String,
    pub(crate) parent_cloud_id: Option<String>,
}

#[derive(Deserialize)]
struct User {
    email: String,
}

impl Place {
    /// What `prepare` found, and the way to Anyscale.
    pub(crate) fn of<'a>(cluster: &Cluster<'a>) -> Result<(Self, Api<'a>)> {
        let place = Self::deserialize(&cluster.data)?;
        let api = Api::at(cluster.host, &place.host);
        Ok((place, api))
    }

    /// A page of Anyscale's console.
    pub(crate) fn link(&self, path: &str) -> String {
        format!("{}/{path}", self.host)
    }
}

pub(crate) fn cloud_id(api: &Api, name: &str) -> Result<String> {
    let request = api.post("/api/v2/clouds/find_by_name", &[], &json!({"name": name}));
    Ok(api
        .named::<Id>(request, format!("there is no cloud `{name}`"))?
        .id)
}

/// Each cloud may have a project of this name.
pub(crate) fn project(api: &Api, name: &str, cloud_id: Option<&str>) -> Result<Project> {
    let mut found: Vec<Project> = api.all(
        api.get("/api/v2/projects/find_by_name", &[])
            .query("name", name),
    )?;
    found.retain(|project| project.name == name);
    if found.len() > 1 && cloud_id.is_some() {
        found.retain(|project| project.parent_cloud_id.as_deref() == cloud_id);
    }
    match found.len() {
        1 => Ok(found.remove(0)),
        0 => Err(not_found(format!("there is no project `{name}`"))
            .hint("`anyscale project list` shows yours")),
        many => Err(not_found(format!("there are {many} projects `{name}`"))
            .hint("choose one with `provider.cloud`")),
    }
}

/// For a file whose project or cloud does not say.
fn implied_cloud_id(config: &Config, api: &Api) -> Result<String> {
    let compute = match &config.compute {
        Some(NameOr::Name(typed)) => compute::by_name(api, typed, None)?.config,
        Some(NameOr::Inline(inline)) if inline.contains_key("cloud_id") => inline.clone().into(),
        _ => {
            let default = api.get("/ext/v0/clouds/default", &[]);
            return Ok(api
                .named::<Id>(default, "there is no default cloud".into())?
                .id);
        }
    };
    Ok(String::deserialize(&compute["cloud_id"])?)
}

impl Place {
    pub(crate) fn find(api: &Api, config: &Config) -> Result<Self> {
        let cloud_id = config
            .cloud
            .as_ref()
            .map(|name| cloud_id(api, name))
            .transpose()?;
        let project = config
            .project
            .as_ref()
            .map(|name| project(api, name, cloud_id.as_deref()))
            .transpose()?;
        let cloud_id = cloud_id.or_else(|| project.as_ref()?.parent_cloud_id.clone());
        let cloud_id = cloud_id.map_or_else(|| implied_cloud_id(config, api), Ok)?;
        let default = || {
            api.one(
                api.get("/api/v2/projects/default_project", &[])
                    .query("parent_cloud_id", &cloud_id),
            )
        };
        let Project { id, name, .. } = project.map_or_else(default, Ok)?;
        Ok(Self {
            host: api.base.clone(),
            project_id: id,
            project_name: name,
            cloud_id,
        })
    }
}

pub(crate) fn prepare(cluster: &Cluster) -> Result<Prepared> {
    let config = &cluster.provider;
    let api = Api::new(cluster.host, config.host.as_deref())?;
    let user: User = api.one(api.get("/api/v2/userinfo/", &[]))?;
    let place = Place::find(&api, config)?;
    let has_types = config.compute.is_none() && compute::described(cluster).is_some();
    Ok(Prepared {
        sized_by: (!has_types).then(|| "a compute config".into()),
        account: Some(user.email),
        location: Some(format!(
            "project {} ({}) at {}",
            place.project_name, place.project_id, place.host
        )),
        data: json!(place),
        ..Prepared::default()
    })
}

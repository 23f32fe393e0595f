//! `prepare`: which project and cloud the names in the file mean. The host caches the answer.

use raylift_sdk::{Prepared, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::api::{Api, Id, not_found};
use crate::config::NameOr;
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
    name: String,
    parent_cloud_id: Option<String>,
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

    /// A page of the project in Anyscale's console.
    pub(crate) fn link(&self, page: &str, id: &str) -> String {
        format!("{}/projects/{}/{page}/{id}", self.host, self.project_id)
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
fn implied_cloud_id(cluster: &Cluster, api: &Api) -> Result<String> {
    let config = match &cluster.provider.compute {
        Some(NameOr::Name(typed)) => compute::by_name(api, typed)?.config,
        Some(NameOr::Inline(inline)) if inline.contains_key("cloud_id") => inline.clone().into(),
        _ => api.named::<Value>(
            api.get("/ext/v0/cluster_computes/default", &[]),
            "there is no default cloud".into(),
        )?["config"]
            .take(),
    };
    Ok(String::deserialize(&config["cloud_id"])?)
}

pub(crate) fn prepare(cluster: &Cluster) -> Result<Prepared> {
    let config = &cluster.provider;
    let api = Api::new(cluster.host, config.host.as_deref())?;
    let user: User = api.one(api.get("/api/v2/userinfo/", &[]))?;
    let cloud_id = config
        .cloud
        .as_ref()
        .map(|name| cloud_id(&api, name))
        .transpose()?;
    let project = config
        .project
        .as_ref()
        .map(|name| project(&api, name, cloud_id.as_deref()))
        .transpose()?;
    let cloud_id = cloud_id.or_else(|| project.as_ref()?.parent_cloud_id.clone());
    let cloud_id = cloud_id.map_or_else(|| implied_cloud_id(cluster, &api), Ok)?;
    let default = || {
        api.one(
            api.get("/api/v2/projects/default_project", &[])
                .query("parent_cloud_id", &cloud_id),
        )
    };
    let Project { id, name, .. } = project.map_or_else(default, Ok)?;
    let has_types = config.compute.is_none() && compute::described(cluster).is_some();
    Ok(Prepared {
        sized_by: (!has_types).then(|| "a compute config".into()),
        account: Some(user.email),
        location: Some(format!("project {name} ({id}) at {}", api.base)),
        data: json!(Place {
            host: api.base,
            project_id: id,
            project_name: name,
            cloud_id
        }),
        ..Prepared::default()
    })
}

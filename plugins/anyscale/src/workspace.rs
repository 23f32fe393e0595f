//! Finding a workspace by its name, with the cluster that it runs on.

use raylift_sdk::{Error, ErrorKind, Result, Tags, tag};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::api::Api;
use crate::place::Place;
use crate::session::Session;

pub(crate) const LIST: &str = "/api/v2/experimental_workspaces/";
/// The tag by which raylift knows its own workspaces.
pub(crate) const MARK: (&str, &str) = ("raylift", "true");

#[derive(Deserialize)]
pub(crate) struct Workspace {
    pub(crate) id: String,
    pub(crate) name: String,
    pub(crate) project_id: String,
    pub(crate) creator_email: String,
    pub(crate) state: Option<String>,
    cluster_id: String,
    kuberay_cr_id: Option<String>,
}

/// What a cluster file stands for on Anyscale.
#[derive(Clone, Deserialize, Serialize)]
pub(crate) struct Target {
    /// None for a cluster that raylift 0.1 made, which belongs to no workspace.
    pub(crate) workspace_id: Option<String>,
    pub(crate) session: Session,
}

impl Workspace {
    fn find(api: &Api, project_id: &str, name: &str) -> Result<Option<Self>> {
        let mut found: Vec<Self> = api.all(
            api.get(LIST, &[])
                .query("name", name)
                .query("project_id", project_id),
        )?;
        found.retain(|workspace| workspace.name == name);
        match &found[..] {
            [first, second, ..] => Err(Error::new(
                ErrorKind::Other,
                format!(
                    "the project has {} workspaces `{name}`, such as {} and {}",
                    found.len(),
                    first.id,
                    second.id
                ),
            )
            .hint("rename or delete all but one in Anyscale's console")),
            [
                Self {
                    kuberay_cr_id: Some(_),
                    ..
                },
            ] => Err(Error::new(
                ErrorKind::InvalidConfig,
                format!("workspace `{name}` runs on KubeRay, which this provider does not support"),
            )),
            _ => Ok(found.pop()),
        }
    }
}

impl Target {
    pub(crate) fn find(api: &Api, project_id: &str, name: &str) -> Result<Option<Self>> {
        let (workspace_id, session) = match Workspace::find(api, project_id, name)? {
            Some(workspace) => (
                Some(workspace.id),
                Session::get(api, &workspace.cluster_id)?,
            ),
            None => (None, Session::find_bare(api, project_id, name)?),
        };
        Ok(session.map(|session| Self {
            workspace_id,
            session,
        }))
    }

    pub(crate) fn link(&self, place: &Place) -> Option<String> {
        Some(place.link(&format!("workspaces/{}", self.workspace_id.as_ref()?)))
    }

    /// Those that raylift has stored, and what the host must know of a workspace.
    pub(crate) fn tags(&self, api: &Api) -> Result<Tags> {
        let email = &self.session.creator.email;
        let mut tags = Tags::from([(tag::CREATOR.to_owned(), email.clone())]);
        let Some(id) = &self.workspace_id else {
            return Ok(tags);
        };
        let request = api
            .get("/api/v2/tags/resource", &[])
            .query("resource_type", "workspace");
        let reply: Value = api.one(request.query("resource_id", id))?;
        let stored: Tags = (raylift_sdk::json::items(&reply["tags"]).iter())
            .filter_map(|one| {
                Some((
                    one["key"].as_str()?.to_owned(),
                    one["value"].as_str()?.to_owned(),
                ))
            })
            .collect();
        if stored.contains_key(MARK.0) {
            // The stored creator is a tenant of a server, or else this address in a label's letters.
            let letters = |text: &str| {
                text.to_lowercase()
                    .replace(|c: char| !c.is_alphanumeric(), "")
            };
            let is_new = |(key, value): &(String, String)| {
                key != tag::CREATOR || !letters(value).starts_with(&letters(email))
            };
            tags.extend(
                stored
                    .into_iter()
                    .filter(|(key, _)| key.starts_with("raylift-"))
                    .filter(is_new),
            );
        } else {
            tags.insert(tag::FOREIGN.into(), "true".into());
        }
        tags.insert(tag::HOLDS_FILES.into(), "true".into());
        Ok(tags)
    }
}

//! Finding a workspace by its name, with the cluster that it runs on.

use raylift_sdk::http::Request;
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
    pub(crate) is_foreign: bool,
    pub(crate) session: Session,
}

impl Workspace {
    fn find(api: &Api, list: Request, name: &str) -> Result<Option<Self>> {
        let mut found: Vec<Self> = api.all(list)?;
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
    /// What raylift has made comes before another's workspace of the same name.
    pub(crate) fn find(api: &Api, project_id: &str, name: &str) -> Result<Option<Self>> {
        let named = api
            .get(LIST, &[])
            .query("name", name)
            .query("project_id", project_id);
        let of = |workspace: Workspace, is_foreign| {
            let session = Session::get(api, &workspace.cluster_id)?;
            Ok(session.map(|session| Self {
                workspace_id: Some(workspace.id),
                is_foreign,
                session,
            }))
        };
        if let Some(own) = Workspace::find(api, only_own(named.clone()), name)? {
            return of(own, false);
        }
        if let Some(session) = Session::find_bare(api, project_id, name)? {
            return Ok(Some(Self {
                workspace_id: None,
                is_foreign: false,
                session,
            }));
        }
        Workspace::find(api, named, name)?.map_or(Ok(None), |foreign| of(foreign, true))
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
        tags.insert(tag::HOLDS_FILES.into(), "true".into());
        if self.is_foreign {
            tags.insert(tag::FOREIGN.into(), "true".into());
            return Ok(tags);
        }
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
        Ok(tags)
    }
}

pub(crate) fn is_taken(api: &Api, project_id: &str, name: &str) -> Result<bool> {
    let named = api
        .get(LIST, &[])
        .query("name", name)
        .query("project_id", project_id);
    Ok(Workspace::find(api, named, name)?.is_some())
}

/// Narrows a list of workspaces to those that raylift has made.
pub(crate) fn only_own(list: Request) -> Request {
    list.query("tag_filter", format!("{}:{}", MARK.0, MARK.1))
}

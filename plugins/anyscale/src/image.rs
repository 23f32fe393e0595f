//! An image from a registry, which Anyscale registers as a build of its own.

use raylift_sdk::Result;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::api::{Api, essence};
use crate::config::Config;

/// How Anyscale names one of its own environments as an image.
pub(crate) const OWN_PREFIX: &str = "anyscale/image/";

#[derive(Clone, Deserialize, Serialize)]
pub(crate) struct Image {
    pub(crate) image_uri: String,
    pub(crate) ray_version: Option<String>,
    pub(crate) registry_login_secret: Option<String>,
}

/// Anyscale on Azure keeps images by cloud, and elsewhere takes no cloud for them.
pub(crate) fn owning_cloud<'a>(api: &Api, cloud_id: &'a str) -> Result<Option<&'a str>> {
    let reply: Value = api.one(api.get("/api/v2/workos/deployment_infra", &[]))?;
    Ok((reply["deployment_infra"] == "azure").then_some(cloud_id))
}

impl Image {
    pub(crate) fn of(config: &Config) -> Option<Self> {
        Some(Self {
            image_uri: config
                .image_uri
                .clone()
                .filter(|uri| !uri.starts_with(OWN_PREFIX))?,
            ray_version: config.ray_version.clone(),
            registry_login_secret: config.registry_login_secret.clone(),
        })
    }

    /// A repeat gives the same build.
    pub(crate) fn register<B: serde::de::DeserializeOwned>(
        &self,
        api: &Api,
        cloud_id: &str,
    ) -> Result<B> {
        let mut body = json!(self);
        body["cloud_id"] = owning_cloud(api, cloud_id)?.into();
        let request = api.post(
            "/api/v2/builds/get_or_create_build_from_image_uri",
            &[],
            &essence(&body),
        );
        api.named(
            request,
            format!("Anyscale cannot use the image `{}`", self.image_uri),
        )
    }
}

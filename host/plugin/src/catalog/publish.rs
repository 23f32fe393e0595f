//! Signing a plugin, and pushing it to a registry.

use std::path::Path;

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::ship::signature::{NAMESPACE, Signed};
use raylift_core::ship::{Repository, Requirement};
use raylift_sys::{Tool, files, not_run};
use serde::Serialize;

use super::Catalog;
use crate::component::{Component, PluginInfo};
use crate::registry::{Registry, tag_of};

#[derive(Debug, Serialize)]
pub struct Published {
    #[serde(flatten)]
    pub info: PluginInfo,
    pub source: String,
    /// False where the registry had it already.
    pub changed: bool,
}

impl Catalog {
    /// Adds a signature to the file, and gives the key's fingerprint. `ssh-keygen` makes it, so the key
    /// may have a passphrase, or be in an agent or a token.
    pub async fn sign_plugin(&self, path: &Path, key: &Path) -> Result<String> {
        let path = self.env.local()?.working_dir.join(path);
        let unsigned = |why: &str| {
            Error::new(
                ErrorKind::Usage,
                format!("cannot sign `{}`: {why}", path.display()),
            )
        };
        let component = Component::read(&path)?;
        let signed = Signed::parse(&component.bytes).map_err(|why| unsigned(&why))?;
        let scratch = tempfile::tempdir()?;
        fs_err::write(scratch.path().join("body"), signed.body)?;
        let mut command = self.env.tool(Tool::SshKeygen);
        command
            .args(["-q", "-Y", "sign", "-n", NAMESPACE, "-f"])
            .arg(self.env.local()?.working_dir.join(key))
            .arg(scratch.path().join("body"));
        let output = command
            .output()
            .await
            .map_err(|error| not_run("ssh-keygen", &error))?;
        if !output.status.success() {
            return Err(unsigned(String::from_utf8_lossy(&output.stderr).trim()));
        }
        let (bytes, key) = signed
            .with(&fs_err::read(scratch.path().join("body.sig"))?)
            .map_err(|why| unsigned(&why))?;
        files::write_shared(&path, &bytes)?;
        Ok(key.fingerprint())
    }

    /// By default to its name in the registry of the settings, with its version as the tag.
    pub async fn push_plugin(
        &self,
        path: &Path,
        place: Option<&str>,
        replace: bool,
    ) -> Result<Published> {
        let component = Component::read(&self.env.local()?.working_dir.join(path))?;
        let (name, version) = (&component.manifest.name, &component.manifest.version);
        self.plugins.check_signature(&component)?;
        self.plugins.compile(&component)?;
        let usage = |problem: String| Error::new(ErrorKind::Usage, problem);
        let (repository, tag) = match place.map(Repository::parse).transpose().map_err(usage)? {
            None => (self.repository_of(name)?, None),
            Some((_, Some(digest))) if digest.contains(':') => {
                return Err(usage("a plugin is pushed to a tag, not a digest".into()));
            }
            Some((registry, tag))
                if registry.path.is_empty()
                    || self.settings.registry.as_ref() == Some(&registry) =>
            {
                (registry.join(name), tag)
            }
            Some(place) => place,
        };
        let (tag, mut registry) = (
            tag.unwrap_or_else(|| tag_of(version)),
            Registry::new(
                self.env.local()?,
                &self.network,
                &self.reporter,
                &repository,
            )
            .await,
        );
        let source = format!("{repository}:{tag}");
        // Installing by name goes by the tags, and would find this one and refuse it.
        if tag != tag_of(version) && Requirement::default().admits(&tag.replace('_', "+")) {
            return Err(usage(format!(
                "the plugin's version is {version}, so its tag cannot be `{tag}`"
            )));
        }
        let changed = match registry.resolve(&tag).await {
            Ok(digest) if digest == component.digest() => false,
            Ok(digest) if !replace => {
                return Err(Error::new(
                    ErrorKind::Conflict,
                    format!("`{source}` is published already, as {digest}"),
                )
                .hint("raise the version in `plugin.yaml`, or pass `--replace`"));
            }
            // A registry may refuse to say that a repository is new.
            Err(error)
                if !replace && ![ErrorKind::NotFound, ErrorKind::Denied].contains(&error.kind) =>
            {
                return Err(error);
            }
            _ => registry.push(&component, &tag).await.map(|()| true)?,
        };
        Ok(Published {
            info: component.info(),
            source,
            changed,
        })
    }
}

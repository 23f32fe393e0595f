//! Getting a plugin from its source, and checking that it is what was asked for.

use std::path::Path;

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::manifest::is_name;
use raylift_core::ship::{PluginSource, Repository, Requirement, Wanted, is_digest};
use raylift_core::text::quoted;

use super::{Candidate, Catalog};
use crate::component::{Component, MAX_BYTES};
use crate::registry::{Registry, digest_of, tag_of};

const FORMS: &str =
    "a plugin that is not a file is `NAME@VERSION`, `oci://HOST/PATH:TAG` or an https URL";

fn refused(source: &PluginSource, problem: &str) -> Error {
    Error::new(
        ErrorKind::Plugin,
        format!("cannot use the plugin `{source}`: {problem}"),
    )
}

impl Catalog {
    /// Reads `NAME`, `NAME@VERSION`, a URL, a place in a registry, or a file's path.
    pub fn wanted_plugin(&self, typed: &str) -> Result<Wanted> {
        let usage = |problem| Error::new(ErrorKind::Usage, problem);
        let (name, version) = typed
            .split_once('@')
            .map_or((typed, None), |(name, version)| (name, Some(version)));
        if is_name(name) && !self.env.local()?.working_dir.join(typed).is_file() {
            let version = version
                .map(Requirement::parse)
                .transpose()
                .map_err(usage)?
                .unwrap_or_default();
            return Ok(Wanted {
                name: Some(name.to_owned()),
                source: None,
                version,
            });
        }
        Ok(Wanted {
            source: Some(PluginSource::parse(typed).map_err(usage)?),
            ..Wanted::default()
        })
    }

    /// The repository of this name in the registry of the settings.
    pub(super) fn repository_of(&self, name: &str) -> Result<Repository> {
        let name = Some(name).filter(|name| is_name(name));
        let name =
            name.ok_or_else(|| Error::new(ErrorKind::Usage, "that cannot be a plugin's name"))?;
        let none = || {
            Error::new(
                ErrorKind::Usage,
                format!("the settings have no registry for the plugin `{name}`"),
            )
            .hint("set `registry` in settings.yaml, or give the plugin's whole address")
        };
        Ok(self.settings.registry.as_ref().ok_or_else(none)?.join(name))
    }

    /// With a file's path made whole.
    pub(super) fn source_of(&self, wanted: &Wanted, directory: &Path) -> Result<PluginSource> {
        Ok(match &wanted.source {
            Some(PluginSource::File(path)) if path.starts_with('~') => {
                PluginSource::File(self.env.local()?.resolve(path).display().to_string())
            }
            Some(PluginSource::File(path)) => {
                PluginSource::File(directory.join(path).display().to_string())
            }
            Some(source) => source.clone(),
            None => PluginSource::Oci(
                self.repository_of(wanted.name.as_deref().unwrap_or_default())?,
                None,
            ),
        })
    }

    /// Also gives the version that its tag promises.
    async fn pull(
        &self,
        source: &PluginSource,
        (repository, reference): (&Repository, Option<&str>),
        wanted: &Requirement,
        pinned: Option<&str>,
    ) -> Result<(Vec<u8>, Option<String>)> {
        let (mut registry, mut promised) = (
            Registry::new(self.env.local()?, &self.network, &self.reporter, repository).await,
            None,
        );
        let digest = match (pinned, reference) {
            (Some(digest), _) => digest.to_owned(),
            (_, Some(reference)) => registry.resolve(reference).await.map_err(|error| {
                match is_digest(reference) && error.hint.is_none() {
                    true => {
                        error.hint("`@` takes a manifest's digest; give the one that `push` printed with `--digest`")
                    }
                    false => error,
                }
            })?,
            _ => {
                let versions: Vec<_> = registry.tags().await?.iter().map(|tag| tag.replace('_', "+")).collect();
                let none = || {
                    let known = versions.iter().rev().filter(|version| Requirement::default().admits(version)).take(10);
                    Error::new(ErrorKind::NotFound, format!("`{repository}` has no version that fits `{wanted}`")).hint(
                        format!(
                            "it has {}",
                            Some(quoted(known)).filter(|list| !list.is_empty()).unwrap_or("none".into())
                        ),
                    )
                };
                let version = promised.insert(wanted.best(versions.clone(), String::clone).ok_or_else(none)?);
                registry.resolve(&tag_of(version)).await?
            }
        };
        let bytes = registry.blob(&digest).await?;
        if bytes.len() <= MAX_BYTES && digest_of(&bytes) != digest {
            return Err(refused(
                source,
                &format!(
                    "the registry has sent {} in place of {digest}",
                    digest_of(&bytes)
                ),
            ));
        }
        Ok((bytes, promised))
    }

    /// The versions that a registry has of `NAME` or `oci://HOST/PATH`, the newest first.
    pub async fn published_versions(&self, typed: &str) -> Result<Vec<String>> {
        let installed = self
            .plugins
            .find(typed)
            .ok()
            .flatten()
            .and_then(|found| self.plugins.source_of(&found));
        let installed = installed.filter(|source| source.starts_with("oci://"));
        let (user, wanted) = (
            self.env.local()?,
            self.wanted_plugin(installed.as_deref().unwrap_or(typed))?,
        );
        let PluginSource::Oci(repository, _) = self.source_of(&wanted, &user.working_dir)? else {
            return Err(Error::new(ErrorKind::Usage, "only a registry has versions")
                .hint("give a plugin's name, or `oci://HOST/PATH`"));
        };
        let tags = Registry::new(user, &self.network, &self.reporter, &repository)
            .await
            .tags()
            .await?;
        let versions = tags
            .iter()
            .filter_map(|tag| semver::Version::parse(&tag.replace('_', "+")).ok());
        let sorted: std::collections::BTreeSet<_> = versions.collect();
        Ok(sorted.iter().rev().map(ToString::to_string).collect())
    }

    /// With `digest`, no other bytes will do.
    pub(super) async fn download(
        &self,
        wanted: &Wanted,
        directory: &Path,
        digest: Option<&str>,
    ) -> Result<(PluginSource, Component)> {
        let source = self.source_of(wanted, directory)?;
        let (bytes, promised) = match &source {
            PluginSource::File(path) => (
                Component::bytes_of(Path::new(path)).map_err(|error| error.hint(FORMS))?,
                None,
            ),
            PluginSource::Https(url) => (self.network.download(url, MAX_BYTES).await?, None),
            PluginSource::Oci(repository, reference) => {
                self.pull(
                    &source,
                    (repository, reference.as_deref()),
                    &wanted.version,
                    digest,
                )
                .await?
            }
        };
        if let Some(digest) =
            digest.filter(|digest| bytes.len() <= MAX_BYTES && **digest != digest_of(&bytes))
        {
            return Err(refused(
                &source,
                &format!(
                    "its digest is {}, and should be {digest}",
                    digest_of(&bytes)
                ),
            ));
        }
        let component = Component::from_bytes(bytes, &source)?;
        let (name, version) = (&component.manifest.name, &component.manifest.version);
        // A signature says who made it, and not that it is the plugin or the version that was asked for.
        if let Some(other) = wanted
            .name
            .as_ref()
            .filter(|other| !component.answers_to(other))
        {
            return Err(refused(
                &source,
                &format!("it is `{name}`, and not `{other}`"),
            ));
        } else if !wanted.version.admits(version)
            || promised
                .as_ref()
                .is_some_and(|promised| promised != version)
        {
            let asked = promised.unwrap_or(wanted.version.to_string());
            return Err(refused(
                &source,
                &format!("its version is {version}, and not `{asked}`"),
            ));
        }
        Ok((source, component))
    }

    /// Gets and checks it, and changes nothing.
    pub async fn fetch_plugin(
        &self,
        wanted: &Wanted,
        directory: &Path,
        digest: Option<&str>,
    ) -> Result<Candidate> {
        let (source, component) = self.download(wanted, directory, digest).await?;
        self.plugins.check_signature(&component)?;
        let approved =
            self.settings
                .approval
                .covers(&component.manifest.name, &source, &component.signers);
        let mut candidate = self.candidate_of(component)?;
        (candidate.offer.approved, candidate.offer.inspection.source) =
            (approved, Some(source.to_string()));
        Ok(candidate)
    }

    /// The newest version at the source of an installed plugin. None for one that came from a file.
    pub async fn fetch_update(&self, name: &str) -> Result<Option<Candidate>> {
        let installed = self.named_plugin(name)?;
        let source = match self
            .plugins
            .source_of(&installed)
            .and_then(|source| PluginSource::parse(&source).ok())
        {
            Some(PluginSource::Oci(repository, _)) => PluginSource::Oci(repository, None),
            Some(PluginSource::Https(url)) if url.query().is_none() => PluginSource::Https(url),
            _ => return Ok(None),
        };
        let wanted = Wanted {
            name: Some(installed.manifest.name),
            source: Some(source),
            ..Wanted::default()
        };
        self.fetch_plugin(&wanted, &self.env.local()?.working_dir, None)
            .await
            .map(Some)
    }
}

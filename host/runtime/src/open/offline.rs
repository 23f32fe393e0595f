//! Reading a cluster for a later launch, without asking its provider.

use std::path::PathBuf;

use raylift_core::api::{Error, Result};

use super::Opener;
use crate::load::source::ClusterSource;
use crate::load::{OpenOptions, check_file};
use crate::spec::{ClusterSpec, InlineCredentials};

pub(crate) struct ReadCluster {
    pub(crate) spec: ClusterSpec,
    pub(crate) given: InlineCredentials,
    /// None where the file leaves it open.
    pub(crate) name: Option<String>,
    /// The variables that the file uses.
    pub(crate) variables: Vec<String>,
}

impl Opener {
    pub(crate) async fn read(
        &self,
        source: &ClusterSource,
        open: &OpenOptions,
    ) -> Result<ReadCluster> {
        let (env, mut source, mut open) = (&self.connector.env, source.clone(), open.clone());
        let mut working_dir = env
            .local()
            .map_or(PathBuf::from("/"), |user| user.working_dir.clone());
        if let ClusterSource::Name(name) = source {
            let record = self.connector.store.record(&name)?;
            let spec = record.ok_or_else(|| Error::unknown_cluster(&name))?.spec;
            open.check_fits_name(&name)?;
            let Some(file) = spec.file.clone().filter(|file| file.is_file()) else {
                let given = spec.decrypt_credentials(env)?;
                return Ok(ReadCluster {
                    spec: self.connector.for_installed_plugin(spec).await,
                    given,
                    name: Some(name),
                    variables: Vec::new(),
                });
            };
            (source, working_dir, open.overrides.cluster_name) =
                (ClusterSource::File(file), spec.working_dir, Some(name));
            self.connector
                .reporter
                .note(format!("using `{}`", source.label()));
        }
        let checked = check_file(&self.connector.catalog(), &source, &open).await?;
        let mut spec = self.spec_of(&source, &open, &working_dir, &checked)?;
        spec.environment = spec.environment_digest(env)?;
        Ok(ReadCluster {
            name: (!checked.needs_name).then(|| spec.config.cluster_name.to_string()),
            given: checked.report.credentials,
            variables: checked.report.variables.into_iter().collect(),
            spec,
        })
    }
}

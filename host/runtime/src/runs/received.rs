//! A run as it travels to a server.

use std::sync::Arc;

use raylift_core::api::{Error, ErrorKind, Result, RunCluster, RunRequest};
use raylift_core::config::Overrides;
use raylift_core::text::shorten;
use raylift_ray::submission::Submission;
use raylift_sys::Environment;

use super::NewRun;
use crate::load::source::ClusterSource;
use crate::load::{OpenOptions, Purpose};
use crate::spec::uploaded;

const MOST_PACKAGES: usize = 100;

/// A job's package as an upload. The same package always gives the same bytes.
pub fn package_upload(name: &str, contents: &[u8]) -> Result<Vec<u8>> {
    let (mut archive, mut header) = (tar::Builder::new(Vec::new()), tar::Header::new_gnu());
    header.set_size(contents.len() as u64);
    header.set_mode(0o644);
    archive.append_data(&mut header, name, contents)?;
    Ok(archive.into_inner()?)
}

fn read_package(env: &Environment, name: &str, digest: &str) -> Result<(String, Vec<u8>)> {
    // The name goes into a path and a URL.
    let is_plain = name
        .bytes()
        .all(|c| c.is_ascii_alphanumeric() || b"._-+".contains(&c));
    let path = uploaded(env, digest)
        .filter(|path| is_plain && path.is_file() && path.file_name() == Some(name.as_ref()));
    let message = || format!("no upload holds the package `{}`", shorten(name, 100));
    Ok((
        name.to_owned(),
        fs_err::read(path.ok_or_else(|| Error::new(ErrorKind::Usage, message()))?)?,
    ))
}

impl NewRun {
    /// `env` is the tenant's.
    pub fn received(env: &Environment, request: RunRequest) -> Result<Self> {
        if request.packages.len() > MOST_PACKAGES {
            return Err(Error::new(
                ErrorKind::Usage,
                format!("a job has at most {MOST_PACKAGES} packages"),
            ));
        }
        let mut submission = Submission::from_body(request.job)?;
        let packages = request
            .packages
            .iter()
            .map(|(name, digest)| read_package(env, name, digest));
        submission.packages = packages.collect::<Result<_>>()?;
        let cluster = |RunCluster { name, file }| {
            let source = file.map_or(ClusterSource::Name(name.clone()), |file| {
                ClusterSource::Uploaded(Arc::new(file))
            });
            let overrides = Overrides {
                cluster_name: Some(name),
                ..Overrides::default()
            };
            (
                source,
                OpenOptions {
                    purpose: Purpose::Launch,
                    overrides,
                    ..OpenOptions::default()
                },
            )
        };
        Ok(Self {
            id: request.id,
            clusters: request.clusters.into_iter().map(cluster).collect(),
            submission,
            options: request.options,
            dry_run: request.dry_run,
            uploads: request.packages.into_values().collect(),
        })
    }
}

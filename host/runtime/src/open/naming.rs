//! Names for the clusters of files that give none.

use std::path::Path;

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::text::quoted;
use raylift_sys::files;

use super::Opener;
use crate::backend::Backend;
use crate::load::source::ClusterSource;
use crate::load::{OpenOptions, Purpose};

/// Past this many, a name is random.
const NUMBERED: usize = 40;

impl Opener {
    /// Opens the cluster that this machine has launched from the file, or else one with a free name.
    pub(crate) async fn open_nameless(
        &self,
        source: &ClusterSource,
        open: &OpenOptions,
        working_dir: &Path,
        file: Option<&Path>,
    ) -> Result<Backend> {
        let open_as = async |name: &str, mut open: OpenOptions| {
            open.overrides.cluster_name = Some(name.to_owned());
            self.open_file(source, &open, working_dir).await
        };
        let (own, others): (Vec<_>, _) = self
            .connector
            .store
            .clusters()?
            .into_iter()
            .partition(|spec| file.is_some() && spec.file.as_deref() == file);
        let nameless = |what: String| {
            let message = format!(
                "`{}` has no `cluster_name`, and this machine has launched {what} from it",
                source.label()
            );
            Error::new(ErrorKind::Usage, message)
                .hint("name one with `--cluster-name`; `raylift list --provider` finds them")
        };
        match &own[..] {
            [only] => return open_as(only.config.cluster_name.as_str(), open.clone()).await,
            [] if open.purpose == Purpose::Use => return Err(nameless("no cluster".into())),
            [] => {}
            several => {
                return Err(nameless(quoted(
                    several.iter().map(|spec| &spec.config.cluster_name),
                )));
            }
        }
        let Backend::Managed(first) = open_as("cluster-0", open.clone()).await? else {
            unreachable!("only a managed provider numbers its clusters");
        };
        let found = first
            .location
            .provider
            .discover(&first.config().json()["provider"])
            .await?
            .unwrap_or_default();
        let is_free = |name: &String| {
            found.iter().all(|found| found.name != *name)
                && others
                    .iter()
                    .all(|spec| spec.config.cluster_name.as_str() != name)
        };
        let numbered = (0..NUMBERED)
            .map(|number| format!("cluster-{number}"))
            .find(is_free);
        // A list may leave out a cluster that still holds its name, such as an archived one.
        let random =
            std::iter::repeat_with(|| format!("cluster-{}", files::random_hex::<3>())).take(3);
        for name in numbered.into_iter().chain(random) {
            let quietly = OpenOptions {
                quiet: true,
                ..open.clone()
            };
            let mut cluster = if name == first.name().as_str() {
                Backend::Managed(first.clone())
            } else {
                open_as(&name, quietly).await?
            };
            if cluster.machine_names().await?.is_empty() {
                self.connector.reporter.note(format!(
                    "the file has no `cluster_name`, so the cluster is named `{name}`"
                ));
                cluster.opened_mut().is_new = true;
                return Ok(cluster);
            }
        }
        Err(
            Error::new(ErrorKind::Conflict, "found no free name for the cluster")
                .hint("give it a `cluster_name`"),
        )
    }
}

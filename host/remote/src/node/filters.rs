//! Which files a mount's patterns leave out.

use std::io;
use std::path::{Path, PathBuf};

use raylift_core::config::Config;
use raylift_core::filter::Exclude;
use raylift_sys::files;

/// `rsync_exclude` and `rsync_filter`, as they apply in one directory.
#[derive(Clone)]
pub(super) struct Filters {
    excludes: Vec<Exclude>,
    /// Each comes with the length of the path of the directory that it belongs to. The last that matches decides.
    from_files: Vec<(usize, Exclude)>,
    file_names: Vec<String>,
    /// The only patterns that apply inside a `.git` directory, which a pattern such as `build/` would break.
    for_repositories: Vec<Exclude>,
}

pub(crate) fn is_for_repositories(pattern: &str) -> bool {
    pattern.contains(".git")
}

fn slashed(path: &Path) -> String {
    if path.as_os_str().is_empty() {
        String::new()
    } else {
        format!("/{}", path.to_string_lossy())
    }
}

impl Filters {
    pub(super) fn new(excludes: &[String], file_names: &[String]) -> Self {
        let for_repositories = excludes
            .iter()
            .filter(|pattern| is_for_repositories(pattern));
        let for_repositories = for_repositories
            .filter_map(|pattern| Exclude::parse(pattern))
            .collect();
        let excludes = excludes
            .iter()
            .filter_map(|pattern| Exclude::parse(pattern));
        Self {
            from_files: Vec::new(),
            excludes: excludes.collect(),
            file_names: file_names.to_vec(),
            for_repositories,
        }
    }

    /// Adds the patterns of a directory's own filter files.
    fn enter(mut self, root: &Path, directory: &Path) -> io::Result<Self> {
        for name in &self.file_names {
            let text =
                files::optional(fs_err::read(root.join(directory).join(name)))?.unwrap_or_default();
            let own = Exclude::parse_file(name, &String::from_utf8_lossy(&text));
            self.from_files.extend(
                own.into_iter()
                    .map(|exclude| (slashed(directory).len(), exclude)),
            );
        }
        Ok(self)
    }

    fn exclude(&self, path: &Path, is_directory: bool) -> bool {
        let text = slashed(path);
        if text.contains("/.git/") {
            return self
                .for_repositories
                .iter()
                .any(|exclude| exclude.matches(&text, is_directory));
        }
        self.excludes
            .iter()
            .any(|exclude| exclude.matches(&text, is_directory))
            || self
                .deciding_line(&text, is_directory)
                .is_some_and(|line| !line.is_negated)
    }

    fn deciding_line(&self, path: &str, is_directory: bool) -> Option<&Exclude> {
        let mut lines = self.from_files.iter().rev();
        lines
            .find(|(start, line)| line.matches(&path[*start..], is_directory))
            .map(|(_, line)| line)
    }

    /// Adds to `found` in the order of the paths.
    pub(super) fn walk(
        self,
        root: &Path,
        below: &Path,
        found: &mut Vec<(PathBuf, std::fs::Metadata)>,
        taken_back: &mut Vec<PathBuf>,
    ) -> io::Result<()> {
        let filters = self.enter(root, below)?;
        let negates = filters.from_files.iter().any(|(_, line)| line.is_negated);
        let listed = files::optional(fs_err::read_dir(root.join(below)))?;
        let named = listed
            .into_iter()
            .flatten()
            .map(|entry| entry.map(|entry| (entry.file_name(), entry)));
        let mut named = named.collect::<io::Result<Vec<_>>>()?;
        named.sort_by(|(one, _), (other, _)| one.cmp(other));
        for (name, entry) in named {
            let relative = below.join(name);
            // An editor's temporary file may be gone already.
            let Some(metadata) = files::optional(entry.metadata())? else {
                continue;
            };
            let is_directory = metadata.is_dir();
            if !(is_directory || metadata.is_file() || metadata.is_symlink())
                || filters.exclude(&relative, is_directory)
            {
                continue;
            }
            found.push((relative.clone(), metadata));
            if negates
                && filters
                    .deciding_line(&slashed(&relative), is_directory)
                    .is_some()
            {
                taken_back.push(relative.clone());
            }
            if is_directory {
                filters.clone().walk(root, &relative, found, taken_back)?;
            }
        }
        Ok(())
    }
}

pub(super) fn is_excluded(filters: &Filters, root: &Path, path: &Path) -> bool {
    let (mut filters, mut below) = (filters.clone(), PathBuf::new());
    for part in path {
        // With a filter file that cannot be read, nothing is certain.
        let Ok(entered) = filters.enter(root, &below) else {
            return true;
        };
        filters = entered;
        below.push(part);
        if filters.exclude(&below, true) || filters.exclude(&below, false) {
            return true;
        }
    }
    false
}

/// Returns whether `rsync_exclude` or `rsync_filter` leaves out a path below `root`.
pub(crate) fn exclusions(config: &Config, root: &Path) -> impl Fn(&Path) -> bool {
    let filters = Filters::new(&config.rsync_exclude, &config.rsync_filter);
    move |path| is_excluded(&filters, root, path)
}

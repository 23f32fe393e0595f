//! Downloading one file or directory.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::text::count;
use raylift_core::transfer::{
    Content, Contents, Download, DownloadInput, SkipReason, UploadRecord, is_inside,
};
use raylift_sys::files;
use serde::Serialize;

use super::node_files::{InspectOptions, NodeFiles};
use super::rsync::{Rsync, contents_of, filter_flags};
use super::{Transfer, history, join, plain, relative_to};
use crate::node::mounts::content_of;

/// A larger file with the same size and time on both sides counts as the same, as it does for rsync.
const READ_UP_TO_BYTES: u64 = 16 << 20;

/// What a download did, by local path.
#[derive(Debug, Default, Serialize)]
pub struct Downloaded {
    pub copied: Vec<String>,
    pub skipped: Vec<Skipped>,
}

#[derive(Debug, Serialize)]
pub struct Skipped {
    pub path: String,
    pub reason: SkipReason,
}

impl Downloaded {
    pub(super) fn of(plan: &Download, root: &Path, working_dir: &Path) -> Self {
        let show = |path: &Path| {
            let full = join(root, path);
            let short = full.strip_prefix(working_dir).unwrap_or(&full);
            raylift_core::text::neutralise(&short.display().to_string())
        };
        let skipped = |(path, reason): &(PathBuf, SkipReason)| Skipped {
            path: show(path),
            reason: *reason,
        };
        Self {
            copied: plan.copied.iter().map(|path| show(path)).collect(),
            skipped: plan.skipped.iter().map(skipped).collect(),
        }
    }

    pub fn extend(&mut self, other: Self) {
        self.copied.extend(other.copied);
        self.skipped.extend(other.skipped);
    }

    /// A path that the user has named is copied, or it is an error.
    pub fn require_all(&self) -> Result<()> {
        let [Skipped { path, reason }, others @ ..] = &self.skipped[..] else {
            return Ok(());
        };
        let others = match others.len() {
            0 => String::new(),
            more => format!(", and so {}", count(more, "more file")),
        };
        let copied = count(self.copied.len(), "file");
        let message = format!(
            "`{path}` is kept, since {}{others}; copied {copied}",
            reason.explain()
        );
        Err(Error::new(ErrorKind::Conflict, message)
            .hint("download to another path, or replace your version with `--overwrite`"))
    }
}

/// rsync prints a control character as `\#` and three octal digits.
fn unescape(mut name: &[u8]) -> PathBuf {
    let mut bytes = Vec::new();
    while let [first, rest @ ..] = name {
        let digits = name
            .strip_prefix(b"\\#")
            .and_then(|rest| str::from_utf8(rest.get(..3)?).ok());
        let (byte, rest) = match digits.and_then(|digits| u8::from_str_radix(digits, 8).ok()) {
            Some(byte) => (byte, &name[5..]),
            None => (*first, rest),
        };
        bytes.push(byte);
        name = rest;
    }
    OsString::from_vec(bytes).into()
}

/// What is at these paths here, and in these repositories.
pub(super) fn read_local(
    is_excluded: impl Fn(&Path) -> bool,
    root: &Path,
    node: &Contents,
    downloaded: &Contents,
) -> Result<Contents> {
    let repositories = DownloadInput::repositories(node);
    let in_repositories = repositories.into_iter().flat_map(|repository| {
        let entries = walkdir::WalkDir::new(root.join(repository))
            .into_iter()
            .flatten();
        entries.filter_map(|entry| Some(entry.path().strip_prefix(root).ok()?.to_owned()))
    });
    let mut local = Contents::new();
    for path in node
        .keys()
        .cloned()
        .chain(in_repositories.filter(|path| !is_excluded(path)))
    {
        let (full, false) = (join(root, &path), local.contains_key(&path)) else {
            continue;
        };
        let Some(content) = files::optional(content_of(&full))? else {
            continue;
        };
        // A link of the user's own may put a directory on another disk. One from a node may lead anywhere.
        let is_followed =
            node.get(&path) == Some(&Content::Directory) && !downloaded.contains_key(&path);
        local.insert(
            path,
            if is_followed && full.is_dir() {
                Content::Directory
            } else {
                content
            },
        );
    }
    Ok(local)
}

impl NodeFiles<'_> {
    fn rsync<'a>(&'a self, flags: &[&str], only: Option<&'a [PathBuf]>) -> Rsync<'a> {
        let flags = flags.iter().map(ToString::to_string).collect();
        Rsync {
            shell: self.transfer.shell,
            place: self.place,
            directory: &self.directory,
            flags,
            only,
            meter: None,
            partial: None,
        }
    }

    /// Each path below the directory, with whether it is a directory.
    async fn list(&self, filtered: bool) -> Result<Vec<(PathBuf, bool)>> {
        if self.file_name.is_some() {
            return Ok(vec![(PathBuf::new(), false)]);
        } else if self.transfer.shell.transport.is_streamed() {
            return self.list_with_find().await;
        }
        let mut rsync = self.rsync(
            &["-r", "--dry-run", "--8-bit-output", "--out-format=>%n"],
            None,
        );
        rsync
            .flags
            .extend(filter_flags(self.transfer.config).filter(|_| filtered));
        let empty = tempfile::tempdir()?;
        let printed = rsync.fetch("", &contents_of(empty.path())).await?;
        let names = printed
            .split(|byte| *byte == b'\n')
            .filter_map(|line| line.strip_prefix(b">"));
        let paths = names.map(|name| {
            (
                unescape(name.strip_suffix(b"/").unwrap_or(name)),
                name.ends_with(b"/"),
            )
        });
        Ok(paths
            .filter(|(path, _)| is_inside(path) && !path.as_os_str().is_empty())
            .collect())
    }

    /// The node's side of the comparison. A file is read only where there is a version to compare it with.
    async fn read(
        &self,
        listed: Vec<(PathBuf, bool)>,
        local: &Path,
        record: &UploadRecord,
    ) -> Result<Contents> {
        let look = |path: &Path| match join(local, path).symlink_metadata() {
            Ok(_) if path.iter().any(|part| part == ".git") => Some(InspectOptions::Read),
            Ok(found) if found.len() > READ_UP_TO_BYTES => {
                Some(InspectOptions::ReadUnless(found.len(), found.mtime()))
            }
            Ok(_) => Some(InspectOptions::Read),
            Err(_) => record
                .entries
                .contains_key(path)
                .then_some(InspectOptions::Read),
        };
        let files = listed.iter().filter(|(_, is_directory)| !is_directory);
        let requests: Vec<_> = files
            .filter_map(|(path, _)| Some((path.as_path(), look(path)?)))
            .collect();
        let found = self.inspect(requests).await?;
        let unread = |(path, is_directory)| {
            (
                path,
                if is_directory {
                    Content::Directory
                } else {
                    Content::Unread
                },
            )
        };
        let mut contents: Contents = listed.into_iter().map(unread).collect();
        contents.extend(found.contents);
        found
            .unchanged
            .iter()
            .for_each(|path| drop(contents.remove(path)));
        Ok(contents)
    }

    async fn fetch(&self, plan: &Download, local: &Path) -> Result<()> {
        let meter = self.meter(&format!("`{}`", self.root().display()), None);
        let rsync = |only| Rsync {
            meter: Some(&meter),
            ..self.rsync(&["--ignore-times"], only)
        };
        match &self.file_name {
            _ if plan.fetch.is_empty() => return Ok(()),
            _ if self.transfer.shell.transport.is_streamed() => {
                self.fetch_archive(&plan.fetch, local, &meter).await?
            }
            Some(name) => {
                rsync(None).fetch(name, local.as_os_str()).await?;
            }
            None => {
                rsync(Some(&plan.fetch))
                    .fetch("", &contents_of(local))
                    .await?;
            }
        };
        Ok(plan
            .remove
            .iter()
            .try_for_each(|path| fs_err::remove_file(local.join(path)))?)
    }
}

impl Transfer<'_> {
    /// Downloads a mount to its source.
    pub async fn download_mount(
        &self,
        target: &str,
        source: &Path,
        overwrites: bool,
    ) -> Result<Downloaded> {
        let (path, place) = self.locate(target);
        let name = source
            .file_name()
            .filter(|_| source.is_file())
            .map(|name| name.to_string_lossy());
        let files = self.open((&path, place), "", name.as_deref()).await?;
        if !files.exists {
            return Err(missing(target));
        }
        let (own, mut listed) = (plain(target), files.list(true).await?);
        // A mount inside this one has a source of its own.
        for other in self
            .config
            .file_mounts
            .keys()
            .map(|other| plain(other))
            .filter(|other| *other != own)
        {
            listed.retain(|(path, _)| {
                relative_to(&other, &own).is_none_or(|inner| !path.starts_with(inner))
            });
        }
        let respects_deletions = !files::entries(source)?.is_empty();
        self.download(
            &files,
            listed,
            &files.record,
            source,
            respects_deletions,
            (&self.shell.node, overwrites),
        )
        .await
    }

    /// Downloads all that is in a directory. It replaces earlier downloads of the same `origin`, from whichever node.
    pub async fn download_contents(
        &self,
        remote: &str,
        local: &Path,
        origin: &str,
        overwrites: bool,
    ) -> Result<Downloaded> {
        let (path, place) = self.locate(remote);
        let files = self.open((&path, place), "", None).await?;
        self.download(
            &files,
            files.list(false).await?,
            &files.record,
            local,
            false,
            (origin, overwrites),
        )
        .await
    }

    /// As for rsync, a directory goes into `local`, and with a final slash only its contents do.
    pub async fn download_path(
        &self,
        remote: &str,
        local: &str,
        overwrites: bool,
    ) -> Result<Downloaded> {
        let ((path, place), destination) =
            (self.locate(remote), self.shell.env.local()?.resolve(local));
        let sources = self.find_sources((&path, place)).await?;
        let mount = match self.mount_of(remote).map(|(target, _)| self.locate(target)) {
            Some((path, place)) => Some(self.open((&path, place), "", None).await?),
            None => None,
        };
        let only_contents =
            remote.ends_with('/') || remote.ends_with("/.") || ["~", "."].contains(&remote);
        let mut all = Downloaded::default();
        for (name, full_path) in &sources {
            let files = self.open((full_path, place), "", None).await?;
            let in_mount = mount.as_ref().and_then(|mount| {
                Some(
                    mount
                        .record
                        .within(files.root().strip_prefix(mount.root()).ok()?),
                )
            });
            let record = in_mount
                .filter(|record| !record.entries.is_empty())
                .unwrap_or_else(|| files.record.clone());
            let goes_inside = match files.file_name {
                Some(_) => local.ends_with('/') || destination.is_dir() || sources.len() > 1,
                None => !only_contents,
            };
            let name = Path::new(name)
                .file_name()
                .filter(|_| goes_inside)
                .unwrap_or_default();

            let listed = files.list(true).await?;
            let has_files =
                |listed: &[(PathBuf, bool)]| listed.iter().any(|(_, is_directory)| !is_directory);
            if !has_files(&listed) && has_files(&files.list(false).await?) {
                let message = format!(
                    "`rsync_exclude` or `rsync_filter` leaves out every file in `{remote}`"
                );
                return Err(Error::new(ErrorKind::Conflict, message)
                    .hint("name the files themselves, or a pattern"));
            }
            let to = join(&destination, name.as_ref());
            all.extend(
                self.download(
                    &files,
                    listed,
                    &record,
                    &to,
                    false,
                    (&self.shell.node, overwrites),
                )
                .await?,
            );
        }
        all.require_all()?;
        if sources.is_empty() {
            Err(missing(remote))
        } else {
            Ok(all)
        }
    }

    async fn download(
        &self,
        files: &NodeFiles<'_>,
        listed: Vec<(PathBuf, bool)>,
        record: &UploadRecord,
        local: &Path,
        respects_deletions: bool,
        (origin, overwrites): (&str, bool),
    ) -> Result<Downloaded> {
        let (parent, name) = match files.file_name {
            Some(_) => (
                local.parent().unwrap_or(local),
                local.file_name().unwrap_or_default(),
            ),
            None => (local, Default::default()),
        };
        fs_err::create_dir_all(parent)?;
        let root = local
            .canonicalize()
            .or_else(|_| fs_err::canonicalize(parent).map(|parent| parent.join(name)))?;
        let node = files.read(listed, &root, record).await?;

        let (dirs, record, local_root) =
            (self.shell.env.dirs.clone(), record.clone(), root.clone());
        let (config, source) = (self.config.clone(), origin.to_owned());
        let (plan, same) = files::in_background(move || {
            // What came from another node may be the only version that is left of it.
            let downloaded = history::downloaded(&dirs, &local_root, Some(&source))?;
            let local = &read_local(
                crate::node::filters::exclusions(&config, &local_root),
                &local_root,
                &node,
                &history::downloaded(&dirs, &local_root, None)?,
            )?;
            let (node, record, downloaded) = (&node, &record, &downloaded);
            let plan = DownloadInput {
                node,
                local,
                record,
                downloaded,
                respects_deletions,
                overwrites,
            }
            .plan();
            let same = node.iter().filter(|(path, there)| {
                local.get(*path) == Some(there) && !record.has(path, there)
            });
            Ok::<_, Error>((
                plan,
                same.map(|(path, there)| (path.clone(), there.clone()))
                    .collect::<Contents>(),
            ))
        })
        .await?;
        files.fetch(&plan, &root).await?;

        let (dirs, fetched, local_root) = (
            self.shell.env.dirs.clone(),
            plan.fetch.clone(),
            root.clone(),
        );
        let source = origin.to_owned();
        files::in_background(move || {
            let read = |path: PathBuf| Some((content_of(&join(&local_root, &path)).ok()?, path));
            let fetched = fetched
                .into_iter()
                .filter_map(read)
                .map(|(content, path)| (path, content));
            history::add_downloaded(
                &dirs,
                &local_root,
                &source,
                same.into_iter().chain(fetched).collect(),
            )
        })
        .await?;

        Ok(Downloaded::of(
            &plan,
            &root,
            &self.shell.env.local()?.working_dir,
        ))
    }
}

fn missing(remote: &str) -> Error {
    Error::new(
        ErrorKind::NotFound,
        format!("cannot copy `{remote}`: No such file or directory"),
    )
}

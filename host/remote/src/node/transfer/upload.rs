//! Uploading one file or directory.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use raylift_core::api::{Error, ErrorKind, Result, RunEnv};
use raylift_core::text::count;
use raylift_core::transfer::{
    Content, Contents, FileAction, FileChange, TRASH_DAYS, Upload, UploadInput, UploadRecord,
};
use raylift_sys::files;

use super::from_head::Outgoing;
use super::node_files::{InspectOptions, NodeFiles};
use super::patch::EDITS_FOUND_UP_TO_FILES;
use super::rsync::{Rsync, contents_of};
use super::{Transfer, join};
use crate::node::mounts::Mount;
use crate::node::shell::Shell;

/// Up to this size all of a mount is read on the node, so that its own edits can be reported.
pub(super) const READ_ALL_UP_TO_BYTES: u64 = 256 << 20;
const FILES_NAMED: usize = 5;

/// Local nodes may all have the same absolute path as a target.
static LOCAL_UPLOAD: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());

#[derive(Clone, Copy, Default)]
pub struct UploadOptions {
    /// Files that were deleted locally leave the node too.
    pub removes: bool,
    /// Files that only the node changed are replaced too, and saved first.
    pub overwrites: bool,
    /// The source is the head's working copy. It has a record of its own, or a worker that shares the
    /// head's disk would record the head's edits as the user's upload.
    pub from_head: bool,
}

pub(super) fn changes(mount: &Mount, upload: &Upload) -> Vec<FileChange> {
    let change = |(action, path): &(FileAction, PathBuf)| FileChange {
        action: *action,
        path: join(mount.target.as_ref(), path).display().to_string(),
    };
    upload.changes.iter().map(change).collect()
}

impl<'a> Transfer<'a> {
    pub(super) async fn open_mount(
        &self,
        mount: &Mount,
        options: UploadOptions,
    ) -> Result<NodeFiles<'a>> {
        let ((path, place), sender) = (
            self.locate(&mount.target),
            if options.from_head { "head" } else { "" },
        );
        let files = self
            .open((&path, place), sender, mount.file_name.as_deref())
            .await?;
        if mount.file_name.is_none() && files.file_name.is_some() {
            let message = format!(
                "cannot copy a directory to `{}`, which is a file on the node",
                mount.target
            );
            return Err(Error::new(ErrorKind::NodeFailed, message));
        }
        Ok(files)
    }

    fn with_input<T>(
        &self,
        mount: &Mount,
        record: &UploadRecord,
        options: UploadOptions,
        decide: impl FnOnce(&UploadInput<'_>) -> T,
    ) -> T {
        decide(&UploadInput {
            cluster: &self.shell.cluster_slug,
            local: &mount.files,
            record,
            downloaded: &mount.downloaded,
            is_excluded: &|path| mount.leaves_out(path),
            removes: options.removes,
            overwrites: options.overwrites,
        })
    }

    async fn plan(
        &self,
        mount: &Mount,
        files: &NodeFiles<'_>,
        options: UploadOptions,
    ) -> Result<(Upload, Contents)> {
        let reads_all = mount.bytes() <= READ_ALL_UP_TO_BYTES;
        let requests: Vec<_> = self.with_input(mount, &files.record, options, |input| {
            let paths = input.paths_to_inspect().into_iter();
            let paths = paths.map(|(path, read)| {
                (
                    path,
                    if read || reads_all {
                        InspectOptions::Read
                    } else {
                        InspectOptions::Exists
                    },
                )
            });
            let repositories = input
                .repositories_to_inspect()
                .into_iter()
                .map(|root| (root, InspectOptions::Tree));
            paths
                .chain(repositories)
                .map(|(path, look)| (path.to_owned(), look))
                .collect()
        });
        let node = files
            .inspect(requests.iter().map(|(path, look)| (path.as_path(), *look)))
            .await?
            .contents;
        Ok((
            self.with_input(mount, &files.record, options, |input| input.plan(&node)),
            node,
        ))
    }

    /// What an upload would save, move to the trash or keep.
    pub async fn preview(&self, mount: &Mount, options: UploadOptions) -> Result<Vec<FileChange>> {
        let patched = self.try_patch(mount, options, false).await?;
        if let Some(patched) = patched.filter(|patched| patched.is_complete) {
            return Ok(patched.changes);
        }
        let files = self.open_mount(mount, options).await?;
        Ok(changes(mount, &self.plan(mount, &files, options).await?.0))
    }

    /// The files that someone else has changed since the upload `own`, and that an upload would change back.
    pub async fn reverted(&self, mount: &Mount, own: &UploadRecord) -> Result<Vec<String>> {
        let options = UploadOptions::default();
        let record = self.open_mount(mount, options).await?.record;
        let paths = self.with_input(mount, &record, options, |input| input.reverted(own));
        Ok(paths
            .iter()
            .map(|path| join(mount.target.as_ref(), path).display().to_string())
            .collect())
    }

    /// Compares every file. A directory that it shares with `head`, which has its files already, is left alone.
    pub async fn upload(
        &self,
        mount: &Mount,
        options: UploadOptions,
        head: Option<&Shell>,
    ) -> Result<Vec<FileChange>> {
        let is_local = self.shell.transport.is_local();
        let _turn = if is_local {
            Some(LOCAL_UPLOAD.lock().await)
        } else {
            None
        };
        let files = self.open_mount(mount, options).await?;
        if is_local && files.root() == mount.source {
            return Ok(Vec::new());
        } else if is_local && files.root().starts_with(&mount.source) {
            let message = format!("cannot copy `{}` into itself", mount.source.display());
            return Err(Error::new(ErrorKind::InvalidConfig, message));
        }
        let (mut upload, there) = self.plan(mount, &files, options).await?;
        let (source, sent) = (mount.clone(), upload.send.clone());
        let intended = files::in_background(move || source.reread(&sent)).await?;
        upload.record.entries.extend(intended.entries.clone());
        let is_as_scanned = intended
            .entries
            .iter()
            .all(|(path, entries)| entries.first() == mount.files.get(path));
        // With no version the next upload compares every file again, and so reports the node's own edits again.
        let reports_edits = mount.files.len() <= EDITS_FOUND_UP_TO_FILES
            && upload
                .changes
                .iter()
                .any(|(action, _)| *action == FileAction::Keep);
        // A patch knows only this machine's files, and would never remove any other that is on record.
        let is_exact = is_as_scanned
            && (upload.record.entries.keys()).all(|path| mount.files.contains_key(path));
        upload.record.version =
            match options.removes && !options.from_head && is_exact && !reports_edits {
                true => self.version(&mount.version),
                false => String::new(),
            };
        let outgoing = Outgoing {
            mount,
            below: Path::new(""),
            intended: &intended,
        };
        let is_idle = upload.send.is_empty()
            && upload.trash.is_empty()
            && upload.empty_directories.is_empty();
        if let Some(shell) = head.filter(|_| files.exists && !is_idle) {
            let heads = Transfer::new(shell, self.config)
                .open_mount(mount, options)
                .await?;
            if heads.is_shared_with(&files).await? {
                return files.commit(&heads.record).await.map(|()| Vec::new());
            }
        }
        if files.exists && !is_idle {
            let trash = files.make_room(&upload, &intended).await?;
            self.tell_of_trash(&changes(mount, &upload), &trash);
        }
        // rsync does not write through a link on the node, so what is behind one is sent to its real path.
        let is_linked = |path: &&PathBuf| {
            matches!(there[*path], Content::Link(_))
                && mount
                    .files
                    .get(*path)
                    .is_some_and(|entry| entry.content == Content::Directory)
                && !upload.trash.contains(path)
        };
        for link in Vec::from_iter(there.keys().filter(is_linked))
            .into_iter()
            .rev()
        {
            let behind = upload.send.extract_if(.., |path| path.starts_with(link));
            let paths: Vec<_> = behind
                .filter_map(|path| Some(path.strip_prefix(link).ok()?.to_owned()))
                .collect();
            if !paths.is_empty() {
                let real = self
                    .open(
                        (&files.root().join(link).display().to_string(), files.place),
                        "",
                        None,
                    )
                    .await?;
                self.send(
                    Outgoing {
                        below: link,
                        ..outgoing
                    },
                    &real,
                    paths,
                )
                .await?;
            }
        }
        if !upload.send.is_empty() || !files.exists {
            // With its directories listed too, rsync can write into those that are read-only.
            let parents = upload.send.iter().flat_map(|path| path.ancestors().skip(1));
            let parents = parents.filter(|parent| there.get(*parent) == Some(&Content::Directory));
            let paths: BTreeSet<_> = parents
                .chain(upload.send.iter().map(PathBuf::as_path))
                .collect();
            self.send(
                outgoing,
                &files,
                paths.into_iter().map(Path::to_owned).collect(),
            )
            .await?;
        }
        if upload.record != files.record || !is_idle {
            files.commit(&upload.record).await?;
        }
        Ok(changes(mount, &upload))
    }

    /// For a node that is known to have been sent these very files, by a version that kept no record.
    pub async fn record_as_uploaded(&self, mount: &Mount) -> Result<()> {
        let files = self.open_mount(mount, UploadOptions::default()).await?;
        let mut record = UploadRecord {
            cluster: self.shell.cluster_slug.clone(),
            ..UploadRecord::default()
        };
        mount
            .files
            .iter()
            .for_each(|(path, entry)| record.add(path, entry.clone()));
        if files.exists && files.record.entries.is_empty() {
            files.commit(&record).await
        } else {
            Ok(())
        }
    }

    /// After a path inside a mount was uploaded by name, the mount's record must not take it for the node's own edit.
    pub async fn record_in_enclosing_mount(&self, named: &Mount) -> Result<()> {
        let Some((target, _)) = self.mount_of(&named.target) else {
            return Ok(());
        };
        let ((path, place), own) = (
            self.locate(target),
            self.open_mount(named, UploadOptions::default()).await?,
        );
        let mount = self.open((&path, place), "", None).await?;
        let (Ok(inside), mut record) = (
            own.root().strip_prefix(mount.root()).map(Path::to_owned),
            mount.record.clone(),
        ) else {
            return Ok(());
        };
        for (path, entry) in named
            .files
            .iter()
            .map(|(path, entry)| (join(&inside, path), entry))
        {
            if let Some(entries) = record.entries.get_mut(&path) {
                *entries = vec![entry.clone()];
                record.version.clear();
            }
        }
        if record == mount.record {
            Ok(())
        } else {
            mount.commit(&record).await
        }
    }

    async fn send(
        &self,
        outgoing: Outgoing<'_>,
        files: &NodeFiles<'_>,
        paths: Vec<PathBuf>,
    ) -> Result<()> {
        let part = (outgoing.below != Path::new("")).then(|| outgoing.mount.part(outgoing.below));
        let mount = part.as_ref().unwrap_or(outgoing.mount);
        if self.shell.transport.is_local() {
            let (mount, root) = (mount.clone(), files.root());
            return Ok(files::in_background(move || mount.copy_to(&root, &paths)).await?);
        }
        let (is_only_directory, paths) = (
            paths.is_empty(),
            files.fetch_from_head(outgoing, paths).await,
        );
        if paths.is_empty() && !is_only_directory {
            return Ok(());
        }
        let meter = files.meter(&format!("`{}`", mount.target), Some(outgoing.bytes(&paths)));
        if self.shell.transport.is_streamed() {
            return files.send_archive(mount, paths, &meter).await;
        }
        // An editor's temporary file may be gone since the scan.
        let flags = ["--checksum", "--ignore-missing-args"]
            .map(str::to_owned)
            .to_vec();
        let mut rsync = Rsync {
            shell: self.shell,
            place: files.place,
            directory: &files.directory,
            flags,
            only: None,
            meter: Some(&meter),
            partial: Some(files.partial_directory()),
        };
        match &files.file_name {
            Some(name) => {
                // A container holds a mounted file by its inode.
                if files.place == RunEnv::Host {
                    rsync.flags.push("--inplace".to_owned());
                    rsync.partial = None;
                }
                rsync.send(mount.source.as_os_str(), name, 0o755).await
            }
            None => {
                Rsync {
                    only: Some(&paths),
                    ..rsync
                }
                .send(&contents_of(&mount.source), "", mount.mode)
                .await
            }
        }
    }

    pub(super) fn tell_of_trash(&self, changes: &[FileChange], trash: &str) {
        let (reporter, node) = (&self.shell.reporter, self.node);
        let list = |action| {
            let paths: Vec<_> = changes
                .iter()
                .filter(|one| one.action == action)
                .map(|one| &one.path)
                .collect();
            let more = paths.len().saturating_sub(FILES_NAMED);
            let more = if more > 0 {
                format!(" and {}", count(more, "more file"))
            } else {
                String::new()
            };
            (!paths.is_empty())
                .then(|| raylift_core::text::quoted(paths.iter().take(FILES_NAMED)) + &more)
        };
        let place = format!("`{trash}` for {TRASH_DAYS} days");
        if let Some(saved) = list(FileAction::Save) {
            reporter.warn(
                format!("node `{node}` keeps its own version of {saved} in {place}"),
                None,
            );
        }
        if let Some(deleted) = list(FileAction::Trash) {
            reporter.note(format!(
                "node `{node}` keeps the deleted {deleted} in {place}"
            ));
        }
    }
}

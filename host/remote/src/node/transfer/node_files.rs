//! Reading and moving files on a node, through the scripts of `scripts/transfer`.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use raylift_core::api::{Error, ErrorKind, Result, RunEnv};
use raylift_core::transfer::{Content, Contents, TRASH_DAYS, Upload, UploadRecord, is_inside};
use raylift_sys::Meter;

use super::{Transfer, join};
use crate::node::input::Input;
use crate::scripts;
use crate::transport::Local;

/// A file or directory on a node, which may not exist yet.
pub(super) struct NodeFiles<'a> {
    pub(super) transfer: Transfer<'a>,
    pub(super) place: RunEnv,
    /// The full path, and for a single file its directory.
    pub(super) directory: String,
    /// Only for a single file.
    pub(super) file_name: Option<String>,
    pub(super) exists: bool,
    pub(super) record: UploadRecord,
    record_path: String,
}

/// How closely to look at a path.
#[derive(Clone, Copy)]
pub(super) enum InspectOptions {
    Exists,
    Read,
    /// Read all that is below it.
    Tree,
    /// Read it unless it has this size and modification time, in which case it is in [`NodeInspection::unchanged`].
    ReadUnless(u64, i64),
}

#[derive(Default)]
pub(super) struct NodeInspection {
    pub(super) contents: Contents,
    pub(super) unchanged: Vec<PathBuf>,
}

/// Takes the next NUL-ended field off the front.
pub(super) fn field<'a>(bytes: &mut &'a [u8]) -> Result<&'a [u8]> {
    let cut_short = || {
        Error::new(
            ErrorKind::NodeFailed,
            "the node's list of files is incomplete or too long",
        )
    };
    let end = bytes
        .iter()
        .position(|byte| *byte == 0)
        .ok_or_else(cut_short)?;
    let found = &bytes[..end];
    *bytes = &bytes[end + 1..];
    Ok(found)
}

fn text_field(bytes: &mut &[u8]) -> Result<String> {
    field(bytes).map(|found| String::from_utf8_lossy(found).into_owned())
}

/// A name as `sha256sum` prints it.
pub(super) fn escaped(name: &[u8]) -> Vec<u8> {
    let escape = |byte: &u8| match byte {
        b'\\' => b"\\\\".to_vec(),
        b'\n' => b"\\n".to_vec(),
        b'\r' => b"\\r".to_vec(),
        other => vec![*other],
    };
    name.iter().flat_map(escape).collect()
}

/// What `sha256sum` has printed, by the [`escaped`] names.
pub(super) fn parse_hashes(printed: &[u8]) -> HashMap<&[u8], &[u8]> {
    let lines = printed
        .split(|byte| *byte == b'\n')
        .map(|line| line.strip_prefix(b"\\").unwrap_or(line));
    lines
        .filter_map(|line| Some((line.get(66..)?, &line[..64])))
        .collect()
}

fn push(input: &mut Vec<u8>, word: &str, path: &Path, file_name: Option<&str>) {
    let name = file_name.map_or(path.as_os_str().as_bytes(), str::as_bytes);
    input.extend([word.as_bytes(), b"\0./", name, b"\0"].concat());
}

/// The input of `make_room.sh`.
pub(super) fn room_request(
    upload: &Upload,
    intended: &UploadRecord,
    file_name: Option<&str>,
) -> Vec<u8> {
    let mut input = Vec::new();
    for (action, paths) in [
        ("save", &upload.save),
        ("trash", &upload.trash),
        ("rmdir", &upload.empty_directories),
    ] {
        paths
            .iter()
            .for_each(|path| push(&mut input, action, path, file_name));
    }
    input.push(0);
    input.extend(intended.to_bytes());
    input
}

impl<'a> Transfer<'a> {
    /// Calls the function `args[0]`, which is in one of `parts`. A node is sent no others.
    pub(super) async fn call(
        &self,
        place: RunEnv,
        path: &str,
        parts: &[&str],
        args: &[&str],
        input: &[u8],
    ) -> Result<Vec<u8>> {
        // A local node's home goes with the cluster, and files outside it are the user's own.
        let store = match self.shell.transport.as_local() {
            Some(Local { tree, .. })
                if Path::new(path).is_absolute() && !Path::new(path).starts_with(tree.home()) =>
            {
                self.shell.env.dirs.state.display().to_string()
            }
            // A container's user may have no home that it can write to.
            _ if self.shell.transport.is_streamed() => "/tmp/raylift".into(),
            _ => String::new(),
        };
        let is_local = self.shell.transport.is_local();
        let trash = if is_local {
            self.shell
                .env
                .dirs
                .state
                .join("trash")
                .display()
                .to_string()
        } else {
            String::new()
        };
        let (args, limit) = (
            [&[store.as_str(), &trash], args].concat(),
            self.config.raylift.command_timeout(),
        );
        let script = scripts::joined(&[&[scripts::TRANSFER], parts, &["\"${@:3}\""]].concat());
        let input = match place == RunEnv::Host || self.shell.container.is_none() {
            true => {
                Input::cheapest(
                    self.shell,
                    self.spread,
                    input,
                    self.node,
                    "the list of files",
                )
                .await?
            }
            false => Input::Bytes(input),
        };
        self.shell
            .bulk_script(&script, &args, input, place, limit)
            .await
    }

    /// `file_name` is that of a single file that is to be uploaded. Each `sender` has a record of its own.
    pub(super) async fn open(
        &self,
        (path, place): (&str, RunEnv),
        sender: &str,
        file_name: Option<&str>,
    ) -> Result<NodeFiles<'a>> {
        let output = self
            .call(
                place,
                path,
                &[scripts::PATHS, scripts::OPEN],
                &["open_target", path, sender, file_name.unwrap_or_default()],
                b"",
            )
            .await?;
        let mut rest = output.as_slice();
        let (path, kind, record_path) = (
            text_field(&mut rest)?,
            text_field(&mut rest)?,
            text_field(&mut rest)?,
        );
        let (directory, file_name) = match path
            .rsplit_once('/')
            .filter(|_| file_name.is_some() || kind == "f")
        {
            Some((parent, name)) => (format!("{parent}/"), Some(name.to_owned())),
            None => (path, None),
        };
        let (exists, record) = (!kind.is_empty(), UploadRecord::parse(rest));
        Ok(NodeFiles {
            transfer: *self,
            place,
            directory,
            file_name,
            exists,
            record,
            record_path,
        })
    }

    /// Each path that `path` names or matches, with the full path that it leads to.
    pub(super) async fn find_sources(
        &self,
        (path, place): (&str, RunEnv),
    ) -> Result<Vec<(String, String)>> {
        let output = self
            .call(
                place,
                path,
                &[scripts::PATHS, scripts::OPEN],
                &["find_sources", path],
                b"",
            )
            .await?;
        let (mut rest, mut found) = (output.as_slice(), Vec::new());
        while !rest.is_empty() {
            found.push((text_field(&mut rest)?, text_field(&mut rest)?));
        }
        Ok(found)
    }
}

impl NodeFiles<'_> {
    /// The full path on the node.
    pub(super) fn root(&self) -> PathBuf {
        join(
            self.directory.as_ref(),
            self.file_name.as_deref().unwrap_or_default().as_ref(),
        )
    }

    /// Whether its scripts run on the host, where the files of a transfer between nodes are.
    pub(super) fn is_on_host(&self) -> bool {
        self.place == RunEnv::Host || self.transfer.shell.container.is_none()
    }

    /// Where rsync keeps a file whose upload was interrupted, until an upload ends well.
    pub(super) fn partial_directory(&self) -> String {
        format!("{}.partial", self.record_path)
    }

    pub(super) fn meter(&self, what: &str, total: Option<u64>) -> Meter {
        Meter::start(
            &self.transfer.shell.reporter,
            self.transfer.node,
            what,
            total,
        )
    }

    pub(super) async fn call(
        &self,
        parts: &[&str],
        args: &[&str],
        input: &[u8],
    ) -> Result<Vec<u8>> {
        self.transfer
            .call(self.place, &self.directory, parts, args, input)
            .await
    }

    pub(super) async fn inspect(
        &self,
        requests: impl IntoIterator<Item = (&Path, InspectOptions)>,
    ) -> Result<NodeInspection> {
        let (mut input, mut found) = (Vec::new(), NodeInspection::default());
        for (path, look) in requests {
            let word = match look {
                InspectOptions::Exists => "exists".to_owned(),
                InspectOptions::Read => "read".to_owned(),
                InspectOptions::Tree => "tree".to_owned(),
                InspectOptions::ReadUnless(size, time) => format!("{size} {time}"),
            };
            push(&mut input, &word, path, self.file_name.as_deref());
        }
        if !self.exists || input.is_empty() {
            return Ok(found);
        }
        let output = self
            .call(&[scripts::INSPECT], &["inspect", &self.directory], &input)
            .await?;
        let (mut rest, mut listed) = (output.as_slice(), Vec::new());
        while let kind @ [_, ..] = field(&mut rest)? {
            listed.push((String::from_utf8_lossy(kind), field(&mut rest)?));
        }
        let hashes = parse_hashes(rest);
        for (kind, name) in listed {
            let below = name
                .strip_prefix(b"./")
                .filter(|_| self.file_name.is_none())
                .unwrap_or_default();
            let path = PathBuf::from(OsStr::from_bytes(below));
            let hash = hashes
                .get(escaped(name).as_slice())
                .map(|hash| String::from_utf8_lossy(hash).into_owned());
            if kind == "=" {
                found.unchanged.push(path);
            } else if is_inside(&path) {
                found.contents.insert(
                    path,
                    hash.map_or_else(|| Content::parse(&kind), Content::File),
                );
            }
        }
        Ok(found)
    }

    /// Moves to the trash what is in an upload's way, and adds `intended` to the record. Returns where that trash is.
    pub(super) async fn make_room(
        &self,
        upload: &Upload,
        intended: &UploadRecord,
    ) -> Result<String> {
        let input = room_request(upload, intended, self.file_name.as_deref());
        let trash = self
            .call(
                &[scripts::MAKE_ROOM],
                &["make_room", &self.directory, &self.record_path],
                &input,
            )
            .await?;
        Ok(String::from_utf8_lossy(&trash).into_owned())
    }

    /// Whether `other`, on another node, is this very directory.
    pub(super) async fn is_shared_with(&self, other: &NodeFiles<'_>) -> Result<bool> {
        let name = format!("/.raylift-probe-{}", raylift_sys::files::random_hex::<8>());
        let (own, theirs) = (
            self.directory.clone() + &name,
            other.directory.clone() + &name,
        );
        if !self.exists
            || self
                .call(&[scripts::PROBE], &["put_probe", &own], b"")
                .await
                .is_err()
        {
            return Ok(false);
        }
        let seen = other
            .call(&[scripts::PROBE], &["has_probe", &theirs], b"")
            .await;
        self.call(&[scripts::PROBE], &["remove_probe", &own], b"")
            .await?;
        Ok(!seen?.is_empty())
    }

    pub(super) async fn commit(&self, record: &UploadRecord) -> Result<()> {
        let bytes = record.to_bytes();
        let args = [
            "commit",
            &self.record_path,
            &bytes.len().to_string(),
            &TRASH_DAYS.to_string(),
        ];
        self.call(&[scripts::COMMIT], &args, &bytes).await.map(drop)
    }
}

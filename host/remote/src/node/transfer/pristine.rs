//! The head's untouched copy of a mount, from which workers get their files.

use raylift_core::api::{Result, RunEnv};
use raylift_core::names::slug;
use raylift_sys::files;

use super::rsync::{Rsync, contents_of, filter_flags, include_list};
use super::upload::READ_ALL_UP_TO_BYTES;
use super::{Transfer, UploadOptions};
use crate::node::mounts::Mount;
use crate::scripts;

/// A single file is alone in the directory of this name with `.file` added.
pub fn pristine_directory(node_directory: &str, target: &str) -> String {
    format!("{node_directory}/mounts/{}", slug(target, 60))
}

impl Transfer<'_> {
    /// What the head's working copy already has does not cross the network again.
    pub async fn update_pristine_copy(&self, mount: &Mount) -> Result<()> {
        let directory = pristine_directory(&self.shell.node_directory(), &mount.target);
        let call = async |args: &[&str], input: &[u8]| {
            self.call(
                RunEnv::Host,
                "",
                &[scripts::PLACE, scripts::PRISTINE],
                args,
                input,
            )
            .await
        };
        let patch_or_forget = async {
            match &mount.patch {
                Some(patch) => {
                    call(
                        &[
                            "patch_pristine",
                            &directory,
                            &patch.old_version,
                            &mount.version,
                        ],
                        &patch.archive,
                    )
                    .await
                }
                None => call(&["set_pristine_version", &directory, ""], b"").await,
            }
        };
        // Where it will be needed, it costs no round trip of its own.
        let open = || self.open_mount(mount, UploadOptions::default());
        let (patched, opened) = tokio::join!(patch_or_forget, async {
            if mount.patch.is_none() {
                Some(open().await)
            } else {
                None
            }
        });
        if !patched?.is_empty() {
            return Ok(());
        }
        let files = match opened {
            Some(files) => files?,
            None => open().await?,
        };
        let mut flags = [
            "-r",
            "--delete",
            "--delete-excluded",
            "--ignore-missing-args",
        ]
        .map(str::to_owned)
        .to_vec();
        flags.extend((mount.bytes() <= READ_ALL_UP_TO_BYTES).then(|| "--checksum".to_owned()));
        flags.extend(
            files
                .exists
                .then(|| format!("--copy-dest={}", files.directory)),
        );
        let taken_back = include_list(&mount.taken_back)?;
        flags.push(format!("--include-from={}", taken_back.path().display()));
        flags.extend(filter_flags(self.config).filter(|_| files.file_name.is_none()));
        let rsync = Rsync {
            shell: self.shell,
            place: RunEnv::Host,
            directory: &directory,
            flags,
            only: None,
            meter: None,
            partial: None,
        };
        if let Some(name) = &files.file_name {
            let directory = format!("{directory}.file");
            return Rsync {
                directory: &directory,
                ..rsync
            }
            .send(mount.source.as_os_str(), name, 0o700)
            .await;
        }
        rsync
            .send(&contents_of(&mount.source), "", mount.mode)
            .await?;
        // rsync has read the files as they are now, which may be another version by this time.
        let scanned = mount.clone();
        if files::in_background(move || scanned.is_unchanged()).await {
            call(&["set_pristine_version", &directory, &mount.version], b"").await?;
        }
        Ok(())
    }
}

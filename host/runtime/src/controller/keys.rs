//! The SSH key that a controller makes on the head, and its line in the hosts' `authorized_keys`.

use futures_util::future::join_all;
use raylift_core::api::Result;
use raylift_remote::node::Shell;
use raylift_remote::scripts;

/// A head may say anything, and its key goes into a file that decides who logs in.
pub(crate) fn parse_key(line: &str) -> Option<String> {
    let material = line.strip_prefix("ssh-ed25519 ")?.trim();
    let is_plain = material
        .chars()
        .all(|c| c.is_ascii_alphanumeric() || "+/=".contains(c));
    (is_plain && material.len() == 68).then(|| format!("ssh-ed25519 {material}"))
}

async fn edit(shell: &Shell, script: &str, args: &[&str]) -> Result<()> {
    shell.transport.recall_failure()?;
    shell
        .transport
        .script(script, args, b"")
        .await?
        .or_fail("edit `authorized_keys`")
        .map(drop)
}

pub(crate) async fn authorize(shell: &Shell, key: &str, mark: &str) -> Result<()> {
    edit(shell, scripts::AUTHORIZE, &[key, "add", mark]).await
}

pub(crate) async fn revoke_with(
    script: &str,
    hosts: Vec<Shell>,
    key: Option<&str>,
    marks: &[String],
) {
    let args: Vec<_> = [key.unwrap_or_default(), "remove"]
        .into_iter()
        .chain(marks.iter().map(String::as_str))
        .collect();
    let args = &args;
    join_all(
        hosts
            .into_iter()
            .map(|host| async move { edit(&host, script, args).await }),
    )
    .await;
}

/// A host that cannot be reached keeps its line until the next `down`, for a key that no longer exists.
pub(crate) async fn revoke(hosts: Vec<Shell>, key: Option<&str>, marks: &[String]) {
    revoke_with(scripts::AUTHORIZE, hosts, key, marks).await;
}

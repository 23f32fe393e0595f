//! The hidden commands that ssh and rsync run, to reach a node through a server.

use clap::Args;
use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::shell::quote;
use raylift_remote::scripts;
use raylift_remote::ssh::{config_path, is_user_name, key_pair};
use raylift_remote::transport::{Session, Transport, script_line};
use tokio::io::AsyncWriteExt;

use super::remote::UNREACHABLE;
use crate::client::nodes::ServerNode;
use crate::context::Context;
use crate::output::err;

/// The owner and the name of the key with which ssh logs in. No plugin can have this name.
const KEY: (&str, &str) = ("_server", "key");

#[derive(Args)]
pub(crate) struct ProxyArgs {
    server: String,
    cluster: String,
    node: String,
    /// From rsync: its name for the host, and the command
    words: Vec<String>,
}

fn server_node(context: &Context, cluster: &str, node: &str) -> Result<ServerNode> {
    Ok(ServerNode {
        client: context.require_server()?.clone(),
        cluster: cluster.to_owned(),
        node: node.to_owned(),
        is_ssh: true,
    })
}

/// Runs a script on the node, with this process's input and output.
async fn relay(context: &Context, args: &ProxyArgs, script: &str, argument: &str) -> Result<u8> {
    let node = server_node(context, &args.cluster, &args.node).ok();
    let node = node
        .filter(|node| node.client.url() == args.server)
        .ok_or_else(|| {
            let message = format!(
                "this node is behind `{}`, and you are not logged in there",
                args.server
            );
            Error::new(ErrorKind::Usage, message)
                .hint(format!("run `raylift login {}`", args.server))
        })?;
    let line = script_line(script, &[argument]);
    let (
        Session {
            mut input,
            mut output,
            status,
        },
        errors,
    ) = (&node as &dyn Transport).start_with_errors(&line).await?;
    tokio::spawn(async move { tokio::io::copy(&mut tokio::io::stdin(), &mut input).await });
    let mut stdout = tokio::io::stdout();
    // The reader has gone, which is how ssh ends a session.
    if tokio::io::copy(&mut output, &mut stdout)
        .await
        .and(stdout.flush().await)
        .is_err()
    {
        return Ok(0);
    }
    let (status, printed) = (status.await?, errors.await.unwrap_or_default());
    if !printed.trim().is_empty() {
        err(context.reporter.clean(printed.trim_end()));
    }
    Ok(status.try_into().unwrap_or(UNREACHABLE))
}

pub(super) async fn rsync_shell(context: &Context, args: ProxyArgs) -> Result<u8> {
    let line = args.words.get(1..).unwrap_or_default().join(" ");
    relay(context, &args, r#"eval "$1""#, &line).await
}

pub(super) async fn ssh_proxy(context: &Context, args: ProxyArgs) -> Result<u8> {
    let key = key_pair::public_half(context.local.env(), KEY.0, KEY.1).await?;
    relay(context, &args, scripts::SSHD_ONCE, &key).await
}

/// What any ssh client needs to reach a node through the server.
pub(super) async fn ssh_settings(
    context: &Context,
    cluster: &str,
    node: &str,
    user: &str,
) -> Result<Vec<(&'static str, String)>> {
    let words = server_node(context, cluster, node)?
        .helper("ssh-proxy")
        .await?;
    if !is_user_name(user) || words.concat().contains(char::is_control) {
        let message =
            format!("the name or the user of node `{node}` cannot stand in an ssh config");
        return Err(Error::new(ErrorKind::Other, message));
    }
    let command: Vec<_> = words
        .iter()
        .map(|word| quote(word).replace('%', "%%"))
        .collect();
    let env = context.local.env();
    key_pair::public_half(env, KEY.0, KEY.1).await?;
    Ok(vec![
        ("User", user.to_owned()),
        ("ProxyCommand", command.join(" ")),
        (
            "IdentityFile",
            config_path(&key_pair::path(env, KEY.0, KEY.1)),
        ),
        ("IdentitiesOnly", "yes".into()),
        // Each connection has a new host key. It is the server that checks the node's own.
        ("StrictHostKeyChecking", "no".into()),
        ("UserKnownHostsFile", "/dev/null".into()),
        ("LogLevel", "ERROR".into()),
    ])
}

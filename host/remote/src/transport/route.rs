//! Hosts that only the user's ssh config can reach by their names, as the other nodes must reach them.

use raylift_core::api::Result;

use super::Transport;
use crate::scripts;
use crate::ssh::{Connection, Route, is_address};

/// As the host itself sees it, since the ssh config may name a public address or a forwarded port.
pub async fn own_route(connection: &Connection) -> Result<Route> {
    let output = (connection as &(dyn Transport + 'static))
        .script(scripts::OWN_ADDRESS, &[], b"")
        .await?;
    let printed = output.or_fail("ask for its address")?;
    let mut words = printed.trim_end().splitn(3, ' ');
    Ok(Route {
        address: words
            .next()
            .filter(|address| is_address(address))
            .map(str::to_owned),
        port: words
            .next()
            .and_then(|port| port.parse().ok())
            .unwrap_or(22),
        user: words.next().unwrap_or_default().to_owned(),
    })
}

/// None where the cluster file alone is enough to log in.
pub async fn route_without_ssh_config(connection: &Connection) -> Result<Option<Route>> {
    let printed = connection.ssh(&["-G"], "").output().await?.stdout;
    let printed = String::from_utf8_lossy(&printed);
    let value = |key| printed.lines().find_map(|line| line.strip_prefix(key));
    let is_alias =
        value("hostname ").is_some_and(|name| !name.eq_ignore_ascii_case(&connection.address));
    let has_own_port =
        connection.login.port.is_none() && value("port ").is_some_and(|port| port != "22");
    if !is_alias && !has_own_port && connection.login.user.is_some() {
        return Ok(None);
    }
    let route = own_route(connection).await?;
    Ok(Some(Route {
        address: route.address.filter(|_| is_alias),
        ..route
    }))
}

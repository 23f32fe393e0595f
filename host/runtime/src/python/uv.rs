//! uv for a node that cannot download it.

use std::io::{Cursor, Read};
use std::path::PathBuf;
use std::sync::Arc;

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::hash::sha256_hex;
use raylift_remote::node::environment::{UV_VERSION, UV_WHEELS, UvSource, UvWheel};
use raylift_sys::network::{Network, label};
use raylift_sys::{Environment, files};
use url::Url;

const MAX_BYTES: usize = 64 << 20;

pub(crate) struct UvFinder {
    env: Arc<Environment>,
    network: Network,
    /// Many nodes may ask at once, and one download serves them all.
    turn: tokio::sync::Mutex<()>,
}

fn unusable(why: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Other, why.to_string())
}

fn extract(wheel: &[u8]) -> zip::result::ZipResult<Vec<u8>> {
    let (mut archive, mut binary) = (zip::ZipArchive::new(Cursor::new(wheel))?, Vec::new());
    archive
        .by_name(&format!("uv-{UV_VERSION}.data/scripts/uv"))?
        .read_to_end(&mut binary)?;
    Ok(binary)
}

impl UvFinder {
    pub(crate) fn new(env: Arc<Environment>, network: Network) -> Self {
        Self {
            env,
            network,
            turn: tokio::sync::Mutex::default(),
        }
    }

    async fn download(&self, wheel: &UvWheel) -> Result<Vec<u8>> {
        let (env, network) = (&self.env, &self.network);
        if env
            .variable("UV_OFFLINE")
            .is_some_and(|value| !["", "0", "false"].contains(&value.as_str()))
        {
            return Err(unusable("`UV_OFFLINE` is set"));
        }
        let index = env
            .variable("UV_DEFAULT_INDEX")
            .or_else(|| env.variable("UV_INDEX_URL"));
        let index = index
            .as_deref()
            .unwrap_or("https://pypi.org/simple")
            .trim_end_matches('/');
        let page_url = Url::parse(&format!("{index}/uv/"))
            .map_err(|error| unusable(format!("the index is not a URL: {error}")))?;
        let page = network.download(&page_url, MAX_BYTES).await?;
        let page = String::from_utf8_lossy(&page);
        let mut links = page
            .split("href=\"")
            .skip(1)
            .filter_map(|rest| rest.split(['"', '#']).next());
        let link = links
            .find(|link| link.ends_with(wheel.file))
            .and_then(|link| page_url.join(link).ok());
        let link = link.ok_or_else(|| {
            unusable(format!(
                "{} does not list uv {UV_VERSION}",
                label(&page_url)
            ))
        })?;
        let bytes = network.download(&link, MAX_BYTES).await?;
        if sha256_hex(&bytes) != wheel.sha256 {
            return Err(unusable(format!(
                "{} is not the file that uv's makers published",
                label(&link)
            )));
        }
        files::in_background(move || extract(&bytes))
            .await
            .map_err(unusable)
    }
}

impl UvSource for UvFinder {
    async fn find(&self, system: &str) -> Result<PathBuf> {
        let (_turn, env) = (self.turn.lock().await, &self.env);
        let failed = |why: &str| {
            Error::new(ErrorKind::NodeFailed, format!("the node has no uv, and neither it nor this machine can download it: {why}"))
                .hint("install uv on the node or on this machine, or name a package index in `UV_DEFAULT_INDEX`")
        };
        let wheel = UV_WHEELS.iter().find(|wheel| wheel.system == system);
        let wheel = wheel.ok_or_else(|| failed(&format!("raylift knows no build for {system}")))?;
        let name = format!("uv-{UV_VERSION}-{}", system.trim_start_matches("Linux-"));
        let (cached, user) = (env.dirs.cache.join("uv").join(&name), env.local().ok());
        // A controller's head has been given one.
        let as_node = user.map(|user| user.home.join(".local/share/raylift/uv").join(&name));
        if let Some(found) = [cached.clone()]
            .into_iter()
            .chain(as_node)
            .find(|path| path.is_file())
        {
            return Ok(found);
        }
        match self.download(wheel).await {
            Ok(binary) => Ok(files::write_private(&cached, &binary).map(|()| cached)?),
            Err(error) => {
                let is_alike =
                    cfg!(target_os = "linux") && system.ends_with(std::env::consts::ARCH);
                user.filter(|_| is_alike)
                    .and_then(|user| user.which("uv"))
                    .ok_or_else(|| failed(&error.message))
            }
        }
    }
}

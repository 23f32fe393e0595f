//! How a server is started, and its key.

use std::fs::File;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use data_encoding::HEXLOWER;
use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::text::decode_text;
use raylift_sys::{Cipher, files, random_hex};

pub(crate) const KEY_FILE: &str = "key";

pub struct ServerOptions {
    pub directory: PathBuf,
    /// By default `key` in the directory.
    pub key_file: Option<PathBuf>,
    pub listen: SocketAddr,
    /// For Ray's dashboards in a browser, which need an origin that is not the server's.
    pub ray_listen: SocketAddr,
    /// How users reach that, where it is not the server's own host at that port.
    pub ray_url: Option<String>,
    /// A certificate chain and its key, in PEM.
    pub tls: Option<(PathBuf, PathBuf)>,
    pub new_operator_token: bool,
    pub oidc: Option<crate::oidc::OidcConfig>,
}

impl ServerOptions {
    pub(crate) fn scheme(&self) -> &'static str {
        if self.tls.is_some() { "https" } else { "http" }
    }

    pub(crate) fn key_path(&self) -> PathBuf {
        self.key_file
            .clone()
            .unwrap_or_else(|| self.directory.join(KEY_FILE))
    }
}

/// A key is made only for a new server. With another, nothing that is stored could be read.
pub(crate) fn key(path: &Path, is_new: bool) -> Result<Cipher> {
    if is_new && !path.exists() {
        files::write_private(path, format!("{}\n", random_hex::<32>()).as_bytes())?;
        File::open(path)?.sync_all()?;
    }
    let wrong = |why: String| {
        Error::new(
            ErrorKind::Usage,
            format!("cannot use the server's key `{}`: {why}", path.display()),
        )
    };
    let text = std::fs::read(path).map_err(|error| {
        wrong(error.to_string()).hint("no backup has it: put your own copy there")
    })?;
    let key = decode_text(&text)
        .ok()
        .and_then(|text| HEXLOWER.decode(text.trim().as_bytes()).ok())
        .and_then(|key| key.try_into().ok());
    Ok(Cipher::new(&key.ok_or_else(|| {
        wrong("it must be 64 hexadecimal digits".into())
    })?))
}

/// An error as a tenant may see it.
pub(crate) fn without_paths(directory: &Path, mut error: Error) -> Error {
    let hide = |text: &str| hide_directory(directory, text);
    (error.message, error.hint) = (hide(&error.message), error.hint.as_deref().map(hide));
    error
}

pub(crate) fn hide_directory(directory: &Path, text: &str) -> String {
    text.replace(&*directory.to_string_lossy(), "(the server)")
}

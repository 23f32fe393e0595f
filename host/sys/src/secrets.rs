//! The values behind `${secret:NAME}`, each in a file that only the user can read.

use std::path::PathBuf;

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::text::{Secret, shorten};

use crate::cipher::Cipher;
use crate::environment::Environment;
use crate::files;
use crate::reporter::Reporter;

#[derive(Clone)]
pub struct Secrets {
    directory: PathBuf,
    /// A tenant's are encrypted.
    cipher: Option<Cipher>,
    reporter: Reporter,
}

impl Secrets {
    pub const MAX_BYTES: usize = 64 << 10;

    pub fn new(env: &Environment, reporter: &Reporter) -> Self {
        let cipher = env.tenant().map(|tenant| tenant.cipher.clone());
        Self {
            directory: env.dirs.config.join("secrets"),
            cipher,
            reporter: reporter.clone(),
        }
    }

    /// The value of a secret, which is hidden from here on.
    pub fn reveal(&self, name: &str) -> Option<String> {
        let secret = self
            .get(name)
            .inspect_err(|error| tracing::warn!("{error}"))
            .ok()??;
        self.reporter.hide(&secret);
        Some(secret.expose().to_owned())
    }

    /// Every stored secret that is long enough to be told from other text, hidden from here on. A platform
    /// may still have one that the file no longer names.
    pub fn reveal_all(&self) -> Result<Vec<(String, String)>> {
        let read = |name: String| Some((self.get(&name).ok()??, name));
        let found = self
            .names()?
            .into_iter()
            .filter_map(read)
            .filter(|(secret, _)| secret.expose().len() >= 6);
        Ok(found
            .inspect(|(secret, _)| self.reporter.hide(secret))
            .map(|(secret, name)| (name, secret.expose().into()))
            .collect())
    }

    fn path(&self, name: &str) -> Result<PathBuf> {
        let plain = name
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c));
        if !plain
            || name.len() > 100
            || !name.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
        {
            // What follows `=` is probably the value.
            let shown = shorten(name.split('=').next().unwrap_or_default(), 40);
            return Err(Error::new(ErrorKind::Usage, format!("`{}` is not a valid name for a secret", shown.escape_debug()))
                .hint("a name starts with a letter and has letters, digits, `_`, `.` and `-`; the value goes on standard input"));
        }
        Ok(self.directory.join(name))
    }

    pub fn check_name(&self, name: &str) -> Result<()> {
        self.path(name).map(drop)
    }

    pub fn set(&self, name: &str, value: &Secret) -> Result<()> {
        let value = value.expose();
        if value.is_empty() || value.len() > Self::MAX_BYTES || value.contains('\0') {
            return Err(Error::new(
                ErrorKind::Usage,
                format!(
                    "a secret must be text of 1 byte to {} KiB",
                    Self::MAX_BYTES >> 10
                ),
            ));
        }
        let stored = self
            .cipher
            .as_ref()
            .map_or(value.to_owned(), |cipher| cipher.close(name, value));
        Ok(files::write_private(&self.path(name)?, stored.as_bytes())?)
    }

    pub fn get(&self, name: &str) -> Result<Option<Secret>> {
        let Some(stored) = files::optional(fs_err::read_to_string(self.path(name)?))? else {
            return Ok(None);
        };
        Ok(Some(Secret::new(
            self.cipher
                .as_ref()
                .map_or(Ok(stored.clone()), |cipher| cipher.open(name, &stored))?,
        )))
    }

    pub fn remove(&self, name: &str) -> Result<()> {
        let missing = || Error::new(ErrorKind::NotFound, format!("there is no secret `{name}`"));
        files::optional(fs_err::remove_file(self.path(name)?))?.ok_or_else(missing)
    }

    pub fn names(&self) -> Result<Vec<String>> {
        let names = files::entries(&self.directory)?
            .into_iter()
            .filter_map(|path| Some(path.file_name()?.to_str()?.to_owned()));
        Ok(names.filter(|name| self.path(name).is_ok()).collect())
    }
}

pub fn missing(name: &str) -> Error {
    Error::new(
        ErrorKind::InvalidConfig,
        format!("the secret `{name}` is not set"),
    )
    .hint(format!("run `raylift secret set {name}`"))
}

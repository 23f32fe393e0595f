//! Finding the logins that work on this machine, and would not on a head.

use raylift_core::api::{Error, ErrorKind};
use raylift_core::manifest::{CredentialKind, CredentialRequest, Manifest};
use raylift_sys::lock;
use raylift_sys::settings::CredentialSource;

use super::Credentials;

impl Credentials {
    /// For after the plugin has listed machines. `cluster_file` is its text. Each error comes with whether
    /// it is certain, which it is not where the head's image may have the plugin's own variable or file.
    pub fn missing_on_head(&self, manifest: &Manifest, cluster_file: &str) -> Vec<(Error, bool)> {
        let used = lock(&self.used_to_list).clone();
        let check = |name: &String| {
            let request = manifest.requests.credentials.get(name)?;
            // A cloud's machine has an identity of its own.
            let is_text = [
                CredentialKind::Token,
                CredentialKind::Oauth2,
                CredentialKind::Certificate,
            ]
            .contains(&request.kind);
            let file = request
                .file
                .as_ref()
                .and_then(|file| file.path.rsplit('/').next());
            let is_set_up = request
                .env
                .as_deref()
                .into_iter()
                .chain(file)
                .any(|word| cluster_file.contains(word));
            (is_text && !self.is_given(name) && !is_set_up).then(|| self.why_missing(name, request))
        };
        used.iter().filter_map(check).collect()
    }

    fn why_missing(&self, name: &str, request: &CredentialRequest) -> (Error, bool) {
        let (source, is_certain) = match self.source(name, request) {
            Some(CredentialSource::Command(_)) => ("a command in your settings".into(), true),
            Some(CredentialSource::Secret(secret)) => {
                (format!("the secret `{secret}`, by your settings"), true)
            }
            Some(CredentialSource::Env(variable)) => (
                format!("your variable `{variable}`"),
                request.env != Some(variable),
            ),
            None => ("a file on this machine".into(), false),
        };
        let message = format!(
            "the credential `{name}` comes from {source}, and the autoscaler on the head does not get it"
        );
        let in_file = request
            .config
            .as_ref()
            .map(|path| format!("give it in the cluster file, as `{path}: ${{secret:NAME}}`, or "));
        let hint = format!(
            "{}set `raylift.autoscaler` to `here`",
            in_file.unwrap_or_default()
        );
        (
            Error::new(ErrorKind::InvalidConfig, message).hint(hint),
            is_certain,
        )
    }
}

//! The files that a controller is given, and the digests by which `up` knows that it has them.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Seek;
use std::path::PathBuf;

use fs_err::File;
use raylift_core::config::controller::{Autoscaler, Autostop, Ending};
use raylift_core::hash::digest;
use raylift_core::text::{Secret, is_newer};
use serde_json::{Value, json};

use super::{ControllerConfig, ControllerProbe, FORMAT, InstalledVersions};
use crate::cluster::Cluster;
use crate::cluster::run::Reconciliation;
use crate::node::Shell;
use crate::plugin::machine::Prepared;
use crate::{Error, ErrorKind, Result, VERSION, credentials, files, secrets};

pub(super) const CREDENTIALS: &str = "secrets/credentials.json";
/// Larger native code takes longer to send than to make again.
const MAX_COMPILED_BYTES: u64 = 16 << 20;
/// For a cluster that is made for one job, in case nothing else removes it.
pub(super) const FALLBACK: Autostop =
    Autostop { action: Ending::Delete, idle_minutes: Some(10.0), max_age_minutes: None, max_cost: None };

/// A tar archive.
pub(super) struct Bundle(tar::Builder<Vec<u8>>);

impl Bundle {
    pub(super) fn new() -> Self {
        Self(tar::Builder::new(Vec::new()))
    }

    pub(super) fn add(&mut self, path: &str, contents: &[u8]) -> Result<()> {
        let mut header = tar::Header::new_gnu();
        header.set_size(contents.len() as u64);
        header.set_mode(0o600);
        // Sweeps of temporary files go by age, and a date ahead of the head's clock makes tar complain.
        header.set_mtime(super::now().saturating_sub(24 * 3600));
        Ok(self.0.append_data(&mut header, path, contents)?)
    }

    pub(super) fn add_json(&mut self, path: &str, value: Value) -> Result<()> {
        self.add(path, value.to_string().as_bytes())
    }

    pub(super) fn finish(self) -> Result<Vec<u8>> {
        Ok(self.0.into_inner()?)
    }
}

impl Cluster {
    /// Whether a key that is made on the head can reach the workers. A controller that has been sent
    /// another keeps to that, since its stopped workers know no other.
    fn can_use_own_key(&self, seen: &ControllerProbe) -> bool {
        !self.site.powers.grants.ssh_hosts().is_empty() || (self.site.installs_controller_key() && !seen.has_sent_key)
    }

    /// The private key that goes to the head, if one does.
    fn key_to_send(&self, seen: &ControllerProbe) -> Option<PathBuf> {
        let (powers, typed) = (&self.site.powers, self.config().raylift.controller_key.as_ref());
        let own = || powers.login.key.clone().filter(|_| !self.can_use_own_key(seen) && self.config().max_workers > 0);
        typed.map(|typed| self.site.spec.path(&self.launcher.env, typed)).or_else(own)
    }

    fn secret_values(&self) -> Result<BTreeMap<String, String>> {
        let value =
            |name: String| Ok((name.clone(), self.launcher.secret(&name).ok_or_else(|| secrets::missing(&name))?));
        self.secret_names().into_iter().map(value).collect()
    }

    /// Only those that the file gives. The user's own never leave this computer, and a head is better
    /// served by its own account than by a token that runs out.
    fn credentials_to_send(&self) -> impl Iterator<Item = (&String, &Secret)> {
        self.site
            .given
            .iter()
            .filter(|(_, given)| self.autoscaler() != Autoscaler::Head || !credentials::soon_expires(given))
    }

    fn credential_values(&self) -> Result<BTreeMap<&String, String>> {
        self.credentials_to_send()
            .map(|(name, given)| Ok((name, credentials::expand(&self.launcher, given)?)))
            .collect()
    }

    /// None for a colleague who has not set them. It is kept only beside the values themselves.
    pub(super) fn secrets_digest(&self) -> Option<String> {
        let on_head = self.autoscaler() == Autoscaler::Head;
        let secrets = if on_head { self.secret_values().ok()? } else { BTreeMap::new() };
        Some(digest(&json!([secrets, self.credential_values().ok()?])))
    }

    pub(super) fn grants_digest(&self) -> String {
        let allowed = self.launcher.allowed(&self.site.provider.guest.plugin).unwrap_or_default();
        let powers: BTreeSet<_> = allowed.powers().iter().map(ToString::to_string).collect();
        digest(&json!(powers))
    }

    fn binary(&self, system: &str) -> Result<PathBuf> {
        if let Some(typed) = &self.config().raylift.controller_binary {
            return Ok(self.site.spec.path(&self.launcher.env, typed));
        }
        let (os, arch) = (std::env::consts::OS, std::env::consts::ARCH);
        if system.is_empty() || (system.starts_with(os) && system.ends_with(arch)) {
            return Ok(self.launcher.env.program.clone());
        }
        // The packages for macOS carry these. Before there is a head, its processor is not known.
        let fits = |arch: &&str| system == "linux" || (system.starts_with("linux") && system.ends_with(arch));
        let beside = |arch| self.launcher.env.program.with_file_name(format!("raylift-linux-{arch}"));
        if let Some(carried) = ["x86_64", "aarch64"].into_iter().filter(fits).map(beside).find(|path| path.is_file()) {
            return Ok(carried);
        }
        let system = raylift_core::text::shorten(&self.launcher.clean(system), 60);
        Err(Error::new(ErrorKind::InvalidConfig, format!("this raylift is for {os} {arch}, and the head is {system}"))
            .hint("give a build for the head in `raylift.controller_binary`"))
    }

    /// Fails before anything is changed, where no controller could be put on the head.
    pub(in crate::cluster) fn check_controller(&self, view: &crate::cluster::observe::View) -> Result<()> {
        if self.autoscaler() != Autoscaler::Head {
            return Ok(());
        }
        let without = "or set `raylift.autoscaler` to `here` or `off`";
        let key = self.key_to_send(&view.head_files.controller);
        if key.is_none() && !self.can_use_own_key(&view.head_files.controller) && self.config().max_workers > 0 {
            return Err(Error::new(ErrorKind::InvalidConfig, "the controller on the head needs a key for the workers")
                .hint(format!("name one in `raylift.controller_key`, {without}")));
        }
        let system = &view.head_files.controller.system;
        let binary = self.binary(if system.is_empty() && !cfg!(target_os = "linux") { "linux" } else { system });
        let binary = binary
            .map_err(|error| error.clone().hint(format!("{}, {without}", error.hint.as_deref().unwrap_or_default())))?;
        for path in key.iter().chain([&binary]) {
            let unreadable = |error| {
                Error::new(ErrorKind::InvalidConfig, format!("the controller needs `{}`: {error}", path.display()))
            };
            std::fs::File::open(path).map_err(unreadable)?;
        }
        Ok(())
    }

    /// What goes to the head for its controller, in words.
    pub(in crate::cluster) fn sent_to_controller(&self, seen: &ControllerProbe) -> Vec<String> {
        let key = self.key_to_send(seen).map(|key| format!("the SSH key `{}`", key.display()));
        let credentials = self.credentials_to_send().map(|(name, _)| format!("the file's credential `{name}`"));
        key.into_iter().chain(credentials).filter(|_| self.autoscaler() == Autoscaler::Head).collect()
    }
}

impl Reconciliation {
    /// The same for every user of one file.
    pub(super) fn controller_digest(&self) -> String {
        let mut config = self.cluster.site.spec.config.json().clone();
        config["file_mounts"] = Value::Null;
        config["auth"] = json!([config["auth"]["ssh_user"], config["auth"]["ssh_port"]]);
        if let Some(options) = config["raylift"].as_object_mut() {
            options.retain(|key, _| key != "controller_binary" && key != "controller_key");
        }
        if let Some(prepared) = self.cluster.site.spec.prepared.as_ref().filter(|prepared| prepared.volatile) {
            config["prepared"] = json!(prepared);
        }
        digest(&json!([self.digest(), config]))
    }

    fn order(&self, hosts: &[String], head: Option<&Shell>) -> ControllerConfig {
        let (cluster, scan) = (&self.cluster, self.scan());
        let (mut spec, on_head) = (self.spec(), cluster.autoscaler() == Autoscaler::Head);
        // Its machines are this user's, whoever it is to the platform.
        spec.prepared = Some(Prepared { account: Some(cluster.creator()), ..spec.prepared.unwrap_or_default() });
        if on_head {
            (spec.file, spec.working_dir, spec.origin) = (None, "/".into(), Default::default());
        }
        ControllerConfig {
            format: FORMAT,
            spec,
            dirs: (!on_head).then(|| cluster.launcher.env.dirs.clone()),
            files: scan.digest.clone(),
            mounts: scan.mounts.iter().map(|mount| mount.target.clone()).collect(),
            pristine: head.filter(|_| cluster.keeps_pristine_copies()).map(Shell::node_directory),
            hosts: hosts.to_vec(),
            autostop: cluster.config().raylift.autostop,
        }
    }

    /// None where the head has this binary, or a newer one.
    fn binary_to_send(&self, seen: &ControllerProbe, armed: &mut InstalledVersions) -> Result<Option<File>> {
        let before = &seen.armed;
        if is_newer(&before.version, VERSION) {
            (armed.version, armed.binary) = (before.version.clone(), before.binary.clone());
            return Ok(None);
        }
        let mut binary = File::open(self.cluster.binary(&seen.system)?)?;
        armed.binary = files::sha256_of(&mut binary)?;
        binary.rewind()?;
        Ok((armed.binary != before.binary).then_some(binary))
    }

    /// A newer plugin that the head has already stays.
    fn add_plugin(&self, bundle: &mut Bundle, before: &InstalledVersions, armed: &mut InstalledVersions) -> Result<()> {
        let (cluster, launcher) = (&self.cluster, &self.cluster.launcher);
        let plugin = &cluster.site.provider.guest.plugin;
        if is_newer(&before.plugin_version, &armed.plugin_version) {
            (armed.plugin_version, armed.plugin) = (before.plugin_version.clone(), before.plugin.clone());
        } else if before.plugin != armed.plugin {
            if !plugin.builtin {
                let path = format!("home/data/plugins/{}.wasm", cluster.provider());
                bundle.add(&path, &launcher.plugins.component(plugin)?)?;
            }
            let is_small = plugin.compiled.metadata().is_ok_and(|found| found.len() <= MAX_COMPILED_BYTES);
            if let Some(name) = plugin.compiled.file_name().filter(|_| is_small) {
                bundle.add(&format!("home/cache/compiled/{}", name.display()), &fs_err::read(&plugin.compiled)?)?;
            }
        }
        Ok(())
    }

    /// The archive, and apart from it the binary, which is too large to hold. `hosts` are the named hosts that answer.
    pub(super) fn bundle(
        &self,
        seen: &ControllerProbe,
        hosts: &[String],
        head: Option<&Shell>,
    ) -> Result<(Vec<u8>, Option<File>)> {
        let (cluster, mut bundle, mut binary) = (&self.cluster, Bundle::new(), None);
        let plugin = &cluster.site.provider.guest.plugin;
        let mut armed = InstalledVersions {
            config: self.controller_digest(),
            secrets: cluster.secrets_digest(),
            version: VERSION.into(),
            binary: String::new(),
            plugin_version: plugin.manifest.version.clone(),
            plugin: plugin.digest.clone(),
            grants: cluster.grants_digest(),
            hosts: hosts.to_vec(),
        };
        bundle.add_json("order.json", json!(self.order(hosts, head)))?;
        // A tenant's are in the order, encrypted.
        if !cluster.is_hosted() {
            bundle.add_json(CREDENTIALS, json!(cluster.credential_values()?))?;
        }
        if self.options.one_job {
            // A file of its own, so that it outlasts a later `up`.
            bundle.add("one-job", b"")?;
        }
        if cluster.autoscaler() != Autoscaler::Head {
            bundle.add("proven", b"")?;
        } else {
            binary = self.binary_to_send(seen, &mut armed)?;
            self.add_plugin(&mut bundle, &seen.armed, &mut armed)?;
            let plugins = json!({cluster.provider(): {"allow": cluster.launcher.allowed(plugin)?}});
            let mut settings = json!({"plugins": plugins, "limits": cluster.launcher.settings.limits()});
            if let authorities @ [_, ..] = cluster.launcher.authorities()?.as_slice() {
                bundle.add("home/config/ca.pem", authorities)?;
                settings["ca_bundle"] = "ca.pem".into();
            }
            bundle.add_json("home/config/settings.yaml", settings)?;
            for (name, value) in cluster.secret_values()? {
                bundle.add(&format!("home/config/secrets/{name}"), value.as_bytes())?;
            }
            if let Some(key) = cluster.key_to_send(seen) {
                bundle.add("secrets/key", &fs_err::read(key)?)?;
            }
        }
        bundle.add_json("armed.json", json!(armed))?;
        Ok((bundle.finish()?, binary))
    }
}

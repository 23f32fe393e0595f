//! The files that a controller is given, and the digests by which `up` knows that it has them.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{Seek, Write};
use std::path::PathBuf;

use fs_err::File;
use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::config::controller::Autoscaler;
use raylift_core::hash::digest;
use raylift_core::text::{Secret, is_newer};
use raylift_plugin::credentials;
use raylift_plugin::machine::Prepared;
use raylift_remote::compress::Format;
use raylift_remote::node::Shell;
use raylift_remote::ssh::Route;
use raylift_sys::{VERSION, secrets};
use serde_json::{Value, json};

use super::Reconciliation;
use crate::archive::Archive;
use crate::cluster::Cluster;
use crate::controller::channel::ControllerProbe;
use crate::controller::upload::LargeFile;
use crate::controller::{CREDENTIALS, ControllerConfig, FORMAT, InstalledVersions};
use crate::machines::controllers::{is_shared, logins_missing_on_head};
use crate::machines::mounts::keeps_pristine_copies;
use crate::machines::observe::View;

/// Larger native code takes longer to send than to make again.
const MAX_COMPILED_BYTES: u64 = 16 << 20;

/// Whether a key that is made on the head can reach the workers. A controller that has been sent
/// another keeps to that, since its stopped workers know no other.
fn can_use_own_key(cluster: &Cluster, seen: &ControllerProbe) -> bool {
    !cluster.location.capabilities.grants.ssh_hosts().is_empty()
        || (cluster.location.installs_controller_key() && !seen.has_sent_key)
}

/// The private key that goes to the head, if one does.
fn key_to_send(cluster: &Cluster, seen: &ControllerProbe) -> Option<PathBuf> {
    let (capabilities, typed) = (
        &cluster.location.capabilities,
        cluster.config().raylift.controller_key.as_ref(),
    );
    // It opens nothing but the nodes, and the controller needs it also for the head.
    if let Some(key) = &capabilities.login.carried_key {
        return Some(key.clone());
    }
    let own = || {
        capabilities
            .login
            .key
            .clone()
            .filter(|_| !can_use_own_key(cluster, seen) && cluster.config().max_workers > 0)
    };
    typed.map_or_else(own, |typed| {
        cluster.location.spec.path(&cluster.env, typed).ok()
    })
}

fn secret_values(cluster: &Cluster) -> Result<BTreeMap<String, String>> {
    let value = |name: String| {
        Ok((
            name.clone(),
            cluster
                .secrets
                .reveal(&name)
                .ok_or_else(|| secrets::missing(&name))?,
        ))
    };
    cluster.secret_names().into_iter().map(value).collect()
}

/// Only those that the file gives. The user's own never leave this machine, and a head is better
/// served by its own account than by a token that runs out.
fn credentials_to_send(cluster: &Cluster) -> impl Iterator<Item = (&String, &Secret)> {
    cluster.location.given.iter().filter(|(_, given)| {
        cluster.autoscaler() != Autoscaler::Head || !credentials::soon_expires(given)
    })
}

fn credential_values(cluster: &Cluster) -> Result<BTreeMap<&String, String>> {
    credentials_to_send(cluster)
        .map(|(name, given)| Ok((name, credentials::expand(&cluster.secrets, given)?)))
        .collect()
}

/// None for a colleague who has not set them. It is kept only beside the values themselves.
pub(crate) fn secrets_digest(cluster: &Cluster) -> Option<String> {
    let on_head = cluster.autoscaler() == Autoscaler::Head;
    let secrets = if on_head {
        secret_values(cluster).ok()?
    } else {
        BTreeMap::new()
    };
    Some(digest(&json!([secrets, credential_values(cluster).ok()?])))
}

pub(crate) fn grants_digest(cluster: &Cluster) -> String {
    let allowed = cluster
        .connector
        .catalog()
        .permissions()
        .allowed(&cluster.location.plugin)
        .unwrap_or_default();
    let permissions: BTreeSet<_> = allowed
        .permissions()
        .iter()
        .map(ToString::to_string)
        .collect();
    digest(&json!(permissions))
}

fn controller_binary(cluster: &Cluster, system: &str) -> Result<PathBuf> {
    if let Some(typed) = &cluster.config().raylift.controller_binary {
        return cluster.location.spec.path(&cluster.env, typed);
    }
    let (os, arch) = (std::env::consts::OS, std::env::consts::ARCH);
    if system.is_empty() || (system.starts_with(os) && system.ends_with(arch)) {
        return Ok(cluster.env.program.clone());
    }
    // The packages for macOS carry these. Before there is a head, its processor is not known.
    let fits =
        |arch: &&str| system == "linux" || (system.starts_with("linux") && system.ends_with(arch));
    let beside = |arch| {
        cluster
            .env
            .program
            .with_file_name(format!("raylift-linux-{arch}"))
    };
    if let Some(carried) = ["x86_64", "aarch64"]
        .into_iter()
        .filter(fits)
        .map(beside)
        .find(|path| path.is_file())
    {
        return Ok(carried);
    }
    let system = raylift_core::text::shorten(&cluster.reporter.clean(system), 60);
    Err(Error::new(
        ErrorKind::InvalidConfig,
        format!("this raylift is for {os} {arch}, and the head is {system}"),
    )
    .hint("give a build for the head in `raylift.controller_binary`"))
}

fn open_binary(cluster: &Cluster, system: &str) -> Result<LargeFile> {
    let binary = LargeFile::open("raylift", File::open(controller_binary(cluster, system)?)?)?;
    Ok(binary.without(
        cluster
            .connector
            .plugins
            .builtins_except(cluster.provider()),
    ))
}

/// Compresses the binary while the head boots and gets its files. Its upload tells of any failure.
pub(super) fn compress_binary_ahead(cluster: &Cluster, seen: &ControllerProbe) {
    if cluster.autoscaler() == Autoscaler::Head && !seen.installed {
        let (cluster, system) = (cluster.clone(), seen.system.clone());
        tokio::task::spawn_blocking(move || {
            let mut binary = open_binary(&cluster, &system)
                .ok()
                .filter(|binary| !binary.is_debug_build())?;
            binary.compressed(&cluster.env.dirs, Format::Xz).ok()
        });
    }
}

/// Fails before anything is changed, where no controller could be put on the head.
pub(crate) fn check_controller(cluster: &Cluster, view: &View) -> Result<()> {
    if cluster.autoscaler() != Autoscaler::Head {
        return Ok(());
    }
    for (error, is_certain) in logins_missing_on_head(cluster) {
        match is_certain {
            // One that works has found a login on the head.
            _ if view.head_files.controller.verified => {}
            true => return Err(error),
            false if view.head().is_none() => {
                cluster.reporter.warn(&error.message, error.hint.as_deref())
            }
            false => {}
        }
    }
    let without = "or set `raylift.autoscaler` to `here` or `off`";
    let key = key_to_send(cluster, &view.head_files.controller);
    if key.is_none()
        && !can_use_own_key(cluster, &view.head_files.controller)
        && cluster.config().max_workers > 0
    {
        return Err(Error::new(
            ErrorKind::InvalidConfig,
            "the autoscaler on the head needs a key for the workers",
        )
        .hint(format!("name one in `raylift.controller_key`, {without}")));
    }
    let system = &view.head_files.controller.system;
    let binary = controller_binary(
        cluster,
        if system.is_empty() && !cfg!(target_os = "linux") {
            "linux"
        } else {
            system
        },
    );
    let binary = binary.map_err(|error| {
        error.clone().hint(format!(
            "{}, {without}",
            error.hint.as_deref().unwrap_or_default()
        ))
    })?;
    for path in key.iter().chain([&binary]) {
        let unreadable = |error| {
            Error::new(
                ErrorKind::InvalidConfig,
                format!("the autoscaler needs `{}`: {error}", path.display()),
            )
        };
        std::fs::File::open(path).map_err(unreadable)?;
    }
    Ok(())
}

/// What goes to the head for its controller, in words.
pub(crate) fn sent_to_controller(cluster: &Cluster, seen: &ControllerProbe) -> Vec<String> {
    let key = key_to_send(cluster, seen).map(|key| format!("the SSH key `{}`", key.display()));
    let credentials =
        credentials_to_send(cluster).map(|(name, _)| format!("the file's credential `{name}`"));
    key.into_iter()
        .chain(credentials)
        .filter(|_| cluster.autoscaler() == Autoscaler::Head)
        .collect()
}

impl Reconciliation {
    /// Whether the controller's newer plugin is to be replaced.
    pub(super) fn rolls_back(&self, installed: &InstalledVersions) -> bool {
        let (location, newer) = (&self.cluster.location, &installed.plugin_version);
        !location.plugin.builtin
            && is_newer(newer, &location.plugin.manifest.version)
            && (self.options.overwrite
                || !is_shared(&self.cluster)
                || location.spec.rolls_back(newer))
    }

    /// The same for every user of one file.
    pub(crate) fn controller_digest(&self) -> String {
        let mut config = self.cluster.location.spec.config.json().clone();
        config["file_mounts"] = Value::Null;
        config["auth"] = json!([config["auth"]["ssh_user"], config["auth"]["ssh_port"]]);
        if let Some(options) = config["raylift"].as_object_mut() {
            options.retain(|key, _| key != "controller_binary" && key != "controller_key");
        }
        match &self.cluster.location.spec.prepared {
            Some(prepared) if prepared.volatile => config["prepared"] = json!(prepared),
            Some(prepared) if prepared.data["revision"].is_string() => {
                config["prepared"] = prepared.data["revision"].clone();
            }
            _ => {}
        }
        digest(&json!([self.digest(), config]))
    }

    fn controller_config(
        &self,
        hosts: &[String],
        routes: BTreeMap<String, Route>,
        head: Option<&Shell>,
    ) -> ControllerConfig {
        let (cluster, scan) = (&self.cluster, self.scan());
        let (mut spec, on_head) = (self.spec(), cluster.autoscaler() == Autoscaler::Head);
        // Its machines are this user's, whoever it is to the platform.
        spec.prepared = Some(Prepared {
            account: Some(cluster.creator()),
            ..spec.prepared.unwrap_or_default()
        });
        spec.rolled_back_from = None;
        if on_head {
            spec.read_by
                .iter_mut()
                .for_each(|read_by| read_by.source = None);
            (spec.file, spec.working_dir, spec.origin) = (None, "/".into(), Default::default());
        }
        ControllerConfig {
            format: FORMAT,
            spec,
            dirs: (!on_head).then(|| cluster.env.dirs.clone()),
            files: scan.digest.clone(),
            mounts: scan
                .mounts
                .iter()
                .map(|mount| mount.target.clone())
                .collect(),
            pristine: head
                .filter(|_| keeps_pristine_copies(cluster))
                .map(Shell::node_directory),
            routes,
            hosts: hosts.to_vec(),
            autostop: cluster.config().raylift.autostop,
        }
    }

    /// None where the head has this binary, or a newer one.
    fn binary_to_send(
        &self,
        seen: &ControllerProbe,
        installed_versions: &mut InstalledVersions,
    ) -> Result<Option<LargeFile>> {
        let before = &seen.installed_versions;
        if is_newer(&before.version, VERSION) {
            (installed_versions.version, installed_versions.binary) =
                (before.version.clone(), before.binary.clone());
            return Ok(None);
        }
        let binary = open_binary(&self.cluster, &seen.system)?;
        installed_versions.binary = binary.digest.clone();
        Ok((installed_versions.binary != before.binary).then_some(binary))
    }

    /// Returns the plugin, where it is to be sent. A newer one that the head has stays, except in a rollback.
    fn add_plugin(
        &self,
        bundle: &mut Archive,
        before: &InstalledVersions,
        installed_versions: &mut InstalledVersions,
        with_compiled: bool,
    ) -> Result<Option<LargeFile>> {
        let cluster = &self.cluster;
        let plugin = &cluster.location.plugin;
        if is_newer(&before.plugin_version, &installed_versions.plugin_version)
            && !self.rolls_back(before)
        {
            (installed_versions.plugin_version, installed_versions.plugin) =
                (before.plugin_version.clone(), before.plugin.clone());
        } else if before.plugin != installed_versions.plugin {
            let is_small = plugin
                .compiled
                .metadata()
                .is_ok_and(|found| found.len() <= MAX_COMPILED_BYTES);
            if let Some(name) = plugin
                .compiled
                .file_name()
                .filter(|_| is_small && with_compiled)
            {
                bundle.add(
                    &format!("home/cache/compiled/{}", name.display()),
                    &fs_err::read(&plugin.compiled)?,
                )?;
            }
            if !plugin.builtin {
                let mut file = File::from_parts(tempfile::tempfile()?, cluster.provider());
                file.write_all(&cluster.connector.plugins.component(plugin)?)?;
                file.rewind()?;
                return LargeFile::open("plugin", file).map(Some);
            }
        }
        Ok(None)
    }

    /// The archive, and apart from it the binary and the plugin. `hosts` are the named hosts that answer.
    pub(crate) fn bundle(
        &self,
        seen: &ControllerProbe,
        hosts: &[String],
        routes: BTreeMap<String, Route>,
        head: Option<&Shell>,
    ) -> Result<(Vec<u8>, [Option<LargeFile>; 2])> {
        let (cluster, mut bundle, mut large) = (&self.cluster, Archive::new(), [None, None]);
        let plugin = &cluster.location.plugin;
        let mut installed_versions = InstalledVersions {
            config: self.controller_digest(),
            secrets: secrets_digest(cluster),
            version: VERSION.into(),
            binary: String::new(),
            plugin_version: plugin.manifest.version.clone(),
            plugin: plugin.digest.clone(),
            grants: grants_digest(cluster),
            hosts: hosts.to_vec(),
        };
        bundle.add_json(
            "order.json",
            json!(self.controller_config(hosts, routes, head)),
        )?;
        // A tenant's are in the config, encrypted.
        if !cluster.is_hosted() {
            bundle.add_json(CREDENTIALS, json!(credential_values(cluster)?))?;
        }
        if self.options.one_job {
            // A file of its own, so that it outlasts a later `up`.
            bundle.add("one-job", b"")?;
        }
        if cluster.autoscaler() != Autoscaler::Head {
            bundle.add("proven", b"")?;
        } else {
            let binary = self.binary_to_send(seen, &mut installed_versions)?;
            // Only a debug build takes longer to compile a plugin than a slow link to carry the result.
            let with_compiled = binary.as_ref().is_some_and(LargeFile::is_debug_build);
            let component = self.add_plugin(
                &mut bundle,
                &seen.installed_versions,
                &mut installed_versions,
                with_compiled,
            )?;
            large = [binary, component];
            let plugins = json!({cluster.provider(): {"allow": cluster.connector.catalog().permissions().allowed(plugin)?}});
            let mut settings =
                json!({"plugins": plugins, "limits": cluster.connector.settings.limits()});
            if let ca_certificates @ [_, ..] = cluster
                .connector
                .catalog()
                .network
                .ca_certificates()?
                .as_slice()
            {
                bundle.add("home/config/ca.pem", ca_certificates)?;
                settings["ca_bundle"] = "ca.pem".into();
            }
            bundle.add_json("home/config/settings.yaml", settings)?;
            for (name, value) in secret_values(cluster)? {
                bundle.add(&format!("home/config/secrets/{name}"), value.as_bytes())?;
            }
            if let Some(key) = key_to_send(cluster, seen) {
                bundle.add("secrets/key", &fs_err::read(key)?)?;
            }
        }
        bundle.add_json("armed.json", json!(installed_versions))?;
        Ok((bundle.finish()?, large))
    }
}

//! Starting Ray on one host of a machine.

use std::net::IpAddr;

use raylift_core::api::{Error, ErrorKind, Phase, Result, RunEnv};
use raylift_core::text::{Secret, shorten, version_numbers};
use raylift_plugin::machine::Host;
use raylift_remote::node::processes::{RayIdentity, Stop};
use raylift_remote::node::setup::Setup;
use raylift_remote::transport::route::own_route;
use raylift_sys::files;

use super::progress::JoinInfo;
use super::update::Update;
use crate::cluster::Cluster;
use crate::cluster::lock::ClusterLock;
use crate::machines::head::{await_port, wanted_ports};

impl Update {
    /// The head's address for a worker. A name may be an alias that only the user's ssh config knows.
    pub(super) async fn head_address_for(
        &self,
        setup: &Setup<'_, ClusterLock>,
        address: String,
    ) -> Result<String> {
        let head = self.progress.borrow().head_connection.clone();
        let Some(head) = head
            .as_ref()
            .and_then(|head| head.transport.as_ssh())
            .filter(|_| address.parse::<IpAddr>().is_err())
        else {
            return Ok(address);
        };
        let script = r#"! command -v getent >/dev/null || getent ahosts "$1" >/dev/null"#;
        if setup
            .shell
            .transport
            .script(script, &[&address], b"")
            .await?
            .status
            == 0
        {
            return Ok(address);
        }
        Ok(own_route(head).await?.address.unwrap_or(address))
    }

    async fn join(
        &self,
        setup: &Setup<'_, ClusterLock>,
        host: &Host,
        head: JoinInfo,
        used_before: bool,
    ) -> Result<()> {
        let head = JoinInfo {
            ip: self.head_address_for(setup, head.ip).await?,
            ..head
        };
        let token = head.token.as_ref().filter(|_| setup.config.uses_token());
        setup.before_start(false, token, used_before).await?;
        self.run.admit_controller(&setup.shell).await?;
        setup
            .start(
                self.run
                    .start_env(&self.step, setup.recipe, Some(host), Some(&head)),
                host.ip.as_deref(),
            )
            .await?;
        if setup.config.raylift.wait_for_ray {
            setup.record_ray_settings().await?;
        }
        Ok(())
    }

    pub(super) async fn start_worker(
        &self,
        setup: &Setup<'_, ClusterLock>,
        host: &Host,
    ) -> Result<()> {
        let head = self
            .await_head(&setup.log, |progress| progress.join_info.clone())
            .await?;
        let is_early = head.is_starting;
        match self.join(setup, host, head, self.used_before()).await {
            // Ray gives up on a head that is slow to finish starting.
            Err(error) if is_early && error.kind == ErrorKind::NodeFailed => {
                setup.log.step(
                    Phase::Waiting,
                    "it could not join a head that was still starting, and tries again",
                    None,
                );
                let started = self.await_head(&setup.log, |progress| {
                    progress.join_info.clone().filter(|head| !head.is_starting)
                });
                self.join(setup, host, started.await?, true).await
            }
            outcome => outcome,
        }
    }

    pub(super) async fn start_head(
        &self,
        setup: &Setup<'_, ClusterLock>,
        host: &Host,
    ) -> Result<()> {
        let (config, machine) = (setup.config, &self.found.machine);
        let new_token = config
            .uses_token()
            .then(|| Secret::new(files::random_hex::<32>()));
        let token = setup
            .before_start(true, new_token.as_ref(), self.used_before())
            .await?;
        let ip = host.ip.clone().ok_or_else(|| {
            Error::new(ErrorKind::Plugin, "the provider gives the head no address")
        })?;
        let port = wanted_ports(config, machine).gcs;
        let open = |token, is_starting| {
            self.progress.send_modify(|progress| {
                progress.join_info = Some(JoinInfo {
                    ip: ip.clone(),
                    port,
                    token,
                    is_starting,
                })
            });
        };
        let start = setup.start(
            self.run
                .start_env(&self.step, setup.recipe, Some(host), None),
            Some(&ip),
        );
        tokio::pin!(start);
        let ends_with_ray = config
            .head_start()
            .is_some_and(|found| found.index + 1 == setup.recipe.start.len());
        // Workers take seconds to reach the point where they need more of the head than its GCS.
        tokio::select! {
            outcome = &mut start => outcome?,
            () = await_port(&self.run.cluster, machine, &setup.shell, port), if config.raylift.wait_for_ray && ends_with_ray => {
                open(token.clone(), true);
                start.await?;
            }
        }
        if !config.raylift.wait_for_ray {
            open(token, false);
            return Ok(());
        }
        let ray = RayIdentity {
            gcs: Some((ip.clone(), port)),
            ..setup.ray.clone()
        };
        let announce = async {
            setup
                .record_ray_settings()
                .await
                .map(|own| open(own.or(token), false))
        };
        let check_tokens = async {
            if config.uses_token()
                && let Some(version) = setup.ray_version().await
            {
                warn_without_tokens(&self.run.cluster, &version);
            }
            Ok(())
        };
        // A script may start Ray where `--no-monitor` could not be added.
        tokio::try_join!(
            announce,
            check_tokens,
            setup.shell.stop(Stop::Monitor, &ray, RunEnv::Container)
        )
        .map(drop)
    }
}

/// An older Ray ignores the token that it is given.
fn warn_without_tokens(cluster: &Cluster, version: &str) {
    if version_numbers(version)[..] < [2, 52][..] {
        let version = shorten(&cluster.reporter.clean(version), 40);
        cluster.reporter.warn(
            format!("Ray {version} has no authentication, so anyone who can reach its ports can run code on the cluster"),
            Some("use Ray 2.52 or newer, or accept that with `auth_mode: disabled`"),
        );
    }
}

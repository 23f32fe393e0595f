//! The plugins of a user or a tenant: finding, inspecting and installing them, and their permissions.

mod fetch;
mod grant;
mod inspect;
mod install;
mod pinning;
mod publish;

pub use self::inspect::{Inspection, PermissionInfo, PluginTimings};
pub use self::install::{AffectedCluster, Candidate, InstallPlan};
pub use self::pinning::{Consent, PluginRequest};
pub use self::publish::Published;

use std::sync::Arc;

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::text::{closest, neutralise, quoted};
use raylift_sys::network::Network;
use raylift_sys::settings::Settings;
use raylift_sys::{Environment, Reporter, files};

use crate::component::Component;
use crate::installed::Plugins;
use crate::permissions::Permissions;
use crate::sandbox::Plugin;

#[derive(Clone)]
pub struct Catalog {
    pub env: Arc<Environment>,
    pub settings: Arc<Settings>,
    pub network: Network,
    pub reporter: Reporter,
    pub plugins: Arc<Plugins>,
}

impl Catalog {
    pub fn permissions(&self) -> Permissions<'_> {
        Permissions {
            env: &self.env,
            settings: &self.settings,
        }
    }

    pub(super) fn named_plugin(&self, name: &str) -> Result<Component> {
        if let Some(found) = self.plugins.find(name)? {
            return Ok(found);
        }
        let names = self.plugins.names()?;
        let hint = closest(name, names.iter().map(String::as_str)).map_or_else(
            || format!("the plugins are {}", quoted(&names)),
            |meant| format!("did you mean `{meant}`?"),
        );
        Err(Error::new(
            ErrorKind::NotFound,
            format!("there is no plugin `{}`", neutralise(name)),
        )
        .hint(hint))
    }

    async fn runnable(&self, found: Component) -> Result<Arc<Plugin>> {
        self.plugins.check_signature(&found)?;
        let plugins = self.plugins.clone();
        files::in_background(move || plugins.compile(&found).map(Arc::new)).await
    }
}

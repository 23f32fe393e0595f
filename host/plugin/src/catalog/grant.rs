//! Granting and revoking a plugin's permissions.

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::manifest::Permission;
use raylift_core::text::quoted;

use super::{Catalog, Inspection};

impl Catalog {
    /// With no permissions, it gives all that the plugin requests and may have.
    pub fn grant(&self, name: &str, permissions: &[Permission]) -> Result<Inspection> {
        let found = self.named_plugin(name)?;
        let requested: Vec<_> = Permission::requested(&found.manifest)
            .into_iter()
            .filter(|permission| self.permissions().may_have(permission))
            .collect();
        let permissions = if permissions.is_empty() {
            &requested
        } else {
            permissions
        };
        let mut granted = self
            .permissions()
            .own_grants(&found.manifest, found.builtin)?;
        for permission in permissions {
            if !permission.suits(&found.manifest) {
                return Err(Error::new(
                    ErrorKind::Usage,
                    format!("`{name}` does not request `{permission}`"),
                )
                .hint(format!(
                    "`raylift plugin inspect {name}` shows what it requests"
                )));
            }
            if !self.permissions().may_have(permission) {
                return Err(Error::new(
                    ErrorKind::Denied,
                    format!("the operator does not allow this tenant `{permission}`"),
                ));
            }
            granted.extend((!granted.contains(permission)).then(|| permission.clone()));
        }
        self.permissions()
            .record_grants(&found.manifest.name, &granted)?;
        self.inspect_plugin(name)
    }

    /// With no permissions, it takes all. `clusters` lists those that use a plugin.
    pub fn revoke(
        &self,
        name: &str,
        permissions: &[Permission],
        clusters: impl Fn(&str) -> Result<Vec<String>>,
    ) -> Result<Inspection> {
        let found = self.named_plugin(name)?;
        let (manifest, builtin) = (&found.manifest, found.builtin);
        if let Some(permission) = permissions.iter().find(|permission| {
            !self
                .permissions()
                .granted(manifest, builtin)
                .is_ok_and(|granted| granted.contains(permission))
        }) {
            return Err(Error::new(
                ErrorKind::Usage,
                format!("`{name}` does not have `{permission}`"),
            )
            .hint(format!("`raylift plugin inspect {name}` shows what it has")));
        }
        let is_taken =
            |permission: &Permission| permissions.is_empty() || permissions.contains(permission);
        let mut granted = self.permissions().own_grants(manifest, builtin)?;
        granted.retain(|permission| !is_taken(permission));
        self.permissions().record_grants(&manifest.name, &granted)?;
        let clusters = clusters(&manifest.name)?;
        if !clusters.is_empty() {
            self.reporter.warn(
                format!(
                    "an autoscaler of {} keeps its permissions until the next `up`",
                    quoted(clusters)
                ),
                None,
            );
        }
        let kept: Vec<_> = self
            .permissions()
            .set_in_settings(&manifest.name)
            .into_iter()
            .flatten()
            .filter(is_taken)
            .collect();
        if !kept.is_empty() {
            return Err(Error::new(
                ErrorKind::Conflict,
                format!("the settings still allow `{name}` {}", quoted(kept)),
            )
            .hint(format!(
                "edit `plugins.{}.allow` in settings.yaml",
                manifest.name
            )));
        }
        self.inspect_plugin(name)
    }
}

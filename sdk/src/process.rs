//! Programs on the user's computer.

pub use crate::wit::raylift::provider::process::{Command, Directories, Tree};
use crate::{Cluster, Host, Provider, Tags, tag};

impl Tree {
    /// Says what has exited of a Ray that was started here. Ray itself takes seconds to miss a node.
    pub fn lost_ray(
        &self,
        cluster: &Cluster<impl Provider>,
        head: bool,
        tags: &Tags,
    ) -> Option<String> {
        let is_started = tags
            .get(tag::STATUS)
            .is_some_and(|status| status == tag::UP_TO_DATE)
            && cluster.config["raylift"]["wait_for_ray"] != false;
        let needed: &[&str] = if head {
            &["gcs_server", "raylet"]
        } else {
            &["raylet"]
        };
        let missing = needed
            .iter()
            .find(|name| is_started && !self.programs.iter().any(|program| program == *name));
        missing.map(|name| format!("its {name} has exited"))
    }
}

impl dyn Host + '_ {
    /// A PYTHONUSERBASE for a tree, which has a home of its own. A Ray from `pip install --user` is in the real one.
    pub fn python_user_base(&self) -> Option<String> {
        self.variable("PYTHONUSERBASE")
            .or_else(|| Some(self.variable("HOME")? + "/.local"))
    }
}

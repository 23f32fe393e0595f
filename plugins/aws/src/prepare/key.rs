//! The key pair of a cluster whose file names no private key.

use raylift_sdk::json::text;
use raylift_sdk::{ErrorKind, Result};
use serde_json::{Value, json};

use super::{Preparation, has_own_key};
use crate::api::{EC2, Tolerate, digest, filter};
use crate::config::invalid;

/// As many as Ray tries.
const MAX_NAMES: usize = 600;

pub(super) struct Key {
    /// In EC2.
    pub(super) name: String,
    /// What the host calls its private half.
    pub(super) local_name: String,
    /// Its public half, where EC2 does not have it yet.
    missing: Option<String>,
    /// What it is called in a file that has no `key_pair`.
    default_name: String,
}

fn default_name(public_key: &str) -> String {
    format!("raylift-{}", &digest(material(public_key))[..16])
}

/// Without the comment, which EC2 replaces.
fn material(public_key: &str) -> &str {
    public_key.split_whitespace().nth(1).unwrap_or_default()
}

impl Preparation<'_> {
    /// The public half of the key that `ray up` has left on this computer.
    fn left_by_ray(&self, name: &str) -> Result<Option<String>> {
        match self.cluster.host.key_pair(&format!("ray:{name}")) {
            Err(error) if error.kind == ErrorKind::NotFound => Ok(None),
            other => other.map(Some),
        }
    }

    /// None where the login may not look.
    fn pairs(&self, name: &str) -> Result<Option<Vec<Value>>> {
        let input = json!({"Filter": [filter("key-name", [name])], "IncludePublicKey": true});
        Ok(self
            .api()
            .list("DescribeKeyPairs", input, "KeySet")
            .if_permitted()?)
    }

    pub(super) fn choose_key(&self) -> Result<Option<Key>> {
        if has_own_key(self.cluster) {
            return Ok(None);
        }
        let typed = self.cluster.provider.key_name();
        let key = |name: &str, local_name: String, public_key: String| {
            let is_missing = self.pairs(name)?.is_some_and(|pairs| pairs.is_empty());
            Ok(Some(Key {
                name: name.to_owned(),
                local_name,
                default_name: default_name(&public_key),
                missing: is_missing.then_some(public_key),
            }))
        };
        // A cluster that Ray launched accepts only Ray's key. No other file in `~/.ssh` is asked for.
        let is_rays = |name: &&str| name.starts_with(typed.unwrap_or("ray-autoscaler_"));
        let heads = self.instances.iter().filter(|instance| instance.is_head());
        for name in heads.map(|head| head.field("KeyName")).filter(is_rays) {
            if let Some(public_key) = self.left_by_ray(name)? {
                return key(name, format!("ray:{name}"), public_key);
            }
        }
        // The autoscaler is sent this key, so it opens nothing beyond one account and region.
        let local_name = format!("{}-{}", self.identity.account_id, self.api().region);
        let public_key = self.cluster.host.key_pair(&local_name)?;
        let Some(typed) = typed else {
            return key(&default_name(&public_key), local_name, public_key);
        };
        let numbered = (1..MAX_NAMES).map(|number| format!("{typed}_key-{number}"));
        for name in std::iter::once(typed.to_owned()).chain(numbered) {
            let pair = self.pairs(&name)?.unwrap_or_default().pop();
            if pair.is_none_or(|pair| material(text(&pair["PublicKey"])) == material(&public_key)) {
                return key(&name, local_name, public_key);
            } else if let Some(public_key) = self.left_by_ray(&name)? {
                return key(&name, format!("ray:{name}"), public_key);
            }
        }
        Err(invalid(format!(
            "every key pair named like `{typed}` is someone else's"
        )))
    }

    /// Workers that another key opens would be out of reach for whoever can log in to the head.
    pub(super) fn check_head_has(&self, key: &Key) -> Result<()> {
        let typed = self.cluster.provider.key_name();
        let is_anothers = |name: &&str| {
            let mut starts = ["raylift-", "ray-autoscaler_"].into_iter().chain(typed);
            *name != key.name
                && *name != key.default_name
                && starts.any(|start| name.starts_with(start))
        };
        let heads = self.instances.iter().filter(|instance| {
            instance.is_head() && !instance.is_cached(self.cluster, &self.instances)
        });
        let Some(name) = heads.map(|head| head.field("KeyName")).find(is_anothers) else {
            return Ok(());
        };
        let file = match name.starts_with("raylift-") {
            true => format!("`keys/aws/{}` in raylift's data directory", key.local_name),
            false => format!("`~/.ssh/{name}.pem`"),
        };
        Err(invalid(format!(
            "the head accepts the key pair `{name}`, whose private key is not on this computer"
        ))
        .hint(format!(
            "copy {file} from the computer that launched it, or remove the cluster with `raylift down --delete`"
        )))
    }

    pub(super) fn import_key(&mut self, Key { name, missing, .. }: Key) -> Result<()> {
        if let Some(public_key) = missing
            && self.changes.add(format!("import the key pair `{name}`"))
        {
            let encoded = data_encoding::BASE64.encode(public_key.as_bytes());
            let call = EC2.call(
                "ImportKeyPair",
                json!({"KeyName": name, "PublicKeyMaterial": encoded}),
            );
            self.api()
                .send(call)
                .tolerate(&["InvalidKeyPair.Duplicate"])?;
        }
        Ok(())
    }
}

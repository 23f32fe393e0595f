//! After a write: waiting for KubeRay to accept it, and only then ending the pods of the earlier config.

use raylift_sdk::managed::{Effect, Order, State};
use raylift_sdk::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::api::{Api, name, text};
use crate::live::{Live, Pod, status};

/// How often to look for a refusal. KubeRay reports an accepted spec only if the status also changes.
const LOOKS_FOR_REFUSAL: u32 = 12;
/// How often to look whether KubeRay has seen an edit that may mend a failure.
const LOOKS_AFTER_FAILURE: u32 = 20;

#[derive(Default, Deserialize, Serialize)]
pub(crate) struct Settling {
    /// KubeRay may yet refuse what was written.
    pub(crate) is_unconfirmed: bool,
    /// The `Ingress`es and `Route`s that must not lead to pods without a token.
    pub(crate) held_back: Vec<Value>,
    pub(crate) looks: u32,
}

impl Settling {
    fn confirm(&mut self, before: &Live, now: &Live) -> Result<bool> {
        let earlier = before.refusals.as_deref().unwrap_or_default();
        if let Some(refusal) = now
            .refusals
            .iter()
            .flatten()
            .find(|refusal| !earlier.contains(refusal))
        {
            let error = Error::new(
                ErrorKind::InvalidConfig,
                format!("KubeRay refuses the change: {}", refusal.message),
            );
            return Err(
                error.hint("no pod was ended, but KubeRay replaces none until you correct the file and run `up`")
            );
        }
        let is_seen =
            now.cluster["status"]["observedGeneration"] == now.cluster["metadata"]["generation"];
        self.looks += 1;
        if is_seen || self.looks > LOOKS_FOR_REFUSAL {
            (self.is_unconfirmed, self.looks) = (false, 0);
        }
        Ok(!self.is_unconfirmed)
    }

    /// Takes the next step, and says what is being waited for. KubeRay may make more pods of the
    /// earlier config until it has seen the edit.
    pub(crate) fn advance(
        &mut self,
        api: &Api,
        order: &Order<Live>,
        now: &Live,
    ) -> Result<Option<&'static str>> {
        if self.is_unconfirmed && !self.confirm(&order.snapshot, now)? {
            return Ok(Some("waiting for KubeRay to accept the change"));
        }
        // Without permission to restart, only those of a group that is gone.
        let may_end = |pod: &&Pod| {
            now.is_stale(pod)
                && (order.has(Effect::Restart)
                    || order.snapshot.pods.is_empty()
                    || now.group_of(pod).is_none())
        };
        let stale: Vec<_> = now.pods.iter().filter(may_end).collect();
        if !stale.is_empty() {
            let running: Vec<_> = stale
                .iter()
                .filter(|pod| !pod.is_leaving())
                .map(|pod| pod.reference())
                .collect();
            api.delete_all(&running)?;
            return Ok(Some("ending the pods of the earlier config"));
        }
        if !now.pods.iter().any(|pod| now.is_stale(pod)) {
            self.held_back
                .drain(..)
                .try_for_each(|object| send(api, &object).map(drop))?;
        }
        let state = now.verdict().0;
        let has_failed = status::failure(&now.cluster["status"]).is_some()
            || (now.is_queued() && state == State::Failed);
        let is_unmoved = now.pods.is_empty() && has_failed;
        let is_inactive = order.has(Effect::Start) && state == State::Stopped;
        self.looks += 1;
        let waits = (is_unmoved || is_inactive) && self.looks <= LOOKS_AFTER_FAILURE;
        Ok(waits.then_some("waiting for KubeRay to see the change"))
    }
}

/// Returns the object as the API server has stored it.
pub(crate) fn send(api: &Api, object: &Value) -> Result<Value> {
    api.send(api.applying(object))
        .and_then(|stored| stored.json())
        .map_err(|error| explain(object, error))
}

pub(crate) fn explain(object: &Value, error: Error) -> Error {
    if error.message.contains(".authOptions: field not declared") {
        let error = Error::new(
            ErrorKind::InvalidConfig,
            "this version of KubeRay cannot give Ray a token",
        );
        return error.hint("upgrade KubeRay to 1.5.1 or newer, or set `auth_mode: disabled`, which lets anyone who reaches Ray run code");
    }
    let kind = if error.kind == ErrorKind::NotFound {
        ErrorKind::InvalidConfig
    } else {
        error.kind
    };
    Error {
        kind,
        message: format!(
            "{} `{}`: {}",
            text(&object["kind"]),
            name(object),
            error.message
        ),
        ..error
    }
}

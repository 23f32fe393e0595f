//! `raylift render`: the objects of a new cluster, as far as they are known offline.

use raylift_sdk::{Error, ErrorKind, Level, Result};
use serde::Deserialize;
use serde_json::Value;

use crate::api::{Kind, Place, SECRET};
use crate::config::WrapperVersion;
use crate::manifest::{Wanted, wanted};
use crate::{Cluster, auth, wrapper};

pub(crate) fn render(cluster: &Cluster) -> Result<Vec<Value>> {
    let priority = Place::deserialize(&cluster.data)
        .ok()
        .and_then(|place| place.priority);
    let config = cluster
        .provider
        .appwrapper
        .as_ref()
        .filter(|_| WrapperVersion::wanted(cluster) == Some(WrapperVersion::V1beta1))
        .filter(|config| config.priority.or(priority).is_none());
    if let Some(class) = config.and_then(|config| config.priority_class.as_ref()) {
        let error = Error::new(
            ErrorKind::NotFound,
            format!("cannot read the value of the priority class `{class}`"),
        );
        return Err(error.hint("give it as `appwrapper.priority`"));
    }
    let Wanted {
        cluster: mut main,
        mut extras,
        is_unprotected,
    } = wanted(cluster)?;
    if is_unprotected {
        return Err(Error::new(ErrorKind::InvalidConfig, auth::NEEDS_PROTECTION));
    }
    for secret in extras.extract_if(.., |object| {
        Kind::of(object) == SECRET && object["type"].is_null()
    }) {
        let name = crate::api::name(&secret);
        cluster.host.log(
            Level::Warning,
            &format!("the Secret `{name}` is left out; docs/reference/providers/kubernetes.md says how to make it"),
        );
    }
    if let Some(empty) = wrapper::empty(cluster, &main, priority) {
        main = wrapper::around(empty, &main);
    }
    Ok([main].into_iter().chain(extras).collect())
}

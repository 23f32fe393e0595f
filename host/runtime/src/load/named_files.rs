//! The JSON files that a `provider` section names, which a plugin cannot open itself.

use std::io::Read;

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::yaml;
use raylift_plugin::capabilities::Capabilities;
use raylift_sys::Environment;
use serde_json::Value;

use super::Purpose;
use crate::location::Connector;
use crate::spec::ClusterSpec;

const MAX_BYTES: usize = 1 << 20;

/// The config for `prepare`, with the contents of each granted file in place of its path.
pub(super) fn with_named_files(
    connector: &Connector,
    capabilities: &Capabilities,
    spec: &ClusterSpec,
    purpose: Purpose,
) -> Result<Value> {
    let mut config = spec.config.json().clone();
    for key in &capabilities.grants.json_files {
        let Some(value) = config.pointer_mut(&format!("/{}", key.replace('.', "/"))) else {
            continue;
        };
        let Some(typed) = value.as_str().filter(|typed| !typed.is_empty()) else {
            continue;
        };
        *value = match read(&connector.env, spec, typed) {
            Ok(contents) => contents,
            // A cluster whose file is gone must still be usable and removable.
            Err(_) if purpose == Purpose::Use => Value::Null,
            Err(error) => {
                return Err(error.context(format!("cannot read `{typed}`, which `{key}` names")));
            }
        };
    }
    Ok(config)
}

fn read(env: &Environment, spec: &ClusterSpec, typed: &str) -> Result<Value> {
    let invalid = |problem: String| Error::new(ErrorKind::InvalidConfig, problem);
    let mut bytes = Vec::new();
    std::fs::File::open(spec.path(env, typed)?)
        .and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes))
        .map_err(|error| invalid(error.to_string()))?;
    if bytes.len() > MAX_BYTES {
        return Err(invalid("it is larger than the limit of 1 MiB".into()));
    }
    let text = yaml::decode(&bytes).map_err(|problem| invalid(problem.message))?;
    match serde_json::from_str(&text) {
        Ok(contents @ (Value::Object(_) | Value::Array(_))) => Ok(contents),
        Ok(_) => Err(invalid("it is neither a JSON object nor a list".into())),
        Err(error) => Err(invalid(format!("it is not JSON: {error}"))),
    }
}

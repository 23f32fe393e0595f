//! Merging objects.
//!
//! A server-side apply replaces a whole list where the CRD does not say how to merge it, and
//! `workerGroupSpecs` is such a list. So raylift notes which fields it has set, and merges by itself.

use raylift_sdk::managed::fingerprint;
use serde_json::{Map, Value, json};

use crate::api::items;

/// The field by which a list's items are told apart, where each has one of its own.
fn key_of(lists: &[&[Value]]) -> Option<&'static str> {
    let is_key = |key: &&str| {
        let is_new = |list: &[Value], at: usize| {
            list[at][key].is_string() && list[..at].iter().all(|item| item[key] != list[at][key])
        };
        lists
            .iter()
            .all(|list| (0..list.len()).all(|at| is_new(list, at)))
    };
    ["groupName", "mountPath", "name"].into_iter().find(is_key)
}

/// Puts `top` over `base`. Named items are merged, other lists replaced, and `null` removes a key.
pub(crate) fn overlay(base: &mut Value, top: &Value) {
    match (base, top) {
        (Value::Object(base), Value::Object(top)) => {
            for (key, value) in top {
                if value.is_null() {
                    drop(base.shift_remove(key))
                } else {
                    overlay(base.entry(key).or_insert(Value::Null), value)
                }
            }
        }
        (Value::Array(base), Value::Array(top)) => {
            let Some(key) = key_of(&[base, top]) else {
                return base.clone_from(top);
            };
            for item in top {
                match base.iter_mut().find(|known| known[key] == item[key]) {
                    // A variable has a `value` or a `valueFrom`, and a volume one source. Only a container has parts.
                    Some(known) if known.get("image").is_some() => overlay(known, item),
                    Some(known) => *known = item.clone(),
                    None => base.push(item.clone()),
                }
            }
        }
        (base, top) => *base = top.clone(),
    }
}

/// The number that `500m` or `2Gi` stands for.
pub(crate) fn quantity(value: &Value) -> Option<f64> {
    let Some(text) = value.as_str() else {
        return value.as_f64();
    };
    let binary = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]
        .into_iter()
        .zip(1..)
        .map(|(unit, power)| (unit, 1024_f64.powi(power)));
    let decimal = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"]
        .into_iter()
        .zip(-3..)
        .map(|(unit, power)| (unit, 1000_f64.powi(power)));
    let mut read = binary
        .chain(decimal)
        .filter_map(|(unit, size)| Some(text.strip_suffix(unit)?.parse::<f64>().ok()? * size));
    read.next()
        .filter(|amount| amount.is_finite() && *amount >= 0.0)
}

fn is_blank(value: &Value) -> bool {
    match value {
        Value::Object(entries) => entries.values().all(is_blank),
        Value::Array(items) => items.is_empty(),
        other => other.is_null() || *other == false || *other == "",
    }
}

/// Whether `live` says all that `wanted` does. Operators drop what is empty, and respell quantities.
fn covers(live: &Value, wanted: &Value, within: &str) -> bool {
    match (live, wanted) {
        (Value::Null, wanted) => is_blank(wanted),
        (Value::Object(_), Value::Object(wanted)) => wanted
            .iter()
            .all(|(key, value)| covers(&live[key], value, inner(within, key))),
        (Value::Array(live), Value::Array(wanted)) => {
            live.len() == wanted.len()
                && live
                    .iter()
                    .zip(wanted)
                    .all(|(live, wanted)| covers(live, wanted, within))
        }
        _ if ["requests", "limits", "sizeLimit"].contains(&within) => quantity(live)
            .zip(quantity(wanted))
            .is_some_and(|(one, other)| (one - other).abs() <= one * 1e-12),
        _ => live == wanted,
    }
}

/// The key that says how the values under it compare.
fn inner<'a>(within: &'a str, key: &'a str) -> &'a str {
    if ["requests", "limits"].contains(&within) {
        within
    } else {
        key
    }
}

/// Which fields a value sets, without what they hold.
pub(crate) fn shape(value: &Value) -> Value {
    match value {
        Value::Object(entries) => entries
            .iter()
            .map(|(key, value)| (key.clone(), shape(value)))
            .collect(),
        Value::Array(list) => match key_of(&[list]) {
            Some(key) => list
                .iter()
                .map(|item| (item[key].as_str().unwrap_or_default(), shape(item)))
                .collect(),
            None => list.iter().map(fingerprint).collect(),
        },
        _ => json!(0),
    }
}

/// `live` with what is `wanted`, and without what raylift had set `last` and no longer does.
pub(crate) fn three_way(last: &Value, wanted: &Value, live: &Value, within: &str) -> Value {
    match (wanted, live) {
        (Value::Object(_) | Value::Null, Value::Object(own))
            if !wanted.is_null() || last.as_object().is_some_and(|last| !last.is_empty()) =>
        {
            let added = wanted
                .as_object()
                .into_iter()
                .flat_map(Map::keys)
                .filter(|key| !own.contains_key(*key));
            let merge = |key: &String| {
                (
                    key.clone(),
                    three_way(&last[key], &wanted[key], &live[key], inner(within, key)),
                )
            };
            let merged: Map<_, _> = own
                .keys()
                .chain(added)
                .map(merge)
                .filter(|(key, value)| !value.is_null() || own.get(key) == Some(value))
                .collect();
            if wanted.is_null() && merged.is_empty() {
                Value::Null
            } else {
                merged.into()
            }
        }
        (Value::Null, _) if last.is_null() || *last == json!({}) => live.clone(),
        (Value::Array(_) | Value::Null, Value::Array(own)) => {
            let merged = lists(last, items(wanted), own, within);
            if wanted.is_null() && merged.is_empty() {
                Value::Null
            } else {
                merged.into()
            }
        }
        (Value::Null, _) => Value::Null,
        _ if covers(live, wanted, within) => live.clone(),
        _ => wanted.clone(),
    }
}

fn lists(last: &Value, wanted: &[Value], live: &[Value], within: &str) -> Vec<Value> {
    let Some(key) = key_of(&[wanted, live]).filter(|_| !last.is_array()) else {
        return unnamed(last, wanted, live, within);
    };
    let find =
        |list: &[Value], item: &Value| list.iter().find(|known| known[key] == item[key]).cloned();
    let last = |item: &Value| &last[item[key].as_str().unwrap_or_default()];
    let merge = |item: &Value| match (find(wanted, item), find(live, item)) {
        // A variable or a volume is one thing, so another's source for it cannot stay beside the file's.
        (Some(new), Some(old))
            if ["env", "volumes"].contains(&within) && !covers(&old, &new, within) =>
        {
            Some(new)
        }
        (Some(new), Some(old)) => Some(three_way(last(item), &new, &old, within)),
        // The file says which groups there are.
        (None, old) => old.filter(|_| last(item).is_null() && key != "groupName"),
        (new, None) => new,
    };
    let shared = live.iter().filter(|item| find(wanted, item).is_some());
    if shared
        .map(|item| &item[key])
        .eq(wanted.iter().map(|item| &item[key]))
    {
        return live.iter().filter_map(merge).collect();
    }
    wanted
        .iter()
        .chain(live.iter().filter(|item| find(wanted, item).is_none()))
        .filter_map(merge)
        .collect()
}

fn unnamed(last: &Value, wanted: &[Value], live: &[Value], within: &str) -> Vec<Value> {
    let is_dropped =
        |item: &Value| items(last).contains(&fingerprint(item).into()) && !wanted.contains(item);
    if within == "tolerations" {
        // Kueue adds those of a flavour.
        let missing = wanted.iter().filter(|item| !live.contains(item));
        return live
            .iter()
            .filter(|item| !is_dropped(item))
            .chain(missing)
            .cloned()
            .collect();
    }
    let is_unedited = last.is_null() || *last == shape(&wanted.into());
    if live == wanted || (is_unedited && covers(&live.into(), &wanted.into(), within)) {
        live.to_vec()
    } else {
        wanted.to_vec()
    }
}

/// What to apply: the fields that are `wanted`, with each list as it was merged.
pub(crate) fn narrow(wanted: &Value, merged: &Value) -> Value {
    match (wanted, merged) {
        (Value::Object(wanted), Value::Object(merged)) => wanted
            .iter()
            .filter_map(|(key, value)| Some((key.clone(), narrow(value, merged.get(key)?))))
            .collect(),
        _ => merged.clone(),
    }
}

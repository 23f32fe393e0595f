//! The shape of a TPU slice.

use serde_json::{Map, Value};

/// Each with the cores of one chip, and the most chips that it has on a lone host.
const GENERATIONS: [(&str, u32, u32); 6] = [
    ("v2", 2, 4),
    ("v3", 2, 4),
    ("v4", 2, 4),
    ("v5p", 2, 4),
    ("v5litepod", 1, 8),
    ("v6e", 1, 8),
];
/// In a slice of several hosts.
const CHIPS_PER_HOST: u32 = 4;
const MAX_CHIPS: u32 = 1 << 16;

#[derive(Debug, PartialEq)]
pub(crate) struct Slice {
    /// As in `acceleratorType`: `v4-32`.
    pub(crate) name: String,
    pub(crate) hosts: u32,
    pub(crate) chips_per_host: u32,
    /// Its size is a whole number of chips and hosts.
    pub(crate) is_whole: bool,
}

type Problem = (&'static str, String);

fn generation(key: &'static str, typed: &str) -> Result<(u32, u32), Problem> {
    let name = typed.replacen("tpu", "v", 1);
    if name == "v7x" {
        return Err((
            key,
            "the TPU API has no v7x, which Google offers only through Compute Engine and GKE"
                .into(),
        ));
    }
    let known = GENERATIONS
        .iter()
        .find(|(known, ..)| *known == name)
        .map(|(_, cores, alone)| (*cores, *alone));
    known.ok_or_else(|| {
        (
            key,
            format!(
                "`{typed}` is not a TPU generation; there are {}",
                GENERATIONS.map(|(name, ..)| name).join(", ")
            ),
        )
    })
}

fn number(text: &str) -> Option<u32> {
    text.parse()
        .ok()
        .filter(|number| (1..=MAX_CHIPS).contains(number) && !text.starts_with('+'))
}

impl Slice {
    /// The error names the key that is wrong.
    pub(crate) fn of(node: &Map<String, Value>) -> Result<Self, Problem> {
        match (node.get("acceleratorType"), node.get("acceleratorConfig")) {
            (Some(_), Some(_)) => Err((
                "acceleratorConfig",
                "give `acceleratorType` or `acceleratorConfig`, not both".into(),
            )),
            (Some(typed), None) => Self::of_type(typed.as_str().unwrap_or_default()),
            (None, config) => Self::of_config(config.unwrap_or(&Value::Null)),
        }
    }

    pub(crate) fn of_type(name: &str) -> Result<Self, Problem> {
        const KEY: &str = "acceleratorType";
        let malformed = || {
            (
                KEY,
                format!("`{name}` is not a generation and a size, such as `v4-8` or `v6e-16`"),
            )
        };
        let (prefix, size) = name
            .split_once('-')
            .and_then(|(prefix, size)| Some((prefix, number(size)?)))
            .ok_or_else(malformed)?;
        let (cores, alone) = generation(KEY, prefix)?;
        let chips = size.div_ceil(cores);
        let chips_per_host = if chips <= alone {
            chips
        } else {
            CHIPS_PER_HOST
        };
        Ok(Self {
            name: name.to_owned(),
            hosts: chips.div_ceil(chips_per_host),
            chips_per_host,
            is_whole: size % (cores * chips_per_host) == 0,
        })
    }

    fn of_config(config: &Value) -> Result<Self, Problem> {
        const KEY: &str = "acceleratorConfig";
        let (Some(kind), Some(topology)) = (config["type"].as_str(), config["topology"].as_str())
        else {
            return Err((KEY, "it needs a `type` and a `topology`".into()));
        };
        let prefix = if kind == "V5LITE_POD" {
            "v5litepod".to_owned()
        } else {
            kind.to_lowercase()
        };
        if !kind.starts_with('V') {
            return Err((
                KEY,
                format!("`{kind}` is not a type such as `V4` or `V5LITE_POD`"),
            ));
        } else if prefix == "v2" || prefix == "v3" {
            return Err((
                KEY,
                format!("a {kind} takes `acceleratorType`, and no topology"),
            ));
        }
        let sides: Option<Vec<_>> = topology.split('x').map(number).collect();
        let chips = sides
            .filter(|sides| matches!(sides.len(), 2 | 3))
            .and_then(|sides| sides.into_iter().try_fold(1u32, u32::checked_mul));
        let chips = chips.filter(|chips| *chips <= MAX_CHIPS / 2).ok_or((
            KEY,
            format!("`{topology}` is not a topology such as `2x4` or `2x2x2`"),
        ))?;
        Self::of_type(&format!("{prefix}-{}", chips * generation(KEY, &prefix)?.0))
    }

    /// The resource that only the first host has, by which a program finds a whole slice.
    pub(crate) fn head_resource(&self) -> String {
        format!("TPU-{}-head", self.name)
    }
}

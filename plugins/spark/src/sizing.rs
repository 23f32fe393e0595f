//! How large each node is. The arithmetic is that of `ray.util.spark`, so the sizes agree to the byte.

use std::collections::BTreeMap;

use raylift_sdk::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};

use crate::config::{Config, MASTERS, is_local, is_supported};

const GIB: u64 = 1 << 30;
/// Of a computer's memory, the rest is left to the system and to Spark.
const USABLE: f64 = 0.8;
const STORE_BY_DEFAULT: f64 = 0.3;
const STORE_AT_MOST: f64 = 0.8;
const SMALLEST_STORE: u64 = 75 << 20;

pub(crate) type Resources = BTreeMap<String, f64>;

/// In the names of Ray's resources.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct Size {
    #[serde(rename = "CPU")]
    pub(crate) cpus: u64,
    #[serde(rename = "GPU")]
    pub(crate) gpus: u64,
    pub(crate) memory: u64,
    pub(crate) object_store_memory: u64,
}

pub(crate) struct Sizer<'a> {
    config: &'a Config,
    shape: &'a Shape,
    /// Each with its hint.
    pub(crate) warnings: Vec<String>,
    /// Advice on sizes that work, but could be better.
    pub(crate) notes: Vec<String>,
}

fn invalid(message: String, hint: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidConfig, message).hint(hint)
}

fn version(text: &str) -> Vec<u32> {
    text.split(|c: char| !c.is_ascii_digit())
        .map_while(|number| number.parse().ok())
        .collect()
}

fn gib(bytes: u64) -> String {
    format!("{:.1} GiB", bytes as f64 / GIB as f64)
}

fn given(resources: &Resources, name: &str) -> Option<u64> {
    resources.get(name).map(|amount| *amount as u64)
}

/// The driver's computer, or an executor's.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Computer {
    pub(crate) host: String,
    /// Only of the driver, as executors reach it.
    pub(crate) ip: String,
    pub(crate) python: String,
    pub(crate) ray: Option<String>,
    pub(crate) cpus: u64,
    pub(crate) gpus: u64,
    /// A variable gave `gpus`.
    pub(crate) gpus_told: bool,
    pub(crate) memory: u64,
    pub(crate) shared_memory: u64,
    /// The object store may be larger than `/dev/shm`.
    pub(crate) slow_storage: bool,
}

#[derive(Debug, Clone, Deserialize)]
pub(crate) struct Executor {
    pub(crate) cpus: u64,
    pub(crate) gpus: u64,
    pub(crate) age_s: f64,
}

/// Until an executor has been measured, it has only `age_s` and perhaps `error`.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Shape {
    pub(crate) age_s: f64,
    pub(crate) error: Option<String>,
    pub(crate) master: String,
    pub(crate) version: String,
    pub(crate) databricks: Option<String>,
    pub(crate) dynamic: bool,
    /// Spark would copy a long task, and kill the first once the copy has ended.
    pub(crate) speculates: bool,
    pub(crate) task_cpus: f64,
    pub(crate) task_gpus: f64,
    pub(crate) executor_memory: u64,
    pub(crate) driver: Computer,
    pub(crate) worker: Computer,
    pub(crate) executors: Vec<Executor>,
}

impl Shape {
    /// Why a task cannot ask for CPUs and GPUs of its own, if it cannot.
    pub(crate) fn lacks_stages(&self) -> Option<String> {
        let needs = |least: &[u32], words: &str| {
            (version(&self.version).as_slice() < least)
                .then(|| format!("{words}, and this is {}", self.version))
        };
        match () {
            () if is_local(&self.master) => Some("Spark has none in local mode".into()),
            () if self
                .databricks
                .as_deref()
                .is_some_and(|runtime| version(runtime) >= vec![12]) =>
            {
                None
            }
            () if self.master == "yarn" && !self.dynamic => needs(
                &[3, 5, 1],
                "on YARN without dynamic allocation it takes Spark 3.5.1",
            ),
            () => needs(&[3, 4], "it takes Spark 3.4"),
        }
    }

    /// How many such workers the executors can run at once.
    pub(crate) fn slots(&self, size: &Size) -> u64 {
        let fractional = self.lacks_stages().is_some() && self.task_gpus > 0.0;
        let gpus = if fractional {
            self.task_gpus
        } else {
            size.gpus as f64
        };
        // With no GPU asked for, the quotient is infinite or not a number, and `min` passes over it.
        self.executors
            .iter()
            .map(|found| ((found.cpus / size.cpus) as f64).min(found.gpus as f64 / gpus) as u64)
            .sum()
    }

    /// The CPUs and GPUs of the largest executor. With dynamic allocation there may be none just now.
    fn largest_executor(&self) -> Option<(u64, u64)> {
        self.executors
            .iter()
            .map(|found| (found.cpus, found.gpus))
            .max()
    }

    /// A discovery script may declare GPUs that `nvidia-smi` does not show.
    fn gpus_of_a_computer(&self) -> u64 {
        let declared = self.largest_executor().filter(|_| !self.worker.gpus_told);
        self.worker.gpus.max(declared.map_or(0, |(_, gpus)| gpus))
    }
}

impl<'a> Sizer<'a> {
    pub(crate) fn new(config: &'a Config, shape: &'a Shape) -> Result<Self> {
        if !is_supported(&shape.master) {
            return Err(Error::new(
                ErrorKind::Other,
                format!("Ray cannot run on the master `{}`", shape.master),
            )
            .hint(MASTERS));
        }
        if version(&shape.version) < vec![3, 3] {
            return Err(Error::new(
                ErrorKind::Other,
                format!("Ray needs Spark 3.3, and this is {}", shape.version),
            ));
        }
        if shape.speculates {
            let message = "with `spark.speculation.task.duration.threshold`, Spark would end each worker as a slow task";
            return Err(Error::new(ErrorKind::Other, message).hint("make the session without it"));
        }
        let mut warnings = Vec::new();
        if config.master().is_none()
            && config.session.is_none()
            && shape.master.starts_with("local")
        {
            warnings.push("no master is set, so Spark runs on this computer alone".into());
        }
        if shape.task_gpus > 0.0 && shape.lacks_stages().is_none() {
            warnings.push(format!(
                "`spark.task.resource.gpu.amount` is {}, so every Spark job holds GPUs that Ray could use; set it to 0",
                shape.task_gpus
            ));
        }
        Ok(Self {
            config,
            shape,
            warnings,
            notes: Vec::new(),
        })
    }

    /// The heap and the object store, out of a node's share of the memory and of `/dev/shm`.
    fn memory(
        &mut self,
        computer: &Computer,
        (share, shared): (f64, f64),
        resources: &Resources,
        head: bool,
    ) -> (u64, u64) {
        let name = self.config.name_of("object_store_memory", head);
        let asked = given(resources, "object_store_memory").filter(|bytes| *bytes > 0);
        let wanted = asked.map_or(share * STORE_BY_DEFAULT, |bytes| bytes as f64);
        let fitted = if computer.slow_storage {
            wanted
        } else {
            wanted.min(shared)
        }
        .min(share * STORE_AT_MOST);
        let store = (fitted as u64).max(SMALLEST_STORE);
        let advice = match () {
            () if fitted == shared && (asked.is_some() || fitted < store as f64) => Some(format!(
                "`/dev/shm` on `{}` is too small for more; enlarge it",
                computer.host
            )),
            () if fitted < wanted && asked.is_some() => Some(format!(
                "it may have 80% of the node's memory; lower {name}"
            )),
            () if fitted < SMALLEST_STORE as f64 => {
                Some(format!("Ray takes no less; raise {name}"))
            }
            () => None,
        };
        let node = if head { "the head" } else { "a worker" };
        self.warnings.extend(advice.map(|advice| {
            format!(
                "the object store of {node} has {} MiB: {advice}",
                store >> 20
            )
        }));
        (
            given(resources, "memory").unwrap_or((share - store as f64) as u64),
            store,
        )
    }

    pub(crate) fn head(&mut self, resources: &Resources) -> Size {
        let driver = &self.shape.driver;
        let or_all =
            |name, all| given(resources, name).unwrap_or(if self.config.global { all } else { 0 });
        let (cpus, gpus) = (or_all("CPU", driver.cpus), or_all("GPU", driver.gpus));
        let (memory, object_store_memory) =
            if cpus + gpus == 0 && !resources.contains_key("object_store_memory") {
                // No task runs there, and the driver needs its memory.
                (given(resources, "memory").unwrap_or(GIB), GIB)
            } else {
                self.memory(
                    driver,
                    (
                        driver.memory as f64 * USABLE,
                        driver.shared_memory as f64 * USABLE,
                    ),
                    resources,
                    true,
                )
            };
        Size {
            cpus,
            gpus,
            memory,
            object_store_memory,
        }
    }

    fn cpus_and_gpus(&mut self, resources: &Resources) -> Result<(u64, u64)> {
        let (shape, [cpu_name, gpu_name]) = (
            self.shape,
            ["CPU", "GPU"].map(|name| self.config.name_of(name, false)),
        );
        let asked =
            given(resources, "CPU").map(|cpus| (cpus, given(resources, "GPU").unwrap_or(0)));
        if let Some(why) = shape.lacks_stages() {
            let task = ((shape.task_cpus as u64).max(1), shape.task_gpus as u64);
            return match asked.filter(|asked| *asked != task || self.config.session.is_some()) {
                None => Ok(task),
                Some(_) => Err(invalid(
                    format!(
                        "a worker's CPUs and GPUs can be chosen only with stage-level scheduling: {why}"
                    ),
                    format!(
                        "leave out {cpu_name} and {gpu_name}; a worker then has the {} of `spark.task.cpus` and the {} of `spark.task.resource.gpu.amount`",
                        task.0, task.1
                    ),
                )),
            };
        }
        let computer = (shape.worker.cpus, shape.gpus_of_a_computer());
        let executor = shape.largest_executor().unwrap_or(computer);
        let (cpus, gpus) = asked.unwrap_or((
            computer.0.min(executor.0).max(1),
            computer.1.min(executor.1),
        ));
        for (what, name, wanted, has, setting) in [
            ("CPUs", &cpu_name, cpus, executor.0, "spark.executor.cores"),
            (
                "GPUs",
                &gpu_name,
                gpus,
                executor.1,
                "spark.executor.resource.gpu.amount",
            ),
        ] {
            if wanted > has {
                let message =
                    format!("a worker asks for {wanted} {what}, and an executor has {has}");
                return Err(invalid(
                    message,
                    format!("lower {name}, or raise `{setting}`"),
                ));
            }
        }
        if asked.is_none() && (cpus, gpus) != computer {
            self.notes.push(format!("a worker gets {cpus} of the {} CPUs and {gpus} of the {} GPUs of `{}`, as an executor has; to use them all, raise `spark.executor.cores` and `spark.executor.resource.gpu.amount`",
                computer.0, computer.1, shape.worker.host
            ));
        }
        Ok((cpus, gpus))
    }

    /// How many workers share the memory of one computer.
    fn sharers(&self, cpus: u64, gpus: u64) -> Result<u64> {
        let (computer, has_gpus) = (&self.shape.worker, self.shape.gpus_of_a_computer());
        for (what, wanted, has, variable) in [
            ("CPU", cpus, computer.cpus, "CPU_CORES"),
            ("GPU", gpus, has_gpus, "GPU_NUM"),
        ] {
            if wanted > has {
                let name = self.config.name_of(what, false);
                return Err(invalid(
                    format!(
                        "a worker asks for {wanted} {what}s, and `{}` has {has}",
                        computer.host
                    ),
                    format!(
                        "lower {name}, or give the true number in `spark.executorEnv.RAY_ON_SPARK_WORKER_{variable}`"
                    ),
                ));
            }
        }
        Ok((computer.cpus / cpus).min(has_gpus.checked_div(gpus).unwrap_or(u64::MAX)))
    }

    pub(crate) fn worker(&mut self, resources: &Resources) -> Result<Size> {
        let (cpus, gpus) = self.cpus_and_gpus(resources)?;
        let (computer, sharers) = (&self.shape.worker, self.sharers(cpus, gpus)?);
        let share = |bytes: u64| (bytes as f64 / sharers as f64 * USABLE).trunc();
        let (memory, store) = self.memory(
            computer,
            (share(computer.memory), share(computer.shared_memory)),
            resources,
            false,
        );
        let name = |resource| self.config.name_of(resource, false);

        let needed = sharers
            .saturating_mul(memory.saturating_add(store))
            .saturating_add(self.shape.executor_memory);
        if needed as f64 > computer.memory as f64 * USABLE {
            // Ray's own default sizes pass 80% too.
            let list = if needed > computer.memory {
                &mut self.warnings
            } else {
                &mut self.notes
            };
            list.push(format!("an executor and its workers may take {} of the {} of `{}`; to stay under 80%, lower {} or {}",
                gib(needed),
                gib(computer.memory),
                computer.host,
                name("memory"),
                name("object_store_memory")
            ));
        }
        let more_cpus = if self.shape.lacks_stages().is_some() {
            "`spark.task.cpus`".into()
        } else {
            name("CPU")
        };
        let lacks = [
            (cpus < 4).then(|| format!("a worker has under 4 CPUs ({cpus}); raise {more_cpus}")),
            (memory < 10 * GIB).then(|| {
                let store = name("object_store_memory");
                format!("a worker has under 10 GiB of heap ({}); use fewer, larger workers or larger computers, or lower {store}", gib(memory))
            }),
        ];
        let lacks: Vec<_> = lacks.into_iter().flatten().collect();
        if self.config.strict_mode && !lacks.is_empty() {
            return Err(invalid(
                lacks.join("\n"),
                "without `strict_mode`, this is only a note",
            ));
        }
        self.notes.extend(lacks);
        Ok(Size {
            cpus,
            gpus,
            memory,
            object_store_memory: store,
        })
    }
}

//! The user's jobs that raylift has submitted, as one `squeue` lists them.

use raylift_sdk::{MachineState, Result, Tags, tag};

use crate::site::Site;

const ENDED: [(&str, &str); 9] = [
    ("BOOT_FAIL", "its node did not boot"),
    ("CANCELLED", "it was cancelled"),
    ("COMPLETED", "it has ended"),
    ("DEADLINE", "it has missed its deadline"),
    ("FAILED", "it has failed"),
    ("NODE_FAIL", "its node has failed"),
    ("OUT_OF_MEMORY", "it ran out of memory"),
    ("PREEMPTED", "it was preempted"),
    ("TIMEOUT", "it has reached its time limit"),
];
/// Reasons for which a job waits until it is changed.
const HOPELESS: [&str; 6] = [
    "AccountNotAllowed",
    "BadConstraints",
    "DependencyNeverSatisfied",
    "InvalidAccount",
    "InvalidQOS",
    "QOSNotAllowed",
];

/// One node of a running job, as the job describes it.
pub(crate) struct Share {
    index: u64,
    pub(crate) node: String,
    pub(crate) ip: String,
    /// Of its SSH server. The next three are for the GCS, the dashboard and the client server.
    pub(crate) port: u16,
    pub(crate) cpus: u64,
    pub(crate) memory_mib: u64,
    pub(crate) gpus: u64,
    pub(crate) has_terminals: bool,
}

#[derive(Default)]
pub(crate) struct Job {
    pub(crate) id: String,
    state: String,
    reason: String,
    partition: String,
    is_requeued: bool,
    pub(crate) seconds_left: Option<u64>,
    pub(crate) limit_seconds: Option<u64>,
    start: String,
    nodes: usize,
    pub(crate) tags: Tags,
    pub(crate) shares: Vec<Share>,
    /// By raylift.
    is_cancelled: bool,
    /// The limit that it is over, or the last line of its output.
    detail: String,
}

pub(crate) fn is_id(text: &str) -> bool {
    text.parse::<u64>().is_ok()
}

/// From `[DAYS-][HOURS:]MINUTES:SECONDS`. None for `UNLIMITED` and the like.
pub(crate) fn seconds(text: &str) -> Option<u64> {
    let (days, rest) = text.split_once('-').unwrap_or(("0", text));
    let add = |sum: u64, part: &str| Some(sum * 60 + u64::from(part.parse::<u32>().ok()?));
    Some(u64::from(days.parse::<u32>().ok()?) * 86_400 + rest.split(':').try_fold(0, add)?)
}

impl Share {
    fn read(line: &str) -> Option<Self> {
        let [index, node, ip, port, cpus, memory_mib, gpus, terminals] =
            Vec::from_iter(line.split(' '))[..]
        else {
            return None;
        };
        Some(Self {
            index: index.parse().ok()?,
            node: node.to_owned(),
            ip: ip.to_owned(),
            port: port.parse().ok().filter(|port| *port < u16::MAX - 3)?,
            cpus: cpus.parse().ok()?,
            memory_mib: memory_mib.parse().ok()?,
            gpus: gpus.parse().ok()?,
            has_terminals: terminals == "yes",
        })
    }
}

impl Job {
    fn read(line: &str) -> Self {
        let fields: Vec<_> = line.split('|').map(str::trim).collect();
        let field = |index: usize| fields.get(index).copied().unwrap_or_default();
        Self {
            id: field(0).to_owned(),
            state: field(1).to_owned(),
            reason: field(2).to_owned(),
            partition: field(3).to_owned(),
            is_requeued: field(4) != "0",
            seconds_left: seconds(field(5)),
            limit_seconds: seconds(field(6)),
            start: field(7).to_owned(),
            nodes: field(8).parse().unwrap_or(1),
            ..Self::default()
        }
    }

    /// Empty where it has none.
    pub(crate) fn tag(&self, key: &str) -> &str {
        self.tags.get(key).map_or("", String::as_str)
    }

    pub(crate) fn is_head(&self) -> bool {
        self.tag(tag::KIND) == "head"
    }

    pub(crate) fn has_ended(&self) -> bool {
        ENDED.iter().any(|(state, _)| *state == self.state)
    }

    /// Whether it is a node, or may become one.
    pub(crate) fn is_live(&self) -> bool {
        !matches!(
            self.machine_state().0,
            MachineState::Failed | MachineState::Terminating
        )
    }

    /// Whether the scheduler is yet to look at it.
    pub(crate) fn is_unseen(&self) -> bool {
        self.state == "PENDING" && self.reason == "None"
    }

    /// Whether the scheduler has looked at it and left it waiting.
    pub(crate) fn must_wait(&self) -> bool {
        self.state == "PENDING" && self.reason != "None"
    }

    /// Slurm gives these reasons also where nodes are down, or where another of its partitions would do.
    fn is_over_partition_limit(&self) -> bool {
        let most_nodes = || {
            self.detail
                .strip_suffix(" nodes")?
                .rsplit(['-', ' '])
                .next()?
                .parse::<usize>()
                .ok()
        };
        match self.reason.as_str() {
            _ if self.partition.contains(',') => false,
            "PartitionNodeLimit" => most_nodes().is_some_and(|most| self.nodes > most),
            other => ["PartitionTimeLimit", "PartitionConfig"].contains(&other),
        }
    }

    /// Why it can never start, if that is so.
    pub(crate) fn obstacle(&self) -> Option<String> {
        let reason = self.reason.as_str();
        let is_own_limit = reason.starts_with("QOSMin")
            || (reason.contains("Max")
                && (reason.contains("PerJob") || reason.contains("PerNode")));
        let detail = match self.detail.as_str() {
            "" => String::new(),
            detail => format!(": the partition {detail}"),
        };
        (self.state == "PENDING"
            && (is_own_limit || self.is_over_partition_limit() || HOPELESS.contains(&reason)))
        .then(|| format!("its job can never start ({reason}){detail}"))
    }

    pub(crate) fn machine_state(&self) -> (MachineState, String) {
        let ending = ENDED.iter().find(|(state, _)| *state == self.state);
        let (state, words) = match self.state.as_str() {
            "COMPLETING" if self.is_cancelled => (MachineState::Terminating, "it is ending".into()),
            _ if self.is_requeued => (MachineState::Failed, "it was requeued".into()),
            _ if let Some((_, words)) = ending => {
                let said = (!self.detail.is_empty()).then(|| format!(": {}", self.detail));
                (
                    MachineState::Failed,
                    format!("{words}{}", said.unwrap_or_default()),
                )
            }
            _ if let Some(obstacle) = self.obstacle() => (MachineState::Failed, obstacle),
            _ if self.tag(tag::NAME).is_empty() => (
                MachineState::Failed,
                "its files in the home directory are gone".into(),
            ),
            "COMPLETING" => (MachineState::Failed, "it is ending".into()),
            "PENDING" if self.start.starts_with(|c: char| c.is_ascii_digit()) => {
                let start = self.start.replace('T', " ");
                (
                    MachineState::Queued,
                    format!(
                        "waiting ({}), and expected to start at {start}",
                        self.reason
                    ),
                )
            }
            "PENDING" if self.must_wait() => {
                (MachineState::Queued, format!("waiting ({})", self.reason))
            }
            "PENDING" => (MachineState::Queued, "waiting".into()),
            "RUNNING" if self.shares.len() >= self.nodes => (MachineState::Running, String::new()),
            "RUNNING" => (MachineState::Pending, "it is starting".into()),
            // A node that is being powered up may take longer than any timeout.
            "CONFIGURING" => (MachineState::Queued, "its node is booting".into()),
            other => (
                MachineState::Unknown,
                format!("it is {}", other.to_lowercase()),
            ),
        };
        (state, format!("job {}: {words}", self.id))
    }
}

/// A job that has ended is listed as failed until raylift has cancelled it, or Slurm has forgotten it.
pub(crate) fn read_all(printed: &str) -> Vec<Job> {
    let mut jobs = Vec::<Job>::new();
    for line in printed.lines() {
        let (label, rest) = line.split_once(' ').unwrap_or((line, ""));
        match (label, jobs.last_mut()) {
            ("job", _) => jobs.push(Job::read(rest)),
            ("tags", Some(job)) => job
                .tags
                .extend(serde_json::from_str::<Tags>(rest).unwrap_or_default()),
            ("host", Some(job)) => job.shares.extend(Share::read(rest)),
            ("cancelled", Some(job)) => job.is_cancelled = true,
            ("detail", Some(job)) => rest.clone_into(&mut job.detail),
            _ => {}
        }
    }
    jobs.retain(|job| !job.has_ended() || !(job.is_cancelled || job.tag(tag::NAME).is_empty()));
    jobs.iter_mut()
        .for_each(|job| job.shares.sort_by_key(|share| share.index));
    jobs
}

pub(crate) fn list(site: &Site) -> Result<Vec<Job>> {
    Ok(read_all(&site.run("list", &[site.public_key])?))
}

pub(crate) fn cancel(site: &Site, jobs: &[&Job]) -> Result<()> {
    for some in jobs.chunks(1000) {
        site.run(
            "cancel",
            &Vec::from_iter(some.iter().map(|job| job.id.as_str())),
        )?;
    }
    Ok(())
}

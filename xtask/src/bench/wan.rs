//! A client behind a slow link, and real sshd hosts that share a fast network.

use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use raylift_rig::{Hosts, SlowLink, User, bytes_sent, checkout, sh};
use serde_json::{Value, json};

use super::ssh::{NODES, ray_up, reset, with_workers};
use super::{Table, Target, line, median, medians, seconds};

const MEGABITS: u32 = 20;
const ROUND_TRIP: Duration = Duration::from_millis(80);
/// Slow enough that two cores can encrypt and hash for 32 hosts at once.
const HOST_MEGABITS: u32 = 40;

struct Wan<'a> {
    user: &'a User,
    hosts: Hosts,
    table: &'a mut Table,
}

impl Wan<'_> {
    fn time(&self, words: &str) -> Result<f64> {
        seconds(&mut line(self.user, words))
    }

    /// The megabytes that a command sends, and its seconds.
    fn measure(&self, words: &str) -> Result<[f64; 2]> {
        let (before, took) = (bytes_sent(), self.time(words)?);
        Ok([(bytes_sent() - before) as f64 / 1e6, took])
    }

    fn describe(&self, cluster: Value, hosts: usize, mount: Option<&str>) -> Value {
        let mut cluster = with_workers(&self.hosts, cluster, hosts - 1);
        if let Some(source) = mount {
            cluster["file_mounts"] = json!({"~/mount": source});
        }
        self.user.describe(&cluster);
        cluster
    }

    fn without_ray(&self, hosts: usize, mount: Option<&str>) {
        self.describe(self.hosts.traced_cluster("c"), hosts, mount);
    }

    fn remove_mounts(&self) {
        sh("rm -rf /run/rig/*/home/{mount,.local/state/raylift/uploads}");
    }

    fn down(&self) -> Result<()> {
        self.time("raylift down c.yaml -y")
            .map(|_| self.remove_mounts())
    }

    fn spread(&mut self) -> Result<()> {
        const HOSTS: usize = 32;
        self.user.sh("mkdir large; for part in {1..10}; do head -c 20000000 /dev/urandom >large/$part; done").ok();
        self.without_ray(HOSTS, None);
        self.time("raylift up c.yaml -y")?;
        self.time("raylift rsync-up c.yaml large/ ~/mount")?;
        self.hosts[..HOSTS]
            .iter()
            .for_each(|host| host.limit_rate(Some(HOST_MEGABITS)));
        let copy = format!(
            "cat large/* | ssh -i {} -oStrictHostKeyChecking=no rig@{} 'cat >/dev/null'",
            Hosts::KEY,
            self.hosts[1].ip
        );
        let one = seconds(self.user.program("bash").args(["-c", &copy]))?;
        let all = self.time("raylift rsync-up c.yaml large/ ~/mount --all-nodes")?;
        self.hosts[..HOSTS]
            .iter()
            .for_each(|host| host.limit_rate(None));
        self.user.sh(&format!("set -e; for host in {{1..{HOSTS}}}; do diff -r large /run/rig/$host/home/mount; done; rm -r large")).ok();
        self.table.row(
            "200 MB from the head to 31 hosts",
            "s",
            all,
            ("one copy", one),
            Target::Within(3.0),
        );
        self.down()
    }

    fn launches(&mut self) -> Result<()> {
        self.describe(self.hosts.ray_cluster("c"), NODES as usize, None);
        let launch = |is_first| {
            reset(&self.hosts);
            if is_first {
                sh("rm -rf /run/rig/*/home/.cache/raylift");
            }
            let measured = self.measure("raylift up c.yaml -y")?;
            self.down().map(|()| measured)
        };
        let [first, first_time, later, later_time] = medians(3, || {
            let ([first, first_time], [later, later_time]) = (launch(true)?, launch(false)?);
            Ok([first, first_time, later, later_time])
        })?;
        let binary = fs_err::metadata(self.user.command(&[]).get_program())?.len() as f64 / 1e6;
        self.table.row(
            "a first launch sends",
            "MB",
            first,
            ("the binary", binary),
            Target::Under(12.0),
        );
        self.table.row(
            "and takes",
            "s",
            first_time,
            ("a later launch", later_time),
            Target::Within(1.1),
        );
        self.table.row(
            "a later launch sends",
            "MB",
            later,
            ("the first", first),
            Target::Under(1.0),
        );
        Ok(())
    }

    /// The nodes download uv and the packages from an index on their own network.
    fn environment(&mut self) -> Result<()> {
        let head = &self.hosts[0];
        self.user
            .write("made-up", "pip 1\nray 99.0.0\nalpha 1 beta\nbeta 1\n");
        self.user.write("no-uv-for", "");
        let mut index = self.user.program("nsenter");
        index.args(["--net", "--target", &head.pid(), "python3"]);
        index
            .arg(checkout().join("tests/stand-ins/index.py"))
            .arg(std::env::var("RAYLIFT_TEST_UV")?);
        let mut index = index.stderr(Stdio::null()).spawn()?;
        let launch = |environment: Value| {
            let mut cluster = self.hosts.traced_cluster("c");
            cluster["raylift"]["environment"] = environment;
            self.describe(cluster, 8, None);
            let words = format!(
                "env UV_DEFAULT_INDEX=http://{}:8000/simple raylift up c.yaml -y",
                head.ip
            );
            let [sent, _] = self.measure(&words)?;
            let has_package = self.user.run("exec c.yaml --all-nodes alpha").status == Some(0);
            self.down().map(|()| (sent, has_package))
        };
        self.user.write("requirements.txt", "alpha\n");
        let wanted = json!({"ray": "99.0.0", "requirements": "requirements.txt"});
        // The first leaves the connections open, and the autoscaler on the head.
        let [_, (without, had), (with, has)] = [
            launch(json!(false))?,
            launch(json!(false))?,
            launch(wanted)?,
        ];
        index.kill().and_then(|()| index.wait())?;
        ensure!(has && !had, "the environment was not installed");
        self.table.row(
            "an environment for 8 hosts sends",
            "MB",
            with - without,
            ("the launch without it", without),
            Target::Under(1.0),
        );
        Ok(())
    }

    fn mount_bytes(&mut self) -> Result<()> {
        let compressed = self
            .user
            .sh("tar -czf - project | wc -c")
            .ok()
            .stdout
            .trim()
            .parse::<f64>()?
            / 1e6;
        for hosts in [8, 100] {
            let launch = |mount| {
                self.without_ray(hosts, mount);
                let [sent, took] = self.measure("raylift up c.yaml -y")?;
                eprintln!("  ({hosts} hosts, mount {mount:?}: {sent:.2} MB in {took:.1} s)");
                if mount.is_some() {
                    self.user.sh(&format!("set -e; for host in {{1..{hosts}}}; do diff -r project /run/rig/$host/home/mount; done")).ok();
                }
                self.down().map(|()| sent)
            };
            // The first leaves the connections open, and the autoscaler on the head.
            let [_, without, with] = [launch(None)?, launch(None)?, launch(Some("project"))?];
            let what = format!("a mount for {hosts} hosts sends");
            self.table.row(
                &what,
                "MB",
                with - without,
                ("its tar.gz", compressed),
                Target::Within(1.2),
            );
        }
        Ok(())
    }

    fn beside_ray(&mut self) -> Result<()> {
        // Ray's launcher leaves one of the listed workers out.
        let of_ray = self.describe(
            self.hosts.ray_cluster("r"),
            NODES as usize + 1,
            Some("./project"),
        );
        self.user.write("ray.yaml", of_ray.to_string());
        self.describe(self.hosts.ray_cluster("c"), NODES as usize, Some("project"));
        let [ours, theirs] = medians(3, || {
            reset(&self.hosts);
            sh("rm -rf /run/rig/*/home/.cache/raylift");
            let [sent, ours] = self.measure("raylift up c.yaml -y")?;
            self.down()?;
            reset(&self.hosts);
            let (before, theirs) = (bytes_sent(), ray_up(self.user)?);
            let of_ray = (bytes_sent() - before) as f64 / 1e6;
            eprintln!(
                "  (a round: raylift {sent:.1} MB in {ours:.1} s, Ray {of_ray:.1} MB in {theirs:.1} s)"
            );
            reset(&self.hosts);
            self.remove_mounts();
            Ok([ours, theirs])
        })?;
        self.table.row(
            "a first up of four nodes, 20 MB",
            "s",
            ours,
            ("ray up", theirs),
            Target::Faster(1.5),
        );
        Ok(())
    }

    /// The seconds from an edit until every host has it. `copy` starts what copies it.
    fn edit_arrives(&self, copy: impl FnOnce() -> Option<std::process::Child>) -> Result<f64> {
        let text = format!("edited at {:?}\n", Instant::now());
        self.user.write("many/500/50.py", &text);
        let (start, command) = (Instant::now(), copy());
        while !self.hosts[..NODES as usize]
            .iter()
            .all(|host| host.read("mount/500/50.py") == text)
        {
            ensure!(
                start.elapsed() < Duration::from_secs(100),
                "the edit has not arrived"
            );
            std::thread::sleep(Duration::from_millis(5));
        }
        let took = start.elapsed().as_secs_f64();
        if let Some(command) = command {
            raylift_rig::Outcome::from(command.wait_with_output()?).ok();
        }
        std::thread::sleep(Duration::from_secs(3));
        Ok(took)
    }

    fn edits(&mut self) -> Result<()> {
        for file in 0..100_000 {
            self.user.write(
                &format!("many/{}/{}.py", file / 100, file % 100),
                format!("value = {file}\n"),
            );
        }
        self.without_ray(NODES as usize, Some("many"));
        let [sent, took] = self.measure("raylift up c.yaml -y")?;
        eprintln!("  (a launch with 100,000 small files: {sent:.1} MB in {took:.1} s)");
        let rsync = format!(
            "rsync -rlptz -e 'ssh -i {} -oStrictHostKeyChecking=no -oControlMaster=auto -oControlPath=/tmp/peer-%h -oControlPersist=20' many/ rig@{}:peer",
            Hosts::KEY,
            self.hosts[0].ip
        );
        let [by_sync, by_rsync] = medians(5, || {
            let by_sync = self.edit_arrives(|| Some(self.user.spawn("sync c.yaml")))?;
            Ok([
                by_sync,
                seconds(self.user.program("bash").args(["-c", &rsync]))?,
            ])
        })?;
        let mut watching = self.user.spawn("sync c.yaml --watch");
        std::thread::sleep(Duration::from_secs(5));
        let by_watch = (0..5)
            .map(|_| self.edit_arrives(|| None))
            .collect::<Result<_>>();
        watching.kill().and_then(|()| watching.wait())?;
        let peer = ("rsync, to one host", by_rsync);
        self.table.row(
            "an edit in 100,000 files, by sync",
            "s",
            by_sync,
            peer,
            Target::Under(1.0),
        );
        self.table.row(
            "by sync --watch",
            "s",
            median(by_watch?),
            peer,
            Target::Under(1.0),
        );
        sh("rm -rf /run/rig/1/home/peer");
        self.down()
    }

    /// With round trips that take longer than all of a command's own work, its time gives their number.
    fn round_trips(&mut self, link: &mut SlowLink) -> Result<()> {
        const LONG: Duration = Duration::from_secs(2);
        const COMMANDS: [(&str, f64); 3] = [
            ("up c.yaml -y", 8.0),
            ("status c.yaml", 6.0),
            ("exec c.yaml true", 4.0),
        ];
        let mut count = |cluster: Value, hosts| -> Result<Vec<f64>> {
            reset(&self.hosts);
            self.describe(cluster, hosts, None);
            self.time("raylift up c.yaml -y")?;
            link.set_round_trip(LONG);
            let times = COMMANDS.map(|(words, _)| self.time(&format!("raylift {words}")));
            link.set_round_trip(ROUND_TRIP);
            self.down()?;
            times
                .into_iter()
                .map(|time| Ok((time? / LONG.as_secs_f64()).floor()))
                .collect()
        };
        let with_ray = count(self.hosts.ray_cluster("c"), NODES as usize)?;
        let few = count(self.hosts.traced_cluster("c"), NODES as usize)?;
        let many = count(self.hosts.traced_cluster("c"), 100)?;
        for (at, (words, most)) in COMMANDS.into_iter().enumerate() {
            let what = format!(
                "round trips of {}",
                words.split(' ').next().unwrap_or_default()
            );
            self.table.row(
                &what,
                "",
                with_ray[at],
                ("the most allowed", most),
                Target::Within(1.0),
            );
            self.table.row(
                "  with no Ray, for 100 hosts",
                "",
                many[at],
                ("for 4 hosts", few[at]),
                Target::Within(1.0),
            );
        }
        Ok(())
    }
}

/// `RAYLIFT_BENCH_PARTS` may name some of the parts, with commas between them.
pub(super) fn wan(user: &User, table: &mut Table) -> Result<()> {
    let parts = std::env::var("RAYLIFT_BENCH_PARTS").ok();
    let wants = |part| {
        parts
            .as_ref()
            .is_none_or(|parts| parts.split(',').any(|named| named == part))
    };
    // The hosts' disks are in memory.
    sh("mount -o remount,size=16g,nr_inodes=0 /run");
    let mut wan = Wan {
        user,
        hosts: Hosts::start(100),
        table,
    };
    user.sh("mkdir -p project/{data,code}; for file in {1..90}; do head -c 200000 /dev/urandom >project/data/$file; done
        for file in {1..400}; do seq -f 'value_%g = 0' ${file}000 ${file}300 >project/code/$file.py; done")
    .ok();
    if wants("spread") {
        wan.spread()?;
    }
    sh("pkill -f '^ssh: .*mux' || true");
    let mut link = SlowLink::start(MEGABITS, ROUND_TRIP);
    for (part, run) in [
        ("launches", Wan::launches as fn(&mut _) -> _),
        ("environment", Wan::environment),
        ("mounts", Wan::mount_bytes),
        ("ray", Wan::beside_ray),
        ("edits", Wan::edits),
    ] {
        if wants(part) {
            run(&mut wan)?;
        }
    }
    if wants("round-trips") {
        wan.round_trips(&mut link)?;
    }
    Ok(())
}

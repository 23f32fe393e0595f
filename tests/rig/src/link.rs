//! A slow link between this computer and its [`Hosts`](crate::Hosts), which keep their fast network among themselves.

use std::io::{Read, Write};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use crate::sh;

/// The options of `tc` that limit an interface's rate.
pub(crate) fn rate_limit(megabits: u32) -> String {
    format!("root tbf rate {megabits}mbit burst 128k latency 100ms")
}

/// The bytes that this computer has sent to the hosts, with all headers.
pub fn bytes_sent() -> u64 {
    let table = std::fs::read_to_string("/proc/net/dev").unwrap();
    let sent = |name: &str| {
        let line = table
            .lines()
            .find_map(|line| line.trim().strip_prefix(name))?;
        line.split_whitespace().nth(8)?.parse().ok()
    };
    sent("wan:").or(sent("rig:")).unwrap()
}

pub struct SlowLink(Child);

impl SlowLink {
    /// The kernel limits the rate. Its `netem` may be missing, so a relay adds the delay.
    pub fn start(megabits: u32, round_trip: Duration) -> Self {
        let limit = rate_limit(megabits).replace("128k", "16k");
        sh(&format!(
            "set -e; address=$(ip -4 -br addr show rig | awk '{{print $3}}'); ip addr flush dev rig
            ip link add wan address 02:88:00:00:01:01 gso_max_segs 1 type veth peer name wan-near
            ip link add wan-far type veth peer name wan-port; ip link set wan-port master rig
            ip link set rig arp off; ip link set wan-near arp off up; ip link set wan-far arp off up
            ip link set wan-port up; ip addr add $address dev wan; ip link set wan up
            tc qdisc add dev wan {limit}; tc qdisc add dev wan-port {limit}
            for pid in /run/rig/*/pid; do nsenter --net --target $(<$pid) ip neigh flush all; done"
        ));
        let mut relay = Command::new("python3");
        relay.args(["-c", include_str!("link.py"), "wan-near", "wan-far"]);
        let mut link = Self(
            relay
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .spawn()
                .unwrap(),
        );
        link.set_round_trip(round_trip);
        link
    }

    pub fn set_round_trip(&mut self, round_trip: Duration) {
        let line = format!("{}\n", round_trip.as_secs_f64() / 2.0);
        self.0
            .stdin
            .as_mut()
            .unwrap()
            .write_all(line.as_bytes())
            .unwrap();
        self.0
            .stdout
            .as_mut()
            .unwrap()
            .read_exact(&mut [0])
            .unwrap();
    }
}

impl Drop for SlowLink {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

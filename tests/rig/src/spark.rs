//! A standalone Spark from the `pyspark` package: the master here, and a worker on each of two hosts.

use std::path::PathBuf;

use serde_json::Value;

use crate::{Hosts, Need, User, ray_venv, sh, until};

/// Tests start many Javas on few cores, and none runs for long.
const QUICK_JAVA: &str = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -XX:-UsePerfData";

pub struct Spark {
    pub hosts: Hosts,
}

fn packages() -> PathBuf {
    std::env::var_os(Spark::VARIABLE)
        .expect("the test needs the variable")
        .into()
}

impl Spark {
    pub const VARIABLE: &str = "RAYLIFT_TEST_PYSPARK";
    pub const MASTER: &str = "spark://10.88.0.1:7077";
    pub const NEEDS: [Need; 4] = [
        Need::Hosts,
        Need::Ray,
        Need::Program("java"),
        Need::Variable(Self::VARIABLE),
    ];

    /// Each worker has four cores, and two GPUs that a discovery script declares. Its executors run as
    /// another user, and cannot reach this computer's loopback.
    pub fn start() -> Self {
        let (venv, home) = (
            ray_venv().unwrap(),
            packages().join("pyspark").display().to_string(),
        );
        let hosts = Hosts::start_seeing(2, Some(&venv), false, Some(&packages()));
        let java = format!("env SPARK_HOME={home} JAVA_TOOL_OPTIONS='{QUICK_JAVA}'");
        let class = format!("{home}/bin/spark-class org.apache.spark.deploy");
        sh(&format!(
            r#"printf '%s\n' '#!/bin/sh' "echo '{{\"name\": \"gpu\", \"addresses\": [\"0\", \"1\"]}}'" >{0}/gpus; chmod 755 {0}/gpus
            {java} {class}.master.Master --host 10.88.0.1 </dev/null &>/run/rig/master.log &"#,
            Hosts::BIN
        ));
        let spark = Self { hosts };
        until("Spark's master listens", || !spark.master().is_null());
        let gpus = "-Dspark.worker.resource.gpu.amount=2 -Dspark.worker.resource.gpu.discoveryScript=/usr/local/bin/gpus";
        for host in spark.hosts.iter() {
            host.root(&format!(
                "cd /home/rig; setpriv --reuid rig --regid rig --clear-groups env -i HOME=/home/rig PATH={}/bin:/usr/bin:/bin \
                 RAY_ON_SPARK_WORKER_CPU_CORES=4 SPARK_WORKER_OPTS='{gpus}' {java} \
                 {class}.worker.Worker --cores 4 --memory 4g --work-dir /home/rig/work {} </dev/null &>worker.log &",
                venv.display(),
                Self::MASTER
            ));
        }
        until("Spark has its workers", || {
            spark.master()["aliveworkers"] == 2
        });
        spark
    }

    /// Returns a user Spark's programs and its Python package.
    pub fn install(user: &mut User) {
        let variables = [
            (
                "SPARK_HOME",
                packages().join("pyspark").display().to_string(),
            ),
            ("PYTHONPATH", packages().display().to_string()),
            ("JAVA_TOOL_OPTIONS", QUICK_JAVA.into()),
        ];
        user.variables
            .extend(variables.map(|(name, value)| (name.to_owned(), value)));
    }

    /// What the master's page says, or null.
    pub fn master(&self) -> Value {
        let get = r"exec 3<>/dev/tcp/10.88.0.1/8080 && printf 'GET /json/ HTTP/1.0\r\n\r\n' >&3 && cat <&3";
        let reply = sh(&format!("({get}) 2>/dev/null || true"));
        reply
            .split_once("\r\n\r\n")
            .and_then(|(_, body)| serde_json::from_str(body).ok())
            .unwrap_or_default()
    }

    /// The processes and directories of Ray nodes, here and on the hosts.
    pub fn leftovers(&self) -> Vec<String> {
        let find = "ps -eo stat=,args= | grep -E '^[^Z].*([r]aylet|[g]cs_server|[n]ode[.]py|[r]ay::|site-packages/[r]ay|_[_]controller|_[_]supervise)'
            ls -d /tmp/r[a]y-* /tmp/r[a]ylift-spark-* /tmp/r[a]y/session_2* 2>/dev/null; true";
        let found = self
            .hosts
            .iter()
            .map(|host| host.root(find))
            .chain([sh(find)])
            .collect::<String>();
        found
            .lines()
            .map(|line| line.chars().take(500).collect())
            .collect()
    }
}

//! A transport to a fake machine. It knows raylift's scripts by their text, and does what each would.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::plan::MachineState;
use raylift_core::text::Secret;
use raylift_plugin::machine::Machine;
use raylift_ray::gcs::Gcs;
use raylift_remote::scripts;
use raylift_remote::transport::{Dialed, Process, SSH_FAILED, Terminal, Transport};
use raylift_sys::network::Stream;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, DuplexStream, duplex};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use super::world::{SharedWorld, World};
use crate::location::HostAccess;

#[derive(Clone)]
struct FakeHost {
    world: SharedWorld,
    id: String,
}

#[async_trait]
impl HostAccess for SharedWorld {
    fn transport(&self, machine: &Machine, host: usize) -> Option<Arc<dyn Transport>> {
        let is_reachable = !matches!(
            machine.hosts.get(host)?.access,
            raylift_plugin::machine::Access::None
        );
        is_reachable.then(|| {
            Arc::new(FakeHost {
                world: self.clone(),
                id: machine.id.clone(),
            }) as _
        })
    }

    async fn gcs(&self, _: Box<dyn Stream>, _: Option<Secret>) -> Result<Gcs> {
        Ok(super::ray::connect(self))
    }
}

/// Whether a shell line runs this script, which starts with a comment that no other has.
fn runs(line: &str, script: &str) -> bool {
    line.contains(script.lines().next().unwrap())
}

/// The effect and the output of a command that ends by itself. None where it fails.
fn execute(world: &mut World, id: &str, line: &str, input: String) -> Option<&'static str> {
    let (joined, next_start, never_join) = (
        world.join(line),
        world.ray_starts + 1,
        world.workers_never_join,
    );
    let machine = world.machine(id)?;
    match () {
        () if line.contains("fake-setup") => machine.is_set_up = true,
        () if line.contains("fake-start") => {
            let (is_head, is_sound) = (
                machine.is_head(),
                machine.is_set_up && machine.ray.is_none(),
            );
            machine.ray = if is_head {
                Some((next_start, Instant::now()))
            } else {
                joined
            };
            world.ray_starts += u32::from(is_head);
            world.check(is_sound, || {
                format!("Ray was started on `{id}` without its set-up, or beside another Ray")
            });
            return (is_head || never_join || joined.is_some()).then_some("");
        }
        () if runs(line, scripts::BEFORE_START) => return Some("the-token"),
        () if runs(line, scripts::STOP)
            && line.rsplit_once(" raylift ")?.1.contains(" monitor ") => {}
        () if runs(line, scripts::STOP) => machine.ray = None,
        () if line.contains("applied.new") => machine.applied = input,
        () if [
            scripts::FIRST_IN_HOME,
            scripts::COMMANDS,
            scripts::LEAVE_ENVIRONMENT,
            scripts::FIND_RAY,
        ]
        .iter()
        .any(|script| runs(line, script)) => {}
        () if line.contains("$state/token") || line.ends_with(":' raylift") => {}
        () => panic!("the fake host does not know this command: {line}"),
    }
    Some("")
}

impl FakeHost {
    fn is_up(&self) -> bool {
        self.world
            .lock()
            .machine(&self.id)
            .is_some_and(|machine| machine.state == MachineState::Running)
    }

    fn has_ray(&self) -> bool {
        self.world
            .lock()
            .ray_head()
            .is_some_and(|head| head.id == self.id)
    }

    fn loses_connection(&self) -> bool {
        let is_up = self.is_up();
        let mut world = self.world.lock();
        let probability = world.faults.lost_connections;
        world.chance(probability) || !is_up
    }

    /// As `lease.sh`.
    async fn hold_lease(
        &self,
        with_applied: bool,
        input: DuplexStream,
        output: &mut DuplexStream,
    ) -> Option<()> {
        let lease = self.world.lock().machine(&self.id)?.lease.clone();
        let mut reply = String::new();
        if lease.try_lock().is_err() {
            reply += "held another\n";
        }
        let _held = lease.lock().await;
        reply += "granted\n";
        if with_applied {
            reply += &format!("{}\n", self.world.lock().machine(&self.id)?.applied);
        }
        let mut lines = BufReader::new(input).lines();
        while !self.loses_connection() {
            output.write_all(reply.as_bytes()).await.ok()?;
            let line = lines.next_line().await.ok()??;
            let is_wanted = line == "?" && Arc::strong_count(&lease) > 2;
            reply = if is_wanted { "wanted\n" } else { "held\n" }.into();
            if line.starts_with('{') {
                self.world.lock().machine(&self.id)?.applied = line;
            }
        }
        None
    }

    /// The exit status, or none where the connection is lost.
    async fn serve(
        self,
        line: String,
        mut input: DuplexStream,
        mut output: DuplexStream,
    ) -> Option<i32> {
        self.world.step().await;
        if self.loses_connection() {
            return None;
        }
        if line.contains("raylift-output") {
            output.write_all(b"\nraylift-output\n").await.ok()?;
        }
        let printed = if runs(&line, scripts::LEASE) {
            return self
                .hold_lease(line.ends_with("with-applied"), input, &mut output)
                .await
                .map(|()| 0);
        } else if runs(&line, scripts::READ_HEAD) {
            Some(format!(
                "the-token\n{}\n\n",
                self.world.lock().machine(&self.id)?.applied
            ))
        } else if runs(&line, scripts::JOB_FILES) {
            Some("0\n".to_owned())
        } else if runs(&line, scripts::AWAIT_PORT) {
            while !self.has_ray() {
                sleep(Duration::from_millis(50)).await;
            }
            Some("open\n".to_owned())
        } else {
            let mut text = String::new();
            input.read_to_string(&mut text).await.ok()?;
            execute(&mut self.world.lock(), &self.id, &line, text).map(str::to_owned)
        };
        self.world.step().await;
        output
            .write_all(printed.as_deref().unwrap_or_default().as_bytes())
            .await
            .ok()?;
        (!self.loses_connection()).then_some(printed.is_none().into())
    }
}

#[async_trait]
impl Transport for FakeHost {
    async fn open(&self) -> Result<()> {
        if self.is_up() {
            Ok(())
        } else {
            Err(self.lost(""))
        }
    }

    fn run(&self, line: &str, _: Terminal) -> Result<Process> {
        let ((input, its_input), (output, its_output)) = (duplex(1 << 16), duplex(1 << 16));
        let mut task = JoinSet::new();
        task.spawn(self.clone().serve(line.to_owned(), its_input, its_output));
        let status = async move { Ok(task.join_all().await[0].unwrap_or(SSH_FAILED)) };
        let (input, output, errors) = (
            Box::new(input),
            Box::new(output),
            Box::new(tokio::io::empty()),
        );
        Ok(Process {
            input,
            output,
            errors,
            status: Box::pin(status),
        })
    }

    async fn dial(&self, _: Option<&str>, _: u16, _: Duration) -> Result<Dialed> {
        Ok(match () {
            () if self.loses_connection() => Dialed::Failed("no route".into()),
            () if self.has_ray() => Dialed::Open(Box::new(duplex(1).0)),
            () => Dialed::Refused,
        })
    }

    fn time_limit(&self) -> Duration {
        Duration::from_secs(10)
    }

    fn lost(&self, _: &str) -> Error {
        Error::new(
            ErrorKind::Transient,
            format!("the connection to `{}` was lost", self.id),
        )
    }
}

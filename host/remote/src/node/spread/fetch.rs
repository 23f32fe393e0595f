//! Seeing one node's fetch to its end, from as many other nodes as that takes.

use std::sync::Arc;
use std::time::Duration;

use raylift_core::api::Result;
use raylift_core::text::shorten;
use raylift_sys::Meter;
use tokio::io::AsyncWriteExt;
use tokio::sync::{mpsc, watch};
use tokio::time::timeout;

use super::chain::{Chain, HEAD, Link};
use super::member::Member;
use super::{Parcel, failed};
use crate::node::Shell;
use crate::scripts;
use crate::transport::Session;

/// A node reports twice a second. After this long without a report, those that fetch from it go elsewhere.
const SILENT_AFTER: Duration = Duration::from_secs(3);
/// After so many workers have failed it, a node asks the head.
const WORKERS_TRIED: usize = 2;

/// A node's place in the chain. However its fetch ends, the others learn of it.
struct Place<'a> {
    chain: &'a watch::Sender<Chain>,
    own: usize,
    is_complete: bool,
}

impl Place<'_> {
    /// The others are woken only where this node starts or stops serving.
    fn change(&self, change: impl FnOnce(&mut Link<Arc<Member>>)) {
        self.chain.send_if_modified(|chain| {
            let link = &mut chain.0[self.own];
            let served = link.serves;
            change(link);
            link.serves != served
        });
    }

    /// Returns the new source, and how to log in to it.
    fn choose(&self, avoided: &[usize]) -> (usize, String) {
        let mut chosen = Default::default();
        self.chain.send_if_modified(|chain| {
            let source = if avoided.len() < WORKERS_TRIED {
                chain.source_for(self.own, avoided)
            } else {
                HEAD
            };
            chain.0[self.own].source = Some(source);
            chosen = (source, chain.0[source].member.login.clone());
            false
        });
        chosen
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.change(|link| (link.source, link.serves) = (None, self.is_complete));
    }
}

pub(super) async fn fetch(
    shell: &Shell,
    member: &Arc<Member>,
    parcel: &Parcel,
    meter: &Meter,
) -> Result<()> {
    let args = [
        &member.directory,
        &parcel.name,
        &parcel.size.to_string(),
        &parcel.sha256,
    ]
    .map(String::clone);
    let script = scripts::joined(&[scripts::SPREAD_FETCH]);
    let mut session = shell
        .transport
        .session(&script, &args.each_ref().map(String::as_str))
        .await?;
    let input = std::mem::replace(&mut session.input, Box::new(tokio::io::sink()));
    let mut own = 0;
    parcel
        .chain
        .send_modify(|chain| own = chain.add(member.clone()));
    let mut place = Place {
        chain: &parcel.chain,
        own,
        is_complete: false,
    };
    // Reading a line cannot be interrupted without losing its start.
    let (lines, received) = mpsc::channel(1);
    let read = async |mut session: Session| {
        while let Some(line) = session.line().await {
            let _ = lines.send(line).await;
        }
        // What it has said last is still to be acted on.
        let _ = lines.reserve().await;
    };
    tokio::select! {
        biased;
        outcome = direct(&place, input, received, meter) => outcome?,
        () = read(session) => return Err(shell.transport.lost("the connection was closed")),
    }
    place.is_complete = true;
    place.change(|link| link.bytes = parcel.size);
    meter.set(parcel.size);
    Ok(())
}

/// Names a source to `fetch.sh`, and another whenever that one fails.
async fn direct(
    place: &Place<'_>,
    mut input: crate::transport::Writer,
    mut lines: mpsc::Receiver<String>,
    meter: &Meter,
) -> Result<()> {
    let (mut changes, mut avoided, mut bytes) = (place.chain.subscribe(), Vec::new(), 0);
    let mut was_damaged = false;
    let mut attempts = 0;
    loop {
        attempts += 1;
        let ((source, login), before) = (place.choose(&avoided), bytes);
        // The empty line restarts the script's timeout, which must not cut the next one in two. One that has ended says why.
        let _ = input
            .write_all(format!("\n{attempts} {login}\n").as_bytes())
            .await;
        let attempt = attempts.to_string();
        loop {
            let line = tokio::select! {
                line = timeout(SILENT_AFTER, lines.recv()) => line,
                () = async { drop(changes.wait_for(|chain| !chain.0[source].serves).await) } => break,
            };
            let Ok(Some(line)) = line else {
                place.change(|link| link.serves = false);
                continue;
            };
            match line.splitn(3, ' ').collect::<Vec<_>>()[..] {
                ["complete"] => return Ok(()),
                ["full"] => return Err(failed("its `/var/tmp` has no room for the files twice")),
                ["has", now] => {
                    let now = now.parse().unwrap_or(bytes);
                    place.change(|link| {
                        (link.bytes, link.serves) = (now, link.serves || now > bytes)
                    });
                    bytes = now;
                    meter.set(bytes);
                }
                ["damaged", _] if was_damaged => return Err(failed("the files arrive damaged")),
                ["damaged", _] => {
                    (was_damaged, avoided, bytes) = (true, vec![HEAD; WORKERS_TRIED], 0);
                    break;
                }
                ["failed", number, ref said @ ..] if number == attempt => {
                    if source == HEAD && bytes == before {
                        let said = shorten(
                            said.first().unwrap_or(&"the connection was closed").trim(),
                            300,
                        );
                        let error = failed(format!("it cannot fetch from the head ({said})"))
                            .hint("the nodes need to reach each other's SSH port, and sshd to read `~/.ssh/authorized_keys`");
                        let member = place.chain.borrow().0[place.own].member.clone();
                        return Err(member.cut_off.get_or_init(|| error).clone());
                    }
                    // One that has got nothing so far may reach nobody, and must not keep others waiting.
                    place.change(|link| link.serves &= bytes > 0);
                    avoided.push(source);
                    break;
                }
                _ => {}
            }
        }
    }
}

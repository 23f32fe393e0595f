//! Sending a large file without delaying the commands that share its connection.
//!
//! ssh would queue megabytes of it, and each command of the launch would wait behind them. So the host answers each
//! piece, and no more is sent than the link can carry in about one round trip.

use std::collections::VecDeque;
use std::io::{Read, Seek, SeekFrom};
use std::time::Duration;

use raylift_sys::Meter;
use tokio::io::AsyncWriteExt;
use tokio::time::Instant;

use super::Session;

const PIECES_IN_FLIGHT: usize = 8;
const MIN_PIECE_BYTES: usize = 8 << 10;
const MAX_PIECE_BYTES: usize = 1 << 20;
const QUEUE_ALLOWED: Duration = Duration::from_millis(30);

struct Pace {
    piece: usize,
    shortest: Duration,
}

impl Pace {
    fn answered_after(&mut self, delay: Duration) {
        self.shortest = self.shortest.min(delay);
        let piece = match delay < self.shortest + QUEUE_ALLOWED {
            true => self.piece + self.piece / 16,
            false => self.piece - self.piece / 32,
        };
        self.piece = piece.clamp(MIN_PIECE_BYTES, MAX_PIECE_BYTES);
    }
}

impl Session {
    /// The other side of `receive.sh`, which may have a part of the file already. The error is what the host said in place
    /// of an answer, and is empty where the connection was lost.
    pub async fn send_paced(
        &mut self,
        mut file: impl Read + Seek,
        meter: &Meter,
    ) -> Result<(), String> {
        let said = self.line().await.unwrap_or_default();
        let offset: u64 = said.trim().parse().map_err(|_| said)?;
        let unreadable = |error: std::io::Error| error.to_string();
        let size = file.seek(SeekFrom::End(0)).map_err(unreadable)?;
        file.seek(SeekFrom::Start(offset)).map_err(unreadable)?;
        meter.update(|progress| progress.total = Some(size.saturating_sub(offset)));
        let mut pace = Pace {
            piece: 2 * MIN_PIECE_BYTES,
            shortest: Duration::MAX,
        };
        let (mut unanswered, mut has_ended) = (VecDeque::new(), false);
        loop {
            while !has_ended && unanswered.len() < PIECES_IN_FLIGHT {
                let mut piece = Vec::new();
                (&mut file)
                    .take(pace.piece as u64)
                    .read_to_end(&mut piece)
                    .map_err(unreadable)?;
                has_ended = piece.is_empty();
                unanswered.extend((!has_ended).then(|| (Instant::now(), piece.len() as u64)));
                let message = [format!("{}\n", piece.len()).into_bytes(), piece].concat();
                // A host that has stopped reading says why.
                has_ended |= self.input.write_all(&message).await.is_err();
            }
            let Some((sent, bytes)) = unanswered.pop_front() else {
                return Ok(());
            };
            match self.line().await.unwrap_or_default() {
                answer if answer == "received" => meter.add(bytes),
                other => return Err(other),
            }
            pace.answered_after(sent.elapsed());
        }
    }
}

#[test]
fn the_pace_fills_a_link_and_keeps_its_queue_short() {
    for (bytes_a_second, round_trip) in [(2.5e6, 0.08), (12.5e6, 0.2), (1e6, 0.02)] {
        let mut pace = Pace {
            piece: MIN_PIECE_BYTES,
            shortest: Duration::MAX,
        };
        let delay_of = |pace: &Pace| (PIECES_IN_FLIGHT * pace.piece) as f64 / bytes_a_second;
        for _ in 0..200 {
            pace.answered_after(Duration::from_secs_f64(delay_of(&pace).max(round_trip)));
        }
        let delay = delay_of(&pace);
        assert!(
            delay >= round_trip && delay < round_trip + 0.1,
            "{delay} s at {bytes_a_second}"
        );
    }
}

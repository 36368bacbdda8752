//! The log, on stderr.
//!
//! A thread of its own writes it. If the reader of stderr stalls, lines are dropped and counted,
//! and the loader goes on.

use std::{
    io::{self, Write},
    sync::{
        OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
        mpsc::{self, Sender, SyncSender},
    },
    thread,
    time::Duration,
};

use tracing::level_filters::LevelFilter;
use tracing_subscriber::{
    filter::Targets, fmt, layer::SubscriberExt as _, util::SubscriberInitExt as _,
};

/// More than the first plan of a node with a thousand frontends logs at once.
const QUEUED_LINES: usize = 2048;
/// How long the end of the process waits for the last lines.
const LAST_WAIT: Duration = Duration::from_secs(1);

static QUEUE: OnceLock<SyncSender<Item>> = OnceLock::new();
static DROPPED: AtomicU64 = AtomicU64::new(0);

enum Item {
    Line(Box<[u8]>),
    /// Is answered once all before it has been written.
    Flush(Sender<()>),
}

/// Takes one whole line in each write.
struct Queue(&'static SyncSender<Item>);

impl Queue {
    fn get() -> Self {
        Self(QUEUE.get_or_init(|| {
            let (sender, items) = mpsc::sync_channel(QUEUED_LINES);
            thread::spawn(|| {
                for item in items {
                    match item {
                        Item::Line(line) => note_loss(io::stderr().write_all(&line)),
                        Item::Flush(done) => drop(done.send(())),
                    }
                }
            });
            sender
        }))
    }
}

impl Write for Queue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        note_loss(self.0.try_send(Item::Line(line.into())));
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn note_loss<E>(written: Result<(), E>) {
    DROPPED.fetch_add(written.is_err().into(), Relaxed);
}

pub(crate) fn dropped_lines() -> u64 {
    DROPPED.load(Relaxed)
}

/// Writes the process's last words after the rest of the log, and does not wait long for either.
pub(crate) fn finish(last_words: String) {
    let Some(queue) = QUEUE.get() else {
        return eprint!("{last_words}");
    };
    let (done, flushed) = mpsc::channel();
    thread::spawn(|| {
        let line = Item::Line(last_words.into_bytes().into());
        queue
            .send(line)
            .and_then(|()| queue.send(Item::Flush(done)))
    });
    let _ = flushed.recv_timeout(LAST_WAIT);
}

#[derive(Clone, Copy)]
pub(crate) enum Format {
    Text,
    Json,
}

/// The libraries stay quiet: each of their failures comes back to us as an error.
pub(crate) fn install(level: LevelFilter, format: Format) {
    let registry = tracing_subscriber::registry()
        .with(Targets::new().with_target(env!("CARGO_CRATE_NAME"), level));
    let lines = fmt::layer().with_target(false).with_writer(Queue::get);
    match format {
        Format::Text => registry.with(lines).init(),
        Format::Json => registry.with(lines.json().flatten_event(true)).init(),
    }
}

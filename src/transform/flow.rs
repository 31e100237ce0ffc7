//! Rows on their way from one step to the next, on several threads at once.

use std::sync::mpsc;
use std::thread;

use super::Stored;
use crate::error::{Error, Result};
use crate::stop;
use crate::threads;

/// Takes rows, a frame's worth at a time.
pub type Sink<'a> = &'a mut dyn FnMut(Stored) -> Result<()>;
/// Gives one thread's rows to a sink.
pub type Pour<'a> = &'a mut dyn FnMut(Sink) -> Result<()>;
/// Is called on each thread that has rows.
pub type Drain<'a> = &'a (dyn Fn(Pour) -> Result<()> + Sync);

type Start<'a> = Box<dyn FnOnce(Drain) -> Result<()> + 'a>;

/// Nothing moves until it is drained, which blocks.
pub struct Flow<'a> {
    /// The most that pour at once.
    pub threads: usize,
    /// Whether each pour is meant to be one segment.
    pub is_cut: bool,
    start: Start<'a>,
}

impl<'a> Flow<'a> {
    pub fn new(threads: usize, start: impl FnOnce(Drain) -> Result<()> + 'a) -> Self {
        Self { threads, is_cut: false, start: Box::new(start) }
    }

    /// `pour` is called on every thread, and must share the rows out among them.
    pub fn shared(pour: impl Fn(Sink) -> Result<()> + Sync + 'a) -> Self {
        let threads = threads::count();
        Self::new(threads, move |drain| threads::on_each(threads, || drain(&mut |sink| pour(sink))))
    }

    /// Drains each pour on a thread of its own, for a flow that has fewer threads than there are cores.
    pub fn working_ahead(self) -> Self {
        const QUEUED_FRAMES: usize = 8;
        let Self { threads, is_cut, start } = self;
        let start = move |drain: Drain| {
            start(&|pour| {
                let (queue, queued) = mpsc::sync_channel::<Result<Stored>>(QUEUED_FRAMES);
                thread::scope(|scope| {
                    let drainer =
                        scope.spawn(move || drain(&mut |sink| queued.iter().try_for_each(|stored| sink(stored?))));
                    let poured =
                        pour(&mut |stored| queue.send(Ok(stored)).map_err(|_| Error::bug("the next step stopped")));
                    poured.unwrap_or_else(|error| drop(queue.send(Err(error))));
                    drop(queue);
                    drainer.join().expect("a thread panicked")
                })
            })
        };
        Self { threads, is_cut, start: Box::new(start) }
    }

    pub fn cut(self) -> Self {
        Self { is_cut: true, ..self }
    }

    pub fn drain(self, drain: impl Fn(Pour) -> Result<()> + Sync) -> Result<()> {
        (self.start)(&|pour| drain(&mut |sink| pour(&mut |stored| stop::check().and_then(|()| sink(stored)))))
    }

    pub fn map(self, change: impl Fn(Stored) -> Result<Stored> + Sync + 'a) -> Self {
        let Self { threads, is_cut, start } = self;
        let start = move |drain: Drain| start(&|pour| drain(&mut |sink| pour(&mut |stored| sink(change(stored)?))));
        Self { threads, is_cut, start: Box::new(start) }
    }
}

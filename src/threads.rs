//! Sharing work among a few threads.

use std::sync::Mutex;
use std::thread;

use crate::error::Result;

/// Each thread takes its own share of `--memory`, so more than this would make segments small.
const MOST: usize = 4;

pub fn count() -> usize {
    thread::available_parallelism().map_or(1, usize::from).min(MOST)
}

/// Runs `work` on so many threads at once, and gives the first failure.
pub fn on_each(threads: usize, work: impl Fn() -> Result<()> + Sync) -> Result<()> {
    thread::scope(|scope| {
        let threads: Vec<_> = (0..threads).map(|_| scope.spawn(&work)).collect();
        threads.into_iter().try_for_each(|thread| thread.join().expect("a thread panicked"))
    })
}

/// Items that threads take one at a time.
pub struct Queue<T>(Mutex<std::vec::IntoIter<T>>);

impl<T> Queue<T> {
    pub fn new(items: Vec<T>) -> Self {
        Self(Mutex::new(items.into_iter()))
    }

    pub fn next(&self) -> Option<T> {
        self.0.lock().expect("no holder panics").next()
    }
}

/// Applies `work` to each item, on up to so many threads, and gives the results in order.
pub fn map<T: Send, U: Send>(threads: usize, items: Vec<T>, work: impl Fn(T) -> U + Sync) -> Vec<U> {
    let (helpers, items) =
        (threads.min(items.len()).saturating_sub(1), Queue::new(items.into_iter().enumerate().collect()));
    let share = || Vec::from_iter(std::iter::from_fn(|| items.next()).map(|(number, item)| (number, work(item))));
    let mut results = thread::scope(|scope| {
        let helpers: Vec<_> = (0..helpers).map(|_| scope.spawn(share)).collect();
        let own = share();
        Vec::from_iter(helpers.into_iter().flat_map(|helper| helper.join().expect("a thread panicked")).chain(own))
    });
    results.sort_by_key(|&(number, _)| number);
    results.into_iter().map(|(_, result)| result).collect()
}

//! What a run says while it works. The entry layer decides how to show it.

pub enum Event<'a> {
    /// The run has moved on to this step.
    Step(&'a str),
    /// Druid is being given a task with this id.
    Task(&'a str),
    /// This many more rows were read.
    Rows(usize),
    /// So many chunks of a backfill are dealt with, of so many in all.
    Chunks(usize, usize),
    Warning(&'a str),
}

pub type Progress<'a> = &'a (dyn Fn(Event) + Sync);

//! Working data that may not fit in memory. Its calls block.

pub mod entry;
mod file;
mod pile;
mod sorter;

pub use file::{Held, Spill};
pub use pile::{Address, Piece, Pile, PileWriter};
pub use sorter::Sorter;

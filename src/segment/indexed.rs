//! Druid's `GenericIndexed`, version 1: a list of byte strings behind a table of their ends.

use super::int;

/// Writes the list in place. It is complete once the promised number of elements is pushed.
pub struct List<'a> {
    out: &'a mut Vec<u8>,
    size_at: usize,
    next_end_at: usize,
    values_at: usize,
}

impl<'a> List<'a> {
    pub fn new(out: &'a mut Vec<u8>, elements: usize, sorted: bool) -> Self {
        out.extend([1, u8::from(sorted)]);
        let size_at = out.len();
        out.extend(int(4));
        out.extend(int(elements));
        let next_end_at = out.len();
        out.resize(next_end_at + 4 * elements, 0);
        Self { size_at, next_end_at, values_at: out.len(), out }
    }

    pub fn push(&mut self, write: impl FnOnce(&mut Vec<u8>)) {
        self.out.extend(0i32.to_be_bytes());
        write(self.out);
        self.end_element();
    }

    pub fn push_null(&mut self) {
        self.out.extend((-1i32).to_be_bytes());
        self.end_element();
    }

    fn end_element(&mut self) {
        assert!(self.next_end_at < self.values_at, "more elements than promised");
        let length = self.out.len();
        self.out[self.next_end_at..][..4].copy_from_slice(&int(length - self.values_at));
        self.out[self.size_at..][..4].copy_from_slice(&int(length - self.size_at - 4));
        self.next_end_at += 4;
    }
}

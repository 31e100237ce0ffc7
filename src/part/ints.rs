//! A growing list of 64-bit integers that takes as few bytes for each as their spread allows.

use std::ops::Range;

#[derive(Debug, Clone, Default)]
pub struct Ints {
    /// The first value that was not a blank. The others are kept as their distance from it, modulo 2^64.
    base: Option<i64>,
    offsets: Offsets,
}

#[derive(Debug, Clone)]
enum Offsets {
    I8(Vec<i8>),
    I16(Vec<i16>),
    I32(Vec<i32>),
    I64(Vec<i64>),
}

impl Default for Offsets {
    fn default() -> Self {
        Self::I8(Vec::new())
    }
}

/// Runs the same code on the list, whatever its width.
macro_rules! each_width {
    ($offsets:expr, $list:ident => $work:expr) => {
        match $offsets {
            Offsets::I8($list) => $work,
            Offsets::I16($list) => $work,
            Offsets::I32($list) => $work,
            Offsets::I64($list) => $work,
        }
    };
}

impl Ints {
    pub fn count(&self) -> usize {
        each_width!(&self.offsets, list => list.len())
    }

    pub fn bytes(&self) -> usize {
        each_width!(&self.offsets, list => size_of_val(list.as_slice()))
    }

    pub fn reserve(&mut self, more: usize) {
        each_width!(&mut self.offsets, list => list.reserve_exact(more));
    }

    /// A blank, `None`, takes a slot and reads back as any value.
    pub fn extend(&mut self, values: impl Iterator<Item = Option<i64>> + Clone) {
        self.base = self.base.or_else(|| values.clone().flatten().next());
        let base = self.base.unwrap_or_default();
        let offsets: Vec<i64> = values.map(|value| value.unwrap_or(base).wrapping_sub(base)).collect();
        let magnitude = offsets.iter().fold(0, |bits, offset| bits | (offset ^ (offset >> 63)));
        self.widen_for(magnitude);
        each_width!(&mut self.offsets, list => append(list, &offsets));
    }

    fn widen_for(&mut self, magnitude: i64) {
        fn wider<T: Copy, U: From<T>>(list: &Vec<T>) -> Vec<U> {
            let mut wider = Vec::with_capacity(list.capacity());
            wider.extend(list.iter().map(|&offset| U::from(offset)));
            wider
        }
        loop {
            self.offsets = match &self.offsets {
                Offsets::I8(list) if magnitude > i8::MAX.into() => Offsets::I16(wider(list)),
                Offsets::I16(list) if magnitude > i16::MAX.into() => Offsets::I32(wider(list)),
                Offsets::I32(list) if magnitude > i32::MAX.into() => Offsets::I64(wider(list)),
                _ => return,
            };
        }
    }

    pub fn read<T>(&self, rows: Range<usize>, convert: impl Fn(i64) -> T) -> Vec<T> {
        let base = self.base.unwrap_or_default();
        each_width!(&self.offsets, list => list[rows].iter().map(|&offset| convert(base.wrapping_add(widen(offset)))).collect())
    }

    pub fn gather<T>(&self, rows: &[u32], convert: impl Fn(i64) -> T) -> Vec<T> {
        let base = self.base.unwrap_or_default();
        each_width!(&self.offsets, list => rows.iter().map(|&row| convert(base.wrapping_add(widen(list[row as usize])))).collect())
    }

    /// Puts the values in the order of these row numbers.
    pub fn reorder(&mut self, order: &[u32]) {
        each_width!(&mut self.offsets, list => *list = order.iter().map(|&row| list[row as usize]).collect());
    }
}

fn widen(offset: impl Into<i64>) -> i64 {
    offset.into()
}

/// The offsets must fit.
fn append<T: TryFrom<i64> + Default>(list: &mut Vec<T>, offsets: &[i64]) {
    list.extend(offsets.iter().map(|&offset| T::try_from(offset).unwrap_or_default()));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_read_back_through_every_widening() {
        let edges = [
            0,
            127,
            -128,
            128,
            -129,
            32_767,
            32_768,
            -32_769,
            i32::MAX.into(),
            1 << 31,
            -(1 << 31) - 1,
            i64::MAX,
            i64::MIN,
        ];
        for base in [0, -5, i64::MAX, i64::MIN] {
            let (mut ints, mut expected) = (Ints::default(), Vec::new());
            ints.extend([None].into_iter());
            for value in edges.map(|edge| base.wrapping_add(edge)) {
                ints.extend([Some(value)].into_iter());
                expected.push(value);
                assert_eq!(ints.read(1..ints.count(), |value| value), expected);
                assert!(expected.len() > 3 || ints.bytes() == ints.count());
            }
        }
    }
}

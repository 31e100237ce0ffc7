//! What identifies a set of rows: figures that the target can recompute, and a digest that it cannot.
//!
//! Both ignore row order and file boundaries. `docs/formats.md` defines the digest; stored ledgers depend on it.

use std::collections::BTreeMap;
use std::ops::Range;

use polars_arrow::array::PrimitiveArray;
use polars_arrow::types::NativeType;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed, xxh3_128};

use crate::part::{NULL_ID, Packed, Part, Values};
use crate::schema::Kind;
use crate::threads;

/// The row count, and figures for each field that the target holds.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Figures {
    pub rows: u64,
    pub non_null: BTreeMap<String, u64>,
    /// Of each long, modulo 2^64.
    pub sums: BTreeMap<String, i64>,
}

impl Figures {
    pub fn of(part: &Part) -> Self {
        let mut figures = Self { rows: part.rows() as u64, ..Self::default() };
        for column in part.columns.iter().filter(|column| column.field.loaded) {
            let (mut nulls, mut sum) = (0, 0);
            for rows in part.ranges(Part::CACHED_ROWS) {
                let values = column.unpack(rows);
                nulls += values.null_count();
                if let Values::Long(array) = values {
                    sum = array.values_iter().fold(sum, |sum, value| value.wrapping_add(sum));
                }
            }
            figures.non_null.insert(column.field.name.clone(), (part.rows() - nulls) as u64);
            figures.sums.extend((column.field.kind == Kind::Long).then(|| (column.field.name.clone(), sum)));
        }
        figures
    }

    pub fn add(&mut self, other: Self) {
        self.rows += other.rows;
        for (name, count) in other.non_null {
            *self.non_null.entry(name).or_default() += count;
        }
        for (name, sum) in other.sums {
            let total = self.sums.entry(name).or_default();
            *total = total.wrapping_add(sum);
        }
    }

    /// How the figures that a target serves differ from these.
    pub fn differences(&self, served: &Self, target: &str) -> Vec<String> {
        fn compare<'a, T: Copy + Default + PartialEq + std::fmt::Display>(
            what: &'a str,
            target: &'a str,
            staged: &'a BTreeMap<String, T>,
            served: &'a BTreeMap<String, T>,
        ) -> impl Iterator<Item = String> + 'a {
            staged.iter().filter_map(move |(name, &staged)| {
                let served = served.get(name).copied().unwrap_or_default();
                (served != staged)
                    .then(|| format!("the {what} of `{name}` is {served} in {target} and {staged} staged"))
            })
        }
        if self.rows != served.rows {
            return vec![format!("{target} has {} rows and {} were staged", served.rows, self.rows)];
        }
        compare("non-null count", target, &self.non_null, &served.non_null)
            .chain(compare("sum", target, &self.sums, &served.sums))
            .collect()
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Digest {
    /// Of the fields that the target holds.
    #[serde(with = "hex")]
    pub loaded: u128,
    /// Of every field.
    #[serde(with = "hex")]
    pub stored: u128,
}

impl Digest {
    pub fn of(part: &Part, threads: usize) -> Self {
        let (loaded, hidden): (Vec<_>, Vec<_>) =
            part.columns.iter().map(Cells::new).partition(|cells| cells.column.field.loaded);
        let total = |rows: &[u64]| rows.iter().fold(0, |sum, row| xxh3_128(&row.to_le_bytes()).wrapping_add(sum));
        let digest = |range: Range<usize>| {
            let rows = &mut [0; Part::CACHED_ROWS][..range.len()];
            loaded.iter().for_each(|cells| cells.add_to(rows, range.clone()));
            let loaded = total(rows);
            hidden.iter().for_each(|cells| cells.add_to(rows, range.clone()));
            Self { loaded, stored: if hidden.is_empty() { loaded } else { total(rows) } }
        };
        let mut whole = Self::default();
        threads::map(threads, part.ranges(Part::CACHED_ROWS).collect(), digest)
            .into_iter()
            .for_each(|one| whole.add(one));
        whole
    }

    pub fn add(&mut self, other: Self) {
        self.loaded = self.loaded.wrapping_add(other.loaded);
        self.stored = self.stored.wrapping_add(other.stored);
    }
}

/// Hashes the values of one field.
struct Cells<'a> {
    column: &'a Packed,
    seed: u64,
    entry_hashes: Vec<u64>,
}

impl<'a> Cells<'a> {
    fn new(column: &'a Packed) -> Self {
        let kind = match column.field.kind {
            Kind::Long => "long",
            Kind::Double => "double",
            Kind::String => "string",
        };
        let seed = xxh3_64(format!("{kind}:{}", column.field.name).as_bytes());
        let mut entry_hashes: Vec<u64> =
            column.dictionary.values_iter().map(|entry| xxh3_64_with_seed(entry.as_bytes(), seed)).collect();
        entry_hashes[NULL_ID as usize] = 0;
        Self { column, seed, entry_hashes }
    }

    fn add_to(&self, rows: &mut [u64], range: Range<usize>) {
        match self.column.unpack(range) {
            Values::Long(array) => self.add_numbers(rows, &array),
            Values::Double(array) => self.add_numbers(rows, &array),
            Values::String { ids, .. } => {
                rows.iter_mut().zip(ids).for_each(|(row, id)| *row = row.wrapping_add(self.entry_hashes[id as usize]));
            }
        }
    }

    fn add_numbers<T: NativeType>(&self, rows: &mut [u64], array: &PrimitiveArray<T>) {
        let hash = |value: &T| xxh3_64_with_seed(value.to_le_bytes().as_ref(), self.seed);
        let cells = rows.iter_mut().zip(array.values_iter());
        match array.validity() {
            None => cells.for_each(|(row, value)| *row = row.wrapping_add(hash(value))),
            Some(validity) => cells
                .zip(validity.iter())
                .for_each(|((row, value), valid)| *row = row.wrapping_add(hash(value) * u64::from(valid))),
        }
    }
}

/// JSON numbers cannot hold 128 bits.
mod hex {
    use serde::{Deserialize, Deserializer, Serializer, de::Error};

    pub fn serialize<S: Serializer>(value: &u128, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&format_args!("{value:032x}"))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u128, D::Error> {
        u128::from_str_radix(&String::deserialize(deserializer)?, 16).map_err(D::Error::custom)
    }
}

//! What identifies a set of rows: figures that Druid can recompute, and a digest that it cannot.
//!
//! Both ignore row order and file boundaries. `docs/formats.md` defines the digest; stored ledgers depend on it.

use std::collections::BTreeMap;
use std::ops::Range;

use polars_arrow::array::PrimitiveArray;
use polars_arrow::types::NativeType;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed, xxh3_128};

use crate::part::{Coded, Part, Values};
use crate::schema::{Field, Kind};

/// The row count, and figures for each field that Druid holds.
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
        for (field, values) in part.columns.iter().filter(|(field, _)| field.loaded) {
            figures.non_null.insert(field.name.clone(), (values.rows() - values.null_count()) as u64);
            if let Values::Long(array) = values {
                figures.sums.insert(field.name.clone(), array.values().iter().fold(0, |sum, &v| v.wrapping_add(sum)));
            }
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

    /// How the figures that Druid serves differ from these.
    pub fn differences(&self, served: &Self) -> Vec<String> {
        fn compare<'a, T: Copy + Default + PartialEq + std::fmt::Display>(
            what: &'a str,
            staged: &'a BTreeMap<String, T>,
            served: &'a BTreeMap<String, T>,
        ) -> impl Iterator<Item = String> + 'a {
            staged.iter().filter_map(move |(name, &staged)| {
                let served = served.get(name).copied().unwrap_or_default();
                (served != staged).then(|| format!("the {what} of `{name}` is {served} in Druid and {staged} staged"))
            })
        }
        if self.rows != served.rows {
            return vec![format!("Druid has {} rows and {} were staged", served.rows, self.rows)];
        }
        compare("non-null count", &self.non_null, &served.non_null)
            .chain(compare("sum", &self.sums, &served.sums))
            .collect()
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Digest {
    /// Of the fields that Druid holds.
    #[serde(with = "hex")]
    pub loaded: u128,
    /// Of every field.
    #[serde(with = "hex")]
    pub stored: u128,
}

impl Digest {
    pub fn of(part: &Part) -> Self {
        const CACHED_ROWS: usize = 4096;
        let (loaded, hidden): (Vec<_>, Vec<_>) =
            part.columns.iter().map(|(field, values)| Cells::new(field, values)).partition(|cells| cells.loaded);
        let total = |rows: &[u64]| rows.iter().fold(0, |sum, row| xxh3_128(&row.to_le_bytes()).wrapping_add(sum));
        let mut digest = Self::default();
        for start in (0..part.rows()).step_by(CACHED_ROWS) {
            let range = start..part.rows().min(start + CACHED_ROWS);
            let rows = &mut [0; CACHED_ROWS][..range.len()];
            loaded.iter().for_each(|cells| cells.add_to(rows, range.clone()));
            let loaded = total(rows);
            hidden.iter().for_each(|cells| cells.add_to(rows, range.clone()));
            digest.add(Self { loaded, stored: if hidden.is_empty() { loaded } else { total(rows) } });
        }
        digest
    }

    pub fn add(&mut self, other: Self) {
        self.loaded = self.loaded.wrapping_add(other.loaded);
        self.stored = self.stored.wrapping_add(other.stored);
    }
}

/// Hashes the values of one field.
struct Cells<'a> {
    values: &'a Values,
    loaded: bool,
    seed: u64,
    entry_hashes: Vec<u64>,
}

impl<'a> Cells<'a> {
    fn new(field: &Field, values: &'a Values) -> Self {
        let kind = match field.kind {
            Kind::Long => "long",
            Kind::Double => "double",
            Kind::String => "string",
        };
        let seed = xxh3_64(format!("{kind}:{}", field.name).as_bytes());
        let mut entry_hashes = Vec::new();
        if let Values::String(coded) = values {
            entry_hashes.extend(coded.dictionary.values_iter().map(|entry| xxh3_64_with_seed(entry.as_bytes(), seed)));
            entry_hashes[Coded::NULL as usize] = 0;
        }
        Self { values, loaded: field.loaded, seed, entry_hashes }
    }

    fn add_to(&self, rows: &mut [u64], range: Range<usize>) {
        match self.values {
            Values::Long(array) => self.add_numbers(rows, array, range),
            Values::Double(array) => self.add_numbers(rows, array, range),
            Values::String(coded) => {
                for (row, &id) in rows.iter_mut().zip(&coded.ids[range]) {
                    *row = row.wrapping_add(self.entry_hashes[id as usize]);
                }
            }
        }
    }

    fn add_numbers<T: NativeType>(&self, rows: &mut [u64], array: &PrimitiveArray<T>, range: Range<usize>) {
        let hash = |value: &T| xxh3_64_with_seed(value.to_le_bytes().as_ref(), self.seed);
        let cells = rows.iter_mut().zip(&array.values()[range.clone()]);
        match array.validity() {
            None => cells.for_each(|(row, value)| *row = row.wrapping_add(hash(value))),
            Some(validity) => cells
                .zip(validity.clone().sliced(range.start, range.len()).iter())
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

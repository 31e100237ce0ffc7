//! The groups that are in memory. Each is one row of words, its key and then its totals, so a row costs few cache misses.

use std::hash::{BuildHasher, Hasher};
use std::hint::{black_box, select_unpredictable};
use std::ops::Range;

use foldhash::fast::RandomState;
use polars_arrow::array::{Array, PrimitiveArray, Utf8ViewArray, View};

use super::aggregate::{Aggregate, Values, combine};
use super::interner::Interner;
use super::slots::Slots;
use crate::error::Result;
use crate::job::{Function, Metric};
use crate::schema::{Kind, Type};
use crate::transform::{Dictionary, Stored, StoredColumn, Strings};

/// No view of a short string starts as these do, since its length would be too great.
const NULL: [i64; 2] = [-1, 0];
const LONG_STRING: i64 = -2;
const WORDS_PER_LINE: usize = 8;
const FETCHED_ROWS: usize = 32;
/// So many stay in the processor's cache.
const CACHED_WORDS: usize = 64 << 10;

/// Where a metric's total is kept.
#[derive(Clone, Copy)]
enum Place {
    /// It is the group's count of rows.
    Rows,
    /// A word for its count, at this position in the row.
    Count(usize),
    /// Two words for its units. Its nulls are counted apart, since most arguments have none.
    Exact(usize),
    /// Among the aggregates that are no fixed size, at this position among the group's.
    Apart(usize),
}

pub struct Totals<'a> {
    metrics: &'a [Metric],
    kinds: Vec<Kind>,
    places: Vec<Place>,
    /// One for the time, and two for each field. The count of rows follows the key.
    key_words: usize,
    row_words: usize,
    apart_per_group: usize,
    words: Vec<i64>,
    /// What follows the key of a new group.
    blank: Vec<i64>,
    /// For each metric, up to the last group that has any.
    nulls: Vec<Vec<u64>>,
    slots: Slots,
    hasher: RandomState,
    /// For each field of the key, though only long strings use theirs.
    dictionaries: Vec<Dictionary>,
    apart: Vec<Aggregate>,
    apart_bytes: usize,
    /// A group's number, a metric's number, and a value.
    distinct: Interner,
}

/// Totals that take no more rows.
pub struct Finished<'a> {
    totals: Totals<'a>,
    dictionaries: Vec<Utf8ViewArray>,
}

impl<'a> Totals<'a> {
    /// `kinds` are those of the key's fields, which follow its time. Room that is never written costs no memory.
    pub fn new(kinds: Vec<Kind>, metrics: &'a [Metric], room: usize) -> Self {
        let key_words = 1 + 2 * kinds.len();
        let (mut row_words, mut apart_per_group) = (key_words + 1, 0);
        let take = |taken: &mut usize, more| std::mem::replace(taken, *taken + more);
        let place = |metric: &Metric| match (metric.function, metric.argument) {
            (_, None) => Place::Rows,
            (Function::Count | Function::CountDistinct, _) => Place::Count(take(&mut row_words, 1)),
            (_, Some((_, Type::String | Type::Double))) => Place::Apart(take(&mut apart_per_group, 1)),
            _ => Place::Exact(take(&mut row_words, 2)),
        };
        let places: Vec<Place> = metrics.iter().map(place).collect();
        let mut blank = vec![0; row_words];
        for (metric, place) in metrics.iter().zip(&places) {
            match (metric.function, *place) {
                (Function::Min, Place::Exact(at)) => blank[at..at + 2].copy_from_slice(&split(i128::MAX)),
                (Function::Max, Place::Exact(at)) => blank[at..at + 2].copy_from_slice(&split(i128::MIN)),
                _ => {}
            }
        }
        Self {
            places,
            blank: blank.split_off(key_words),
            nulls: vec![Vec::new(); metrics.len()],
            metrics,
            key_words,
            row_words,
            apart_per_group,
            words: Vec::with_capacity(room.min(1 << 30) / 8),
            slots: Slots::with_capacity(0),
            hasher: RandomState::default(),
            dictionaries: kinds.iter().map(|_| Dictionary::default()).collect(),
            kinds,
            apart: Vec::new(),
            apart_bytes: 0,
            distinct: Interner::default(),
        }
    }

    fn count(&self) -> usize {
        self.words.len() / self.row_words
    }

    pub fn is_full(&self, room: usize) -> bool {
        self.memory() > room || self.count() > Slots::LIMIT / 2
    }

    pub fn saves_little(&self) -> bool {
        let rows: i64 = self.words.iter().skip(self.key_words).step_by(self.row_words).sum();
        rows as usize <= self.count() / 4 * 5
    }

    fn memory(&self) -> usize {
        let strings: usize = self.dictionaries.iter().map(|own| 56 * own.entries() + own.heap_bytes()).sum();
        let fixed = size_of_val(&self.words[..]) + size_of_val(&self.apart[..]) + self.slots.bytes();
        fixed
            + strings
            + self.nulls.iter().map(|nulls| size_of_val(&nulls[..])).sum::<usize>()
            + self.apart_bytes
            + self.distinct.memory()
    }

    /// Adds rows, given as their time buckets and then their keys' fields. Their arguments start at `first`.
    pub fn add(&mut self, keys: &Stored, arguments: &[Values], first: usize) -> Result<()> {
        let groups = self.find(keys);
        let width = self.row_words;
        groups.iter().for_each(|&group| self.words[group * width + self.key_words] += 1);
        for (number, metric) in self.metrics.iter().enumerate() {
            let Some((argument, _)) = metric.argument else { continue };
            let added = self.add_metric(number, &groups, &arguments[argument], first);
            added.map_err(|error| error.context(format!("metric `{}`", metric.column.name)))?;
        }
        Ok(())
    }

    fn add_metric(&mut self, metric: usize, groups: &[usize], values: &Values, first: usize) -> Result<()> {
        let (function, width, mut entry) = (self.metrics[metric].function, self.row_words, Vec::new());
        if let (Place::Exact(at), Values::Units(units)) = (self.places[metric], values) {
            let (units, nulls) = (units.clone().sliced(first, groups.len()), &mut self.nulls[metric]);
            for (&group, more) in groups.iter().zip(units.iter()) {
                let own = self.words[group * width + at..].first_chunk_mut().expect("it is within its row");
                match more {
                    Some(&more) => *own = split(combine(function, join(*own), more)?),
                    None => {
                        nulls.resize(nulls.len().max(group + 1), 0);
                        nulls[group] += 1;
                    }
                }
            }
            return Ok(());
        }
        for (&group, value) in groups.iter().zip(first..).filter_map(|(group, row)| Some((group, values.get(row)?))) {
            match self.places[metric] {
                Place::Apart(at) => {
                    self.apart_bytes += self.apart[group * self.apart_per_group + at].add(function, value)?
                }
                Place::Count(at) if function == Function::CountDistinct => {
                    entry.clear();
                    entry.extend([group, metric].map(|number| (number as u32).to_le_bytes()).as_flattened());
                    value.write(&mut entry);
                    let known = self.distinct.count();
                    self.words[group * width + at] += i64::from(self.distinct.number(&entry) == known);
                }
                Place::Count(at) => self.words[group * width + at] += 1,
                Place::Rows | Place::Exact(_) => unreachable!("a place follows its argument's type"),
            }
        }
        Ok(())
    }

    /// Each row's group, which is added if it is new.
    fn find(&mut self, keys: &Stored) -> Vec<usize> {
        let (keys, count) = (self.encode(keys), self.count());
        let Self { words, blank, slots, hasher, .. } = self;
        let (key_words, row_words) = (self.key_words, self.row_words);
        let hash = |key: &[i64]| {
            let mut hash = hasher.build_hasher();
            key[..key_words].iter().for_each(|&word| hash.write_i64(word));
            hash.finish()
        };
        let hashes: Vec<u64> = keys.chunks_exact(key_words).map(hash).collect();
        if slots.capacity() < count + hashes.len() {
            *slots = Slots::with_capacity(2 * count + 4 * hashes.len());
            for (group, hash) in words.chunks_exact(row_words).map(hash).enumerate() {
                slots.put(slots.find(hash, |_| false).unwrap_err(), hash, group);
            }
        }
        if words.len() > CACHED_WORDS {
            // No fetch waits for the one before, so the processor has many cache misses under way at once.
            slots.fetch(&hashes);
            let likely: Vec<usize> =
                hashes.iter().map(|&hash| slots.find(hash, |_| true).unwrap_or_default() * row_words).collect();
            for rows in likely.chunks(FETCHED_ROWS) {
                for offset in (0..row_words).step_by(WORDS_PER_LINE).chain([row_words - 1]) {
                    black_box(rows.iter().fold(0, |all, start| all ^ words[start + offset]));
                }
            }
        }
        let find = |(key, hash): (&[i64], u64)| {
            let is_same =
                |group: usize| words[group * row_words..].iter().zip(key).fold(0, |bits, (a, b)| bits | a ^ b) == 0;
            slots.find(hash, is_same).unwrap_or_else(|place| {
                let group = words.len() / row_words;
                words.extend(key.iter().chain(&*blank));
                slots.put(place, hash, group);
                group
            })
        };
        let groups = keys.chunks_exact(key_words).zip(hashes).map(find).collect();
        self.apart.resize(self.count() * self.apart_per_group, Aggregate::default());
        groups
    }

    /// The words of each row's key. A number is itself and 1, a short string is its view, and null is [`NULL`].
    fn encode(&mut self, keys: &Stored) -> Vec<i64> {
        fn put(words: &mut [i64], width: usize, field: usize, values: impl Iterator<Item = [i64; 2]>) {
            words
                .chunks_exact_mut(width)
                .zip(values)
                .for_each(|(key, value)| key[1 + 2 * field..][..2].copy_from_slice(&value));
        }
        let (width, mut words) = (self.key_words, vec![0; keys.rows() * self.key_words]);
        words.chunks_exact_mut(width).zip(keys.times()).for_each(|(key, &time)| key[0] = time);
        for (field, (column, dictionary)) in keys.columns[1..].iter().zip(&mut self.dictionaries).enumerate() {
            match column {
                StoredColumn::Long(longs) => {
                    put(&mut words, width, field, longs.iter().map(|own| own.map_or(NULL, |&own| [own, 1])))
                }
                // Zero and minus zero are one key.
                StoredColumn::Double(doubles) => {
                    put(
                        &mut words,
                        width,
                        field,
                        doubles.iter().map(|own| own.map_or(NULL, |own| [(own + 0.0).to_bits() as i64, 1])),
                    );
                }
                StoredColumn::String(strings) => {
                    let string = |(row, view): (usize, &View)| {
                        let is_valid = strings.validity().is_none_or(|validity| validity.get_bit(row));
                        if view.length > View::MAX_INLINE_SIZE && is_valid {
                            return [LONG_STRING, dictionary.code_long(strings.value(row)).into()];
                        }
                        split(select_unpredictable(is_valid, view.as_u128() as i128, join(NULL)))
                    };
                    put(&mut words, width, field, strings.views().iter().enumerate().map(string));
                }
            }
        }
        words
    }

    pub fn finish(mut self) -> Finished<'a> {
        self.slots = Slots::with_capacity(0);
        let dictionaries = std::mem::take(&mut self.dictionaries).into_iter().map(Dictionary::finish).collect();
        Finished { totals: self, dictionaries }
    }
}

impl Finished<'_> {
    pub fn count(&self) -> usize {
        self.totals.count()
    }

    /// Some groups' keys, in the form that they were added in.
    pub fn keys(&self, groups: Range<usize>) -> Stored {
        let Totals { words, row_words, kinds, .. } = &self.totals;
        let rows = words[groups.start * row_words..groups.end * row_words].chunks_exact(*row_words);
        let column = |(field, (&kind, dictionary)): (usize, (&Kind, &Utf8ViewArray))| {
            let values =
                rows.clone().map(|row| Some([row[1 + 2 * field], row[2 + 2 * field]]).filter(|&own| own != NULL));
            match kind {
                Kind::Long => StoredColumn::Long(values.map(|own| Some(own?[0])).collect()),
                Kind::Double => StoredColumn::Double(values.map(|own| Some(f64::from_bits(own?[0] as u64))).collect()),
                Kind::String => {
                    let mut strings = Strings::with_capacity(groups.len());
                    values.for_each(|own| match own {
                        None => strings.push(None),
                        Some([LONG_STRING, id]) => strings.push(dictionary.get(id as usize)),
                        Some([low, high]) => strings
                            .push(str::from_utf8(&join([low, high]).to_le_bytes()[4..][..low as u8 as usize]).ok()),
                    });
                    StoredColumn::String(strings.finish())
                }
            }
        };
        let times = StoredColumn::Long(PrimitiveArray::from_vec(rows.clone().map(|row| row[0]).collect()));
        Stored {
            columns: [times].into_iter().chain(kinds.iter().zip(&self.dictionaries).enumerate().map(column)).collect(),
        }
    }

    /// For each of these groups, its count of rows and then each metric.
    pub fn aggregates(&self, groups: Range<usize>) -> Vec<Aggregate> {
        let Totals { words, row_words, key_words, places, nulls, apart, apart_per_group, .. } = &self.totals;
        let mut aggregates = Vec::with_capacity(groups.len() * (1 + places.len()));
        for group in groups {
            let row = &words[group * row_words..][..*row_words];
            let rows = row[*key_words] as u64;
            aggregates.push(Aggregate::exact(rows, None));
            aggregates.extend(places.iter().zip(nulls).map(|(&place, nulls)| match place {
                Place::Rows => Aggregate::exact(rows, None),
                Place::Count(at) => Aggregate::exact(row[at] as u64, None),
                Place::Exact(at) => {
                    Aggregate::exact(rows - nulls.get(group).unwrap_or(&0), Some(join([row[at], row[at + 1]])))
                }
                Place::Apart(at) => apart[group * apart_per_group + at].clone(),
            }));
        }
        aggregates
    }

    /// Each value of a distinct count: its group, and bytes that start with its metric's number.
    pub fn distinct(&self) -> impl Iterator<Item = (usize, &[u8])> {
        (0..self.totals.distinct.count()).map(|number| {
            let (group, rest) = self.totals.distinct.get(number).split_first_chunk().expect("it starts with a group");
            (u32::from_le_bytes(*group) as usize, rest)
        })
    }
}

fn split(bits: i128) -> [i64; 2] {
    [bits as i64, (bits >> 64) as i64]
}

fn join([low, high]: [i64; 2]) -> i128 {
    i128::from(high) << 64 | i128::from(low as u64)
}

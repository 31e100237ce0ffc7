//! Pins the rows of a result.

use mysql::{Column, Row, Value};

use super::session::failure;
use super::values::{self, Meaning, is_zero_date, scalar};
use crate::error::Result;
use crate::source::{Batch, Sink};
use crate::transform::{Pinner, Scalar};

/// Rows are pinned a column at a time, so they are taken in lots that stay in the processor's cache.
const CACHED_ROWS: usize = 256;
const SHORT_BYTES: usize = 128;

pub fn pin(
    columns: &[Column],
    result: &mut impl Iterator<Item = mysql::Result<Row>>,
    has_time: bool,
    pinner: &mut Pinner,
    sink: Sink,
) -> Result<()> {
    // Measuring a value costs as much as pinning it, so those that must be short are not measured.
    let long = Vec::from_iter((0..columns.len()).filter(|&at| columns[at].column_length() as usize > SHORT_BYTES));
    let (mut lot, mut rows, mut bytes) = (Vec::new(), 0, 0);
    for row in result {
        let row = row.map_err(failure)?;
        bytes += 16 * columns.len() + long.iter().map(|&at| values::length(row.as_ref(at))).sum::<usize>();
        rows += 1;
        lot.push(row);
        let is_full = rows >= Pinner::FRAME_ROWS || bytes >= Pinner::FRAME_BYTES;
        if is_full || lot.len() == CACHED_ROWS {
            pin_lot(columns, &lot, has_time, pinner);
            lot.clear();
        }
        if is_full {
            sink(Batch::take(pinner)?)?;
            (rows, bytes) = (0, 0);
        }
    }
    pin_lot(columns, &lot, has_time, pinner);
    sink(Batch::take(pinner)?)
}

fn pin_lot(columns: &[Column], lot: &[Row], has_time: bool, pinner: &mut Pinner) {
    let mut wanted = Vec::from_iter(lot);
    for (position, column) in columns.iter().enumerate() {
        let meaning = Meaning::of(column);
        // Naming the common meanings makes a loop of its own for each, with no choice left inside it.
        macro_rules! extend {
            ($convert:expr) => {
                pinner.extend(
                    position,
                    wanted.iter().map(
                        #[inline(always)]
                        |row| $convert(value(row, position)),
                    ),
                )
            };
        }
        match meaning {
            _ if position == 0 => wanted.retain(|row| match value(row, 0) {
                value if has_time && is_zero_date(value) => pinner.admit(&Scalar::Null),
                value => pinner.admit(&scalar(value, meaning)),
            }),
            Meaning::Text => pinner
                .extend_text(position, &Vec::from_iter(wanted.iter().map(|row| values::text(value(row, position))))),
            Meaning::Decimal => extend!(values::of_decimals),
            Meaning::Signed => extend!(values::of_signed),
            _ => pinner.extend(
                position,
                wanted.iter().map(
                    #[inline(always)]
                    |row| scalar(value(row, position), meaning),
                ),
            ),
        }
    }
}

#[inline(always)]
fn value(row: &Row, position: usize) -> &Value {
    row.as_ref(position).unwrap_or(&Value::NULL)
}

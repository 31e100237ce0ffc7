//! What MySQL's values and types mean.

use chrono::NaiveDate;
use mysql::consts::{ColumnFlags, ColumnType::*};
use mysql::{Column, Value};

use crate::schema::{DecimalForm, Type};
use crate::transform::{Scalar, plain_decimal};

const BINARY_CHARACTER_SET: u16 = 63;

/// What the driver's values stand for in a column.
#[derive(Clone, Copy)]
pub enum Meaning {
    Text,
    Bytes,
    Decimal,
    Signed,
    Day,
    Instant,
    Other,
}

impl Meaning {
    pub fn of(column: &Column) -> Self {
        match column.column_type() {
            MYSQL_TYPE_NEWDECIMAL | MYSQL_TYPE_DECIMAL => Self::Decimal,
            MYSQL_TYPE_LONG | MYSQL_TYPE_LONGLONG if !column.flags().contains(ColumnFlags::UNSIGNED_FLAG) => {
                Self::Signed
            }
            MYSQL_TYPE_DATE => Self::Day,
            MYSQL_TYPE_TIMESTAMP => Self::Instant,
            MYSQL_TYPE_JSON => Self::Text,
            kind if kind.is_character_type() && column.character_set() != BINARY_CHARACTER_SET => Self::Text,
            _ if column.character_set() == BINARY_CHARACTER_SET => Self::Bytes,
            _ => Self::Other,
        }
    }
}

#[inline(always)]
pub fn scalar(value: &Value, meaning: Meaning) -> Scalar<'_> {
    match *value {
        Value::NULL => Scalar::Null,
        Value::Int(value) => Scalar::Int(value),
        Value::UInt(value) => value.try_into().map_or(Scalar::Decimal { units: value.into(), scale: 0 }, Scalar::Int),
        Value::Float(value) => Scalar::single(value),
        Value::Double(value) => Scalar::Float(value),
        Value::Bytes(ref bytes) => match meaning {
            Meaning::Decimal => decimal(bytes),
            Meaning::Bytes => Scalar::Bytes(bytes),
            _ => Scalar::utf8(bytes),
        },
        Value::Date(year, month, day, hour, minute, second, micros) => {
            let date = NaiveDate::from_ymd_opt(year.into(), month.into(), day.into()).filter(|_| year > 0);
            let seconds = (i64::from(hour) * 60 + i64::from(minute)) * 60 + i64::from(second);
            let micros = |days: i32| (i64::from(days) * 86_400 + seconds) * 1_000_000 + i64::from(micros);
            match (date.map(|date| date.to_epoch_days()), meaning) {
                (None, _) => Scalar::Unusable { shown: "a zero date", why: "no calendar has such a day" },
                (Some(days), Meaning::Day) => Scalar::Date(days),
                (Some(days), Meaning::Instant) => Scalar::Instant(micros(days)),
                (Some(days), _) => Scalar::Local(micros(days)),
            }
        }
        // As PostgreSQL writes a time of day. Nothing but a string can take it.
        Value::Time(is_negative, days, hours, minutes, seconds, micros) => {
            let (sign, hours) = (if is_negative { "-" } else { "" }, days * 24 + u32::from(hours));
            Scalar::LongDecimal(format!("{sign}{hours:02}:{minutes:02}:{seconds:02}.{micros:06}").into())
        }
    }
}

/// These three take the values of a column with that meaning. The driver decodes each column as one kind, or null.
#[inline(always)]
pub fn text(value: &Value) -> Option<&[u8]> {
    match value {
        Value::Bytes(text) => Some(text),
        Value::NULL => None,
        _ => unreachable!("a string or a decimal comes as bytes"),
    }
}

#[inline(always)]
pub fn of_decimals(value: &Value) -> Scalar<'static> {
    if let Some(text) = text(value) { decimal(text) } else { Scalar::Null }
}

#[inline(always)]
pub fn of_signed(value: &Value) -> Scalar<'static> {
    match value {
        Value::Int(int) => Scalar::Int(*int),
        Value::NULL => Scalar::Null,
        _ => unreachable!("a signed integer comes as one"),
    }
}

pub fn is_zero_date(value: &Value) -> bool {
    matches!(value, Value::Date(0, ..) | Value::Date(_, 0, ..) | Value::Date(_, _, 0, ..))
}

/// The server sends a decimal as its digits.
#[inline(always)]
fn decimal(text: &[u8]) -> Scalar<'static> {
    // Most prices are short and positive, and take no branch on their bytes.
    if let (Some(head), Some(tail), ..=8) = (text.first_chunk::<4>(), text.last_chunk::<4>(), text.len())
        && head[0] != b'-'
    {
        let word =
            u64::from(u32::from_le_bytes(*head)) << (8 * (8 - text.len())) | u64::from(u32::from_le_bytes(*tail)) << 32;
        return short_decimal(word);
    }
    match plain_decimal(text) {
        Some((units, scale)) => Scalar::Decimal { units: units.into(), scale },
        None => Scalar::LongDecimal(String::from_utf8_lossy(text).into()),
    }
}

/// The word has the characters, the last one highest, after any zero bytes.
#[inline(always)]
fn short_decimal(word: u64) -> Scalar<'static> {
    const ONES: u64 = 0x0101_0101_0101_0101;
    // Of these characters, only the point has bit 5 without bit 4.
    let point = (word >> 5) & !(word >> 4) & ONES;
    let (digits, scale) = match point {
        0 => (word, 0),
        _ => ((word & (point - 1)) << 8 | word & !((point << 8).wrapping_sub(1)), point.leading_zeros() / 8),
    };
    let pairs = (digits & (ONES * 0x0f)).wrapping_mul(10 << 8 | 1) >> 8 & 0x00ff_00ff_00ff_00ff;
    let fours = pairs.wrapping_mul(100 << 16 | 1) >> 16 & 0x0000_ffff_0000_ffff;
    Scalar::Decimal { units: (fours.wrapping_mul(10_000 << 32 | 1) >> 32).into(), scale }
}

pub fn length(value: Option<&Value>) -> usize {
    if let Some(Value::Bytes(bytes)) = value { bytes.len() } else { 0 }
}

/// The type that holds every value of the column.
pub fn declared_type(column: &Column) -> Type {
    let is_unsigned = column.flags().contains(ColumnFlags::UNSIGNED_FLAG);
    match column.column_type() {
        MYSQL_TYPE_LONGLONG if is_unsigned => Type::String,
        MYSQL_TYPE_BIT if column.column_length() == 64 => Type::String,
        // TINYINT(1) may hold 3.
        MYSQL_TYPE_TINY | MYSQL_TYPE_SHORT | MYSQL_TYPE_INT24 | MYSQL_TYPE_LONG | MYSQL_TYPE_LONGLONG
        | MYSQL_TYPE_YEAR | MYSQL_TYPE_BIT => Type::Long,
        MYSQL_TYPE_FLOAT | MYSQL_TYPE_DOUBLE => Type::Double,
        MYSQL_TYPE_NEWDECIMAL => {
            let scale = u32::from(column.decimals());
            // The length counts the sign and the point.
            let precision = column.column_length() - u32::from(!is_unsigned) - u32::from(scale > 0);
            if precision > 38 { Type::String } else { Type::Decimal { precision, scale, form: DecimalForm::Long } }
        }
        MYSQL_TYPE_TIMESTAMP | MYSQL_TYPE_DATETIME => Type::Timestamp,
        MYSQL_TYPE_DATE => Type::Date,
        _ => Type::String,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn decimals_of_every_length_keep_their_digits() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let (bound, scale) = (10i128.pow(random.u32(1..12)), random.u32(..7));
            let units = random.i128(-bound / 4..bound);
            assert_eq!(
                decimal(crate::transform::decimal_text(units, scale).as_bytes()),
                Scalar::Decimal { units, scale }
            );
        }
    }
}

//! Decodes PostgreSQL's binary COPY format, a column at a time.

use tokio_postgres::types::Type;

use crate::error::{Error, Result};
use crate::postgres::{EPOCH_DAYS, EPOCH_MICROS, SIGNATURE, unbundle};
use crate::transform::{Pinner, Scalar};

const INFINITE: Scalar = Scalar::Unusable { shown: "infinity", why: "it is not finite" };

/// The types that are decoded here. The server casts every other one to one of these.
#[derive(Debug, Clone, Copy)]
pub enum Wire {
    Bool,
    Int2,
    Int4,
    Int8,
    Float4,
    Float8,
    Numeric,
    Text,
    Bytes,
    Date,
    Timestamp,
    TimestampTz,
}

impl Wire {
    /// The way to read a type, and the SQL that it needs on either side.
    pub fn of(source: &Type) -> (Self, [&'static str; 2]) {
        let wire = match *source {
            Type::BOOL => Self::Bool,
            Type::INT2 => Self::Int2,
            Type::INT4 => Self::Int4,
            Type::INT8 => Self::Int8,
            Type::FLOAT4 => Self::Float4,
            Type::FLOAT8 => Self::Float8,
            Type::NUMERIC => Self::Numeric,
            Type::TEXT | Type::VARCHAR => Self::Text,
            Type::BYTEA => Self::Bytes,
            Type::DATE => Self::Date,
            Type::TIMESTAMP => Self::Timestamp,
            Type::TIMESTAMPTZ => Self::TimestampTz,
            Type::MONEY => return (Self::Numeric, ["", "::numeric"]),
            // A cast would add `/32` to each address.
            Type::INET => return (Self::Text, ["abbrev(", ")"]),
            _ => return (Self::Text, ["", "::text"]),
        };
        (wire, ["", ""])
    }

    /// None if the bytes are not a value of this type.
    #[inline(always)]
    fn decode(self, bytes: &[u8]) -> Option<Scalar<'_>> {
        let micros = |wrap: fn(i64) -> Scalar<'static>| match i64::from_be_bytes(bytes.try_into().ok()?) {
            i64::MIN | i64::MAX => Some(INFINITE),
            micros => Some(wrap(micros.saturating_add(EPOCH_MICROS))),
        };
        Some(match self {
            Self::Bool => Scalar::Bool(*bytes.first()? != 0),
            Self::Int2 => Scalar::Int(i16::from_be_bytes(bytes.try_into().ok()?).into()),
            Self::Int4 => Scalar::Int(i32::from_be_bytes(bytes.try_into().ok()?).into()),
            Self::Int8 => Scalar::Int(i64::from_be_bytes(bytes.try_into().ok()?)),
            Self::Float4 => Scalar::single(f32::from_be_bytes(bytes.try_into().ok()?)),
            Self::Float8 => Scalar::Float(f64::from_be_bytes(bytes.try_into().ok()?)),
            Self::Numeric => numeric(bytes)?,
            Self::Text => Scalar::utf8(bytes),
            Self::Bytes => Scalar::Bytes(bytes),
            Self::Date => match i32::from_be_bytes(bytes.try_into().ok()?) {
                i32::MIN | i32::MAX => INFINITE,
                days => Scalar::Date(days.saturating_add(EPOCH_DAYS)),
            },
            Self::Timestamp => micros(Scalar::Local)?,
            Self::TimestampTz => micros(Scalar::Instant)?,
        })
    }
}

/// A header, then groups of four decimal digits. `weight` is the first group's power of 10,000.
#[inline(always)]
fn numeric(bytes: &[u8]) -> Option<Scalar<'static>> {
    let ([_count, weight, sign, shown_scale, groups @ ..], []) = bytes.as_chunks::<2>() else { return None };
    let negative = match u16::from_be_bytes(*sign) {
        0x0000 => false,
        0x4000 => true,
        0xc000 => return Some(Scalar::Unusable { shown: "NaN", why: "it is not a number" }),
        _ => return Some(INFINITE),
    };
    let weight = i32::from(i16::from_be_bytes(*weight));
    let places = 4 * (groups.len() as i32 - 1 - weight);
    if groups.len() > 4 || !(-16..=16).contains(&places) {
        return Some(long_numeric(groups, weight, negative));
    }
    let units = groups.iter().fold(0, |units, group| units * 10_000 + i64::from(u16::from_be_bytes(*group)));
    let units = if negative { -units } else { units };
    // The last group is padded with zeros. Dropping them usually gives the pinned scale, which then costs nothing.
    let (units, scale) = match places - i32::from(u16::from_be_bytes(*shown_scale)) {
        _ if places < 0 => {
            return Some(Scalar::Decimal { units: i128::from(units) * 10i128.pow(-places as u32), scale: 0 });
        }
        1 if units % 10 == 0 => (units / 10, places - 1),
        2 if units % 100 == 0 => (units / 100, places - 2),
        3 if units % 1000 == 0 => (units / 1000, places - 3),
        _ => (units, places),
    };
    Some(Scalar::Decimal { units: units.into(), scale: scale as u32 })
}

fn long_numeric(groups: &[[u8; 2]], weight: i32, negative: bool) -> Scalar<'static> {
    let group = |power: i32| {
        let group = usize::try_from(weight - power).ok().and_then(|position| groups.get(position));
        format!("{:04}", group.map_or(0, |group| u16::from_be_bytes(*group)))
    };
    let whole: String = (0..=weight).rev().map(group).collect();
    let fraction: String = (weight + 1 - groups.len() as i32..0).rev().map(group).collect();
    let whole = Some(whole.trim_start_matches('0')).filter(|whole| !whole.is_empty()).unwrap_or("0");
    Scalar::LongDecimal(format!("{}{whole}.{fraction}", if negative { "-" } else { "" }).into())
}

/// The raw rows of one frame.
pub struct Rows<'a> {
    wires: &'a [Wire],
    /// Stands in for the first column, which is then not sent.
    any_time: Option<i64>,
    bytes: Vec<u8>,
    /// Where each row's next field starts.
    cursors: Vec<usize>,
    saw_header: bool,
    saw_trailer: bool,
}

impl<'a> Rows<'a> {
    pub fn new(wires: &'a [Wire], any_time: Option<i64>) -> Self {
        Self { wires, any_time, bytes: Vec::new(), cursors: Vec::new(), saw_header: false, saw_trailer: false }
    }

    /// The protocol promises one row in each message. The first has the header too, and the trailer comes last.
    pub fn push(&mut self, bundle: &[u8]) -> Result<()> {
        // One copy costs far less than one for each row.
        let start = self.bytes.len();
        self.bytes.extend_from_slice(bundle);
        for mut message in unbundle(&self.bytes[start..]) {
            if !self.saw_header {
                message = after_header(message).ok_or_else(malformed)?;
                self.saw_header = true;
            }
            match message.split_first_chunk() {
                Some(([0xff, 0xff], [])) => self.saw_trailer = true,
                Some((count, fields))
                    if usize::from(u16::from_be_bytes(*count))
                        == self.wires.len() - usize::from(self.any_time.is_some()) =>
                {
                    self.cursors.push(fields.as_ptr().addr() - self.bytes.as_ptr().addr());
                }
                _ if message.is_empty() => {}
                _ => return Err(malformed()),
            }
        }
        Ok(())
    }

    pub fn is_full(&self) -> bool {
        self.cursors.len() >= Pinner::FRAME_ROWS || self.bytes.len() >= Pinner::FRAME_BYTES
    }

    pub fn saw_trailer(&self) -> bool {
        self.saw_trailer
    }

    /// Moves the rows into the pinner.
    pub fn pin(&mut self, pinner: &mut Pinner) -> Result<()> {
        let (bytes, cursors, mut broken) = (self.bytes.as_slice(), &mut self.cursors, false);
        match (self.any_time, self.wires[0]) {
            (Some(millis), _) => pinner.admit_at(millis, cursors.len()),
            (_, Wire::TimestampTz) => {
                cursors.retain_mut(|cursor| pinner.admit(&field(bytes, cursor, Wire::TimestampTz, &mut broken)))
            }
            (_, other) => cursors.retain_mut(|cursor| pinner.admit(&field(bytes, cursor, other, &mut broken))),
        }
        for (column, &wire) in self.wires.iter().enumerate().skip(1) {
            // Naming the common types makes a loop of its own for each, with no choice left inside it.
            macro_rules! extend {
                ($wire:expr) => {
                    pinner.extend(
                        column,
                        cursors.iter_mut().map(
                            #[inline(always)]
                            |cursor| field(bytes, cursor, $wire, &mut broken),
                        ),
                    )
                };
            }
            match wire {
                Wire::Int4 => extend!(Wire::Int4),
                Wire::Int8 => extend!(Wire::Int8),
                Wire::Float8 => extend!(Wire::Float8),
                Wire::Numeric => extend!(Wire::Numeric),
                Wire::Text => {
                    let texts: Vec<_> =
                        cursors.iter_mut().map(|cursor| raw_field(bytes, cursor, &mut broken)).collect();
                    pinner.extend_text(column, &texts);
                }
                Wire::TimestampTz => extend!(Wire::TimestampTz),
                other => extend!(other),
            }
        }
        self.bytes.clear();
        self.cursors.clear();
        if broken { Err(malformed()) } else { Ok(()) }
    }
}

#[inline(always)]
fn field<'a>(bytes: &'a [u8], cursor: &mut usize, wire: Wire, broken: &mut bool) -> Scalar<'a> {
    let Some(raw) = raw_field(bytes, cursor, broken) else { return Scalar::Null };
    let Some(value) = wire.decode(raw) else {
        *broken = true;
        return Scalar::Null;
    };
    value
}

/// Reads the field at the cursor, and moves past it.
#[inline(always)]
fn raw_field<'a>(bytes: &'a [u8], cursor: &mut usize, broken: &mut bool) -> Option<&'a [u8]> {
    let Some((length, rest)) = bytes.get(*cursor..).and_then(<[u8]>::split_first_chunk) else {
        *broken = true;
        return None;
    };
    // Null is -1.
    let length = i32::from_be_bytes(*length);
    let raw = rest.get(..length.max(0) as usize);
    (*cursor, *broken) = (*cursor + 4 + length.max(0) as usize, *broken | raw.is_none());
    raw.filter(|_| length >= 0)
}

fn after_header(message: &[u8]) -> Option<&[u8]> {
    let (_flags, rest) = message.strip_prefix(SIGNATURE)?.split_first_chunk::<4>()?;
    let (extension, rest) = rest.split_first_chunk()?;
    rest.get(u32::from_be_bytes(*extension) as usize..)
}

fn malformed() -> Error {
    Error::unavailable("the server's reply is not PostgreSQL's binary COPY format")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::schema::{Column, Schema};
    use crate::transform::Window;

    fn text(weight: i16, sign: u16, scale: u16, groups: &[u16]) -> String {
        let words = [groups.len() as u16, weight as u16, sign, scale].into_iter().chain(groups.iter().copied());
        numeric(&words.flat_map(u16::to_be_bytes).collect::<Vec<_>>()).unwrap().to_string()
    }

    #[test]
    fn no_bytes_make_the_decoder_panic() {
        use Wire::*;
        let (mut random, mut pinned) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..20_000 {
            let wire = [Bool, Int2, Int4, Int8, Float4, Float8, Numeric, Text, Bytes, Date, Timestamp, TimestampTz]
                [random.usize(..12)];
            let kind = ["string", "long", "double", "boolean", "decimal(38,9)", "timestamp", "date"][random.usize(..7)];
            let schema = Schema::timeless(vec![Column::new("v", kind.parse().unwrap())], chrono_tz::Europe::Berlin);
            let length = [1, 2, 4, 8, 8, 10, 14, 30][random.usize(..8)];
            let value: Vec<u8> =
                (0..length).map(|_| [0, 0, 0, 1, 0x7f, 0xff, random.u8(..)][random.usize(..7)]).collect();
            let mut message = [SIGNATURE, &[0; 9], &[1, 0, 0, 0, length], &value].concat();
            message.truncate(message.len() - usize::from(random.u8(..) < 20));
            let (wires, mut pinner) = ([wire], Pinner::new(&schema, Window::All));
            let mut rows = Rows::new(&wires, None);
            let frame = rows.push(&message).and_then(|()| rows.pin(&mut pinner)).and_then(|()| pinner.take_frame());
            pinned += frame.map_or(0, |frame| frame.height());
        }
        assert!((1000..19_000).contains(&pinned), "{pinned}");
    }

    #[test]
    fn numerics_keep_every_digit() {
        assert_eq!(text(0, 0, 2, &[]), "0");
        assert_eq!(text(0, 0x4000, 2, &[12, 3400]), "-12.34");
        assert_eq!(text(2, 0, 0, &[7]), "700000000");
        assert_eq!(text(-2, 0, 5, &[5000]), "0.00005");
        assert_eq!(text(3, 0, 4, &[1234, 5678, 9012, 3456, 7891]), "1234567890123456.7891");
        assert_eq!(text(-6, 0x4000, 24, &[1]), format!("-0.{}1", "0".repeat(23)));
        assert_eq!(text(10, 0, 0, &[1]), format!("1{}", "0".repeat(40)));
    }
}

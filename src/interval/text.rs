//! Year-first dates and times, as people and databases write them.

use chrono::{FixedOffset, NaiveDate, NaiveDateTime};

/// The last field that was written.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Precision {
    Year,
    Month,
    Day,
    Hour,
    Minute,
    Second,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Written {
    pub local: NaiveDateTime,
    pub offset: Option<FixedOffset>,
    pub precision: Precision,
}

impl Written {
    /// Reads anything from `2026` to `2026-03-01 10:30:00.123456+09:00`. Digits past microseconds are floored.
    pub fn parse(text: &str) -> Option<Self> {
        use Precision::*;
        const LATER_FIELDS: [(&[u8], Precision); 5] =
            [(b"-/.", Month), (b"-/.", Day), (b"Tt ", Hour), (b":", Minute), (b":", Second)];

        let mut rest = text.trim().as_bytes();
        let mut fields = [number(&mut rest, 4, 4)?, 1, 1, 0, 0, 0];
        let mut precision = Year;
        for (field, (separators, reached)) in fields[1..].iter_mut().zip(LATER_FIELDS) {
            let [separator, b'0'..=b'9', ..] = rest else { break };
            if !separators.contains(separator) {
                break;
            }
            rest = &rest[1..];
            *field = number(&mut rest, 1, 2)?;
            precision = reached;
        }
        let mut micros = 0;
        if let (Second, [b'.' | b',', fraction @ ..]) = (precision, rest) {
            let (digits, after) = fraction.split_at(leading_digits(fraction));
            micros = (0..6).fold(0, |sum, place| sum * 10 + digits.get(place).map_or(0, |d| u32::from(d - b'0')));
            rest = after;
        }
        let [year, month, day, hour, minute, second] = fields;
        let local =
            NaiveDate::from_ymd_opt(year as i32, month, day)?.and_hms_micro_opt(hour, minute, second, micros)?;
        let offset = if rest.is_empty() { None } else { Some(offset(rest.trim_ascii_start())?) };
        Some(Self { local, offset, precision })
    }
}

fn leading_digits(text: &[u8]) -> usize {
    text.iter().take_while(|byte| byte.is_ascii_digit()).count()
}

fn number(rest: &mut &[u8], fewest: usize, most: usize) -> Option<u32> {
    let (digits, after) = rest.split_at(leading_digits(rest).min(most));
    *rest = after;
    (digits.len() >= fewest).then(|| digits.iter().fold(0, |sum, digit| sum * 10 + u32::from(digit - b'0')))
}

fn offset(text: &[u8]) -> Option<FixedOffset> {
    let (sign, mut rest) = match text {
        b"Z" | b"z" | b"UTC" | b"utc" | b"GMT" => return FixedOffset::east_opt(0),
        [b'+', rest @ ..] => (1, rest),
        [b'-', rest @ ..] => (-1, rest),
        _ => return None,
    };
    let hours = number(&mut rest, 2, 2)?;
    rest = rest.strip_prefix(b":").unwrap_or(rest);
    let minutes = if rest.is_empty() { 0 } else { number(&mut rest, 2, 2)? };
    FixedOffset::east_opt(sign * (hours * 3600 + minutes * 60) as i32).filter(|_| rest.is_empty() && minutes < 60)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_the_usual_spellings() {
        for (text, local, offset) in [
            ("2026-03", "2026-03-01 00:00:00", None),
            ("2026/3/1 9:05", "2026-03-01 09:05:00", None),
            ("2026-03-01T10Z", "2026-03-01 10:00:00", Some(0)),
            (" 2026-03-01 10:59:59.9999999-0530 ", "2026-03-01 10:59:59.999999", Some(-19800)),
            ("2026-03-01 10:00:00,5 UTC", "2026-03-01 10:00:00.500", Some(0)),
        ] {
            let written = Written::parse(text).unwrap();
            assert_eq!(written.local.to_string(), local);
            assert_eq!(written.offset.map(|offset| offset.local_minus_utc()), offset);
        }
    }

    #[test]
    fn refuses_what_it_would_have_to_guess() {
        for text in ["", "01/02/2026", "0000-00-00", "2026-02-30", "2026-03-01 10:00 PM", "20260301", "2026-03-01T24"] {
            assert_eq!(Written::parse(text), None, "{text}");
        }
    }
}

//! Conversions to timestamps and dates.

use std::sync::LazyLock;

use chrono::format::{self, Item, Parsed, StrftimeItems};
use chrono::{DateTime, NaiveDate, NaiveDateTime, NaiveTime, TimeZone};
use chrono_tz::Tz;

use super::{Invalid, Scalar, number};
use crate::interval::{DAY_MILLIS, Interval, Precision, Written, first_instant, sole_instant};
use crate::schema::{DecimalForm, TimeFormat};

const DAY_MICROS: i64 = 1000 * DAY_MILLIS;
/// The years 1 to 9999.
const RANGE: std::ops::Range<i64> = -719_162 * DAY_MICROS..2_932_897 * DAY_MICROS;
const OUT_OF_RANGE: Invalid = "it is outside the years 1 to 9999";

/// Microseconds since 1970.
#[inline]
pub fn instant_of(value: &Scalar, format: Option<&TimeFormat>, zone: Tz) -> Result<i64, Invalid> {
    let micros = match *value {
        Scalar::Instant(micros) => micros,
        Scalar::Local(micros) if zone == Tz::UTC => micros,
        Scalar::Local(micros) => sole_instant(zone, wall_clock(micros)?)?.timestamp_micros(),
        Scalar::Date(days) => midnight(days, zone).ok_or(OUT_OF_RANGE)? * 1000,
        _ => return instant_of(&read(value, format)?, None, zone),
    };
    if RANGE.contains(&micros) { Ok(micros) } else { Err(OUT_OF_RANGE) }
}

/// Days since 1970.
pub fn date_of(value: &Scalar, format: Option<&TimeFormat>, zone: Tz) -> Result<i32, Invalid> {
    let local = match *value {
        Scalar::Date(days) => i64::from(days).saturating_mul(DAY_MICROS),
        Scalar::Local(micros) => micros,
        Scalar::Instant(micros) => {
            wall_clock(micros)?.and_utc().with_timezone(&zone).naive_local().and_utc().timestamp_micros()
        }
        _ => return date_of(&read(value, format)?, None, zone),
    };
    if !RANGE.contains(&local) {
        return Err(OUT_OF_RANGE);
    }
    if local % DAY_MICROS != 0 {
        return Err("it has a time of day; pin a timestamp");
    }
    Ok((local / DAY_MICROS) as i32)
}

/// Whether a local time that the clocks repeated or skipped lies outside the window however it is read.
pub fn is_doubtful_elsewhere(value: &Scalar, format: Option<&TimeFormat>, zone: Tz, window: Interval) -> bool {
    let Ok(local) = instant_of(value, format, Tz::UTC).and_then(wall_clock) else { return false };
    let Some(first) = first_instant(zone, local).map(|instant| instant.timestamp_millis()) else { return false };
    let other = zone.from_local_datetime(&local).latest().map_or(first - 1, |instant| instant.timestamp_millis());
    !window.holds(first) && !window.holds(other)
}

/// When a day begins in a zone, in milliseconds since 1970.
#[inline]
pub fn midnight(days: i32, zone: Tz) -> Option<i64> {
    if zone == Tz::UTC && RANGE.contains(&i64::from(days).saturating_mul(DAY_MICROS)) {
        return Some(i64::from(days) * DAY_MILLIS);
    }
    Some(first_instant(zone, NaiveDate::from_epoch_days(days)?.and_time(NaiveTime::MIN))?.timestamp_millis())
}

/// The day that an instant falls on in a zone, in days since 1970.
pub fn day_of(millis: i64, zone: Tz) -> i32 {
    if zone == Tz::UTC {
        return millis.div_euclid(DAY_MILLIS) as i32;
    }
    DateTime::from_timestamp_millis(millis).unwrap_or_default().with_timezone(&zone).date_naive().to_epoch_days()
}

fn wall_clock(micros: i64) -> Result<NaiveDateTime, Invalid> {
    DateTime::from_timestamp_micros(micros)
        .filter(|_| RANGE.contains(&micros))
        .map(|t| t.naive_utc())
        .ok_or(OUT_OF_RANGE)
}

/// Reads a time that is held as text or as a number. Gives an `Instant`, a `Local` or a `Date`.
fn read(value: &Scalar, format: Option<&TimeFormat>) -> Result<Scalar<'static>, Invalid> {
    const NO_MATCH: Invalid = "it does not match the column's `format`";
    let written = match (value, format) {
        (_, Some(TimeFormat::Epoch { unit_micros })) => {
            // Three spare digits, so that a fraction of a microsecond is floored rather than rounded up.
            let nanos = number::decimal(value, 38, unit_micros.ilog10() + 3, DecimalForm::String, true)?;
            return Ok(Scalar::Instant(nanos.div_euclid(1000).try_into().map_err(|_| OUT_OF_RANGE)?));
        }
        (Scalar::Text(text), Some(TimeFormat::Pattern { items, .. })) => by_pattern(text, items).or_else(|| unambiguous(text)).ok_or(NO_MATCH)?,
        (_, Some(TimeFormat::Pattern { items, .. })) => by_pattern(&value.to_string(), items).ok_or(NO_MATCH)?,
        (Scalar::Text(text), None) => unambiguous(text).ok_or(
            "it is not a time such as 2026-03-01 10:30:00, or could be read in two ways; set `format`, as in \"%d/%m/%Y\"",
        )?,
        (_, None) => return Err("it is not a time; for a number, set `format` to epoch_s, epoch_ms or a pattern"),
    };
    Ok(match written.offset {
        Some(offset) => Scalar::Instant((written.local - offset).and_utc().timestamp_micros()),
        None if written.precision <= Precision::Day => Scalar::Date(written.local.date().to_epoch_days()),
        None => Scalar::Local(written.local.and_utc().timestamp_micros()),
    })
}

/// The spellings that can be read in only one way: the year first, or a full year with the month named.
fn unambiguous(text: &str) -> Option<Written> {
    static PATTERNS: LazyLock<Vec<Vec<Item>>> = LazyLock::new(|| {
        let dates = ["%d %B %Y", "%d-%B-%Y", "%B %d, %Y", "%B %d %Y", "%Y-%m-%d", "%Y/%m/%d"];
        let times = ["", " %H:%M", " %H:%M:%S%.f", " %I:%M %p", " %I:%M:%S%.f %p"];
        let patterns = dates.iter().flat_map(|date| times.map(|time| format!("{date}{time}")));
        patterns.filter_map(|pattern| StrftimeItems::new(&pattern).parse_to_owned().ok()).collect()
    });
    let iso = Written::parse(text).filter(|written| written.precision >= Precision::Day);
    iso.or_else(|| PATTERNS.iter().find_map(|items| by_pattern(text, items)))
}

fn by_pattern(text: &str, items: &[Item]) -> Option<Written> {
    let mut parsed = Parsed::new();
    format::parse(&mut parsed, text.trim(), items.iter()).ok()?;
    // `%Y` also takes `14`, which is never the year that was meant.
    if parsed.year().is_some_and(|year| year < 100) {
        return None;
    }
    if parsed.month().is_some() && parsed.day().is_none() {
        parsed.set_day(1).ok()?;
    }
    let date = parsed.to_naive_date().ok()?;
    let offset = parsed.to_fixed_offset().ok();
    if parsed.hour_mod_12().is_none() && parsed.minute().is_none() {
        return Some(Written { local: date.and_time(NaiveTime::MIN), offset, precision: Precision::Day });
    }
    if parsed.minute().is_none() {
        parsed.set_minute(0).ok()?;
    }
    Some(Written { local: date.and_time(parsed.to_naive_time().ok()?), offset, precision: Precision::Second })
}

#[cfg(test)]
mod tests {
    use super::Scalar::*;
    use super::*;

    fn pinned(value: Scalar, format: &str, zone: &str) -> Result<String, Invalid> {
        instant_of(&value, format.parse().ok().as_ref(), zone.parse().unwrap())
            .map(|micros| Instant(micros).to_string())
    }

    #[test]
    fn times_land_where_they_were_meant() {
        for (value, format, zone, instant) in [
            (Text("2026-05-01 00:30"), "", "Asia/Seoul", "2026-04-30T15:30:00Z"),
            (Text("2026-05-01T00:30Z"), "", "Asia/Seoul", "2026-05-01T00:30:00Z"),
            (Int(2_026_050_109), "%Y%m%d%H", "UTC", "2026-05-01T09:00:00Z"),
            (Text("June 4, 2014 3:30 PM"), "", "UTC", "2014-06-04T15:30:00Z"),
            (Text("1/3/2026 10:00:00.75"), "%d/%m/%Y %H:%M:%S.%f", "UTC", "2026-03-01T10:00:00.750Z"),
            (Text("4-jun-14"), "%d-%b-%y", "UTC", "2014-06-04T00:00:00Z"),
            (Float(1_772_359_200.25), "epoch_s", "Asia/Seoul", "2026-03-01T10:00:00.250Z"),
            (Text("-0.0005"), "epoch_ms", "UTC", "1969-12-31T23:59:59.999999Z"),
            (Text("2018-11-04"), "", "America/Sao_Paulo", "2018-11-04T03:00:00Z"),
        ] {
            assert_eq!(pinned(value, format, zone).as_deref(), Ok(instant));
        }
    }

    #[test]
    fn doubtful_times_are_invalid() {
        for (value, format, why) in [
            (Text("2026-10-25 02:30"), "", "ambiguous"),
            (Text("2026-03-29 02:30"), "", "skipped"),
            (Text("0000-00-00"), "", "not a time"),
            (Text("2026-03-00"), "", "not a time"),
            (Int(1_772_359_200), "", "epoch_s"),
            (Int(1_772_359_200_000), "epoch_s", "outside the years"),
            (Text("4/6/14"), "%d/%m/%Y", "format"),
            (Text("01.03.2026 09:30"), "%d.%m.%Y %I:%M", "format"),
            (Text("01/02/2026"), "", "two ways"),
        ] {
            assert!(pinned(value.clone(), format, "Europe/Berlin").unwrap_err().contains(why), "{value}");
        }
    }

    #[test]
    fn a_date_does_not_swallow_a_time_of_day() {
        assert_eq!(date_of(&Text("1969-12-31 00:00:00"), None, Tz::UTC), Ok(-1));
        assert!(date_of(&Text("2026-03-01 10:00"), None, Tz::UTC).is_err());
    }
}

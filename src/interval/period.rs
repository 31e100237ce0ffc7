//! ISO 8601 periods, such as `PT3H` or `P1M`.

use chrono::{Months, NaiveDateTime, TimeDelta};

/// Months and days follow the calendar; the rest is elapsed time.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Period {
    pub months: i64,
    pub days: i64,
    pub seconds: i64,
}

impl Period {
    pub fn parse(text: &str) -> Option<Self> {
        let text = text.trim().to_ascii_uppercase();
        let body = text.strip_prefix('P').filter(|body| body.len() > 1)?;
        let (date, time) = body.split_once('T').unwrap_or((body, ""));
        let mut period = Self::default();
        for (terms, is_time) in [(date, false), (time, true)] {
            for term in terms.split_inclusive(|c: char| c.is_ascii_alphabetic()) {
                let (count, unit) = term.split_at_checked(term.len() - 1)?;
                let count = i64::from(count.parse::<u32>().ok()?);
                match (unit, is_time) {
                    ("Y", false) => period.months += count * 12,
                    ("M", false) => period.months += count,
                    ("W", false) => period.days += count * 7,
                    ("D", false) => period.days += count,
                    ("H", true) => period.seconds += count * 3600,
                    ("M", true) => period.seconds += count * 60,
                    ("S", true) => period.seconds += count,
                    _ => return None,
                }
            }
        }
        Some(period)
    }

    /// Moves a wall-clock time by this period, `times` over.
    pub fn shift(self, time: NaiveDateTime, times: i64) -> Option<NaiveDateTime> {
        let months = Months::new((self.months * times).unsigned_abs().try_into().ok()?);
        let time = if times < 0 { time.checked_sub_months(months) } else { time.checked_add_months(months) }?;
        time.checked_add_signed(TimeDelta::try_seconds((self.days * 86_400 + self.seconds) * times)?)
    }
}

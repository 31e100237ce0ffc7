//! The narrowest type that holds some values. Only a draft of a job uses it; a load never guesses.

use chrono_tz::Tz;

use super::{Scalar, number, time};
use crate::schema::{DecimalForm, Type};

/// More places than this are a measurement rather than an amount.
const MOST_PLACES: u32 = 6;

pub fn guess_type(values: &[&str]) -> Type {
    let all = |holds: &dyn Fn(&str) -> bool| !values.is_empty() && values.iter().all(|text| holds(text.trim()));
    // A zero in front, or a plus, is part of a code.
    let is_code = |text: &str| {
        text.starts_with('+') || matches!(text.trim_start_matches('-').as_bytes(), [b'0', b'0'..=b'9', ..])
    };
    let fits = |scale: u32| {
        all(&|text| {
            !is_code(text) && Scalar::Text(text).units(scale).is_some_and(|units| units.unsigned_abs() < 10u128.pow(18))
        })
    };
    let has_point = values.iter().any(|text| text.contains('.'));
    if all(&|text| ["true", "false"].iter().any(|word| text.eq_ignore_ascii_case(word))) {
        Type::Boolean
    } else if !has_point && fits(0) && all(&|text| !text.contains(['e', 'E'])) {
        Type::Long
    } else if let Some(scale) = (2..=MOST_PLACES).find(|&scale| has_point && fits(scale)) {
        Type::Decimal { precision: 18, scale, form: DecimalForm::Long }
    } else if has_point && all(&|text| !is_code(text) && number::double(&Scalar::Text(text), false).is_ok()) {
        Type::Double
    } else if all(&|text| !text.contains(':') && time::date_of(&Scalar::Text(text), None, Tz::UTC).is_ok()) {
        Type::Date
    } else if all(&|text| time::instant_of(&Scalar::Text(text), None, Tz::UTC).is_ok()) {
        Type::Timestamp
    } else {
        Type::String
    }
}

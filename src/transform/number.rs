//! Exact conversions between numbers. Nothing here loses a digit unless `round` says so.

use super::{Invalid, Scalar};
use crate::schema::DecimalForm;

const NOT_A_NUMBER: Invalid = "it is not a number";
const NOT_FINITE: Invalid = "it is not finite";
const TOO_LARGE: Invalid = "it is too large";
const TOO_FINE: Invalid = "it has more decimal places than the scale; widen the scale, or set `round = true`";

/// Every decimal of this many digits survives a trip through a double.
const DOUBLE_DIGITS: usize = 15;

const POWERS: [i128; 39] = {
    let mut powers = [1; 39];
    let mut exponent = 1;
    while exponent < powers.len() {
        powers[exponent] = powers[exponent - 1] * 10;
        exponent += 1;
    }
    powers
};

#[inline]
pub fn long(value: &Scalar) -> Result<i64, Invalid> {
    match value {
        Scalar::Int(value) => Ok(*value),
        Scalar::Bool(value) => Ok(i64::from(*value)),
        // The shortest digits of a large double are not its value.
        Scalar::Float(value) if value.fract() == 0.0 => (*value as i128).try_into().map_err(|_| TOO_LARGE),
        other => match scaled(other, 0, false) {
            Err(TOO_FINE) => Err("it has a fraction"),
            units => units?.try_into().map_err(|_| TOO_LARGE),
        },
    }
}

#[inline]
pub fn double(value: &Scalar, round: bool) -> Result<f64, Invalid> {
    match value {
        Scalar::Float(value) if value.is_finite() => Ok(*value),
        Scalar::Float(_) => Err(NOT_FINITE),
        Scalar::Int(value) if round || *value as f64 as i128 == i128::from(*value) => Ok(*value as f64),
        Scalar::Decimal { units, scale } if is_short(*units, *scale) => Ok(decimal_double(*units, *scale)),
        Scalar::Text(text) => parse_double(text.trim(), round),
        Scalar::Int(_) | Scalar::Decimal { .. } | Scalar::LongDecimal(_) => parse_double(&value.to_string(), round),
        _ => Err(NOT_A_NUMBER),
    }
}

#[inline(always)]
pub fn decimal(value: &Scalar, precision: u32, scale: u32, form: DecimalForm, round: bool) -> Result<i128, Invalid> {
    let units = scaled(value, scale, round)?;
    if units.unsigned_abs() >= POWERS[precision as usize].unsigned_abs() {
        return Err("it has more digits than the precision");
    }
    match form {
        DecimalForm::Long if i64::try_from(units).is_err() => Err("it overflows a 64-bit long; use `as = \"string\"`"),
        DecimalForm::Double if !is_short(units, scale) && !survives_double(units, scale) => {
            Err("a double cannot hold it exactly; remove `as`, or use `as = \"string\"`")
        }
        _ => Ok(units),
    }
}

/// With exactly `scale` decimal places.
pub fn decimal_text(units: i128, scale: u32) -> String {
    let scale = scale as usize;
    let digits = format!("{:0width$}", units.unsigned_abs(), width = scale + 1);
    let (whole, fraction) = digits.split_at(digits.len() - scale);
    [if units < 0 { "-" } else { "" }, whole, if scale > 0 { "." } else { "" }, fraction].concat()
}

/// The nearest double.
#[inline]
pub fn decimal_double(units: i128, scale: u32) -> f64 {
    if is_short(units, scale) {
        return units as i64 as f64 / POWERS[scale as usize] as i64 as f64;
    }
    format!("{units}e-{scale}").parse().expect("digits with an exponent are a number")
}

/// Whether both the units and their divisor are exact as doubles.
fn is_short(units: i128, scale: u32) -> bool {
    units.unsigned_abs() < POWERS[DOUBLE_DIGITS].unsigned_abs() && scale as usize <= DOUBLE_DIGITS
}

fn survives_double(units: i128, scale: u32) -> bool {
    parse_scaled(&decimal_double(units, scale).to_string(), scale, false) == Ok(units)
}

fn parse_double(text: &str, round: bool) -> Result<f64, Invalid> {
    let value: f64 = text.parse().map_err(|_| NOT_A_NUMBER)?;
    if !value.is_finite() {
        return Err(NOT_FINITE);
    }
    let significant = |text: &str| {
        let digits: String =
            text.chars().take_while(|c| !matches!(c, 'e' | 'E')).filter(char::is_ascii_digit).collect();
        digits.trim_matches('0').to_owned()
    };
    if round || (text.len() <= DOUBLE_DIGITS && value.is_normal()) {
        return Ok(value);
    }
    let written = significant(text);
    let places = written.len().clamp(1, 800) - 1;
    if written == significant(&format!("{value:e}")) || written == significant(&format!("{value:.places$e}")) {
        return Ok(value);
    }
    Err("a double cannot hold all its digits; pin a decimal, or set `round = true`")
}

/// The value times ten to the power of `scale`.
#[inline(always)]
pub fn scaled(value: &Scalar, scale: u32, round: bool) -> Result<i128, Invalid> {
    match value {
        Scalar::Decimal { units, scale: own } if *own == scale => Ok(*units),
        Scalar::Decimal { units, scale: own } if *own < scale => {
            units.checked_mul(POWERS[(scale - own) as usize]).ok_or(TOO_LARGE)
        }
        Scalar::Int(value) => i128::from(*value).checked_mul(POWERS[scale as usize]).ok_or(TOO_LARGE),
        Scalar::Text(text)
            if let Some((units, own)) = plain_decimal(text.as_bytes())
                && own <= scale =>
        {
            i128::from(units).checked_mul(POWERS[(scale - own) as usize]).ok_or(TOO_LARGE)
        }
        other => scaled_from_digits(other, scale, round),
    }
}

/// The units and scale of up to 18 characters after the sign, if they are digits and at most one point.
pub fn plain_decimal(text: &[u8]) -> Option<(i64, u32)> {
    let unsigned = text.strip_prefix(b"-").unwrap_or(text);
    let (mut units, mut scale) = (0, None);
    for (at, &byte) in Some(unsigned).filter(|digits| digits.len() <= 18)?.iter().enumerate() {
        match byte {
            b'0'..=b'9' => units = units * 10 + i64::from(byte - b'0'),
            b'.' if scale.is_none() => scale = Some((unsigned.len() - at - 1) as u32),
            _ => return None,
        }
    }
    let has_digits = unsigned.len() > usize::from(scale.is_some());
    has_digits.then(|| (if unsigned.len() < text.len() { -units } else { units }, scale.unwrap_or(0)))
}

fn scaled_from_digits(value: &Scalar, scale: u32, round: bool) -> Result<i128, Invalid> {
    match value {
        Scalar::Float(float) if !float.is_finite() => Err(NOT_FINITE),
        Scalar::Float(float) => {
            let units = (float * POWERS[scale as usize] as f64).round() as i128;
            if is_short(units, scale) && decimal_double(units, scale) == *float {
                return Ok(units);
            }
            parse_scaled(&float.to_string(), scale, round)
        }
        Scalar::Decimal { .. } | Scalar::LongDecimal(_) => parse_scaled(&value.to_string(), scale, round),
        Scalar::Text(text) => parse_scaled(text.trim(), scale, round),
        _ => Err(NOT_A_NUMBER),
    }
}

fn parse_scaled(text: &str, scale: u32, round: bool) -> Result<i128, Invalid> {
    let unsigned = text.strip_prefix(['-', '+']).unwrap_or(text);
    let (mantissa, exponent) = unsigned.split_once(['e', 'E']).unwrap_or((unsigned, "0"));
    let exponent: i16 = exponent.parse().map_err(|_| NOT_A_NUMBER)?;
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let digits = whole.bytes().chain(fraction.bytes());
    if whole.len() + fraction.len() == 0 || !digits.clone().all(|digit| digit.is_ascii_digit()) {
        return Err(NOT_A_NUMBER);
    }
    // The power of ten that the next digit stands for, in units of the result.
    let mut place = whole.len() as i64 + i64::from(exponent) + i64::from(scale) - 1;
    let mut units: i128 = 0;
    for digit in digits.map(|digit| i128::from(digit - b'0')) {
        let worth = match place {
            _ if digit == 0 => Some(0),
            0.. => POWERS.get(place as usize).and_then(|power| power.checked_mul(digit)),
            _ if !round => return Err(TOO_FINE),
            _ => Some(i128::from(place == -1 && digit >= 5)),
        };
        units = worth.and_then(|worth| units.checked_add(worth)).ok_or(TOO_LARGE)?;
        place -= 1;
    }
    Ok(if text.starts_with('-') { -units } else { units })
}

#[cfg(test)]
mod tests {
    use super::Scalar::*;
    use super::*;

    fn cents(value: Scalar, round: bool) -> Result<i128, Invalid> {
        decimal(&value, 12, 2, DecimalForm::Long, round)
    }

    #[test]
    fn a_price_is_the_same_from_every_source() {
        for value in [Float(19.99), Text(" 19.990"), Text("1.999E1"), Decimal { units: 199_900, scale: 4 }] {
            assert_eq!(cents(value, false), Ok(1999));
        }
        assert_eq!(cents(Int(7), false), Ok(700));
        assert_eq!(cents(Float(167_772.17), false), Ok(16_777_217));
    }

    #[test]
    fn digits_are_rounded_only_when_asked() {
        for (value, rounded) in [
            (Float(0.1 + 0.2), 30),
            (Float(1.005), 101),
            (Text("-0.125"), -13),
            (Text("0.0049"), 0),
            (LongDecimal(format!("0.{}7", "6".repeat(60)).into()), 67),
        ] {
            assert_eq!(cents(value.clone(), false), Err(TOO_FINE), "{value}");
            assert_eq!(cents(value, true), Ok(rounded));
        }
    }

    #[test]
    fn a_decimal_must_fit_its_precision_and_its_form() {
        assert!(cents(Text("10000000000"), false).is_err());
        assert!(cents(Text("9999999999.995"), true).is_err());
        let wide = Text("1234567890123456.7891");
        assert!(decimal(&wide, 20, 4, DecimalForm::Long, false).is_err());
        assert!(decimal(&wide, 20, 4, DecimalForm::Double, false).is_err());
        assert_eq!(decimal(&wide, 20, 4, DecimalForm::String, false), Ok(12_345_678_901_234_567_891));
        assert_eq!(decimal(&Text("0.1"), 38, 30, DecimalForm::Double, false), Ok(POWERS[29]));
    }

    #[test]
    fn longs_refuse_fractions_overflows_and_separators() {
        assert_eq!(long(&Text("-9223372036854775808")), Ok(i64::MIN));
        assert_eq!(long(&Float(1042.0)), Ok(1042));
        for value in [Float(12.99), Float(f64::NAN), Float(1e19), Text("18446744073709551614"), Text("1,5"), Text("")] {
            assert!(long(&value).is_err(), "{value}");
        }
    }

    #[test]
    fn doubles_refuse_what_they_would_change() {
        assert_eq!(double(&Text("0.10000000000000001"), false), Ok(0.1));
        assert_eq!(double(&Text("0.000"), false), Ok(0.0));
        assert_eq!(double(&Decimal { units: 1999, scale: 2 }, false), Ok(19.99));
        for value in
            [Float(f64::INFINITY), Text("NaN"), Text("1e-400"), Int((1 << 53) + 1), Text("0.66666666666666666667")]
        {
            assert!(double(&value, false).is_err(), "{value}");
        }
        assert_eq!(double(&Text("0.66666666666666666667"), true), Ok(2.0 / 3.0));
    }

    #[test]
    fn text_and_units_agree() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let (units, scale) = (random.i128(..) >> random.u32(2..127), random.u32(0..=38));
            let text = decimal_text(units, scale);
            assert_eq!(parse_scaled(&text, scale, false), Ok(units));
            assert_eq!(decimal_double(units, scale), text.parse::<f64>().unwrap());
        }
    }
}

//! How a CSV file spells things: its separator, where its header is, and its numbers.

use super::records::Records;
use super::rows::plain_name;
use crate::schema::Column;
use crate::transform::Scalar;

/// Titles and notes above the header take fewer lines than this.
const MAX_HEADER_LINE: u64 = 100;

pub struct Header {
    pub delimiter: u8,
    pub is_spaced: bool,
    pub line: u64,
    /// How many of the job's columns it names.
    pub known: usize,
}

/// The first line that names the most columns, under whichever separator does that.
pub fn find_header(head: &[u8], delimiter: Option<u8>, columns: &[Column]) -> Option<Header> {
    let wanted: Vec<String> = columns.iter().map(|column| plain_name(&column.name)).collect();
    let mut best: Option<Header> = None;
    for delimiter in delimiter.map_or(b",;\t|".to_vec(), |given| vec![given]) {
        let mut records = Records::new(head, delimiter, false);
        while records.advance().unwrap_or(false) && records.line <= MAX_HEADER_LINE {
            let names: Vec<String> = records.texts().iter().map(|name| plain_name(name.trim_matches('"'))).collect();
            let known = wanted.iter().filter(|name| names.contains(name)).count();
            if known > best.as_ref().map_or(0, |best| best.known) {
                let is_spaced = records.fields().skip(1).all(|(name, quoted)| !quoted && name.starts_with(b" "));
                best = Some(Header { delimiter, is_spaced, line: records.line, known });
            }
        }
    }
    best
}

/// What marks the fraction in a file's numbers.
#[derive(Clone, Copy)]
pub enum Decimal {
    Given(u8),
    /// Commas separate the fields, so the file was saved where a point marks fractions.
    LikelyPoint,
    Unknown,
}

impl Decimal {
    /// Whether a number is in the form that pinning reads.
    #[inline]
    pub fn leaves_alone(self, number: &str) -> bool {
        let has_point = matches!(self, Self::LikelyPoint | Self::Given(b'.'));
        !number.is_empty()
            && number.bytes().all(|byte| byte.is_ascii_digit() || byte == b'-' || (byte == b'.' && has_point))
    }
}

/// A number without its digit grouping, and with a point. Anything else is left for pinning to refuse.
pub fn plain_number<'a>(text: &'a str, decimal: Decimal, buffer: &'a mut String) -> Scalar<'a> {
    const AMBIGUOUS: &str =
        "its mark may group thousands or start a fraction; set `decimal` under [source] to \".\" or \",\"";
    let number = text.trim();
    if decimal.leaves_alone(number) {
        return Scalar::Text(number);
    }
    let readings = [('.', ','), (',', '.')].map(|(point, group)| read(number, point, group));
    *buffer = match (decimal, readings) {
        (Decimal::Given(b'.'), [Some(plain), _]) | (Decimal::Given(b','), [_, Some(plain)]) => plain,
        (Decimal::Given(_), _) => {
            return Scalar::Unusable { shown: text, why: "it is not a number with the mark that `decimal` gives" };
        }
        (_, [Some(a), Some(b)]) if a != b => return Scalar::Unusable { shown: text, why: AMBIGUOUS },
        (_, [Some(plain), _] | [_, Some(plain)]) => plain,
        (_, [None, None]) => return Scalar::Text(text),
    };
    Scalar::Text(buffer)
}

/// None unless any grouping is in threes, before the only `point`.
fn read(number: &str, point: char, group: char) -> Option<String> {
    let unsigned = number.trim_start_matches(['-', '+', '\u{2212}']);
    let (whole, fraction) =
        unsigned.split_once(point).map_or((unsigned, None), |(whole, fraction)| (whole, Some(fraction)));
    let groups: Vec<&str> = whole.split([group, ' ', '\u{a0}', '\u{202f}', '\'', '\u{2019}']).collect();
    let is_grouped_well = (1..=3).contains(&groups[0].len())
        && !groups[0].starts_with('0')
        && groups[1..].iter().all(|three| three.len() == 3 && three.bytes().all(|byte| byte.is_ascii_digit()));
    if (groups.len() > 1 && !is_grouped_well) || fraction.is_some_and(|fraction| fraction.contains([point, group])) {
        return None;
    }
    let sign = number[..number.len() - unsigned.len()].replace('\u{2212}', "-");
    Some(sign + &groups.concat() + &fraction.map(|fraction| format!(".{fraction}")).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_read_in_one_way_or_refused() {
        for (text, decimal, plain) in [
            ("4,50", Decimal::Unknown, Some("4.50")),
            ("4.50", Decimal::Unknown, Some("4.50")),
            ("0,125", Decimal::Unknown, Some("0.125")),
            ("-1.234,5", Decimal::Unknown, Some("-1234.5")),
            ("1 234 567", Decimal::Unknown, Some("1234567")),
            ("1,234,567.89", Decimal::LikelyPoint, Some("1234567.89")),
            ("1.234", Decimal::LikelyPoint, Some("1.234")),
            ("1.234", Decimal::Given(b','), Some("1234")),
            ("1,234", Decimal::Given(b'.'), Some("1234")),
            ("1.234", Decimal::Unknown, None),
            ("1,234", Decimal::LikelyPoint, None),
            ("1.2e3", Decimal::Given(b','), None),
            ("4.5", Decimal::Given(b','), None),
        ] {
            let mut buffer = String::new();
            let read = plain_number(text, decimal, &mut buffer);
            assert_eq!(if let Scalar::Text(read) = read { Some(read) } else { None }, plain, "{text}");
        }
    }
}

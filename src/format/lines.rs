//! Reads newline-delimited JSON as lines, and a line as its members. Values stay as they were written.

use std::borrow::Cow;
use std::io::{self, BufRead, Read};

use serde::Deserialize;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use crate::transform::Pinner;

/// Replaces `lines` with a frame's worth, each of at most so many bytes. After a fault, it has those that came before.
pub fn take(input: &mut impl BufRead, lines: &mut Vec<String>, most_bytes: u64) -> io::Result<()> {
    let mut bytes = 0;
    lines.clear();
    while lines.len() < Pinner::FRAME_ROWS && bytes < Pinner::FRAME_BYTES {
        let mut line = String::new();
        match input.by_ref().take(most_bytes).read_line(&mut line)? {
            0 => break,
            length if length as u64 == most_bytes => {
                return Err(io::Error::other(format!("it is over {} MiB", most_bytes >> 20)));
            }
            length => bytes += length,
        }
        lines.push(line);
    }
    Ok(())
}

#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

/// In the order of the line. A map would take longer to build than the line takes to parse.
pub struct Members<'a>(pub Vec<(Cow<'a, str>, &'a str)>);

impl<'a> Members<'a> {
    pub fn of(line: &'a str) -> serde_json::Result<Self> {
        let mut reader = serde_json::Deserializer::from_str(line);
        let members = reader.deserialize_map(Self(Vec::with_capacity(32)))?;
        reader.end().map(|()| members)
    }
}

impl<'a> Visitor<'a> for Members<'a> {
    type Value = Self;

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((Text(name), value)) = map.next_entry::<_, &RawValue>()? {
            self.0.push((name, value.get()));
        }
        Ok(self)
    }
}

/// A member's value, if it is a string.
pub fn string(value: &str) -> serde_json::Result<Option<Cow<'_, str>>> {
    match value.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
        Some(escaped) if escaped.contains('\\') => serde_json::from_str(value).map(|Text(text)| Some(text)),
        plain => Ok(plain.map(Cow::Borrowed)),
    }
}

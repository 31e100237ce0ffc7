//! Reads a TOML file, and makes errors that point at its lines.

use std::fmt::{self, Display};
use std::marker::PhantomData;
use std::ops::Range;
use std::path::{Path, PathBuf};

use schemars::JsonSchema;
use serde::de::value::{MapAccessDeserializer, StringDeserializer};
use serde::de::{self, Deserialize, DeserializeOwned, Deserializer, MapAccess, Visitor};
use toml::Spanned;

use crate::error::{Error, Result, excerpt, nearest};

pub struct TomlFile {
    pub path: PathBuf,
    pub text: String,
    /// A file that may hold passwords never has its lines shown.
    secret: bool,
}

impl TomlFile {
    pub fn new(path: &Path, text: String, secret: bool) -> Self {
        Self { path: path.to_owned(), text, secret }
    }

    pub fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        toml::from_str(&self.text).map_err(|error| {
            let message = match error.message() {
                message if self.secret && message.starts_with("invalid type") => {
                    format!("wrong type of value, expected {}", message.rsplit("expected ").next().unwrap_or_default())
                }
                message => with_suggestion(message),
            };
            self.error(error.span().unwrap_or_default(), message)
        })
    }

    pub fn error(&self, span: Range<usize>, message: impl Display) -> Error {
        let before = self.text.get(..span.start).unwrap_or_default();
        let number = before.matches('\n').count() + 1;
        let error = Error::usage(format!("{}:{number}: {message}", self.path.display()));
        match self.text.lines().nth(number - 1) {
            Some(line) if !self.secret && span != (0..0) => error.note(format!("  {number} | {}", excerpt(line, 200))),
            _ => error,
        }
    }

    pub fn duration(&self, text: &str, span: Range<usize>) -> Result<std::time::Duration> {
        let century = std::time::Duration::from_hours(100 * 366 * 24);
        humantime::parse_duration(text)
            .ok()
            .filter(|&duration| duration <= century)
            .ok_or_else(|| self.error(span, "write a duration such as \"90s\" or \"15m\""))
    }

    /// The positions of the columns that a setting lists.
    pub fn positions(
        &self,
        names: Option<Spanned<OneOrMore>>,
        position: impl Fn(&str) -> Result<usize, String>,
    ) -> Result<Vec<usize>> {
        let Some(names) = names else { return Ok(Vec::new()) };
        let positions = names.get_ref().0.iter().map(|name| position(name));
        positions.collect::<Result<_, _>>().map_err(|why| self.error(names.span(), why))
    }

    /// Makes absolute a path that is written in this file.
    pub fn resolve(&self, written: &str) -> Result<PathBuf> {
        let path = self.path.parent().unwrap_or(Path::new("")).join(written);
        std::path::absolute(&path).map_err(|error| Error::usage(format!("path `{}`: {error}", path.display())))
    }
}

pub fn read_text(path: &Path) -> Result<String> {
    const MOST_BYTES: u64 = 4 << 20;
    let read =
        std::fs::File::open(path).and_then(|file| std::io::read_to_string(std::io::Read::take(file, MOST_BYTES + 1)));
    let text = read.map_err(|error| match error.kind() {
        std::io::ErrorKind::InvalidData => {
            Error::usage(format!("{} is not UTF-8 text: save it as UTF-8", path.display()))
        }
        _ => Error::usage(format!("cannot read {}: {error}", path.display())),
    })?;
    if text.len() as u64 > MOST_BYTES {
        return Err(Error::usage(format!(
            "{} is over 4 MiB, and so is no job, query or configuration",
            path.display()
        )));
    }
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

/// Rewords serde's "unknown field `x`, expected one of `a`, `b`".
fn with_suggestion(message: &str) -> String {
    let what = match message.split_once(" `") {
        Some(("unknown field", _)) => "key",
        Some(("unknown variant", _)) => "value",
        _ => return message.replace("missing field", "missing key"),
    };
    let mut names = message.split('`').skip(1).step_by(2);
    let typed = names.next().unwrap_or_default();
    let known: Vec<&str> = names.collect();
    let meant = nearest(typed, known.iter().copied()).unwrap_or_default();
    format!("unknown {what} `{typed}`; did you mean `{meant}`? Known here: {}", known.join(", "))
}

/// One of an enum's lower-case names, typed in any case.
#[derive(JsonSchema)]
#[schemars(inline)]
pub struct Keyword<T>(pub T);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Keyword<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        T::deserialize(StringDeserializer::new(String::deserialize(deserializer)?.trim().to_lowercase())).map(Self)
    }
}

/// A setting written as a bare string, or as a table when it has options.
#[derive(JsonSchema)]
#[schemars(untagged, inline)]
pub enum TextOr<T> {
    Text(String),
    Table(T),
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for TextOr<T> {
    // Unlike an untagged enum, this keeps the table's own errors and their lines.
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Either<T>(PhantomData<T>);

        impl<'de, T: Deserialize<'de>> Visitor<'de> for Either<T> {
            type Value = TextOr<T>;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("a string or a table")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Self::Value, E> {
                Ok(TextOr::Text(text.to_owned()))
            }

            fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Self::Value, A::Error> {
                T::deserialize(MapAccessDeserializer::new(map)).map(TextOr::Table)
            }
        }
        deserializer.deserialize_any(Either(PhantomData))
    }
}

/// A list of names, or one name without the brackets.
#[derive(serde::Deserialize, JsonSchema)]
#[serde(from = "Names")]
pub struct OneOrMore(pub Vec<String>);

#[derive(serde::Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
enum Names {
    One(String),
    More(Vec<String>),
}

impl OneOrMore {
    pub fn list(written: &Option<Self>) -> Vec<String> {
        written.as_ref().map_or_else(Vec::new, |written| written.0.clone())
    }
}

impl From<Names> for OneOrMore {
    fn from(names: Names) -> Self {
        Self(match names {
            Names::One(name) => vec![name],
            Names::More(names) => names,
        })
    }
}

//! Drafts a job from what a source declares, and otherwise from its first rows.

use std::path::Path;

use itertools::Itertools;
use toml::Value;

use crate::error::{Error, Result, nearest};
use crate::job::Job;
use crate::schema::Type;
use crate::source::{self, Described, NULL_WORDS};
use crate::transform::guess_type;

const SAMPLE_ROWS: usize = 100_000;

pub struct Wish<'a> {
    pub datasource: &'a str,
    pub time: Option<&'a str>,
    /// The keys of `[source]`.
    pub source: Vec<(&'static str, String)>,
}

/// The text of a job in the current folder. It blocks.
pub fn draft(wish: &Wish, config: Option<&Path>) -> Result<String> {
    let source: String =
        wish.source.iter().map(|(key, value)| format!("{key} = {}\n", Value::from(value.as_str()))).collect();
    let as_strings = |names: &mut dyn Iterator<Item = &str>| {
        let columns: String = names.map(|name| format!("{} = 'string'\n", key(name))).collect();
        Job::parse(
            Path::new("draft"),
            format!("datasource = 'draft'\ngranularity = 'all'\n[source]\n{source}[columns]\n{columns}"),
            config,
        )
    };
    let columns = source::describe(&as_strings(&mut [wish.time.unwrap_or("id")].into_iter())?.sources[0])?;
    let names = || columns.iter().map(|column| column.name.as_str());
    let time = wish.time.map(|time| {
        let meant = || {
            Error::usage(format!(
                "the source has no column `{time}`; did you mean `{}`?",
                nearest(time, names()).unwrap_or_default()
            ))
        };
        names()
            .find(|name| *name == time)
            .or_else(|| names().find(|name| name.eq_ignore_ascii_case(time)))
            .ok_or_else(meant)
    });
    let time = time.transpose()?;

    let is_open =
        |column: &Described| column.declared.is_none() || (Some(&*column.name) == time && !is_time(column.declared));
    let reading = as_strings(&mut names())?;
    let frames = if columns.iter().any(is_open) {
        source::sample(&reading, &reading.sources[0], SAMPLE_ROWS)?
    } else {
        Vec::new()
    };
    let values_of = |position: usize| -> Vec<&str> {
        let strings = frames.iter().filter_map(|frame| frame.columns()[position].str().ok());
        strings.flat_map(|values| values.iter().flatten()).collect()
    };
    let is_null = |text: &&str| wish.source[0].0 == "files" && NULL_WORDS.contains(text);
    let (mut lines, mut granularity) = (String::new(), "all");
    for (position, column) in columns.iter().enumerate() {
        let (nulls, values): (Vec<&str>, _) = values_of(position).into_iter().partition(is_null);
        let pinned = column.declared.filter(|_| !is_open(column)).unwrap_or_else(|| guess_type(&values));
        let mut written = match pinned {
            // A long holds 18 digits, which leaves too few before the point.
            Type::Decimal { precision: 19.., scale: 7.., .. } => {
                format!("{{ type = \"{pinned}\", as = \"string\" }}  # exact; to sum it, lower the scale and drop `as`")
            }
            Type::Decimal { precision: 19.., scale, .. } => {
                format!("\"{pinned}\"  # past {} digits before the point, a value needs `as = \"string\"`", 18 - scale)
            }
            Type::String if let Some(word) = nulls.first().map(|&word| Value::from(word)) => {
                format!("\"{pinned}\"  # {word} loads as that text; if it means null, add `null = {word}` to [source]")
            }
            _ if is_open(column) => format!("\"{pinned}\"  # judged from {} values", values.len()),
            _ => format!("\"{pinned}\""),
        };
        if let Type::Decimal { precision, scale, .. } = pinned
            && (precision < 19 || scale < 7)
        {
            let lead = if written.contains('#') { ";" } else { "  #" };
            written += &format!("{lead} Druid gets {:?}, times 10^{scale}", format!("{}_e{scale}", column.name));
        }
        if Some(&*column.name) == time {
            granularity = if pinned == Type::Date { "day" } else { "hour" };
            if !is_time(Some(pinned)) {
                written = time_format(&column.name, pinned, &values)?;
            }
        }
        lines += &format!("{} = {written}\n", key(&column.name));
    }

    let mut text = format!(
        "# Drafted by `segmill init`. Try it with `segmill check`.\ndatasource = {}\n",
        Value::from(wish.datasource)
    );
    text.extend(time.map(|time| format!("time = {}  # becomes __time\n", Value::from(time))));
    text += &format!("granularity = \"{granularity}\"  # the size of the chunks that a load replaces whole\n");
    text.extend(time.map(|_| "timezone = \"UTC\"  # where days begin, and the zone of times that carry none\n"));
    let primary =
        columns.iter().filter(|column| column.is_key).map(|column| Value::from(column.name.as_str())).join(", ");
    text.extend((!primary.is_empty()).then(|| {
        format!("key = [{primary}]  # the primary key; an upsert needs it, and other loads are faster without\n")
    }));
    text += &format!(
        "\n[source]\n{source}\n# Nothing is inferred at load time: a value that does not fit its type fails the load.\n\
         # A decimal is exact as a scaled long. With {{ type = \"…\", as = \"double\" }} it keeps its name.\n[columns]\n{lines}"
    );
    let schedule = if time.is_some() { "start = \"2026-01-01\"  # the first data to load" } else { "every = \"1h\"" };
    text += &format!("\n# For `segmill serve`:\n# [schedule]\n# {schedule}\n");
    Job::parse(Path::new("draft"), text.clone(), config).map(|_| text)
}

fn is_time(pinned: Option<Type>) -> bool {
    matches!(pinned, Some(Type::Timestamp | Type::Date))
}

/// For a time that is held as a number. Only one unit puts it between 2001 and 2096.
fn time_format(name: &str, pinned: Type, values: &[&str]) -> Result<String> {
    let is_in = |per_second: f64| {
        values.iter().all(|text| text.trim().parse().is_ok_and(|time: f64| (1e9..4e9).contains(&(time / per_second))))
    };
    // Ten digits may as well be a year, month, day and hour.
    let is_doubtful = values.iter().all(|text| text.len() == 10 && text.starts_with("20"));
    match [("epoch_s", 1.0), ("epoch_ms", 1e3), ("epoch_us", 1e6)].into_iter().find(|&(_, per_second)| is_in(per_second)) {
        _ if values.is_empty() => Ok("\"timestamp\"".to_owned()),
        Some((format, _)) if pinned != Type::String && !is_doubtful => Ok(format!("{{ type = \"timestamp\", format = \"{format}\" }}")),
        _ => Err(Error::usage(format!("`{name}` holds times such as {:?}, which could be read in more than one way", values[0]))
            .note("Draft the job without --time, then set `time` and `granularity`, and give the column a `format` such as \"%d/%m/%Y\".")),
    }
}

fn key(name: &str) -> String {
    let is_bare = !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c));
    if is_bare { name.to_owned() } else { serde_json::Value::from(name).to_string() }
}

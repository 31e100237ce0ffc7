//! The SQL that turns a scaled decimal back into its own units.

use itertools::Itertools;
use serde_json::Value;

use crate::job::MEMBER_COUNT;
use crate::schema::quote;

pub struct Scaled<'a> {
    name: &'a str,
    /// The finest first. A row has a value at one of them only.
    scales: Vec<u32>,
}

impl<'a> Scaled<'a> {
    /// At each scale whose column exists, if any does.
    pub fn among(name: &'a str, exists: impl Fn(&str) -> bool) -> Option<Self> {
        let scales: Vec<u32> = (0..=38).rev().filter(|scale| exists(&format!("{name}_e{scale}"))).collect();
        (!scales.is_empty()).then_some(Self { name, scales })
    }

    /// Whether a column's or a metric's expression is one that segmill wrote for this decimal.
    pub fn is_behind(entry: &Value, name: &'a str) -> bool {
        let text = entry["expression"].as_str().unwrap_or_default();
        Self::among(name, |field| text.contains(&quote(field)))
            .is_some_and(|own| [own.value(), own.sum(false), own.sum(true)].iter().any(|written| written == text))
    }

    pub fn value(&self) -> String {
        format!("{} / {}.0", self.units(), power_of_ten(self.scales[0]))
    }

    pub fn sum(&self, is_weighted: bool) -> String {
        format!("{} / {}.0", sum(&self.units(), is_weighted), power_of_ten(self.scales[0]))
    }

    fn units(&self) -> String {
        let at = |&scale: &u32| match (quote(&format!("{}_e{scale}", self.name)), self.scales[0] - scale) {
            (field, 0) => field,
            (field, places) => format!("{field} * {}", power_of_ten(places)),
        };
        let all = self.scales.iter().map(at).join(", ");
        if self.scales.len() == 1 { all } else { format!("COALESCE({all})") }
    }
}

pub fn sum(value: &str, is_weighted: bool) -> String {
    if is_weighted { format!("SUM({value} * {})", quote(MEMBER_COUNT)) } else { format!("SUM({value})") }
}

fn power_of_ten(exponent: u32) -> String {
    format!("1{}", "0".repeat(exponent as usize))
}

//! The columns of the first file that a source matches.

use indexmap::{IndexMap, IndexSet};
use polars_arrow::datatypes::{ArrowDataType, Field};
use serde::de::IgnoredAny;

use super::dialect::find_header;
use super::records::Records;
use super::{Content, list_files, no_match, parquet};
use crate::error::Result;
use crate::job::Files;
use crate::schema::{Column, DecimalForm, Type};
use crate::source::Described;
use crate::transform::is_pinnable;

pub fn describe(options: &Files, known: &[Column]) -> Result<Vec<Described>> {
    let file = list_files(options)?.into_iter().next().ok_or_else(|| no_match(options))?;
    let head = match file.content(options, false)? {
        Content::Text { head, .. } => head,
        Content::Parquet(mut handle) => {
            let (_, schema) = parquet::read_schema(&mut handle, &file)?;
            let describe = |field: &Field| {
                let declared = match field.dtype {
                    ArrowDataType::Decimal(precision, scale) => Some(Type::Decimal {
                        precision: precision as u32,
                        scale: scale as u32,
                        form: DecimalForm::Long,
                    }),
                    ArrowDataType::Utf8View => Some(Type::String),
                    ArrowDataType::Float32 | ArrowDataType::Float64 => Some(Type::Double),
                    _ => None,
                };
                Described { name: field.name.to_string(), declared, is_key: false }
            };
            return Ok(schema.iter_values().filter(|field| is_pinnable(&field.dtype)).map(describe).collect());
        }
    };
    let names: IndexSet<String> = if head.trim_ascii_start().starts_with(b"{") {
        let objects = serde_json::Deserializer::from_slice(&head).into_iter::<IndexMap<String, IgnoredAny>>();
        objects.map_while(Result::ok).flat_map(IndexMap::into_keys).collect()
    } else {
        let header = find_header(&head, options.delimiter, known);
        let (delimiter, is_spaced, line) =
            header.map_or((b',', false, 0), |header| (header.delimiter, header.is_spaced, header.line));
        let mut records = Records::new(&head[..], delimiter, is_spaced);
        while records.advance().map_err(|error| file.unreadable(error))? && records.line < line {}
        records.texts().into_iter().map(|name| name.trim().to_owned()).filter(|name| !name.is_empty()).collect()
    };
    Ok(names.into_iter().map(|name| Described { name, declared: None, is_key: false }).collect())
}

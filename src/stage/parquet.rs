//! Parts as Parquet files of 64-bit integers, doubles and strings, compressed with Snappy.

use std::io::{Cursor, Write};
use std::ops::Range;

use bytes::Bytes;
use polars_arrow::array::{Array, DictionaryArray, PrimitiveArray, Utf8ViewArray};
use polars_arrow::bitmap::Bitmap;
use polars_arrow::datatypes::{ArrowDataType, ArrowSchema, Field as ArrowField};
use polars_arrow::record_batch::RecordBatchT;
use polars_buffer::Buffer;
use polars_core::prelude::{CompatLevel, Series};
use polars_parquet::read::{BasicDecompressor, column_iter_to_arrays, get_page_iterator, read_metadata};
use polars_parquet::write::{
    CompressionOptions, Encoding, FileWriter, StatisticsOptions, Version, WriteOptions, row_group_iter,
};

use crate::error::{Error, Result};
use crate::part::{Coded, Part, Values};
use crate::schema::{Field, Kind};
use crate::transform::values_of;

/// Druid holds a whole row group in memory.
const MAX_GROUP_ROWS: usize = 1 << 20;
const MAX_GROUP_BYTES: usize = 128 << 20;

pub fn write(part: &Part, out: impl Write) -> Result<()> {
    let options = WriteOptions {
        statistics: StatisticsOptions::empty(),
        version: Version::V1,
        compression: CompressionOptions::Snappy,
        data_page_size: Some(256 << 10),
    };
    let schema: ArrowSchema = part.columns.iter().map(|(field, _)| arrow_field(field)).collect();
    let mut writer = FileWriter::try_new(out, schema, options)?;
    let types = writer.parquet_schema().fields().to_vec();
    let group_rows = group_rows(part);
    for start in (0..part.rows()).step_by(group_rows) {
        let rows = start..part.rows().min(start + group_rows);
        let (arrays, encodings): (Vec<_>, Vec<_>) =
            part.columns.iter().map(|(_, values)| encode(values, rows.clone())).collect::<Result<_>>()?;
        let fields = part.columns.iter().zip(&arrays);
        let schema =
            fields.map(|((field, _), array)| ArrowField::new(field.name.as_str().into(), array.dtype().clone(), true));
        let batch = RecordBatchT::try_new(rows.len(), ArrowSchema::from_iter(schema).into(), arrays)?;
        writer.write(rows.len() as u64, row_group_iter(batch, encodings.into(), types.clone(), options))?;
    }
    writer.end(Some(Vec::new()))?;
    Ok(())
}

fn arrow_field(field: &Field) -> ArrowField {
    let data_type = match field.kind {
        Kind::Long => ArrowDataType::Int64,
        Kind::Double => ArrowDataType::Float64,
        Kind::String => ArrowDataType::Utf8View,
    };
    ArrowField::new(field.name.as_str().into(), data_type, true)
}

/// Groups of equal size, so that none is left with a few rows and a whole dictionary.
fn group_rows(part: &Part) -> usize {
    let width = |values: &Values| match values {
        Values::String(Coded { dictionary, .. }) => 4 + dictionary.total_bytes_len() / dictionary.len(),
        _ => 8,
    };
    let row_bytes: usize = part.columns.iter().map(|(_, values)| width(values)).sum();
    let groups = part.rows().div_ceil((MAX_GROUP_BYTES / row_bytes).clamp(1, MAX_GROUP_ROWS));
    part.rows().div_ceil(groups.max(1)).max(1)
}

fn encode(values: &Values, rows: Range<usize>) -> Result<(Box<dyn Array>, Vec<Encoding>)> {
    let (array, encoding) = match values {
        Values::Long(array) => (array.clone().sliced(rows.start, rows.len()).boxed(), Encoding::DeltaBinaryPacked),
        Values::Double(array) => (array.clone().sliced(rows.start, rows.len()).boxed(), Encoding::Plain),
        Values::String(Coded { dictionary, ids }) => {
            let ids = ids.clone().sliced(rows);
            let validity = ids
                .contains(&Coded::NULL)
                .then(|| Bitmap::from_trusted_len_iter(ids.iter().map(|&id| id != Coded::NULL)));
            // Each group repeats the whole dictionary, which pays only when values repeat within the group.
            if dictionary.len() <= ids.len() / 2 {
                let keys = PrimitiveArray::new(ArrowDataType::UInt32, ids, validity);
                (
                    DictionaryArray::try_from_keys(keys, dictionary.clone().boxed(), false)?.boxed(),
                    Encoding::RleDictionary,
                )
            } else {
                let strings = Utf8ViewArray::from_slice_values(
                    ids.iter().map(|&id| dictionary.value(id as usize)).collect::<Vec<_>>(),
                );
                (strings.with_validity(validity).boxed(), Encoding::Plain)
            }
        }
    };
    Ok((array, vec![encoding]))
}

pub fn read(bytes: Bytes, fields: &[Field]) -> Result<Part> {
    let metadata = read_metadata(&mut Cursor::new(&bytes))?;
    let bytes = Buffer::from(Vec::from(bytes));
    let mut columns = Vec::new();
    for field in fields {
        let mut arrays = Vec::new();
        for column in
            metadata.row_groups.iter().filter_map(|group| group.columns_under_root_iter(&field.name)).flatten()
        {
            let range = column.byte_range();
            let reader = Cursor::new(bytes.clone().sliced(range.start as usize..range.end as usize));
            let pages = BasicDecompressor::new(get_page_iterator(column, reader, Vec::new(), usize::MAX)?, Vec::new());
            let types = vec![&column.descriptor().descriptor.primitive_type];
            arrays.extend(column_iter_to_arrays(vec![pages], types, arrow_field(field), None)?.0);
        }
        match arrays.is_empty() {
            true if field.loaded => return Err(Error::data(format!("a staged file has no column `{}`", field.name))),
            true => {}
            false => {
                let whole = Series::from_arrow_chunks("".into(), arrays)?.rechunk().to_arrow(0, CompatLevel::newest());
                columns.push((field.clone(), values_of(&*whole)?));
            }
        }
    }
    Ok(Part { columns })
}

//! Parts as Parquet files of 64-bit integers, doubles and strings, compressed with Snappy.

use std::io::{Cursor, Write};
use std::ops::Range;

use bytes::Bytes;
use polars_arrow::array::{Array, DictionaryArray, PrimitiveArray, Utf8ViewArray, new_null_array};
use polars_arrow::bitmap::Bitmap;
use polars_arrow::compute::concatenate::concatenate;
use polars_arrow::datatypes::{ArrowDataType, ArrowSchema, Field as ArrowField};
use polars_buffer::Buffer;
use polars_core::error::{PolarsError, PolarsResult};
use polars_parquet::read::{
    BasicDecompressor, ColumnChunkMetadata, Filter, PageReader, ParquetError, RowGroupMetadata, column_iter_to_arrays,
    read_metadata,
};
use polars_parquet::write::{
    CompressionOptions, Compressor, DynIter, DynStreamingIterator, Encoding, FallibleStreamingIterator, FileWriter,
    StatisticsOptions, Version, WriteOptions, array_to_columns,
};

use crate::error::{Error, Result};
use crate::part::{NULL_ID, Packed, Part, Values, even_ranges};
use crate::schema::{Field, Kind};
use crate::transform::Sink;
use crate::transform::{Pinner, Stored, StoredColumn};

/// Druid holds a whole row group in memory.
const MAX_GROUP_ROWS: usize = 1 << 20;
const MAX_GROUP_BYTES: usize = 128 << 20;
const MAX_DECODED_BYTES: usize = 32 << 20;

pub fn write(part: &Part, rows: Range<usize>, out: impl Write) -> Result<()> {
    let options = WriteOptions {
        statistics: StatisticsOptions::empty(),
        version: Version::V1,
        compression: CompressionOptions::Snappy,
        data_page_size: Some(256 << 10),
    };
    let schema: ArrowSchema = part.columns.iter().map(|column| arrow_field(&column.field)).collect();
    let mut writer = FileWriter::try_new(out, schema, options)?;
    let types = writer.parquet_schema().fields().to_vec();
    for rows in even_ranges(rows, group_rows(part)) {
        // The writer pulls the columns one by one, so only one is unpacked at a time.
        let columns = part.columns.iter().zip(&types).map(|(column, parquet_type)| {
            let (array, encoding) = encode(column.unpack(rows.clone()))?;
            let pages = array_to_columns(array, parquet_type.clone(), options, &[encoding])?.remove(0);
            let pages =
                DynIter::new(pages.map(|page| page.map_err(|error| ParquetError::OutOfSpec(error.to_string()))));
            Ok(DynStreamingIterator::new(
                Compressor::new(pages, options.compression, Vec::new()).map_err(PolarsError::from),
            ))
        });
        writer.write(rows.len() as u64, DynIter::new(columns))?;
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

fn group_rows(part: &Part) -> usize {
    let width = |Packed { dictionary, .. }: &Packed| 8 + dictionary.total_bytes_len() / dictionary.len();
    let row_bytes: usize = part.columns.iter().map(width).sum();
    let widest = part.columns.iter().map(width).max().unwrap_or(1);
    (MAX_GROUP_BYTES / row_bytes).min(MAX_DECODED_BYTES / widest).clamp(1, MAX_GROUP_ROWS)
}

fn encode(values: Values) -> PolarsResult<(Box<dyn Array>, Encoding)> {
    let (dictionary, ids) = match values {
        Values::Long(array) => return Ok((array.boxed(), Encoding::DeltaBinaryPacked)),
        Values::Double(array) => return Ok((array.boxed(), Encoding::Plain)),
        Values::String { dictionary, ids } => (dictionary, ids),
    };
    let validity = ids.contains(&NULL_ID).then(|| Bitmap::from_trusted_len_iter(ids.iter().map(|&id| id != NULL_ID)));
    // Each group repeats the whole dictionary, which pays only when values repeat within the group.
    if dictionary.len() <= ids.len() / 2 {
        let keys = PrimitiveArray::from_vec(ids).with_validity(validity);
        return Ok((
            DictionaryArray::try_from_keys(keys, dictionary.clone().boxed(), false)?.boxed(),
            Encoding::RleDictionary,
        ));
    }
    let strings =
        Utf8ViewArray::from_slice_values(ids.iter().map(|&id| dictionary.value(id as usize)).collect::<Vec<_>>());
    Ok((strings.with_validity(validity).boxed(), Encoding::Plain))
}

/// A field that the file lacks is null.
pub fn read(bytes: Bytes, fields: &[Field], sink: Sink) -> Result<()> {
    let metadata = read_metadata(&mut Cursor::new(&bytes))?;
    let bytes = Buffer::from(Vec::from(bytes));
    for (group, rows) in metadata.row_groups.iter().flat_map(|group| slices(group).map(move |rows| (group, rows))) {
        let column = |field: &Field| {
            let array = match group.columns_under_root_iter(&field.name).and_then(|mut columns| columns.next()) {
                None => new_null_array(arrow_field(field).dtype, rows.len()),
                Some(column) => {
                    let range = column.byte_range();
                    decode(
                        column,
                        bytes.clone().sliced(range.start as usize..range.end as usize),
                        arrow_field(field),
                        rows.clone(),
                    )?
                }
            };
            let array = array.as_any();
            (array.downcast_ref().cloned().map(StoredColumn::Long))
                .or_else(|| array.downcast_ref().cloned().map(StoredColumn::Double))
                .or_else(|| array.downcast_ref().cloned().map(StoredColumn::String))
                .ok_or_else(|| Error::bug(format!("the staged column `{}` has an unknown type", field.name)))
        };
        let stored = Stored { columns: fields.iter().map(column).collect::<Result<_>>()? };
        even_ranges(0..stored.rows(), frame_rows(stored.rows(), stored.bytes()))
            .try_for_each(|rows| sink(stored.slice(rows)))?;
    }
    Ok(())
}

/// The rows of a group, in pieces that are small enough to decode at once.
pub fn slices(group: &RowGroupMetadata) -> impl Iterator<Item = Range<usize>> + use<> {
    let row_bytes = 16 * group.n_columns() + group.total_byte_size() / group.num_rows().max(1);
    even_ranges(0..group.num_rows(), (MAX_DECODED_BYTES / row_bytes.max(1)).max(1))
}

/// How many of these rows make a frame.
pub fn frame_rows(rows: usize, bytes: usize) -> usize {
    (rows.saturating_mul(Pinner::FRAME_BYTES) / bytes.max(1)).clamp(1, Pinner::FRAME_ROWS)
}

/// Some rows of one column of one row group, from just its bytes.
pub fn decode(
    column: &ColumnChunkMetadata,
    bytes: Buffer<u8>,
    field: ArrowField,
    rows: Range<usize>,
) -> PolarsResult<Box<dyn Array>> {
    let pages = BasicDecompressor::new(PageReader::new(Cursor::new(bytes), column, Vec::new(), usize::MAX), Vec::new());
    let types = vec![&column.descriptor().descriptor.primitive_type];
    let (arrays, _) = column_iter_to_arrays(vec![pages], types, field, Some(Filter::Range(rows)))?;
    concatenate(&arrays.iter().map(|array| &**array).collect::<Vec<_>>())
}

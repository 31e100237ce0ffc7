//! Parquet from any writer. Only the pinned columns are read, a row group at a time.

use std::fs::File;
use std::os::unix::fs::FileExt;

use polars_arrow::array::{Array, Utf8ViewArray};
use polars_arrow::datatypes::{ArrowDataType, ArrowSchema, Field, TimeUnit};
use polars_buffer::Buffer;
use polars_parquet::read::schema::{SchemaInferenceOptions, parquet_to_arrow_schema_with_options};
use polars_parquet::read::{FileMetadata, read_metadata};

use super::{Rows, SourceFile};
use crate::error::Result;
use crate::format::parquet::{decode, frame_rows, slices};
use crate::part::even_ranges;
use crate::schema::Type;
use crate::transform::{Scalar, is_pinnable};

/// A row group is in memory while it is read, though still compressed.
const MAX_GROUP_BYTES: u64 = 2 << 30;

pub struct Opened {
    file: File,
    metadata: FileMetadata,
    /// For each column to read, the file's field, if it has one.
    fields: Vec<Option<Field>>,
}

pub fn read_schema(handle: &mut File, file: &SourceFile) -> Result<(FileMetadata, ArrowSchema)> {
    let metadata = read_metadata(handle).map_err(|error| file.unreadable(error))?;
    // Nanoseconds would not reach the year 9999, which often stands for "no end".
    let options = SchemaInferenceOptions { int96_coerce_to_timeunit: TimeUnit::Microsecond };
    let schema = parquet_to_arrow_schema_with_options(metadata.schema().fields(), &Some(options));
    Ok((metadata, schema))
}

impl Opened {
    pub fn new(mut file: File, rows: &Rows) -> Result<Self> {
        let (metadata, schema) = read_schema(&mut file, rows.file)?;
        let names: Vec<&str> = schema.iter_names().map(|name| name.as_str()).collect();
        let positions = rows.find_columns(&names)?;
        rows.require(|column| positions[column].is_some(), &names, false)?;
        let mut fields: Vec<Option<Field>> =
            positions.iter().map(|position| Some(schema.get_at_index((*position)?)?.1.clone())).collect();
        // The two older kinds of timestamp are instants, but come with no zone.
        for field in fields.iter_mut().flatten() {
            let leaf = metadata.schema().columns().iter().find(|leaf| leaf.path_in_schema[0] == field.name);
            if let (ArrowDataType::Timestamp(_, zone), Some(leaf)) = (&mut field.dtype, leaf)
                && leaf.descriptor.primitive_type.logical_type.is_none()
            {
                *zone = Some("+00:00".into());
            }
        }
        match fields.iter().flatten().find(|field| !is_pinnable(&field.dtype)) {
            Some(Field { name, dtype, .. }) => {
                Err(rows.file.unreadable(format!("column `{name}` is a {dtype:?}, which no type pins")))
            }
            None => Ok(Self { file, metadata, fields }),
        }
    }

    pub fn groups(&self) -> usize {
        self.metadata.row_groups.len()
    }

    pub fn read(&self, group: usize, rows: &mut Rows) -> Result<()> {
        let before: usize = self.metadata.row_groups[..group].iter().map(|group| group.num_rows()).sum();
        let group = &self.metadata.row_groups[group];
        let file = rows.file;
        let fetch = |field: &Field| {
            let column = group.columns_under_root_iter(&field.name).and_then(|mut columns| columns.next());
            let column = column.ok_or_else(|| file.unreadable("a row group lacks a column"))?;
            let range = column.byte_range();
            let length = self.file.metadata().map_or(0, |metadata| metadata.len());
            let mut bytes = vec![0; range.end.saturating_sub(range.start).min(length) as usize];
            self.file.read_exact_at(&mut bytes, range.start).map_err(|error| file.unreadable(error))?;
            Ok((column, Buffer::from(bytes), field.clone()))
        };
        let pinned =
            self.fields.iter().flatten().filter_map(|field| group.columns_under_root_iter(&field.name)).flatten();
        if pinned.map(|column| column.compressed_size().unsigned_abs()).fold(0, u64::saturating_add) > MAX_GROUP_BYTES {
            return Err(file.unreadable("a row group is over 2 GiB; write it with smaller ones"));
        }
        let columns =
            self.fields.iter().map(|field| field.as_ref().map(fetch).transpose()).collect::<Result<Vec<_>>>()?;

        rows.pinner.describe_rows(format!("row # of {}", file.address()));
        rows.pinner.number_next(before as u64 + 1);
        for slice in slices(group) {
            let array = |(column, bytes, field)| match decode(column, bytes, field, slice.clone()) {
                Ok(array) if array.len() == slice.len() => Ok(array),
                Ok(_) => Err(file.unreadable("a column has too few values")),
                Err(error) => Err(file.unreadable(error)),
            };
            let arrays =
                columns.iter().map(|column| column.clone().map(array).transpose()).collect::<Result<Vec<_>>>()?;
            let strings = arrays.iter().flatten().filter_map(|array| array.as_any().downcast_ref::<Utf8ViewArray>());
            let text_bytes =
                strings.filter(|strings| strings.total_buffer_len() > 0).map(Utf8ViewArray::total_bytes_len).sum();
            even_ranges(0..slice.len(), frame_rows(slice.len(), text_bytes))
                .try_for_each(|range| pin(&arrays, range.collect(), rows))?;
        }
        Ok(())
    }
}

fn pin(arrays: &[Option<Box<dyn Array>>], mut wanted: Vec<usize>, rows: &mut Rows) -> Result<()> {
    for (position, (array, column)) in arrays.iter().zip(rows.columns()).enumerate() {
        match array {
            _ if column.pinned == Type::Op && (rows.is_full_load() || array.is_none()) => {
                rows.pinner.take_values(position, &mut wanted, |_| Some(Scalar::Text("I")))
            }
            Some(array) => rows.pinner.take_array(position, &**array, &mut wanted),
            None => rows.pinner.take_values(position, &mut wanted, |_| None),
        }
    }
    rows.flush()
}

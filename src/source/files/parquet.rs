//! Parquet from any writer. Only the pinned columns are read, a row group at a time.

use std::fs::File;
use std::os::unix::fs::FileExt;

use polars_arrow::array::{
    Array, BinaryViewArray, BooleanArray, FixedSizeBinaryArray, PrimitiveArray, StaticArray, Utf8ViewArray,
};
use polars_arrow::datatypes::{ArrowDataType, Field, TimeUnit};
use polars_parquet::read::schema::{SchemaInferenceOptions, parquet_to_arrow_schema_with_options};
use polars_parquet::read::{FileMetadata, read_metadata};

use super::Rows;
use crate::error::Result;
use crate::format::parquet::decode;
use crate::part::even_ranges;
use crate::schema::Type;
use crate::transform::{Pinner, Scalar};

pub struct Opened {
    file: File,
    metadata: FileMetadata,
    /// For each column to read, the file's field, if it has one.
    fields: Vec<Option<Field>>,
}

impl Opened {
    pub fn new(mut file: File, rows: &Rows) -> Result<Self> {
        let metadata = read_metadata(&mut file).map_err(|error| rows.file.unreadable(error))?;
        // Nanoseconds would not reach the year 9999, which often stands for "no end".
        let options = SchemaInferenceOptions { int96_coerce_to_timeunit: TimeUnit::Microsecond };
        let schema = parquet_to_arrow_schema_with_options(metadata.schema().fields(), &Some(options));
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
        match fields.iter().flatten().find(|field| !is_supported(&field.dtype)) {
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
        let array = |field: &Field| {
            let column = group.columns_under_root_iter(&field.name).and_then(|mut columns| columns.next());
            let column = column.ok_or_else(|| rows.file.unreadable("a row group lacks a column"))?;
            let range = column.byte_range();
            let length = self.file.metadata().map_or(0, |metadata| metadata.len());
            let mut bytes = vec![0; range.end.saturating_sub(range.start).min(length) as usize];
            self.file.read_exact_at(&mut bytes, range.start).map_err(|error| rows.file.unreadable(error))?;
            let array = decode(column, bytes.into(), field.clone()).map_err(|error| rows.file.unreadable(error))?;
            if array.len() == group.num_rows() {
                Ok(array)
            } else {
                Err(rows.file.unreadable("a column has too few values"))
            }
        };
        let arrays =
            self.fields.iter().map(|field| field.as_ref().map(array).transpose()).collect::<Result<Vec<_>>>()?;

        rows.pinner.describe_rows(format!("row # of {}", rows.file.address()));
        rows.pinner.number_next(before as u64 + 1);
        for range in even_ranges(0..group.num_rows(), Pinner::FRAME_ROWS) {
            let mut wanted: Vec<usize> = range.collect();
            for (position, (array, column)) in arrays.iter().zip(rows.columns()).enumerate() {
                let is_full_load = rows.is_full_load();
                let mut feed = Feed { pinner: &mut rows.pinner, position, wanted: &mut wanted };
                match array {
                    _ if column.pinned == Type::Op && (is_full_load || array.is_none()) => {
                        feed.each(|_| Some(Scalar::Text("I")))
                    }
                    Some(array) => feed.array(&**array),
                    None => feed.each(|_| None),
                }
            }
            rows.flush()?;
        }
        Ok(())
    }
}

fn is_supported(data_type: &ArrowDataType) -> bool {
    use ArrowDataType::*;
    matches!(
        data_type,
        Null | Boolean
            | Int8
            | Int16
            | Int32
            | Int64
            | UInt8
            | UInt16
            | UInt32
            | UInt64
            | Float32
            | Float64
            | Decimal(..=38, _)
            | Date32
            | Timestamp(..)
            | Utf8View
            | BinaryView
            | FixedSizeBinary(_)
    )
}

/// Gives one column's values to the pinner. The first column, the time, decides which rows are wanted.
struct Feed<'a, 'p> {
    pinner: &'a mut Pinner<'p>,
    position: usize,
    wanted: &'a mut Vec<usize>,
}

impl Feed<'_, '_> {
    fn each<'v>(&mut self, value: impl Fn(usize) -> Option<Scalar<'v>>) {
        let value = |row: usize| value(row).unwrap_or(Scalar::Null);
        match self.position {
            0 => self.wanted.retain(|&row| self.pinner.admit(&value(row))),
            position => self.pinner.extend(position, self.wanted.iter().map(|&row| value(row))),
        }
    }

    fn array(&mut self, array: &dyn Array) {
        macro_rules! each {
            ($array:ty, $convert:expr) => {{
                let array = array.as_any().downcast_ref::<$array>().expect("an array follows its type");
                self.each(|row| array.get(row).map($convert))
            }};
        }
        fn int(value: impl Into<i64>) -> Scalar<'static> {
            Scalar::Int(value.into())
        }
        match array.dtype() {
            ArrowDataType::Boolean => each!(BooleanArray, Scalar::Bool),
            ArrowDataType::Int8 => each!(PrimitiveArray<i8>, int),
            ArrowDataType::Int16 => each!(PrimitiveArray<i16>, int),
            ArrowDataType::Int32 => each!(PrimitiveArray<i32>, int),
            ArrowDataType::Int64 => each!(PrimitiveArray<i64>, int),
            ArrowDataType::UInt8 => each!(PrimitiveArray<u8>, int),
            ArrowDataType::UInt16 => each!(PrimitiveArray<u16>, int),
            ArrowDataType::UInt32 => each!(PrimitiveArray<u32>, int),
            ArrowDataType::UInt64 => {
                each!(PrimitiveArray<u64>, |value| Scalar::Decimal { units: value.into(), scale: 0 })
            }
            ArrowDataType::Float32 => each!(PrimitiveArray<f32>, Scalar::single),
            ArrowDataType::Float64 => each!(PrimitiveArray<f64>, Scalar::Float),
            ArrowDataType::Decimal(_, scale) => {
                each!(PrimitiveArray<i128>, |units| Scalar::Decimal { units, scale: *scale as u32 })
            }
            ArrowDataType::Date32 => each!(PrimitiveArray<i32>, Scalar::Date),
            ArrowDataType::Timestamp(unit, zone) => each!(PrimitiveArray<i64>, |count: i64| {
                let micros = match unit {
                    TimeUnit::Second => count.saturating_mul(1_000_000),
                    TimeUnit::Millisecond => count.saturating_mul(1000),
                    TimeUnit::Microsecond => count,
                    TimeUnit::Nanosecond => count.div_euclid(1000),
                };
                if zone.is_some() { Scalar::Instant(micros) } else { Scalar::Local(micros) }
            }),
            ArrowDataType::Utf8View if self.position > 0 => {
                self.pinner.extend_strings(
                    self.position,
                    array.as_any().downcast_ref().expect("an array follows its type"),
                    self.wanted,
                );
            }
            ArrowDataType::Utf8View => each!(Utf8ViewArray, Scalar::Text),
            // Older writers do not mark their strings as such.
            ArrowDataType::BinaryView => {
                each!(BinaryViewArray, |bytes| str::from_utf8(bytes).map_or(Scalar::Bytes(bytes), Scalar::Text))
            }
            ArrowDataType::FixedSizeBinary(_) => each!(FixedSizeBinaryArray, Scalar::Bytes),
            _ => self.each(|_| None),
        }
    }
}

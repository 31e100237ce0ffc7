//! Writes rows in PostgreSQL's binary COPY format.

use std::pin::pin;

use bytes::Bytes;
use futures::{SinkExt, TryStreamExt};
use itertools::Itertools;
use tokio::sync::mpsc;
use tokio::task::block_in_place;

use super::Link;
use super::columns::{Encoding, Layout, Native};
use crate::error::{Error, Result};
use crate::postgres::{EPOCH_DAYS, EPOCH_MICROS, SIGNATURE, unbundle};
use crate::schema::quote;
use crate::spill::Spill;
use crate::stop;
use crate::transform::{Scalar, Sink, Stored};

const PIECE_BYTES: usize = 256 << 10;
const QUEUED_PIECES: usize = 256;
const TRAILER: &[u8] = &[0xff, 0xff];

impl Layout<'_> {
    /// `options` follow the format. `pour` gives the rows, and may block.
    pub async fn copy(
        &self,
        link: &Link,
        table: &str,
        options: &str,
        pour: impl FnOnce(Sink) -> Result<()>,
    ) -> Result<()> {
        let names = self.columns.iter().map(|native| quote(&native.column.name)).join(", ");
        let statement = format!("COPY {table} ({names}) FROM STDIN (FORMAT binary{options})");
        link.copy_in(&statement, |send| {
            // No flags, and no extension.
            send([SIGNATURE, &[0; 8]].concat().into())?;
            pour(&mut |stored| stop::check().and_then(|()| send(self.encode(&stored)?.into())))?;
            send(TRAILER.into())
        })
        .await
    }

    fn encode(&self, stored: &Stored) -> Result<Vec<u8>> {
        let columns: Vec<_> =
            self.columns.iter().map(|native| (native, stored.scalars(self.schema, native.position))).collect();
        let mut out = Vec::with_capacity(stored.bytes());
        for row in 0..stored.rows() {
            out.extend((columns.len() as u16).to_be_bytes());
            for (Native { column, position, encoding, .. }, value) in &columns {
                write(&value(row), *encoding, &mut out).ok_or_else(|| {
                    let others = (0..self.schema.columns.len()).filter(|other| other != position).take(4);
                    let row = stored.describe(self.schema, [*position].into_iter().chain(others), row);
                    Error::data(format!(
                        "the table's column `{}` cannot hold the value in the row with {row}",
                        column.name
                    ))
                    .note("Fix the value, or widen the column. No PostgreSQL string can hold a zero byte.")
                })?;
            }
        }
        Ok(out)
    }
}

impl Link {
    /// Only COPY can write frozen rows, so a query's rows go out to a temporary file, and in again.
    pub async fn copy_frozen(&self, query: &str, table: &str) -> Result<()> {
        let (failure, spill, mut pieces) = (|error| self.failure(error), Spill::new(0), Vec::new());
        let mut messages =
            pin!(self.client.copy_out(&format!("COPY ({query}) TO STDOUT (FORMAT binary)")).await.map_err(failure)?);
        while let Some(message) = messages.try_next().await.map_err(failure)? {
            pieces.push(spill.write(&unbundle(&message).collect::<Vec<_>>().concat())?);
        }
        let statement = format!("COPY {table} FROM STDIN (FORMAT binary, FREEZE)");
        self.copy_in(&statement, |send| pieces.into_iter().try_for_each(|piece| send(spill.read(piece)?))).await
    }

    /// `write` may block. It works ahead of the server, which so has rows while the next file is fetched or decoded.
    async fn copy_in(
        &self,
        statement: &str,
        write: impl FnOnce(&dyn Fn(Bytes) -> Result<()>) -> Result<()>,
    ) -> Result<()> {
        let mut stream = Box::pin(self.client.copy_in(statement).await.map_err(|error| self.failure(error))?);
        let (queue, mut queued) = mpsc::channel(QUEUED_PIECES);
        let sender = tokio::spawn(async move {
            while let Some(piece) = queued.recv().await {
                stream.feed(piece).await?;
            }
            Ok(stream)
        });
        let send = move |bytes: Bytes| {
            let mut pieces = bytes.chunks(PIECE_BYTES).map(|piece| bytes.slice_ref(piece));
            pieces.try_for_each(|piece| queue.blocking_send(piece)).map_err(|_| Error::bug("the COPY stopped"))
        };
        let written = block_in_place(move || write(&send));
        let mut stream = sender.await?.map_err(|error| self.failure(error))?;
        // Dropping the stream abandons the COPY.
        written?;
        stream.as_mut().finish().await.map(drop).map_err(|error| self.failure(error))
    }
}

/// None if the value does not fit.
#[inline(always)]
fn write(value: &Scalar, encoding: Encoding, out: &mut Vec<u8>) -> Option<()> {
    let mut field = |bytes: &[u8]| {
        out.extend(i32::try_from(bytes.len()).ok()?.to_be_bytes());
        out.extend_from_slice(bytes);
        Some(())
    };
    match (encoding, value) {
        (_, Scalar::Null) => out.extend((-1i32).to_be_bytes()),
        // PostgreSQL would cut off spaces that are past the limit, without an error.
        (Encoding::Text { most_characters: Some(most) }, Scalar::Text(text)) if text.chars().count() > most => {
            return None;
        }
        (Encoding::Text { .. }, Scalar::Text(text)) if !text.as_bytes().contains(&0) => field(text.as_bytes())?,
        (Encoding::Integer { bytes: 2 }, &Scalar::Int(value)) => field(&i16::try_from(value).ok()?.to_be_bytes())?,
        (Encoding::Integer { bytes: 4 }, &Scalar::Int(value)) => field(&i32::try_from(value).ok()?.to_be_bytes())?,
        (Encoding::Integer { .. }, Scalar::Int(value)) => field(&value.to_be_bytes())?,
        (Encoding::Double, Scalar::Float(value)) => field(&value.to_be_bytes())?,
        (Encoding::Boolean, &Scalar::Bool(value)) => field(&[value.into()])?,
        (Encoding::Date, Scalar::Date(days)) => field(&(days - EPOCH_DAYS).to_be_bytes())?,
        (Encoding::Timestamp, Scalar::Instant(micros)) => field(&(micros - EPOCH_MICROS).to_be_bytes())?,
        (Encoding::Numeric { scale }, value) => field(numeric(value.units(scale)?, scale, &mut [[0; 2]; 16]))?,
        _ => return None,
    }
    Some(())
}

/// A header, then groups of four decimal digits, which are counted from the point. It is written from the end.
fn numeric(units: i128, scale: u32, words: &mut [[u8; 2]; 16]) -> &[u8] {
    // Dividing 64 bits is many times as quick.
    let split = |rest: u128, divisor: u64| match u64::try_from(rest) {
        Ok(rest) => (u128::from(rest / divisor), rest % divisor),
        Err(_) => (rest / u128::from(divisor), (rest % u128::from(divisor)) as u64),
    };
    let padding = 10u64.pow(scale.next_multiple_of(4) - scale);
    let (mut rest, last) = split(units.unsigned_abs(), 10_000 / padding);
    let mut first = words.len() - 1;
    words[first] = ((last * padding) as u16).to_be_bytes();
    while rest > 0 {
        let group;
        ((rest, group), first) = (split(rest, 10_000), first - 1);
        words[first] = (group as u16).to_be_bytes();
    }
    let count = (words.len() - first) as i16;
    let header = [count, count - 1 - scale.div_ceil(4) as i16, if units < 0 { 0x4000 } else { 0 }, scale as i16];
    words[first - 4..first].copy_from_slice(&header.map(i16::to_be_bytes));
    words[first - 4..].as_flattened()
}

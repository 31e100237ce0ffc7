//! A segment's zip. Its first entry holds the inner files end to end, and `meta.smoosh` says where each lies.

use std::fmt::Write as _;
use std::io::{self, Seek, SeekFrom, Write};

use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipWriter};

use super::{Segment, int};
use crate::error::{Error, Result};

/// Druid maps each data file with one 32-bit offset.
const MAX_DATA_BYTES: usize = i32::MAX as usize;

pub struct Archive {
    zip: ZipWriter<Pieces>,
    listing: String,
    bytes: usize,
}

impl Archive {
    pub fn new(piece_bytes: usize) -> Result<Self> {
        let zip = ZipWriter::new(Pieces { pieces: Vec::new(), piece_bytes, position: 0 });
        let mut archive = Self { zip, listing: format!("v1,{MAX_DATA_BYTES},1\n"), bytes: 0 };
        archive.start("00000.smoosh").map(|()| archive)
    }

    pub fn add_inner(&mut self, name: &str, file: &[u8]) -> Result<()> {
        let end = self.bytes + file.len();
        if end > MAX_DATA_BYTES {
            return Err(Error::data(format!(
                "column `{name}` takes a segment past 2 GiB: lower --memory for smaller ones"
            )));
        }
        writeln!(self.listing, "{name},0,{},{end}", self.bytes).map_err(Error::bug)?;
        self.append(file)
    }

    pub fn finish(mut self) -> Result<Segment> {
        let listing = std::mem::take(&mut self.listing);
        for (name, content) in [
            ("meta.smoosh", listing.as_bytes()),
            ("version.bin", &int(9)),
            ("factory.json", br#"{"type":"mMapSegmentFactory"}"#),
        ] {
            self.start(name)?;
            self.append(content)?;
        }
        Ok(Segment { zip: self.zip.finish().map_err(Error::bug)?.pieces, bytes: self.bytes as u64 })
    }

    /// Entries are stored: the columns are packed already, and deflating them would take longer than the whole load.
    fn start(&mut self, name: &str) -> Result<()> {
        let options = SimpleFileOptions::default().compression_method(CompressionMethod::Stored);
        self.zip.start_file(name, options).map_err(Error::bug)
    }

    fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.bytes += bytes.len();
        self.zip.write_all(bytes).map_err(Error::bug)
    }
}

/// A file in memory, in pieces of one size. Unlike one large buffer, they fit into the memory of freed columns.
///
/// It must seek because Java reads a stored entry only if its checksum comes before it.
struct Pieces {
    pieces: Vec<Vec<u8>>,
    piece_bytes: usize,
    position: usize,
}

impl Write for Pieces {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let (number, at) = (self.position / self.piece_bytes, self.position % self.piece_bytes);
        if number == self.pieces.len() && !bytes.is_empty() {
            self.pieces.push(Vec::with_capacity(if number == 0 { 0 } else { self.piece_bytes }));
        }
        let Some(piece) = self.pieces.get_mut(number) else { return Ok(0) };
        let mut cursor = io::Cursor::new(piece);
        cursor.set_position(at as u64);
        let written = cursor.write(&bytes[..bytes.len().min(self.piece_bytes - at)])?;
        self.position += written;
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Seek for Pieces {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let length: usize = self.pieces.iter().map(Vec::len).sum();
        let position = match to {
            SeekFrom::Start(offset) => Some(offset as usize),
            SeekFrom::End(offset) => length.checked_add_signed(offset as isize),
            SeekFrom::Current(offset) => self.position.checked_add_signed(offset as isize),
        };
        self.position = position.filter(|&position| position <= length).ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position as u64)
    }
}

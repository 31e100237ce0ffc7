//! CSV records, with what the `csv` crate does not tell: whether each field was quoted, which sets `""` apart from null.

use std::io::{self, BufRead};

use csv_core::{ReadFieldResult, Reader, ReaderBuilder};

use crate::transform::Pinner;

/// A quote that is never closed would otherwise take in the whole file.
const MAX_RECORD_BYTES: usize = 64 << 20;

pub struct Records<R> {
    input: R,
    parser: Reader,
    bytes: Vec<u8>,
    /// Where each field ends in `bytes`, and whether it was quoted.
    fields: Vec<(usize, bool)>,
    next_line: u64,
    /// Whether a space follows each separator, and is no part of the field.
    is_spaced: bool,
    /// The line on which the record starts.
    pub line: u64,
}

impl<R: BufRead> Records<R> {
    pub fn new(input: R, delimiter: u8, is_spaced: bool) -> Self {
        let parser = ReaderBuilder::new().delimiter(delimiter).build();
        Self { input, parser, bytes: vec![0; 1024], fields: Vec::new(), next_line: 1, is_spaced, line: 0 }
    }

    /// Moves to the next record that is not blank, if there is one.
    pub fn advance(&mut self) -> io::Result<bool> {
        while self.read_record()? {
            if !self.fields().all(|(field, _)| field.trim_ascii().is_empty()) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub fn count(&self) -> usize {
        self.fields.len()
    }

    fn field(&self, position: usize) -> (&[u8], bool) {
        let (start, (end, quoted)) =
            (position.checked_sub(1).map_or(0, |before| self.fields[before].0), self.fields[position]);
        (&self.bytes[start..end], quoted)
    }

    pub fn fields(&self) -> impl Iterator<Item = (&[u8], bool)> {
        (0..self.count()).map(|position| self.field(position))
    }

    pub fn texts(&self) -> Vec<String> {
        self.fields().map(|(field, _)| String::from_utf8_lossy(field).trim().to_owned()).collect()
    }

    fn read_record(&mut self) -> io::Result<bool> {
        while let [end @ (b'\r' | b'\n'), ..] = self.input.fill_buf()? {
            self.next_line += u64::from(*end == b'\n');
            self.input.consume(1);
        }
        self.fields.clear();
        // Lines that end in a bare CR are not counted, and ties between rows go by this number.
        self.next_line = self.next_line.max(self.line + 1);
        self.line = self.next_line;
        let (mut length, mut quoted, mut quotes) = (0, None, 0);
        loop {
            let input = self.input.fill_buf()?;
            let is_quoted = *quoted.get_or_insert(input.first() == Some(&b'"'));
            let lines_before = self.parser.line();
            let (result, read, written) = self.parser.read_field(input, &mut self.bytes[length..]);
            if is_quoted {
                quotes += input[..read].iter().filter(|&&byte| byte == b'"').count();
            }
            self.next_line += self.parser.line() - lines_before;
            self.input.consume(read);
            length += written;
            match result {
                ReadFieldResult::InputEmpty => {}
                ReadFieldResult::OutputFull if length < MAX_RECORD_BYTES => self.bytes.resize(2 * length, 0),
                ReadFieldResult::OutputFull => {
                    return Err(io::Error::other("the row is over 64 MiB; is a quote left open?"));
                }
                ReadFieldResult::Field { .. } if quotes % 2 == 1 => {
                    return Err(io::Error::other("a quote is never closed"));
                }
                ReadFieldResult::Field { record_end } => {
                    self.fields.push((length, is_quoted));
                    (quoted, quotes) = (None, 0);
                    if record_end {
                        return Ok(true);
                    }
                    if self.is_spaced && self.input.fill_buf()?.starts_with(b" ") {
                        self.input.consume(1);
                    }
                }
                ReadFieldResult::End => return Ok(false),
            }
        }
    }
}

/// The fields of some records, end to end.
#[derive(Default)]
pub struct Lot {
    bytes: Vec<u8>,
    /// Where each ends, and whether it was quoted.
    fields: Vec<(usize, bool)>,
    pub lines: Vec<u64>,
}

impl Lot {
    pub fn clear(&mut self) {
        self.bytes.clear();
        self.fields.clear();
        self.lines.clear();
    }

    pub fn is_full(&self) -> bool {
        self.lines.len() >= Pinner::FRAME_ROWS
            || self.bytes.len() + size_of_val(&self.fields[..]) >= Pinner::FRAME_BYTES
    }

    pub fn push<R>(&mut self, Records { bytes, fields, line, .. }: &Records<R>) {
        self.fields.extend(fields.iter().map(|&(end, quoted)| (self.bytes.len() + end, quoted)));
        self.bytes.extend_from_slice(&bytes[..fields.last().map_or(0, |&(end, _)| end)]);
        self.lines.push(*line);
    }

    /// Gives any field's text, unless it is not UTF-8, and whether it was quoted.
    pub fn texts<'a>(&'a self) -> impl Fn(usize) -> (Option<&'a str>, bool) {
        // One check of them all costs far less than one of each.
        let whole = str::from_utf8(&self.bytes).ok();
        move |at| {
            let (start, (end, quoted)) = (at.checked_sub(1).map_or(0, |before| self.fields[before].0), self.fields[at]);
            (whole.map_or_else(|| str::from_utf8(&self.bytes[start..end]).ok(), |whole| whole.get(start..end)), quoted)
        }
    }
}

//! Collects a frame's column of strings.

use polars_arrow::array::{MutableBinaryViewArray, Utf8ViewArray, View};
use polars_arrow::bitmap::BitmapBuilder;

pub struct Strings {
    values: MutableBinaryViewArray<str>,
    validity: BitmapBuilder,
}

impl Strings {
    pub fn with_capacity(rows: usize) -> Self {
        Self { values: MutableBinaryViewArray::with_capacity(rows), validity: BitmapBuilder::with_capacity(rows) }
    }

    pub fn rows(&self) -> usize {
        self.values.len()
    }

    #[inline]
    pub fn push(&mut self, text: Option<&str>) {
        self.values.push_value(text.unwrap_or_default());
        self.validity.push(text.is_some());
    }

    /// Takes all of these if all are ASCII that a view holds whole, as codes and categories are. Says whether it did.
    pub fn extend_short(&mut self, texts: &[Option<&[u8]>]) -> bool {
        if texts.iter().fold(0, |longest, text| longest.max(text.map_or(0, <[u8]>::len)))
            > View::MAX_INLINE_SIZE as usize
        {
            return false;
        }
        let views: Vec<View> = texts.iter().map(|text| short_view(text.unwrap_or_default())).collect();
        let is_ascii =
            views.iter().fold(0, |bits, view| bits | view.prefix | view.buffer_idx | view.offset) & 0x8080_8080 == 0;
        if is_ascii {
            self.values.extend_non_null_views(views.into_iter(), &[]);
            self.validity.extend_trusted_len_iter(texts.iter().map(Option::is_some));
        }
        is_ascii
    }

    pub fn finish(self) -> Utf8ViewArray {
        self.values.freeze().with_validity(self.validity.into_opt_validity())
    }
}

/// Lengths cannot be foreseen, so each word is read from as near its place as there are bytes, and then shifted.
#[inline(always)]
fn short_view(text: &[u8]) -> View {
    let length = text.len() as u32;
    let Some(last) = text.len().checked_sub(4) else {
        let prefix = text.iter().rev().fold(0, |bits, &byte| bits << 8 | u32::from(byte));
        return View { length, prefix: prefix.to_le(), buffer_idx: 0, offset: 0 };
    };
    let word = |at: usize| {
        let from = at.min(last);
        let bytes = u32::from_le_bytes(text[from..from + 4].try_into().expect("four bytes"));
        ((u128::from(bytes) >> (8 * (at - from))) as u32).to_le()
    };
    View { length, prefix: word(0), buffer_idx: word(4), offset: word(8) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_strings_get_the_views_that_polars_gives_them() {
        for length in 0..=12 {
            let text = &b"abcdefghijkl"[..length];
            assert_eq!(short_view(text).as_u128(), View::new_inline(text).as_u128());
        }
        let mut strings = Strings::with_capacity(0);
        assert!(
            !strings.extend_short(&[None, Some(b"thirteen byte")])
                && !strings.extend_short(&[Some(b"elevenbytes\xff")])
        );
        assert!(strings.extend_short(&[Some(b""), None, Some(b"gold")]));
        assert_eq!(strings.finish().iter().collect::<Vec<_>>(), [Some(""), None, Some("gold")]);
    }
}

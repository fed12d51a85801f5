//! Several messages in one body: a batch send, or an inner batch as a 5.x broker stores it.

use bytes::{BufMut, Bytes, BytesMut};

use super::DecodeError;
use super::reader::Reader;

/// The bytes of an entry beside its body and properties.
pub(crate) const ENTRY_OVERHEAD: usize = 22;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct Entry {
    pub(crate) flag: i32,
    pub(crate) body: Bytes,
    /// In wire form, and at most [`MAX_LENGTH`](super::properties::MAX_LENGTH) bytes.
    pub(crate) properties: String,
}

pub(crate) fn encode<'a>(entries: impl IntoIterator<Item = &'a Entry>) -> Bytes {
    let mut out = BytesMut::new();
    for Entry { flag, body, properties } in entries {
        out.put_u32((ENTRY_OVERHEAD + body.len() + properties.len()) as u32);
        // The broker fills in the magic number and the checksum.
        out.put_u64(0);
        out.put_i32(*flag);
        out.put_u32(body.len() as u32);
        out.put_slice(body);
        out.put_u16(properties.len() as u16);
        out.put_slice(properties.as_bytes());
    }
    out.freeze()
}

/// At least one entry. Their bodies are slices of `batch`.
pub(crate) fn decode(batch: &Bytes) -> Result<Vec<Entry>, DecodeError> {
    let mut reader = Reader::new(batch);
    let mut entries = Vec::new();
    while entries.is_empty() || !reader.is_empty() {
        entries.push(read_entry(&mut reader, batch).map_err(|error| {
            DecodeError::new(format_args!(
                "entry {} of the batch is broken: {error}",
                entries.len()
            ))
        })?);
    }
    Ok(entries)
}

fn read_entry(reader: &mut Reader<'_>, batch: &Bytes) -> Result<Entry, DecodeError> {
    let start = reader.position();
    let size = reader.i32("its size")?;
    reader.span(8, "its header")?;
    let flag = reader.i32("its flag")?;
    let body = batch.slice(reader.sized_span::<4>("its body")?);
    let properties = String::from_utf8_lossy(reader.sized::<2>("its property text")?).into_owned();
    reader.expect_size(start, size)?;
    Ok(Entry { flag, body, properties })
}

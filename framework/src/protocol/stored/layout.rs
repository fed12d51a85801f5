//! The fields of one stored record.

use crate::protocol::reader::Reader;
use crate::protocol::record::Host;
use crate::protocol::{DecodeError, Part, Record, sys_flag};

pub(super) const MAGIC_V1: u32 = 0xDAA3_20A7;
/// Gives the topic's length in two bytes, not one.
pub(super) const MAGIC_V2: u32 = 0xDAA3_20AB;

/// The size of a record with IPv4 hosts and no body, topic or properties.
pub(crate) const MIN_SIZE: usize = 91;

pub(crate) fn checksum(body: &[u8]) -> u32 {
    crc32fast::hash(body) & 0x7FFF_FFFF
}

/// What a record says of itself that a message does not keep.
pub(crate) struct Claims {
    pub queue_id: u32,
    pub topic: std::ops::Range<usize>,
}

/// The next record, with its parts still as stored. Inlined, so that it is built in place.
#[inline(always)]
pub(crate) fn read(reader: &mut Reader<'_>) -> Result<(Record, Claims), DecodeError> {
    const HEADER: &str = "its header";
    let start = reader.position();
    let size = reader.i32(HEADER)?;
    let magic = u32::from_be_bytes(reader.array(HEADER)?);
    if magic != MAGIC_V1 && magic != MAGIC_V2 {
        return Err(DecodeError::new(format_args!("its magic number is {magic:#010X}")));
    }
    let checksum = u32::from_be_bytes(reader.array(HEADER)?);
    let queue_id = u32::from_be_bytes(reader.array(HEADER)?);
    let flag = reader.i32(HEADER)?;
    let offset = read_offset(reader)?;
    let commit_log_offset = read_offset(reader)?;
    let sys_flag = reader.i32(HEADER)?;
    let born_millis = reader.i64(HEADER)?;
    let _born_host = read_host(reader, sys_flag & sys_flag::BORN_HOST_V6 != 0)?;
    let stored_millis = reader.i64(HEADER)?;
    let store_host = read_host(reader, sys_flag & sys_flag::STORE_HOST_V6 != 0)?;
    let reconsume_times = reader.i32(HEADER)?;
    let _transaction_offset = reader.i64(HEADER)?;
    let body = Part::in_frame(reader.sized_span::<4>("its body")?);
    let topic = match magic {
        MAGIC_V1 => reader.sized_span::<1>("its topic")?,
        _ => reader.sized_span::<2>("its topic")?,
    };
    let properties = Part::in_frame(reader.sized_span::<2>("its property text")?);
    reader.expect_size(start, size)?;
    let record = Record {
        body,
        checksum,
        properties,
        offset,
        commit_log_offset,
        born_millis,
        stored_millis,
        store_host,
        flag,
        sys_flag,
        reconsume_times,
        ..Record::default()
    };
    Ok((record, Claims { queue_id, topic }))
}

#[inline(always)]
fn read_offset(reader: &mut Reader<'_>) -> Result<u64, DecodeError> {
    let offset = reader.i64("its offset")?;
    u64::try_from(offset).map_err(|_| DecodeError::new(format_args!("it has the offset {offset}")))
}

#[inline(always)]
fn read_host(reader: &mut Reader<'_>, is_v6: bool) -> Result<Host, DecodeError> {
    const ADDRESS: &str = "a host's address";
    let ip = match is_v6 {
        true => [reader.i64(ADDRESS)?, reader.i64(ADDRESS)?].map(i64::cast_unsigned),
        false => [0, reader.i32(ADDRESS)?.cast_unsigned().into()],
    };
    Ok(Host { ip, port: reader.i32("a host's port")? as u16, is_v6 })
}

//! The compact header encoding, which Apache calls `ROCKETMQ`.

use bytes::{BufMut, BytesMut};

use super::{Frame, fill_in_length, language_name, language_number};
use crate::protocol::DecodeError;
use crate::protocol::reader::Reader;

pub(super) fn write(frame: &Frame, out: &mut BytesMut) {
    out.put_i16(frame.code as i16);
    out.put_u8(language_number(frame.language) as u8);
    out.put_i16(frame.version as i16);
    out.put_i32(frame.opaque);
    out.put_i32(frame.flag);
    let remark = frame.remark.as_deref().unwrap_or_default();
    out.put_u32(remark.len() as u32);
    out.put_slice(remark.as_bytes());

    let fields_start = out.len();
    out.put_u32(0);
    for (key, value) in frame.fields() {
        out.put_u16(key.len() as u16);
        out.put_slice(key.as_bytes());
        out.put_u32(value.len() as u32);
        out.put_slice(value.as_bytes());
    }
    fill_in_length(out, fields_start);
}

pub(super) fn read(header: &[u8]) -> Result<Frame, DecodeError> {
    let mut reader = Reader::new(header);
    let mut frame = Frame::request(i16::from_be_bytes(reader.array("a header's code")?).into());
    let [language] = reader.array("a header's language")?;
    frame.language = language_name(language.into());
    frame.version = i16::from_be_bytes(reader.array("a header's version")?).into();
    frame.opaque = reader.i32("a header's request id")?;
    frame.flag = reader.i32("a header's flag")?;
    let remark = String::from_utf8_lossy(reader.sized::<4>("a header's remark")?);

    let mut fields = Reader::new(reader.sized::<4>("a header's list of fields")?);
    while !fields.is_empty() {
        let key = String::from_utf8_lossy(fields.sized::<2>("a header field's name")?);
        let value = String::from_utf8_lossy(fields.sized::<4>("a header field's value")?);
        frame.fields.push_str(&key, &value);
    }
    Ok(frame.with_remark(remark))
}

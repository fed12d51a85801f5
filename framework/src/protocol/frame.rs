//! One request or response: a header in either of two encodings, then a body.

mod binary_header;
mod fields;
mod json_header;

use std::fmt;
use std::str::FromStr;

use bytes::{BufMut, Bytes, BytesMut};

use self::fields::Fields;
use super::DecodeError;
use super::reader::Reader;

/// The largest frame that a server accepts, in bytes, counting its length prefix.
pub(crate) const MAX_FRAME: usize = 16 << 20;

/// 4.9.8: new enough for routes in standard JSON, old enough never to be told to go away.
const VERSION: i32 = 409;
const VERSION_5: i32 = 413;
const VERSION_5_1_1: i32 = 435;

/// A language's position is its number in a binary header.
const LANGUAGES: [&str; 14] = [
    "JAVA", "CPP", "DOTNET", "PYTHON", "DELPHI", "ERLANG", "RUBY", "OTHER", "HTTP", "GO", "PHP",
    "OMS", "RUST", "NODE_JS",
];
const OTHER_LANGUAGE: usize = 7;

const RESPONSE: i32 = 1;
const ONE_WAY: i32 = 2;

const JSON: u8 = 0;
const BINARY: u8 = 1;

/// How many bytes follow a frame's length prefix.
pub(crate) fn frame_length(prefix: [u8; 4]) -> Result<usize, DecodeError> {
    let length = u32::from_be_bytes(prefix) as usize;
    if (4..=MAX_FRAME - 4).contains(&length) {
        return Ok(length);
    }
    Err(DecodeError::new(format_args!(
        "the peer sent \"{}\", which is no frame length of 4 bytes to 16 MiB; \
         check that the port is RocketMQ's remoting port, not an HTTP or gRPC one",
        prefix.escape_ascii()
    )))
}

/// A request or a response.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Frame {
    pub(crate) code: i32,
    /// Chosen by the requester and echoed in the response.
    pub(crate) opaque: i32,
    pub(crate) remark: Option<String>,
    pub(crate) body: Bytes,
    /// The sender's language, such as `JAVA`. One that is not known here reads as `OTHER`.
    pub(crate) language: &'static str,
    /// The sender's release, as its position in Apache's list of releases.
    pub(crate) version: i32,
    flag: i32,
    fields: Fields,
}

impl Frame {
    pub(crate) fn request(code: i32) -> Self {
        Self {
            code,
            opaque: 0,
            remark: None,
            body: Bytes::new(),
            language: "RUST",
            version: VERSION,
            flag: 0,
            fields: Fields::default(),
        }
    }

    pub(crate) fn response(code: i32) -> Self {
        Self { flag: RESPONSE, ..Self::request(code) }
    }

    /// Sets a header field. An empty value leaves it out, since servers disagree on what one means.
    #[must_use]
    pub(crate) fn with(mut self, key: &str, value: impl fmt::Display) -> Self {
        self.fields.remove(key);
        self.fields.push(key, value);
        self
    }

    #[must_use]
    pub(crate) fn with_body(mut self, body: impl Into<Bytes>) -> Self {
        self.body = body.into();
        self
    }

    #[must_use]
    pub(crate) fn with_remark(mut self, remark: impl fmt::Display) -> Self {
        self.remark = Some(remark.to_string()).filter(|remark| !remark.is_empty());
        self
    }

    /// Marks a request as one that is never answered, not even with an error.
    #[must_use]
    pub(crate) fn one_way(mut self) -> Self {
        self.flag |= ONE_WAY;
        self
    }

    /// Whether the sender is older than 5.0.0.
    pub(crate) fn is_from_version_4(&self) -> bool {
        self.version < VERSION_5
    }

    /// Whether the sender's search by time gives the nearest message on either side, and any one
    /// of those in a millisecond. Since 5.1.1 it gives the first at or after the time.
    pub(crate) fn finds_nearest(&self) -> bool {
        self.version < VERSION_5_1_1
    }

    pub(crate) fn is_response(&self) -> bool {
        self.flag & RESPONSE != 0
    }

    pub(crate) fn is_one_way(&self) -> bool {
        self.flag & ONE_WAY != 0
    }

    pub(crate) fn field(&self, key: &str) -> Option<&str> {
        self.fields.get(key)
    }

    /// A header field that has to be present and well formed.
    pub(crate) fn parse<T: FromStr>(&self, key: &str) -> Result<T, DecodeError> {
        let missing = || DecodeError::new(format_args!("the header field `{key}` is missing"));
        let text = self.field(key).ok_or_else(missing)?;
        text.parse().map_err(|_| {
            let (shown, kind) = (&text[..text.floor_char_boundary(64)], std::any::type_name::<T>());
            DecodeError::new(format_args!(
                "the header field `{key}` is {shown:?}, not a valid {kind}"
            ))
        })
    }

    pub(crate) fn fields(&self) -> impl Iterator<Item = (&str, &str)> {
        self.fields.iter()
    }

    /// Appends the frame and its length prefix, with a binary header if the code fits in one.
    ///
    /// The caller keeps it within [`MAX_FRAME`]: a peer hangs up on a larger one.
    pub(crate) fn encode(&self, out: &mut BytesMut) {
        match i16::try_from(self.code) {
            Ok(_) => self.encode_as(BINARY, binary_header::write, out),
            Err(_) => self.encode_json(out),
        }
    }

    /// As [`encode`](Self::encode), with a JSON header.
    pub(crate) fn encode_json(&self, out: &mut BytesMut) {
        self.encode_as(JSON, json_header::write, out);
    }

    fn encode_as(&self, encoding: u8, write_header: fn(&Self, &mut BytesMut), out: &mut BytesMut) {
        let start = out.len();
        out.put_u64(0);
        write_header(self, out);
        fill_in_length(out, start + 4);
        out[start + 4] = encoding;
        out.put_slice(&self.body);
        fill_in_length(out, start);
    }

    /// Reads everything that follows the length prefix. The body stays a slice of `bytes`.
    pub(crate) fn decode(bytes: Bytes) -> Result<Self, DecodeError> {
        let mut reader = Reader::new(&bytes);
        let [encoding] = reader.array("a frame's encoding")?;
        let header = reader.sized::<3>("a frame's header")?;
        let frame = match encoding {
            JSON => json_header::read(header),
            BINARY => binary_header::read(header),
            _ => Err(DecodeError::new(format_args!(
                "a frame's header has the encoding {encoding}, \
                 which is neither JSON (0) nor binary (1)"
            ))),
        }?;
        Ok(frame.with_body(bytes.slice(reader.position()..)))
    }
}

/// Overwrites the four bytes at `at` with the number of bytes that follow them.
fn fill_in_length(out: &mut BytesMut, at: usize) {
    let length = u32::try_from(out.len() - at - 4).unwrap_or(u32::MAX);
    out[at..at + 4].copy_from_slice(&length.to_be_bytes());
}

fn language_number(name: &str) -> usize {
    LANGUAGES.iter().position(|&known| known == name).unwrap_or(OTHER_LANGUAGE)
}

fn language_name(number: usize) -> &'static str {
    LANGUAGES.get(number).unwrap_or(&LANGUAGES[OTHER_LANGUAGE])
}

/// Leaves out the body and the fields' values, which can hold users' data and credentials.
impl fmt::Debug for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Frame")
            .field("code", &self.code)
            .field("opaque", &self.opaque)
            .field("flag", &self.flag)
            .field("remark", &self.remark)
            .field("fields", &self.fields().map(|(key, _)| key).collect::<Vec<_>>())
            .field("body_len", &self.body.len())
            .finish_non_exhaustive()
    }
}

//! The three codecs of message bodies.

use std::io::{self, Read, Write};

use super::{DecodeError, sys_flag};

/// What Java's producer uses for zlib and zstd.
const LEVEL: u8 = 5;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Codec {
    /// The only one that consumers before 4.9.4 can read.
    Zlib,
    /// The LZ4 frame format.
    Lz4,
    Zstd,
}

impl Codec {
    /// The codec of a body with this system flag, if it is compressed.
    pub(crate) fn of(flag: i32) -> Result<Option<Self>, DecodeError> {
        if flag & sys_flag::COMPRESSED == 0 {
            return Ok(None);
        }
        match (flag & sys_flag::CODEC) >> 8 {
            0 | 3 => Ok(Some(Self::Zlib)),
            1 => Ok(Some(Self::Lz4)),
            2 => Ok(Some(Self::Zstd)),
            other => Err(DecodeError::new(format_args!(
                "the body is compressed with codec {other}, which is not zlib, LZ4 or zstd"
            ))),
        }
    }

    /// The bits of the system flag that mark a body as compressed with this codec.
    pub(crate) fn sys_flag(self) -> i32 {
        let number = match self {
            Self::Lz4 => 1,
            Self::Zstd => 2,
            Self::Zlib => 3,
        };
        sys_flag::COMPRESSED | number << 8
    }
}

pub(crate) fn compress(codec: Codec, body: &[u8]) -> Vec<u8> {
    let compressed = || -> io::Result<_> {
        match codec {
            Codec::Zlib => {
                let level = flate2::Compression::new(LEVEL.into());
                let mut encoder = flate2::write::ZlibEncoder::new(Vec::new(), level);
                encoder.write_all(body)?;
                encoder.finish()
            }
            Codec::Lz4 => {
                let mut encoder = lz4_flex::frame::FrameEncoder::new(Vec::new());
                encoder.write_all(body)?;
                Ok(encoder.finish()?)
            }
            Codec::Zstd => zstd::bulk::compress(body, LEVEL.into()),
        }
    };
    compressed().expect("compressing into memory cannot fail")
}

/// Refuses a body that inflates to more than `limit` bytes, without inflating the rest of it.
pub(crate) fn decompress(
    codec: Codec,
    stored: &[u8],
    limit: usize,
) -> Result<Vec<u8>, DecodeError> {
    let mut body = Vec::new();
    let mut drain = |decoder: &mut dyn Read| {
        decoder.take((limit as u64).saturating_add(1)).read_to_end(&mut body)
    };
    match codec {
        Codec::Zlib => drain(&mut flate2::bufread::ZlibDecoder::new(stored)),
        Codec::Lz4 => drain(&mut lz4_flex::frame::FrameDecoder::new(stored)),
        Codec::Zstd => {
            zstd::Decoder::with_buffer(stored).and_then(|mut decoder| drain(&mut decoder))
        }
    }
    .map_err(|error| {
        DecodeError::new(format_args!("the body will not decompress as {codec:?}: {error}"))
    })?;
    if body.len() > limit {
        return Err(DecodeError::new(format_args!(
            "the body decompresses to more than {limit} bytes; raise `max_body_size` to accept it"
        )));
    }
    // Memory is charged by length.
    body.shrink_to_fit();
    Ok(body)
}

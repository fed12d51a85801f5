//! The three codecs of message bodies.

use std::io::{self, Read, Write};

use lz4_flex::frame::{FrameDecoder, FrameEncoder};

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
                let mut encoder = FrameEncoder::new(Vec::new());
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
    let most = (limit as u64).saturating_add(1);
    let mut body = match codec {
        Codec::Zlib => read_up_to(most, flate2::bufread::ZlibDecoder::new(stored)),
        Codec::Lz4 => read_lz4(most, stored),
        Codec::Zstd => read_zstd(most, stored),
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

fn read_up_to(most: u64, decoder: impl Read) -> io::Result<Vec<u8>> {
    let mut body = Vec::new();
    decoder.take(most).read_to_end(&mut body)?;
    Ok(body)
}

/// The decoder allocates the window that a frame claims, so that is held to the limit. Levels up
/// to 19 use at most 8 MiB.
fn read_zstd(most: u64, stored: &[u8]) -> io::Result<Vec<u8>> {
    let mut decoder = zstd::Decoder::with_buffer(stored)?;
    decoder.window_log_max(most.ilog2().clamp(23, 27))?;
    read_up_to(most, decoder)
}

fn read_lz4(most: u64, stored: &[u8]) -> io::Result<Vec<u8>> {
    // Java's header announces blocks of 4 MiB whatever the body's size, and the decoder zeroes that
    // much for each message. Most bodies also decode under a header that announces 64 KiB.
    const JAVA_HEADER: &[u8] = b"\x04\x22\x4D\x18\x60\x70\x73";
    const SMALL_HEADER: &[u8] = b"\x04\x22\x4D\x18\x60\x40\x82";
    if let Some(blocks) = stored.strip_prefix(JAVA_HEADER)
        && let Ok(body) = read_lz4_frames(most, SMALL_HEADER, blocks)
    {
        return Ok(body);
    }
    read_lz4_frames(most, &[], stored)
}

/// The decoder stops after one frame, and takes a frame that is cut between blocks for a whole
/// one. Either would hand over part of a body as if it were all.
fn read_lz4_frames(most: u64, mut header: &[u8], mut rest: &[u8]) -> io::Result<Vec<u8>> {
    let mut body = Vec::new();
    loop {
        let input = Read::chain(&mut header, &mut rest).chain(CutShort);
        FrameDecoder::new(input).take(most - body.len() as u64).read_to_end(&mut body)?;
        if rest.is_empty() || body.len() as u64 == most {
            return Ok(body);
        }
    }
}

/// Turns reading past the end of the input into an error.
struct CutShort;

impl Read for CutShort {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        Err(io::Error::other("it is cut short"))
    }
}

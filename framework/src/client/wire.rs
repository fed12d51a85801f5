//! Reads frames from a byte stream.

use std::io;

use tokio::io::{AsyncRead, AsyncReadExt};

use crate::protocol::{Frame, frame_length};

/// The most that is allocated on the peer's word alone. It covers nearly every pull's reply,
/// which would otherwise be copied as it grows.
const FIRST_ALLOCATION: usize = 512 * 1024;

const GRPC_PORT: &str = "this port speaks gRPC; give the proxy's remoting port instead, which is \
                         its `remotingListenPort` and 8080 by default";

/// How far a frame has come, in bytes.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Progress {
    pub arrived: usize,
    pub length: usize,
}

/// Reads the next frame, or `None` if the stream ends between two frames.
#[cfg(any(feature = "embedded", test, fuzzing))]
pub(crate) async fn read_frame(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Option<Frame>> {
    read_frame_with(stream, |_| {}).await
}

/// Reads the next frame, and tells `progress` how much of it has come before each further read.
///
/// Each frame gets an allocation of its own size, so a message pins its frame and nothing more.
/// The stream should be buffered. A cancelled call leaves it in the middle of a frame.
pub(super) async fn read_frame_with(
    stream: &mut (impl AsyncRead + Unpin),
    progress: impl Fn(Progress),
) -> io::Result<Option<Frame>> {
    let mut prefix = [0; 4];
    if stream.read(&mut prefix[..1]).await? == 0 {
        return Ok(None);
    }
    stream.read_exact(&mut prefix[1..]).await?;
    let length = frame_length(prefix).map_err(invalid)?;

    let mut bytes = Vec::new();
    let mut rest = stream.take(length as u64);
    while bytes.len() < length {
        if !bytes.is_empty() {
            progress(Progress { arrived: bytes.len(), length });
        }
        if bytes.len() == bytes.capacity() {
            let step = (bytes.len() * 3).max(FIRST_ALLOCATION);
            bytes.reserve_exact(step.min(length - bytes.len()));
        }
        if rest.read_buf(&mut bytes).await? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        // HTTP/2 opens with its settings: a length, the type 4 and zeros. No frame has an empty header.
        if prefix[3] == 4 && bytes.starts_with(&[0; 4]) {
            return Err(invalid(GRPC_PORT));
        }
    }
    Frame::decode(bytes.into()).map(Some).map_err(invalid)
}

fn invalid(cause: impl Into<crate::BoxError>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, cause)
}

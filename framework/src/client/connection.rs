//! One connection: it pairs replies with requests and gathers requests into few writes.
//!
//! A connection takes requests from the moment it is made, before its stream is open. So callers
//! share one attempt to connect, and their deadlines cover it. [`Traffic`] decides when each is
//! written, and when it has timed out.

use std::sync::Arc;
use std::time::Duration;
use std::{io, mem};

use bytes::BytesMut;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::sync::{Notify, oneshot};
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;

use super::environment::Io;
use super::error::Cause;
use super::proxy::{BACKED_UP, Channel, Purpose, failure_in};
use super::traffic::{Id, Load, Sighting, Source, Traffic};
use super::wire::{Progress, read_frame_with};
use crate::protocol::{Frame, MAX_FRAME};

/// How long a connection may stay silent after a timeout. Closing it ends our membership on that
/// broker and rebalances every group, so one slow request is not enough.
pub(super) const SILENCE: Duration = Duration::from_secs(15);
/// A proxy puts its own count of requests on some replies, so ours starts far from that.
const FIRST_OPAQUE: i32 = 1 << 30;
const READ_BUFFER: usize = 64 * 1024;
/// After this much, the readers of all brokers together let the receivers run, so that those can
/// drop what does not fit their budget before more arrives.
const YIELD_AFTER_BYTES: usize = 2 << 20;
/// The limits on one reader's part of that. With less, a queue is woken for each single reply.
const YIELD_AFTER_OWN_BYTES: (usize, usize) = (256 << 10, 1 << 20);
/// A larger write buffer is not kept for the next write.
const KEPT_WRITE_BUFFER: usize = 64 * 1024;

pub(super) struct Connection {
    pub address: Arc<str>,
    /// Set if a proxy is to pass this connection's requests on.
    pub channel: Option<Channel>,
    state: Mutex<State>,
    has_output: Notify,
    /// Something is due earlier than before.
    has_deadline: Notify,
    ended: CancellationToken,
}

struct State {
    output: BytesMut,
    traffic: Traffic<Caller>,
    is_open: bool,
    has_heard: bool,
    end: Option<Cause>,
    /// The first timeout since bytes last arrived.
    silent_since: Option<Instant>,
    is_version_4: bool,
    /// When so much last arrived at once that a proxy may have dropped a reply.
    last_burst: Option<Instant>,
}

struct Caller {
    /// `None` once it has been written.
    request: Option<Frame>,
    reply: oneshot::Sender<Result<Frame, Cause>>,
}

impl Connection {
    /// It has stopped making progress when nothing has arrived for `longest_silence`.
    pub fn new(address: Arc<str>, channel: Option<Channel>, longest_silence: Duration) -> Self {
        let mut traffic = Traffic::new(longest_silence);
        traffic.is_serial = matches!(channel, Some(Channel { purpose: Purpose::Pulls(_), .. }));
        let state = State {
            output: BytesMut::new(),
            traffic,
            is_open: false,
            has_heard: false,
            end: None,
            silent_since: None,
            is_version_4: false,
            last_burst: None,
        };
        Self {
            address,
            channel,
            state: Mutex::new(state),
            has_output: Notify::new(),
            has_deadline: Notify::new(),
            ended: CancellationToken::new(),
        }
    }

    /// Sends a request when its turn comes, and waits for its reply, whatever the reply's code.
    pub async fn exchange(
        &self,
        request: Frame,
        load: Load,
        patience: Duration,
    ) -> Result<Frame, Cause> {
        let (sender, reply) = oneshot::channel();
        let abandon = {
            let mut state = self.state.lock();
            if let Some(cause) = &state.end {
                return Err(cause.clone());
            }
            let caller = Caller { request: Some(request), reply: sender };
            let id = state.traffic.add(caller, load, patience);
            self.send_what_may_go(&mut state, Instant::now());
            Abandon { connection: self, id }
        };
        let reply = reply.await;
        // The request has ended, so there is nothing to abandon.
        mem::forget(abandon);
        reply.unwrap_or(Err(Cause::Closed))
    }

    fn send_what_may_go(&self, state: &mut State, now: Instant) {
        let was_due = state.traffic.next_due();
        while let Some((id, caller)) = state.traffic.next_to_send(now) {
            let Some(mut request) = caller.request.take() else { continue };
            request.opaque = (id as i32).wrapping_add(FIRST_OPAQUE);
            if let Err(cause) = self.write(state, &request)
                && let Some(caller) = state.traffic.withdraw(id, now)
            {
                let _ = caller.reply.send(Err(cause));
            }
        }
        if state.traffic.next_due() != was_due {
            self.has_deadline.notify_one();
        }
    }

    fn write(&self, state: &mut State, frame: &Frame) -> Result<(), Cause> {
        if let Some(cause) = &state.end {
            return Err(cause.clone());
        }
        let start = state.output.len();
        frame.encode(&mut state.output);
        let length = state.output.len() - start;
        if length > MAX_FRAME {
            // The server would hang up, on every other request too.
            state.output = state.output[..start].into();
            return Err(Cause::TooLarge(length));
        }
        self.has_output.notify_one();
        Ok(())
    }

    /// Carries frames until the stream fails. `serve` takes the server's own requests, and
    /// `brokers` tells how many the client reads from.
    pub async fn run(
        &self,
        stream: Box<dyn Io>,
        serve: impl Fn(&Frame),
        brokers: impl Fn() -> usize,
    ) -> Cause {
        self.state.lock().is_open = true;
        let (input, output) = tokio::io::split(stream);
        let error = tokio::select! {
            biased;
            () = self.ended() => io::ErrorKind::ConnectionAborted.into(),
            Err(error) = self.write_all(output) => error,
            result = self.read_all(input, serve, brokers) => result.err().unwrap_or_else(|| {
                let text = match self.state.lock().has_heard {
                    true => "the server closed it",
                    false => "the server closed it at once; it may be stopping, or require `client.tls`",
                };
                io::Error::new(io::ErrorKind::UnexpectedEof, text)
            }),
            () = self.keep_time() => {
                let text = format!("it was silent for {SILENCE:?} after a timeout");
                io::Error::new(io::ErrorKind::TimedOut, text)
            }
        };
        self.state.lock().end.clone().unwrap_or_else(|| Cause::Lost(error.into()))
    }

    async fn write_all(&self, mut stream: impl AsyncWrite + Unpin) -> io::Result<()> {
        let mut buffer = BytesMut::new();
        loop {
            self.has_output.notified().await;
            mem::swap(&mut self.state.lock().output, &mut buffer);
            stream.write_all(&buffer).await?;
            stream.flush().await?;
            buffer.clear();
            if buffer.capacity() > KEPT_WRITE_BUFFER {
                buffer = BytesMut::new();
            }
        }
    }

    async fn read_all(
        &self,
        stream: impl AsyncRead + Unpin,
        serve: impl Fn(&Frame),
        brokers: impl Fn() -> usize,
    ) -> io::Result<()> {
        let mut stream = BufReader::with_capacity(READ_BUFFER, stream);
        let ((least, most), mut delivered) = (YIELD_AFTER_OWN_BYTES, 0);
        let mut yield_after = least;
        while let Some(frame) = read_frame_with(&mut stream, |it| self.progress(it)).await? {
            delivered += frame.body.len();
            match self.channel.as_ref().and_then(|_| failure_in(&frame)) {
                None => self.receive(frame, &serve),
                // The request's own deadline says the same, and a broker may be slow for a moment.
                Some(Cause::TimedOut(_)) => {}
                Some(cause) => {
                    self.state.lock().end = Some(cause);
                    break;
                }
            }
            if delivered >= yield_after {
                (delivered, yield_after) =
                    (0, (YIELD_AFTER_BYTES / brokers().max(1)).clamp(least, most));
                // A plain yield ends at any wake of this task, such as one for a request to write.
                let _ = tokio::spawn(tokio::task::yield_now()).await;
            }
        }
        Ok(())
    }

    fn progress(&self, progress: Progress) {
        let (mut state, now) = (self.state.lock(), Instant::now());
        state.silent_since = None;
        state.traffic.frame_progressed(progress, now);
        self.send_what_may_go(&mut state, now);
    }

    fn receive(&self, frame: Frame, serve: impl Fn(&Frame)) {
        let (mut state, now) = (self.state.lock(), Instant::now());
        (state.silent_since, state.has_heard) = (None, true);
        let reply_to = frame.is_response().then(|| frame.opaque.wrapping_sub(FIRST_OPAQUE));
        let caller = state.traffic.frame_arrived(reply_to, frame.body.len(), now);
        self.send_what_may_go(&mut state, now);
        if self.channel.is_some() && state.traffic.arrived_lately() >= BACKED_UP {
            state.last_burst = Some(now);
        }
        if frame.is_response() {
            state.is_version_4 = frame.is_from_version_4();
            if let Some(caller) = caller {
                let _ = caller.reply.send(Ok(frame));
            }
            return;
        }
        drop(state);
        serve(&frame);
    }

    pub fn reply(&self, reply: &Frame) {
        if let Err(cause) = self.write(&mut self.state.lock(), reply) {
            tracing::debug!(server = ?self.address, %cause, "cannot reply");
        }
    }

    /// Fails the requests that are late. Returns when the connection has been silent for too long.
    async fn keep_time(&self) {
        loop {
            let due = {
                let (mut state, now) = (self.state.lock(), Instant::now());
                if state.traffic.next_due().is_some_and(|due| due <= now) {
                    for (caller, patience) in state.traffic.expire(now) {
                        if caller.reply.send(Err(Cause::TimedOut(patience))).is_ok() {
                            state.silent_since.get_or_insert(now);
                        }
                    }
                    self.send_what_may_go(&mut state, now);
                }
                let closes = state.silent_since.map(|since| since + SILENCE);
                if closes.is_some_and(|closes| closes <= now) {
                    return;
                }
                closes.into_iter().chain(state.traffic.next_due()).min()
            };
            match due {
                Some(due) => _ = timeout_at(due, self.has_deadline.notified()).await,
                None => self.has_deadline.notified().await,
            }
        }
    }

    /// How many messages a long poll at `offset` may ask for. `None` if it could find a backlog.
    pub fn long_poll_count(&self, source: Source, offset: u64) -> Option<u32> {
        self.state.lock().traffic.long_poll_count(source, offset, Instant::now())
    }

    /// Takes in what the reply that has just arrived tells of its queue.
    pub fn note_reply(&self, source: Source, sighting: Sighting) {
        self.state.lock().traffic.note_reply(source, sighting, Instant::now());
    }

    /// The last time at which a pull of this queue was waiting for its turn or its reply.
    pub fn last_pulling(&self, source: Source) -> Option<Instant> {
        self.state.lock().traffic.last_pulling(source, Instant::now())
    }

    /// How many requests wait to be sent or answered.
    pub fn unanswered(&self) -> usize {
        self.state.lock().traffic.len()
    }

    pub fn last_burst(&self) -> Option<Instant> {
        self.state.lock().last_burst
    }

    /// Fails every request, present and future.
    pub fn end(&self, cause: &Cause) {
        let mut state = self.state.lock();
        state.end = Some(cause.clone());
        state.output = BytesMut::new();
        for caller in state.traffic.clear() {
            let _ = caller.reply.send(Err(cause.clone()));
        }
        self.ended.cancel();
    }

    pub async fn ended(&self) {
        self.ended.cancelled().await;
    }

    /// Whether the stream was ever open.
    pub fn was_open(&self) -> bool {
        self.state.lock().is_open
    }

    /// Whether the server's replies have shown it to be a 4.x release.
    pub fn is_version_4(&self) -> bool {
        self.state.lock().is_version_4
    }
}

/// Keeps a request from being sent after its caller has gone.
struct Abandon<'a> {
    connection: &'a Connection,
    id: Id,
}

impl Drop for Abandon<'_> {
    fn drop(&mut self) {
        self.connection.state.lock().traffic.abandon(self.id);
    }
}

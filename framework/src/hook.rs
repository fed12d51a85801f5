//! Users' code before and after each request to a server.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use crate::outcome::panic_text;
use crate::protocol::Frame;

/// Sees each request to a name server or a broker. Add one with
/// [`Config::with_request_hook`](crate::Config::with_request_hook).
///
/// Both methods run on the thread that carries the traffic, so they must not block. A panic in
/// either is logged, and the request goes on.
///
/// ```
/// use rocketmq_actors::{Request, RequestHook, Response};
///
/// struct Audit;
///
/// impl RequestHook for Audit {
///     fn before(&self, request: &mut Request<'_>) {
///         request.set_field("tenant", "shop");
///     }
///
///     fn after(&self, request: &Request<'_>, response: &Response<'_>) {
///         println!("{} to {}: {:?}", request.code(), request.server(), response.code());
///     }
/// }
/// ```
pub trait RequestHook: Send + Sync + 'static {
    /// Runs before the request is signed and sent.
    fn before(&self, _request: &mut Request<'_>) {}

    /// Runs once the reply has come or cannot come. A request that is abandoned gets no call.
    fn after(&self, _request: &Request<'_>, _response: &Response<'_>) {}
}

/// A request, as a [`RequestHook`] sees it: without the credentials.
#[derive(Debug)]
pub struct Request<'a> {
    pub(crate) server: &'a str,
    pub(crate) frame: Frame,
}

impl Request<'_> {
    /// The server's `host:port`.
    pub fn server(&self) -> &str {
        self.server
    }

    /// RocketMQ's number for this kind of request, such as 11 for a pull.
    pub fn code(&self) -> i32 {
        self.frame.code
    }

    /// One field of the header, such as `topic`.
    pub fn field(&self, name: &str) -> Option<&str> {
        self.frame.field(name)
    }

    /// Every field of the header.
    pub fn fields(&self) -> impl Iterator<Item = (&str, &str)> {
        self.frame.fields()
    }

    /// Sets a field of the header. An empty value removes it.
    pub fn set_field(&mut self, name: &str, value: &str) {
        self.frame = std::mem::replace(&mut self.frame, Frame::request(0)).with(name, value);
    }

    /// What follows the header.
    pub fn body(&self) -> &[u8] {
        &self.frame.body
    }
}

/// How a request ended.
#[derive(Debug)]
pub struct Response<'a> {
    pub(crate) reply: Result<&'a Frame, String>,
    pub(crate) took: Duration,
}

impl Response<'_> {
    /// The reply's code, of which 0 is success, or `None` if there was no reply.
    pub fn code(&self) -> Option<i32> {
        self.reply.as_ref().ok().map(|reply| reply.code)
    }

    /// One field of the reply's header.
    pub fn field(&self, name: &str) -> Option<&str> {
        self.reply.as_ref().ok()?.field(name)
    }

    /// Why there was no reply.
    pub fn failure(&self) -> Option<&str> {
        self.reply.as_ref().err().map(String::as_str)
    }

    /// The time since the request was sent. A pull of an idle queue takes 15 s or more.
    pub fn took(&self) -> Duration {
        self.took
    }
}

#[derive(Clone, Default)]
pub(crate) struct Hooks(Vec<Arc<dyn RequestHook>>);

impl Hooks {
    pub fn push(&mut self, hook: impl RequestHook) {
        self.0.push(Arc::new(hook));
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn each(&self, mut call: impl FnMut(&dyn RequestHook)) {
        for hook in &self.0 {
            if let Err(panic) = catch_unwind(AssertUnwindSafe(|| call(&**hook))) {
                tracing::error!(reason = panic_text(&*panic), "a request hook panicked");
            }
        }
    }
}

impl PartialEq for Hooks {
    fn eq(&self, other: &Self) -> bool {
        let mut pairs = self.0.iter().zip(&other.0);
        self.0.len() == other.0.len() && pairs.all(|(ours, theirs)| Arc::ptr_eq(ours, theirs))
    }
}

impl fmt::Debug for Hooks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} hooks", self.0.len())
    }
}

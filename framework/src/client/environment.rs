//! What a client takes from the outside world. A simulation supplies its own.

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::net::Ipv6Addr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;

/// A byte stream to a server.
pub(crate) trait Io: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

type Connector = dyn Fn(&str) -> BoxFuture<'static, io::Result<Box<dyn Io>>> + Send + Sync;

/// The network, the wall clock and the seed of all randomness.
#[derive(Clone)]
pub(crate) struct Environment {
    connector: Arc<Connector>,
    clock: Arc<dyn Fn() -> SystemTime + Send + Sync>,
    seed: u64,
    pub process_id: u32,
    /// Where members leave proof of their death. `None` in a simulation.
    pub temp_dir: Option<PathBuf>,
    pub idling: Idling,
}

/// How often a member with nothing to do looks around. On a paused clock the test kit lengthens
/// these, so that hours pass in a few requests.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Idling {
    /// How long a broker may hold a pull.
    pub hold: Duration,
    /// Between a queue's looks for a reset, or for a commit that the broker lost.
    pub offset_check: Duration,
    pub health_check: Duration,
    pub lock_renewal: Duration,
    /// How long a group goes without a pull that would show whether a broker has paused it.
    pub pause_check: Duration,
}

impl Idling {
    pub const USUAL: Self = Self {
        hold: Duration::from_secs(15),
        offset_check: Duration::from_secs(15),
        health_check: Duration::from_secs(10),
        lock_renewal: Duration::from_secs(10),
        pause_check: Duration::from_secs(2),
    };
}

impl Environment {
    /// Clients that run at the same time need different seeds, since their ids derive from them.
    pub fn new<F>(
        connect: impl Fn(&str) -> F + Send + Sync + 'static,
        clock: impl Fn() -> SystemTime + Send + Sync + 'static,
        seed: u64,
    ) -> Self
    where
        F: Future<Output = io::Result<Box<dyn Io>>> + Send + 'static,
    {
        let connector = Arc::new(move |address: &str| connect(address).boxed());
        Self {
            connector,
            clock: Arc::new(clock),
            seed,
            process_id: std::process::id(),
            temp_dir: None,
            idling: Idling::USUAL,
        }
    }

    /// TCP, the system's clock and a seed from the operating system.
    pub fn system() -> Self {
        // fastrand's own seed is only the time and the thread's id, which two containers can share.
        let seed = RandomState::new().hash_one(SystemTime::now());
        let this = Self::new(|address| connect_tcp(bracketed(address)), SystemTime::now, seed);
        Self { temp_dir: Some(std::env::temp_dir()), ..this }
    }

    /// Opens a stream to `host:port`. The caller sets the deadline.
    pub fn connect(&self, address: &str) -> BoxFuture<'static, io::Result<Box<dyn Io>>> {
        (self.connector)(address)
    }

    pub fn now(&self) -> SystemTime {
        (self.clock)()
    }

    pub fn seed(&self) -> u64 {
        self.seed
    }
}

/// A time as the protocol writes it. One before 1970 is 0.
pub(crate) fn epoch_millis(time: SystemTime) -> i64 {
    let since_epoch = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    since_epoch.as_millis().try_into().unwrap_or(i64::MAX)
}

async fn connect_tcp(address: String) -> io::Result<Box<dyn Io>> {
    let stream = TcpStream::connect(address).await?;
    stream.set_nodelay(true)?;
    Ok(Box::new(stream))
}

/// Java writes an IPv6 address and its port without brackets.
fn bracketed(address: &str) -> String {
    match address.rsplit_once(':') {
        Some((host, port)) if host.parse::<Ipv6Addr>().is_ok() => format!("[{host}]:{port}"),
        _ => address.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::bracketed;

    #[test]
    fn only_a_bare_ipv6_address_gains_brackets() {
        assert_eq!(bracketed("0:0:0:0:0:0:0:1:10911"), "[0:0:0:0:0:0:0:1]:10911");
        assert_eq!(bracketed("::1:9876"), "[::1]:9876");
        for address in ["[::1]:9876", "127.0.0.1:9876", "mq.internal:9876", "no-port"] {
            assert_eq!(bracketed(address), address);
        }
    }
}

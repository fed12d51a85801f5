//! Moves frames between byte streams and the servers.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncWriteExt, BufReader};
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::request::Peer;
use super::servers::{Server, Servers};
use crate::client::{Io, read_frame};

/// Accepting fails mostly for want of file descriptors, which trying again at once does not cure.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Serves every connection to `listener`. Dropping the future closes them all.
pub(super) async fn listen(servers: Arc<Servers>, server: Server, listener: TcpListener) {
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            biased;
            Some(_) = connections.join_next() => {}
            accepted = listener.accept() => {
                match accepted.and_then(|pair| pair.0.set_nodelay(true).map(|()| pair)) {
                    Ok((stream, from)) => {
                        connections.spawn(serve(servers.clone(), server, Box::new(stream), from));
                    }
                    Err(error) => {
                        tracing::warn!(%error, "the embedded broker cannot accept a connection");
                        tokio::time::sleep(ACCEPT_PAUSE).await;
                    }
                }
            }
        }
    }
}

/// Serves one connection until either side closes it.
pub(super) async fn serve(
    servers: Arc<Servers>,
    server: Server,
    io: Box<dyn Io>,
    from: SocketAddr,
) {
    let (sender, mut outgoing) = mpsc::unbounded_channel();
    let closed = CancellationToken::new();
    let peer = servers.connect(server, from, sender, closed.clone().drop_guard());
    let _open = Open { servers: &servers, peer };
    let (reader, mut writer) = tokio::io::split(io);

    let read = async {
        let mut reader = BufReader::new(reader);
        while let Some(frame) = read_frame(&mut reader).await? {
            servers.dispatch(peer, frame);
            // Buffered frames are read without a wait, and their replies should not pile up.
            tokio::task::consume_budget().await;
        }
        io::Result::Ok(())
    };
    let write = async {
        while let Some(bytes) = outgoing.recv().await {
            writer.write_all(&bytes).await?;
        }
        io::Result::Ok(())
    };
    let ended = tokio::select! {
        biased;
        () = closed.cancelled() => Ok(()),
        // What the client wrote before it closed still counts, so a failed write ends nothing.
        Ok(()) = write => Ok(()),
        ended = read => ended,
    };
    if let Err(error) = ended {
        tracing::debug!(%from, %error, "the embedded broker closed a connection");
    }
}

/// Tells the servers of the end of a connection, however its task ends.
struct Open<'a> {
    servers: &'a Servers,
    peer: Peer,
}

impl Drop for Open<'_> {
    fn drop(&mut self) {
        self.servers.disconnect(self.peer);
    }
}

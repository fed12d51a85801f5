//! How a request finds its server and comes back: connections, the one way out, and replies.

use std::fmt::Display;
use std::io::{self, ErrorKind};
use std::pin::pin;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;
use tokio::time::{Instant, timeout};

use super::Client;
use super::connection::Connection;
use super::environment::Io;
use super::error::{Cause, Failure, RequestError};
use super::inquiry::Responder;
use super::proxy::{NEVER_PASSED_ON, Purpose};
use super::refusal::Refusal;
use super::routes::Role;
use super::traffic::Load;
use crate::config::{Credentials, Secret};
use crate::hook::{Request, Response};
use crate::protocol::{Frame, json, request, response, signature};

impl Client {
    /// Every request leaves through here. Any reply is `Ok`, whatever its code.
    pub(super) async fn call(
        &self,
        connection: &Connection,
        request: Frame,
        load: Load,
        patience: Duration,
    ) -> Result<Reply, RequestError> {
        self.require_remoting(request.code)?;
        let is_from_proxy = self.is_behind_proxy();
        if is_from_proxy && NEVER_PASSED_ON.contains(&request.code) {
            let (frame, server) = (Frame::response(response::NOT_SUPPORTED), &connection.address);
            return Ok(Reply { frame, server: server.clone(), request, is_from_proxy });
        }
        let request = match (&connection.channel, request.code) {
            (None, _) => request,
            (Some(channel), request::SEND | request::SEND_BATCH) => {
                request.with("n", &channel.broker)
            }
            (Some(channel), _) => request.with("bname", &channel.broker),
        };
        let (server, sent, hooks) =
            (connection.address.clone(), Instant::now(), &self.plan().hooks);
        let mut request = Request { server: &server, frame: request };
        hooks.each(|hook| hook.before(&mut request));
        let reply = {
            let exchange = pin!(self.exchange_signed(connection, &request.frame, load, patience));
            self.watch_for_failover(&server, load, exchange).await
        };
        if !hooks.is_empty() {
            let seen = reply.as_ref().map_err(ToString::to_string);
            let response = Response { reply: seen, took: sent.elapsed() };
            hooks.each(|hook| hook.after(&request, &response));
        }
        let request = request.frame;
        if let Some(channel) = &connection.channel {
            self.state().note_passed_on(channel, &reply);
        }
        match reply {
            Ok(frame) => {
                let reply = Reply { frame, server, request, is_from_proxy };
                let denial = Refusal::of(&reply.frame).is_denial().then(|| reply.refusal());
                self.state().denials.note(&reply.server, &reply.request, sent, denial);
                Ok(reply)
            }
            Err(cause) => {
                let is_denial = matches!(cause, Cause::Tls(_));
                let error =
                    RequestError::new(Failure::Request { server, code: request.code, cause });
                if is_denial {
                    let denial = Some(error.clone());
                    self.state().denials.note(&connection.address, &request, sent, denial);
                }
                Err(error)
            }
        }
    }

    pub(super) fn require_remoting(&self, code: i32) -> Result<(), RequestError> {
        if self.is_grpc() { Err(RequestError::new(Failure::NotOverGrpc(code))) } else { Ok(()) }
    }

    async fn exchange_signed(
        &self,
        connection: &Connection,
        request: &Frame,
        load: Load,
        patience: Duration,
    ) -> Result<Frame, Cause> {
        let mut signing = self.secrets().signing(&connection.address);
        loop {
            let reply =
                connection.exchange(signed(request, signing.keys()), load, patience).await?;
            if reply.code == response::SUCCESS {
                signing.note_accepted();
            } else if Refusal::of(&reply) == Refusal::Keys && signing.switch_keys().await {
                continue;
            }
            return Ok(reply);
        }
    }

    /// Under TLS, it names the `protocol` to the server unless that is empty.
    pub(super) async fn open(
        &self,
        address: &str,
        patience: Duration,
        protocol: &[u8],
    ) -> Result<Box<dyn Io>, Cause> {
        let tls = self.secrets().tls().await;
        let open = async {
            let stream = self.environment().connect(address).await;
            let stream = stream.map_err(|error| Cause::Unreachable(error.into()))?;
            let Some(tls) = tls else { return Ok(stream) };
            match tls.secure(address, protocol, stream).await {
                Ok(stream) => Ok(Box::new(stream) as Box<dyn Io>),
                // That is how rustls reports what either side has refused.
                Err(error) if error.kind() == ErrorKind::InvalidData => {
                    Err(Cause::Tls(error.into()))
                }
                Err(error) => Err(Cause::Unreachable(Arc::new(io::Error::new(
                    error.kind(),
                    format!(
                        "the TLS handshake failed, so see `client.tls` and the server's \
                     `tls.server.mode`: {error}"
                    ),
                )))),
            }
        };
        let late = || io::Error::new(ErrorKind::TimedOut, format!("no answer within {patience:?}"));
        timeout(patience, open).await.map_err(|_| Cause::Unreachable(late().into()))?
    }

    /// Makes a request that carries no messages either way, with the usual deadline.
    pub(super) async fn call_on(
        &self,
        connection: &Connection,
        request: Frame,
    ) -> Result<Reply, RequestError> {
        self.call(connection, request, Load::Light, self.plan().request_timeout).await
    }

    pub(super) async fn call_broker(
        &self,
        broker: &str,
        role: Role,
        request: Frame,
    ) -> Result<Reply, RequestError> {
        self.require_remoting(request.code)?;
        let connection = match request.code {
            // A proxy answers these itself, so they show nothing of the broker's health.
            request::CONSUMER_LIST | request::CONSUMER_CONNECTIONS | request::CHECK_CONFIG => {
                self.connection(&self.locate(broker, role).await?.address)
            }
            _ => self.broker_connection(broker, role).await?,
        };
        self.call_on(&connection, request).await
    }

    /// The connection for any request to `broker` but a heartbeat or a pull.
    pub(super) async fn broker_connection(
        &self,
        broker: &str,
        role: Role,
    ) -> Result<Arc<Connection>, RequestError> {
        let address = self.locate(broker, role).await?.address;
        Ok(self.connection_for(broker, &address, Purpose::Requests))
    }

    /// The connection for heartbeats to `address`. A second would make it list this member twice.
    pub(super) fn connection(&self, address: &str) -> Arc<Connection> {
        let mut state = self.state();
        if let Some(connection) = state.connections.get(address) {
            return connection.clone();
        }
        let connection =
            Arc::new(Connection::new(address.into(), None, self.plan().request_timeout));
        state.connections.insert(connection.address.clone(), connection.clone());
        drop(state);
        self.drive(connection)
    }

    /// Opens a new connection, and keeps it going in the background.
    pub(super) fn drive(&self, connection: Arc<Connection>) -> Arc<Connection> {
        let mut driver =
            Driver { client: self.weak(), connection: connection.clone(), end: Cause::Closed };
        self.spawn(async move { driver.run().await });
        connection
    }
}

fn signed(request: &Frame, keys: Option<&Credentials>) -> Frame {
    let Some(keys) = keys else { return request.clone() };
    let token = keys.security_token.as_ref().map(Secret::expose);
    signature::sign(request.clone(), keys.access_key.expose(), keys.secret_key.expose(), token)
}

/// Runs a connection. Dropping it, however that comes about, ends the connection.
struct Driver {
    client: Client,
    connection: Arc<Connection>,
    end: Cause,
}

impl Driver {
    async fn run(&mut self) {
        let Self { client, connection, .. } = &*self;
        if client.is_grpc() {
            return;
        }
        self.end = match client.open(&connection.address, client.plan().request_timeout, b"").await
        {
            Ok(stream) => {
                if connection.channel.is_none() {
                    client.state().connection_opened(&connection.address);
                }
                let responder = |request: &Frame| Responder::new(connection.clone(), request);
                let serve = |request: &Frame| client.serve(request, responder(request));
                match connection.run(stream, serve, || client.state().brokers.len()).await {
                    // Under TLS 1.3 a server refuses a client's certificate after the handshake.
                    Cause::Lost(error) if error.to_string().starts_with("received fatal alert") => {
                        Cause::Tls(error)
                    }
                    cause => cause,
                }
            }
            Err(cause) => cause,
        };
        tracing::debug!(server = ?self.connection.address, cause = %self.end, "connection ended");
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        let mut state = self.client.state();
        let mut ending = vec![self.connection.clone()];
        if let Some(channel) = &self.connection.channel {
            ending.extend(state.channel_ended(&self.connection, channel, &self.end));
        } else {
            state.connections.remove(&self.connection.address);
            if self.connection.was_open() {
                state.connection_lost(&self.connection.address);
            }
        }
        drop(state);
        ending.iter().for_each(|connection| connection.end(&self.end));
    }
}

/// A reply that knows where it came from, so that its errors can say so.
pub(super) struct Reply {
    pub frame: Frame,
    server: Arc<str>,
    request: Frame,
    is_from_proxy: bool,
}

impl Reply {
    pub fn server(&self) -> &str {
        &self.server
    }

    pub fn success(self) -> Result<Self, RequestError> {
        self.accept(&[])
    }

    /// Passes success and the given codes, and turns any other into an error.
    pub fn accept(self, codes: &[i32]) -> Result<Self, RequestError> {
        if self.frame.code == response::SUCCESS || codes.contains(&self.frame.code) {
            Ok(self)
        } else {
            Err(self.refusal())
        }
    }

    pub fn refusal(&self) -> RequestError {
        self.error(Cause::refusal(&self.request, &self.frame, self.is_from_proxy))
    }

    pub fn field<T: FromStr>(&self, name: &str) -> Result<T, RequestError> {
        self.frame.parse(name).map_err(|error| self.malformed(error))
    }

    pub fn body<T: DeserializeOwned>(&self) -> Result<T, RequestError> {
        json::parse(&self.frame.body).map_err(|error| self.malformed(error))
    }

    pub fn malformed(&self, problem: impl Display) -> RequestError {
        self.error(Cause::Malformed(problem.to_string()))
    }

    fn error(&self, cause: Cause) -> RequestError {
        let server = self.server.clone();
        RequestError::new(Failure::Request { server, code: self.request.code, cause })
    }
}

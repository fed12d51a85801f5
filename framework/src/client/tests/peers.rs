//! In-memory servers that answer as a test tells them to, and note what they are sent.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::BytesMut;
use parking_lot::Mutex;
use tokio::io::{AsyncWriteExt, DuplexStream};
use tokio::sync::{Notify, mpsc};
use tokio::time::{Instant, timeout};

use crate::client::{Client, Environment, Io, RequestError, read_frame};
use crate::protocol::{
    BrokerData, ClusterInfo, Frame, QueueData, TopicRoute, json, request, response,
};
use crate::{Config, MessageQueue};

pub const NAME_SERVERS: [&str; 2] = ["first:1", "second:1"];
/// The masters of brokers `a` and `b`.
pub const A: &str = "a:1";
pub const B: &str = "b:1";
pub const TIMEOUT: Duration = Duration::from_secs(3);

/// Queue 0 of topic `t` on broker `a`.
pub fn queue() -> MessageQueue {
    MessageQueue::new("t", "a", 0)
}

pub fn refusal(code: i32, remark: &str) -> Frame {
    Frame::response(code).with_remark(remark)
}

#[derive(Debug, Clone)]
pub struct Seen {
    pub server: String,
    pub at: Instant,
    pub frame: Frame,
}

/// Gives the reply, or `None` for silence.
type Script = Box<dyn FnMut(&Frame) -> Option<Frame> + Send>;

#[derive(Clone, Default)]
pub struct Peers {
    state: Arc<Mutex<State>>,
    changed: Arc<Notify>,
}

#[derive(Default)]
struct State {
    brokers: BTreeMap<String, BrokerData>,
    topics: BTreeMap<String, Vec<String>>,
    scripts: BTreeMap<(String, i32), Script>,
    down: BTreeSet<String>,
    /// Connecting to these neither succeeds nor fails.
    hung: BTreeSet<String>,
    links: BTreeMap<String, mpsc::UnboundedSender<Frame>>,
    dialled: Vec<String>,
    seen: Vec<Seen>,
}

impl Peers {
    /// Brokers `a` and `b`, each with four queues of topic `t` and of group `g`'s retry topic.
    pub async fn start() -> (Self, Client) {
        let peers = Self::default();
        peers.set_broker("a", &[(0, A)]);
        peers.set_broker("b", &[(0, B)]);
        peers.set_topic("t", &["a", "b"]);
        peers.set_topic("%RETRY%g", &["a", "b"]);
        let client = peers.connect().await.unwrap();
        (peers, client)
    }

    pub async fn connect(&self) -> Result<Client, RequestError> {
        let config = Config::from_toml("").unwrap().with_name_servers(NAME_SERVERS);
        let mut plan = config.client().unwrap();
        plan.request_timeout = TIMEOUT;
        let peers = self.clone();
        let connect = move |address: &str| peers.clone().accept(address.to_owned());
        Client::connect(plan, Environment::new(connect, || SystemTime::UNIX_EPOCH, 7)).await
    }

    pub fn set_broker(&self, name: &str, addresses: &[(i64, &str)]) {
        let broker_addrs = addresses.iter().map(|(id, at)| (*id, at.to_string())).collect();
        let data = BrokerData { broker_name: name.into(), broker_addrs, ..BrokerData::default() };
        self.state.lock().brokers.insert(name.into(), data);
    }

    /// With no brokers, the topic does not exist.
    pub fn set_topic(&self, topic: &str, brokers: &[&str]) {
        let brokers = brokers.iter().map(ToString::to_string).collect();
        self.state.lock().topics.insert(topic.into(), brokers);
    }

    pub fn script(
        &self,
        server: &str,
        code: i32,
        script: impl FnMut(&Frame) -> Option<Frame> + Send + 'static,
    ) {
        self.state.lock().scripts.insert((server.into(), code), Box::new(script));
    }

    pub fn answer(&self, server: &str, code: i32, reply: Frame) {
        self.script(server, code, move |_| Some(reply.clone()));
    }

    pub fn ignore(&self, server: &str, code: i32) {
        self.script(server, code, |_| None);
    }

    pub fn push(&self, server: &str, frame: Frame) {
        self.state.lock().links[server].send(frame).unwrap();
    }

    pub fn cut(&self, server: &str) {
        self.state.lock().links.remove(server);
    }

    pub fn stop(&self, server: &str) {
        self.state.lock().down.insert(server.into());
        self.cut(server);
    }

    pub fn restart(&self, server: &str) {
        self.state.lock().down.remove(server);
    }

    pub fn hang(&self, server: &str) {
        self.state.lock().hung.insert(server.into());
    }

    pub fn dials(&self, server: &str) -> usize {
        self.state.lock().dialled.iter().filter(|dialled| *dialled == server).count()
    }

    pub fn seen(&self, server: &str, code: i32) -> Vec<Seen> {
        let state = self.state.lock();
        let seen = state.seen.iter().filter(|it| it.server == server && it.frame.code == code);
        seen.cloned().collect()
    }

    /// Waits for the `count`th such frame.
    pub async fn nth(&self, count: usize, server: &str, code: i32) -> Seen {
        self.until(|| self.seen(server, code).get(count - 1).cloned()).await
    }

    pub async fn all_closed(&self) {
        let is_closed = || self.state.lock().links.values().all(|link| link.is_closed());
        self.until(|| is_closed().then_some(())).await;
    }

    async fn until<T>(&self, found: impl Fn() -> Option<T>) -> T {
        loop {
            if let Some(found) = found() {
                return found;
            }
            timeout(Duration::from_secs(100), self.changed.notified()).await.expect("an event");
        }
    }

    async fn accept(self, server: String) -> io::Result<Box<dyn Io>> {
        self.state.lock().dialled.push(server.clone());
        if self.state.lock().hung.contains(&server) {
            std::future::pending::<()>().await;
        }
        if self.state.lock().down.contains(&server) {
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        let (ours, theirs) = tokio::io::duplex(1 << 16);
        let (link, output) = mpsc::unbounded_channel();
        self.state.lock().links.insert(server.clone(), link);
        tokio::spawn(async move {
            self.serve(&server, ours, output).await;
            self.changed.notify_waiters();
        });
        Ok(Box::new(theirs))
    }

    async fn serve(&self, server: &str, io: DuplexStream, mut out: mpsc::UnboundedReceiver<Frame>) {
        let (mut reader, mut writer) = tokio::io::split(io);
        let read = async {
            while let Ok(Some(frame)) = read_frame(&mut reader).await {
                self.state.lock().receive(server, frame);
                self.changed.notify_waiters();
            }
        };
        let write = async {
            while let Some(frame) = out.recv().await {
                let mut bytes = BytesMut::new();
                frame.encode(&mut bytes);
                let _ = writer.write_all(&bytes).await;
            }
        };
        tokio::select! { biased; () = write => {}, () = read => {} }
    }
}

impl State {
    fn receive(&mut self, server: &str, frame: Frame) {
        let reply = match self.scripts.get_mut(&(server.to_owned(), frame.code)) {
            _ if frame.is_response() => None,
            Some(script) => script(&frame),
            None => Some(self.usual_reply(&frame)),
        };
        if let (Some(mut reply), Some(link)) = (reply, self.links.get(server)) {
            reply.opaque = frame.opaque;
            // A script may set a version of its own.
            if reply.version == Frame::response(0).version {
                reply.version = 513;
            }
            let _ = link.send(reply);
        }
        self.seen.push(Seen { server: server.into(), at: Instant::now(), frame });
    }

    fn usual_reply(&self, frame: &Frame) -> Frame {
        let success = Frame::response(response::SUCCESS);
        match frame.code {
            request::CLUSTER_INFO => success.with_body(json::write(&ClusterInfo {
                broker_addr_table: self.brokers.clone(),
                ..ClusterInfo::default()
            })),
            request::ROUTE => match self.topics.get(frame.field("topic").unwrap()) {
                Some(names) if !names.is_empty() => {
                    success.with_body(json::write(&self.route(names)))
                }
                _ => Frame::response(response::TOPIC_NOT_EXIST),
            },
            request::BROKER_CONFIG => success.with_body("messageDelayLevel=1s 5s 10s 30s 1m\n"),
            _ => success.with("offset", 5).with("queueOffset", 5),
        }
    }

    fn route(&self, brokers: &[String]) -> TopicRoute {
        let queues = |name: &String| QueueData {
            broker_name: name.clone(),
            read_queue_nums: 4,
            write_queue_nums: 4,
            perm: 6,
            topic_sys_flag: 0,
        };
        TopicRoute {
            broker_datas: brokers.iter().map(|name| self.brokers[name].clone()).collect(),
            queue_datas: brokers.iter().map(queues).collect(),
            ..TopicRoute::default()
        }
    }
}

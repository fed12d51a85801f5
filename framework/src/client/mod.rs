//! The client that all groups of an app share, and the [`Producer`] and [`Admin`] built on it.
//!
//! [`requests`] and [`hand_back`] name a broker, [`routes`] finds its address, and [`calls`] sends
//! on the one [`connection`] to it, when that connection's [`traffic`] has room.
//! In the background [`membership`] keeps each group registered
//! on every broker of its routes, and [`polling`] keeps those routes fresh. [`failover`] follows a
//! broker to its new master, and [`static_topics`] a queue to its new broker. [`events`] tells the
//! groups what changed. [`secrets`] follows the files of keys and certificates, and [`refusal`]
//! says why a server has refused a request. [`proxy`] has what differs behind RocketMQ 5's proxy.
//! With `client.grpc`, the module `grpc` takes the place of all remoting.

mod admin;
mod calls;
mod connection;
mod denials;
#[cfg(feature = "discovery")]
mod discovery;
mod environment;
mod error;
mod events;
mod failover;
#[cfg(feature = "cli")]
mod group_settings;
#[cfg(feature = "grpc")]
mod grpc;
mod hand_back;
mod inquiry;
mod leases;
mod liveness;
mod lookup;
mod membership;
mod name_servers;
mod pauses;
mod polling;
mod pop;
mod pop_retries;
mod producer;
mod proxy;
mod refusal;
mod replica_offsets;
mod requests;
mod routes;
mod secrets;
mod send;
mod static_topics;
#[cfg(test)]
mod tests;
#[cfg(any(feature = "cli", all(test, feature = "testing")))]
#[cfg_attr(not(feature = "cli"), allow(dead_code))]
mod tools;
mod topic_settings;
mod trace;
mod traffic;
mod turns;
mod wire;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, OnceLock};

use parking_lot::{Mutex, MutexGuard};
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio::sync::mpsc::UnboundedSender;
use tokio::time::Instant;
use tokio_util::sync::{CancellationToken, DropGuard};

pub use admin::{Admin, AdminError, TopicType};
pub(crate) use environment::Idling;
#[cfg(any(feature = "embedded", test))]
pub(crate) use environment::Io;
pub(crate) use environment::{Environment, epoch_millis};
pub use error::{ConnectError, RequestError};
pub(crate) use events::GroupEvent;
#[cfg(feature = "grpc")]
pub(crate) use grpc::GrpcLeases;
#[cfg(all(feature = "grpc", any(test, fuzzing)))]
pub(crate) use grpc::fuzz as fuzz_grpc;
pub(crate) use hand_back::copy::DEAD_LETTER_REDUCED;
pub(crate) use inquiry::{Inquiry, Question, Responder};
pub(crate) use leases::{
    LeaseSource, LeaseTransport, MOST_POPPED, Pop, Popped, Recovery, ServerSettings,
    needs_orderly_pops,
};
pub(crate) use liveness::LivenessFile;
pub(crate) use lookup::{Lookup, bisect};
pub(crate) use pop::PopLeases;
#[cfg(feature = "embedded")]
pub(crate) use producer::RecallHandle;
pub(crate) use producer::is_from_outbox;
pub use producer::{
    Compression, OutboxMessage, OutboxSender, Outgoing, Producer, RecallError, Receipt, Reply,
    Resolution, SendError, SendLimits, Transaction, TransactionEnd, TransactionalProducer,
};
pub(crate) use producer::{NOT_THROUGH_PROXY, Undelivered};
pub(crate) use refusal::paused_on_broker;
pub(crate) use requests::{PullReply, PullRequest, PullStatus};
#[cfg(feature = "cli")]
pub(crate) use static_topics::StoredRanges;
pub(crate) use trace::Tracer;
#[cfg(any(feature = "embedded", test, fuzzing))]
pub(crate) use wire::read_frame;
#[cfg(feature = "cli")]
pub(crate) use {
    hand_back::copy::{DEAD_LETTER_MEMBER, DEAD_LETTER_REASON},
    hand_back::targets::usable_queues as usable_retry_queues,
    producer::key_queues::NAMESPACE as KEY_QUEUES,
    tools::{QueueOffsets, REPLAY_OF},
};

use crate::config::ClientPlan;
use crate::message::DecodeOptions;

/// Ends a generated id, so that members can tell who takes part in the hand-over.
const ID_SUFFIX: &str = "@rmqa";

/// Whether the member with this id was built on this framework.
pub(crate) fn is_own_kind(id: &str) -> bool {
    id.ends_with(ID_SUFFIX)
}

/// A cheap handle. Its tasks end at [`Client::close`] or when the last handle is dropped.
#[derive(Clone)]
pub(crate) struct Client {
    shared: Arc<Shared>,
    /// The client's own tasks hold none, or they would keep themselves alive.
    _keep_open: Option<Arc<DropGuard>>,
}

struct Shared {
    id: String,
    plan: ClientPlan,
    secrets: secrets::Secrets,
    environment: Environment,
    runtime: Handle,
    started: Instant,
    closed: CancellationToken,
    /// Has the routes of unsettled topics fetched without delay.
    unsettled: Notify,
    /// Set while connecting, if at all.
    is_behind_proxy: OnceLock<()>,
    #[cfg(feature = "grpc")]
    proxies: grpc::Proxies,
    state: Mutex<State>,
}

/// Under one lock, which is never held across a wait or a spawn.
#[derive(Default)]
struct State {
    /// By address.
    connections: BTreeMap<Arc<str>, Arc<connection::Connection>>,
    name_servers: Arc<[String]>,
    /// Since when none of them answers.
    name_servers_lost: Option<Instant>,
    /// Those that did not answer their last request in time.
    failed_name_servers: std::collections::BTreeSet<String>,
    topics: BTreeMap<String, routes::Topic>,
    /// By name. One that leaves the routes stays here, so that its queues can still be committed.
    brokers: BTreeMap<String, routes::Broker>,
    groups: BTreeMap<String, Arc<membership::Group>>,
    listeners: BTreeMap<String, UnboundedSender<GroupEvent>>,
    inquiries: BTreeMap<String, UnboundedSender<Inquiry>>,
    /// By broker name.
    clocks: BTreeMap<String, Arc<tokio::sync::Mutex<Option<lookup::ClockReading>>>>,
    /// The brokers that deny the requests about store times.
    hides_store_times: BTreeSet<String>,
    /// By address.
    keepers: BTreeMap<Arc<str>, membership::KeeperHandle>,
    outlets: hand_back::Outlets,
    denials: denials::Denials,
    failover: failover::Failover,
    replica_offsets: replica_offsets::ReplicaOffsets,
    proxy: proxy::Proxy,
    /// By group.
    pauses: BTreeMap<String, pauses::GroupPauses>,
}

impl Client {
    /// Fails unless a name server answers. The client's tasks run on the caller's runtime.
    pub async fn connect(plan: ClientPlan, environment: Environment) -> Result<Self, RequestError> {
        let closed = CancellationToken::new();
        let state = State { name_servers: plan.name_servers.clone().into(), ..State::default() };
        let client = Self {
            _keep_open: Some(Arc::new(closed.clone().drop_guard())),
            shared: Arc::new(Shared {
                id: plan.id.clone().unwrap_or_else(|| generate_id(&plan, &environment)),
                secrets: secrets::Secrets::new(&plan),
                plan,
                environment,
                runtime: Handle::current(),
                started: Instant::now(),
                closed,
                unsettled: Notify::new(),
                is_behind_proxy: OnceLock::new(),
                #[cfg(feature = "grpc")]
                proxies: grpc::Proxies::default(),
                state: Mutex::new(state),
            }),
        };
        let weak = client.weak();
        client.spawn(async move { weak.secrets().follow_files().await });
        #[cfg(feature = "grpc")]
        if client.is_grpc() {
            return client.meet_proxies().await.map(|()| client);
        }
        #[cfg(feature = "discovery")]
        client.start_discovery().await?;
        client.meet_name_servers().await?;
        client.spawn(client.weak().poll_routes());
        Ok(client)
    }

    /// The name under which brokers list this member.
    pub fn id(&self) -> &str {
        &self.shared.id
    }

    pub fn plan(&self) -> &ClientPlan {
        &self.shared.plan
    }

    /// Whether it speaks gRPC to proxies, in place of the remoting protocol.
    pub fn is_grpc(&self) -> bool {
        !self.plan().grpc.is_empty()
    }

    /// The keys and certificates in force. The plan has those of the start.
    pub fn secrets(&self) -> &secrets::Secrets {
        &self.shared.secrets
    }

    pub fn name_servers(&self) -> Arc<[String]> {
        self.state().name_servers.clone()
    }

    /// How to decode what `group` has pulled.
    pub fn decoding<'a>(&'a self, group: &'a str) -> DecodeOptions<'a> {
        let plan = self.plan();
        DecodeOptions { group, max_body_size: plan.max_body_size, namespace: plan.namespace.name() }
    }

    pub fn environment(&self) -> &Environment {
        &self.shared.environment
    }

    /// When it began to connect. All groups of an app have the same.
    pub fn started(&self) -> Instant {
        self.shared.started
    }

    /// Closes every connection and fails every request, for all handles.
    pub fn close(&self) {
        self.shared.closed.cancel();
        self.state().listeners.clear();
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.shared.state.lock()
    }

    /// A handle that does not keep the client open.
    fn weak(&self) -> Self {
        Self { shared: self.shared.clone(), _keep_open: None }
    }

    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let closed = self.shared.closed.clone();
        self.shared.runtime.spawn(async move {
            tokio::select! {
                biased;
                () = closed.cancelled() => {}
                () = task => {}
            }
        });
    }
}

fn generate_id(plan: &ClientPlan, environment: &Environment) -> String {
    let instance = plan
        .instance
        .clone()
        .unwrap_or_else(|| hostname::get().unwrap_or_default().to_string_lossy().into_owned());
    let random = fastrand::Rng::with_seed(environment.seed()).u64(..) >> 16;
    format!("{instance}@{}#{random:012x}{ID_SUFFIX}", environment.process_id)
}

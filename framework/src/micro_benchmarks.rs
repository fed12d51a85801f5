//! The codec, the dispatch path and the calls, each as a closure that does one pull's work.

use std::hint::black_box;
use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use futures::FutureExt;
use tokio::time::Instant;

use crate::config::{AppCode, Declared, GroupPlan};
use crate::flow::backlog::{Backlog, Read, Received};
use crate::flow::dispatch::Destination;
use crate::flow::memory::Budget;
use crate::flow::scheduler::{Call, Permit, Scheduler};
use crate::message::{self, DecodeOptions};
use crate::middleware::{Chain, Layer, Next, SpareVisit};
use crate::outcome::{Verdict, Verdicts};
use crate::protocol::stored::{self, StoredMessage};
use crate::protocol::{Frame, properties, response};
use crate::{Config, Handler, Message, MessageQueue, Outcome, States};

/// The messages in one reply.
pub const MESSAGES: u64 = 32;

/// A 5.x broker's reply, without its length prefix.
fn reply() -> Bytes {
    let (mut body, mut frame) = (BytesMut::new(), BytesMut::new());
    let pairs = [("KEYS", "key-7"), ("UNIQ_KEY", &"A".repeat(32)), ("TAGS", "created")];
    let properties = &properties::encode(pairs);
    for offset in 0..MESSAGES {
        let message =
            StoredMessage { topic: "t", offset, body: &[b' '; 256], properties, ..<_>::default() };
        stored::encode(&message, &mut body);
    }
    let fields = ["nextBeginOffset", "minOffset", "maxOffset", "suggestWhichBrokerId"];
    let header = Frame::response(response::SUCCESS).with_remark("FOUND");
    let header = fields.iter().fold(header, |header, name| header.with(name, MESSAGES));
    header.with_body(body).encode_json(&mut frame);
    frame.freeze().slice(4..)
}

fn unpack(reply: Bytes, queue: &MessageQueue) -> Vec<Message> {
    let options = DecodeOptions { group: "g", max_body_size: 1 << 20, namespace: None };
    message::decode(Frame::decode(reply).expect("a valid frame").body, queue, &options).messages
}

fn plan(order: &str) -> GroupPlan {
    let settings =
        format!("client.name_servers = 'ns:1'\ngroups.g = {{ handlers = 'h', order = '{order}' }}");
    let code = AppCode { handlers: vec![Declared::named("h", "t")], ..AppCode::default() };
    let plan = Config::from_toml(settings).and_then(|it| it.resolve(&code, Vec::new()));
    plan.expect("valid settings").groups.remove(0)
}

/// From a frame's bytes to checked messages, and the tag of each.
pub fn decode() -> impl FnMut() {
    let (reply, queue) = (reply(), MessageQueue::new("t", "b", 0));
    move || {
        let messages = unpack(black_box(reply.clone()), &queue);
        let sound = messages.iter().filter(|message| message.defect().is_none());
        assert_eq!(sound.filter_map(Message::tag).count() as u64, MESSAGES);
    }
}

/// From messages through the window, the lanes and the scheduler to a committable offset.
pub fn dispatch(order: &str) -> impl FnMut() + use<> {
    let plan = plan(order);
    let (queue, now) = (MessageQueue::new("t", "b", 0), Instant::now());
    let (messages, account) = (unpack(reply(), &queue), Budget::new(1 << 20).add_group().open());
    let (mut scheduler, mut call) = (Scheduler::new(&plan, 1), Call::default());
    let (epoch, lanes) =
        (scheduler.begin(queue, Permit::Always), if order == "key" { 8 } else { 1 });
    move || {
        let mut backlog = Backlog::new(&plan, [0], epoch, account.clone(), 0, now);
        let to = |message: &Message| Destination {
            handler: Some(0),
            lane: message.offset() % lanes,
            defect: None,
        };
        let (offsets, messages, charge) = (0..MESSAGES, messages.clone(), account.force(1));
        let reply = Received { read: Read::First, offsets, messages, charge };
        backlog.receive(reply, |message| Some(to(message)), |_, _| true, now);
        while backlog.lowest() < MESSAGES {
            backlog.dispatch.hand_out(&mut scheduler, u64::MAX, now);
            while scheduler.start(&mut call, now) {
                scheduler.finish(
                    &mut call,
                    &Verdicts::All(Verdict::Returned(Outcome::Done)),
                    now..now,
                );
            }
            for completion in backlog.dispatch.collect(&mut scheduler, now) {
                backlog.dispatch.complete(completion, now, |_, _, _, _| ());
            }
        }
    }
}

/// A call for each message, of a handler that does nothing, inside `layers` that do nothing.
pub fn call(layers: usize) -> impl FnMut() {
    let handler = Handler::from_fn("h", async |message: Message| drop(black_box(message)));
    let layer = Layer::message(async |_: Message, next: Next| next.run().await);
    let layers = vec![layer; layers];
    let chain = Arc::new(Chain::new(&plan("none"), handler, States::default(), layers));
    let (messages, now) = (unpack(reply(), &MessageQueue::new("t", "b", 0)), Instant::now());
    let mut spare = SpareVisit::default();
    move || {
        for message in messages.chunks(1) {
            assert!(black_box(chain.call(message, now, &mut spare).now_or_never()).is_some());
        }
    }
}

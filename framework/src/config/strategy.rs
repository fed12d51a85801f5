//! The names of the allocation strategies, and the keys that each one takes.

use std::collections::BTreeMap;

use rocketmq_actors_syntax::check_topic;

use super::StrategyPlan;
use super::error::alternatives;
use super::kinds::{Kind, choose, integer, list, loose, named, text};
use super::table::Table;
use crate::MessageQueue;

type Reader = fn(&mut Table<'_>) -> StrategyPlan;

/// Each has its name first, then Java's.
pub(super) const BUILT_IN: &[(Reader, &[&str])] = &[
    (|_| StrategyPlan::Average, &["average", "AVG", "AllocateMessageQueueAveragely"]),
    (
        |_| StrategyPlan::Circle,
        &["circle", "AVG_BY_CIRCLE", "AllocateMessageQueueAveragelyByCircle"],
    ),
    (|_| StrategyPlan::Even, &["even"]),
    (consistent_hash, &["consistent_hash", "AllocateMessageQueueConsistentHash"]),
    (fixed, &["fixed", "CONFIG", "AllocateMessageQueueByConfig"]),
    (machine_room, &["machine_room", "AllocateMessageQueueByMachineRoom"]),
    (nearby, &["nearby", "MACHINE_ROOM_NEARBY", "AllocateMachineRoomNearby"]),
];

pub(super) fn read(name: &str, table: &mut Table<'_>) -> StrategyPlan {
    choose(BUILT_IN, name).map_or_else(|| StrategyPlan::Custom(name.to_owned()), |read| read(table))
}

pub(super) fn is_built_in(name: &str) -> bool {
    choose(BUILT_IN, name).is_some()
}

/// The app's own spelling of a strategy that is not built in.
pub(super) fn find_custom(name: &str, registered: &[&str]) -> Result<String, String> {
    let alike: Vec<_> = registered.iter().filter(|other| loose(other) == loose(name)).collect();
    match alike[..] {
        [only] => Ok((*only).to_owned()),
        _ if registered.contains(&name) => Ok(name.to_owned()),
        _ => {
            let built_in = BUILT_IN.iter().map(|(_, names)| names[0]);
            let known: Vec<_> = built_in.chain(registered.iter().copied()).collect();
            let help = alternatives(name, "strategies", &known);
            Err(format!("{name:?} is neither built in nor given to App::strategy; {help}"))
        }
    }
}

fn consistent_hash(table: &mut Table<'_>) -> StrategyPlan {
    StrategyPlan::ConsistentHash {
        virtual_nodes: table.or(
            "virtual_nodes",
            integer(1..=10_000),
            "10",
            "Points on the ring for each member. Too few share the queues unevenly. Too many \
             slow every rebalance.",
        ),
    }
}

fn fixed(table: &mut Table<'_>) -> StrategyPlan {
    StrategyPlan::Fixed(table.required(
        "queues",
        list("a list of topic/broker/id", Kind::quoted("topic/broker/id", queue)),
        "This member's queues, for the topics that the list names. A queue of those topics that \
         no live member lists is not read.",
    ))
}

fn machine_room(table: &mut Table<'_>) -> StrategyPlan {
    StrategyPlan::MachineRoom(table.required(
        "rooms",
        list("a list of rooms", text("a room's name")),
        "The rooms to read from, for brokers named `room@broker`. Other brokers' queues are not \
         read.",
    ))
}

fn nearby(table: &mut Table<'_>) -> StrategyPlan {
    let prefixes = list("a list of prefixes", text("a prefix"));
    let rooms = table.required(
        "rooms",
        named("a table of rooms, each with a list of prefixes", prefixes).then(distinct_prefixes),
        "For each room, how its broker names and client ids begin. A broker or member in no room \
         stops the allocation from changing.",
    );
    let inner = table.parameterised(
        "inner",
        text("a name or a table"),
        "average",
        "The strategy within each room: any but `nearby`.",
        read,
    );
    if matches!(inner, StrategyPlan::Nearby { .. }) {
        table.refuse("inner", "cannot be nearby again; choose another, such as \"average\"");
    }
    StrategyPlan::Nearby { rooms, inner: Box::new(inner) }
}

fn distinct_prefixes(
    rooms: Vec<(String, Vec<String>)>,
) -> Result<BTreeMap<String, Vec<String>>, String> {
    let mut owners = BTreeMap::new();
    for (room, prefixes) in &rooms {
        for prefix in prefixes {
            if let Some(other) = owners.insert(prefix, room).filter(|other| *other != room) {
                return Err(format!(
                    "{prefix:?} is in both {other:?} and {room:?}; keep it in one"
                ));
            }
        }
    }
    Ok(rooms.into_iter().collect())
}

fn queue(text: &str) -> Result<MessageQueue, String> {
    let malformed = || format!("{text:?} is not topic/broker/id, such as \"orders/broker-a/0\"");
    let (topic, rest) = text.split_once('/').ok_or_else(malformed)?;
    let (broker, id) = rest.rsplit_once('/').ok_or_else(malformed)?;
    let (topic, broker) = (topic.trim(), broker.trim());
    check_topic(topic).map_err(|error| error.to_string())?;
    let id = id.trim().parse().ok().filter(|_| !broker.is_empty()).ok_or_else(malformed)?;
    Ok(MessageQueue::new(topic, broker, id))
}

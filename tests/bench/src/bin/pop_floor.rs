//! The most that a broker gives by POP: one socket that pops, counts, and acks each reply at once.

use anyhow::{Context, Result, bail};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use clap::Parser;
use rocketmq_actors_bench::wire::{Fields, Socket, bodies};
use rocketmq_actors_bench::{Options, Tally, number};
use serde_json::{Value, json};

const POP: u32 = 200_050;
const BATCH_ACK: u32 = 200_151;
const SUCCESS: u16 = 0;
const EMPTY: u16 = 210;

#[derive(Parser)]
struct Floor {
    #[command(flatten)]
    options: Options,
    #[arg(long)]
    broker: String,
    /// Pops in flight.
    #[arg(long)]
    depth: u32,
}

/// The body of the batch ack for all that a pop has leased, with an entry for each queue.
fn acks(options: &Options, Fields { named }: &Fields<'_>) -> Result<Value> {
    let field = |name| named.get(name).with_context(|| format!("a pop's reply has no {name}"));
    let number = |name| anyhow::Ok(field(name)?.parse::<u64>()?);
    let mut entries = Vec::new();
    for queue in field("msgOffsetInfo")?.split(';') {
        let [retry, id, offsets] = queue.split(' ').collect::<Vec<_>>()[..] else {
            bail!("{queue:?} does not name a queue's offsets")
        };
        // Without a filter, the offsets follow each other from the first.
        let start: u64 = offsets.split(',').next().unwrap_or_default().parse()?;
        let bits = (1u64 << offsets.split(',').count()) - 1;
        entries.push(json!({
            "c": options.group, "t": options.topic, "r": retry, "q": id.parse::<u32>()?,
            "so": start, "b": STANDARD.encode(bits.to_le_bytes()),
            "rq": number("reviveQid")?, "pt": number("popTime")?, "it": number("invisibleTime")?,
        }));
    }
    Ok(json!({"brokerName": "broker-a", "acks": entries}))
}

fn main() -> Result<()> {
    let Floor { options, broker, depth } = Floor::parse();
    let tally: &Tally = Box::leak(Box::new(Tally::new(&options)));
    std::thread::spawn(|| {
        tally.answer_until_end_of_input();
        std::process::exit(0)
    });
    let lease = options.lease_ms.context("--lease-ms is needed")?.to_string();
    let pop = [
        ("consumerGroup", &*options.group),
        ("topic", &options.topic),
        ("queueId", "-1"),
        ("maxMsgNums", "32"),
        ("invisibleTime", &lease),
        ("pollTime", "1000"),
        ("bornTime", "0"),
        ("initMode", "0"),
    ];
    // A request's id is its code, which is all that the loop needs to know of it.
    let mut socket = Socket::connect(&broker)?;
    for _ in 0..depth {
        socket.send(POP, POP, &pop, "")?;
    }
    loop {
        let (reply, header, messages) = socket.receive()?;
        match (reply.opaque, reply.code) {
            (BATCH_ACK, SUCCESS) => continue,
            (POP, EMPTY) => {}
            (POP, SUCCESS) => {
                bodies(messages).for_each(|body| tally.record(number(body)));
                let acks = acks(&options, &serde_json::from_slice(header)?)?;
                socket.send(BATCH_ACK, BATCH_ACK, &[], &acks.to_string())?;
            }
            _ => bail!("the broker answered {reply:?}"),
        }
        socket.send(POP, POP, &pop, "")?;
    }
}

//! The most that a broker gives: one socket that pulls and counts, with no group or offsets.

use std::collections::HashMap;

use anyhow::{Result, bail};
use bytes::BufMut;
use clap::Parser;
use rocketmq_actors_bench::wire::{Socket, bodies};
use rocketmq_actors_bench::{Options, Tally, echo, number};

const PULL: u16 = 11;
const FOUND: u16 = 0;
const NOT_YET: u16 = 19;
const PAST_THE_END: u16 = 21;
const REPLY_SIZE: u64 = 32;

#[derive(Parser)]
struct Floor {
    #[command(flatten)]
    options: Options,
    #[arg(long)]
    broker: String,
    #[arg(long)]
    queues: usize,
    /// Pulls in flight on each queue.
    #[arg(long)]
    depth: usize,
}

/// A queue, and the offsets wanted from it.
type Pull = (usize, std::ops::Range<u64>);

fn request(options: &Options, id: u32, (queue, offsets): &Pull) -> Vec<u8> {
    let numbers =
        [*queue as u64, offsets.start, offsets.end - offsets.start].map(|it| it.to_string());
    let mut fields = Vec::new();
    for (name, value) in [
        ("consumerGroup", &*options.group),
        ("topic", &options.topic),
        ("queueId", &numbers[0]),
        ("queueOffset", &numbers[1]),
        ("maxMsgNums", &numbers[2]),
        // The broker may hold the pull, which carries its own subscription.
        ("sysFlag", "6"),
        ("commitOffset", "0"),
        ("suspendTimeoutMillis", "15000"),
        ("subscription", "*"),
        ("subVersion", "0"),
    ] {
        fields.put_u16(name.len() as u16);
        fields.put_slice(name.as_bytes());
        fields.put_u32(value.len() as u32);
        fields.put_slice(value.as_bytes());
    }
    let (header_length, mut frame) = (21 + fields.len() as u32, Vec::new());
    frame.put_u32(4 + header_length);
    frame.put_u32(1 << 24 | header_length);
    frame.put_u16(PULL);
    // The language and the version.
    frame.put_slice(&[0, 1, 160]);
    frame.put_u32(id);
    // No flag and no remark.
    frame.put_u64(0);
    frame.put_u32(fields.len() as u32);
    frame.put_slice(&fields);
    frame
}

fn main() -> Result<()> {
    let Floor { options, broker, queues, depth } = Floor::parse();
    std::thread::spawn(|| {
        std::io::stdin().lines().for_each(drop);
        std::process::exit(0)
    });
    let (tally, mut socket) = (Tally::new(&options), Socket::connect(&broker)?);
    let mut next = vec![0; queues];
    let mut plan = |queue: usize| {
        next[queue] += REPLY_SIZE;
        (queue, next[queue] - REPLY_SIZE..next[queue])
    };
    let mut unsent = Vec::from_iter((0..queues * depth).map(|turn| plan(turn % queues)));
    let (mut in_flight, mut last_id) = (HashMap::new(), 0);
    loop {
        for pull in unsent.drain(..) {
            last_id += 1;
            socket.send_frame(&request(&options, last_id, &pull))?;
            in_flight.insert(last_id, pull);
        }
        let (reply, _, messages) = socket.receive()?;
        let Some((queue, mut offsets)) = in_flight.remove(&reply.opaque) else { continue };
        match reply.code {
            FOUND | NOT_YET => {}
            PAST_THE_END => continue,
            _ => bail!("the broker answered {reply:?}"),
        }
        for body in bodies(messages) {
            if options.echo {
                echo(body)
            } else {
                tally.record(number(body))
            }
            offsets.start += 1;
        }
        unsent.push(if offsets.is_empty() { plan(queue) } else { (queue, offsets) });
    }
}

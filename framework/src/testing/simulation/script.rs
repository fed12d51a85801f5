//! What a seed stands for: a group, a cluster, and what happens to them.

use std::time::Duration;

use fastrand::Rng;

use crate::actors::sabotage::Level;

pub const GROUP: &str = "group";
pub const TOPIC: &str = "topic";
pub const BROKERS: [&str; 2] = ["broker-a", "broker-b"];
pub const ATTEMPTS: u32 = 4;

#[derive(Debug, Clone)]
pub struct Script {
    /// Without them there are only joins, drains, new queues and handlers that return errors.
    pub has_faults: bool,
    pub order: &'static str,
    pub is_broadcasting: bool,
    pub is_batched: bool,
    pub start_from: &'static str,
    pub strategy: &'static str,
    pub concurrency: &'static str,
    pub server_side_reset: bool,
    pub brokers: u16,
    pub queues: u32,
    pub keys: u32,
    pub body_size: usize,
    pub memory: usize,
    /// Out of a thousand.
    pub disturbed_requests: u32,
}

#[derive(Debug, Clone, Copy)]
pub enum Step {
    Publish(usize),
    Join,
    Drain,
    Pause(Duration),
    AddQueue,
    Crash,
    Stall(Duration),
    Panic(Level),
    /// The broker is down for this long.
    Restart(&'static str, Duration),
    Reset {
        to_end: bool,
    },
}

fn pick<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}

impl Script {
    pub fn draw(random: &mut Rng) -> Self {
        let (has_faults, is_broadcasting) = (random.u32(..4) > 0, random.u32(..6) == 0);
        Self {
            has_faults,
            order: pick(random, &["none", "key", "queue"]),
            is_broadcasting,
            is_batched: random.u32(..3) == 0,
            start_from: if is_broadcasting || random.bool() { "first" } else { "last" },
            strategy: if is_broadcasting {
                "average"
            } else {
                pick(random, &["average", "circle", "even"])
            },
            concurrency: pick(random, &["2", "8", "64", "{ min = 2, max = 32 }"]),
            server_side_reset: random.bool(),
            brokers: random.u16(1..=2),
            queues: random.u32(1..=3),
            keys: pick(random, &[1, 5, 40]),
            body_size: pick(random, &[16, 16, 6000]),
            memory: pick(random, &[64 << 10, 64 << 20]),
            disturbed_requests: if has_faults { pick(random, &[0, 10, 60]) } else { 0 },
        }
    }

    pub fn settings(&self) -> String {
        let Self { order, start_from, strategy, concurrency, memory, .. } = self;
        let model = if self.is_broadcasting { "broadcasting" } else { "clustering" };
        let handler = if self.is_batched { "many" } else { "one" };
        format!(
            "client.memory = {memory}
             [groups.{GROUP}]
             handlers = ['{handler}']
             order = '{order}'
             model = '{model}'
             start_from = '{start_from}'
             strategy = '{strategy}'
             concurrency = {concurrency}
             [handlers.{handler}]
             timeout = '4s'
             retry = {{ attempts = {ATTEMPTS}, backoff = '50ms' }}"
        )
    }

    /// The next step, and the time that passes before it.
    pub fn step(&self, random: &mut Rng) -> (Duration, Step) {
        let mut millis = |choices| Duration::from_millis(pick(random, choices));
        let (pause, span) =
            (millis(&[0, 3, 40, 150, 700, 4000]), millis(&[0, 300, 3000, 20_000, 70_000]));
        let step = match random.u32(..if self.has_faults { 24 } else { 15 }) {
            0..8 => Step::Publish(pick(random, &[1, 6, 40])),
            8..11 => Step::Join,
            11..13 => Step::Drain,
            13 => Step::AddQueue,
            14 if self.has_faults => Step::Pause(span),
            14 => Step::Publish(90),
            15..17 => Step::Crash,
            17 => Step::Stall(span),
            18..21 => {
                Step::Panic(pick(random, &[Level::Consumer, Level::Rebalance, Level::ProcessQueue]))
            }
            21..23 => Step::Restart(pick(random, &BROKERS[..self.brokers.into()]), span),
            _ => Step::Reset { to_end: random.u32(..3) == 0 },
        };
        (pause, step)
    }
}

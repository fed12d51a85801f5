//! Plays one seed's script on a test kit.

use std::hash::Hasher;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use fastrand::Rng;
use parking_lot::Mutex;
use tokio::runtime::{Builder, Handle};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use super::handlers::{Desk, many, one};
use super::judge::Judge;
use super::script::{BROKERS, GROUP, Script, Step, TOPIC};
use crate::client::Client;
use crate::testing::{Fault, Member, TestKit, TestKitBuilder, code};
use crate::{App, Config, MessageQueue, Outgoing, Request, handlers};

const STEPS: usize = 30;
const MOST_MEMBERS: usize = 4;
const LOOK_INTERVAL: Duration = Duration::from_secs(1);
const OFFSETS_ARE_FLUSHED: Duration = Duration::from_secs(6);
const RECOVERY: Duration = Duration::from_secs(600);

/// The hash of the run's trace, or what went wrong.
pub fn simulate(seed: u64) -> Result<u64, String> {
    let runtime = Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    let mut random = Rng::with_seed(seed);
    let script = Script::draw(&mut random);
    let judge = runtime.block_on(async {
        let judge = Stage::set(script.clone(), random).await.play().await;
        // Whatever was cancelled gets its turn to end.
        sleep(Duration::from_millis(1)).await;
        match Handle::current().metrics().num_alive_tasks() {
            0 => {}
            tasks => judge.lock().breach("a clean shutdown", format!("{tasks} tasks are left")),
        }
        judge
    });
    let judge = judge.lock();
    match judge.breaches.first() {
        None => Ok(judge.trace.finish()),
        Some(breach) => Err(format!("seed {seed} breaks {breach}\n{script:?}\n{}", replay(seed))),
    }
}

pub fn replay(seed: u64) -> String {
    let test = "cargo test -p rocketmq-actors --features testing --lib the_promises_hold";
    format!("Replay it with: SEEDS={seed} TRACE=1 {test} -- --nocapture")
}

struct Stage {
    script: Script,
    random: Rng,
    kit: TestKit,
    operator: Client,
    judge: Arc<Mutex<Judge>>,
    /// Those that have not been told to stop.
    members: Vec<Member>,
    joined: usize,
    queues: u32,
    /// Drains, and the ends of faults.
    errands: JoinSet<()>,
}

impl Stage {
    async fn set(script: Script, mut random: Rng) -> Self {
        let kit = TestKitBuilder {
            brokers: script.brokers,
            queues: script.queues,
            is_version_4: !script.server_side_reset,
            may_doze: false,
            origin: SystemTime::UNIX_EPOCH + Duration::from_secs(1_700_000_000),
        };
        let kit = kit.build();
        let judge =
            Arc::new(Mutex::new(Judge::new(script.clone(), kit.backstage.clone(), random.fork())));
        let (operator, queues) = (kit.own_client().await, script.queues);
        let (members, errands) = Default::default();
        let mut stage =
            Self { script, random, kit, operator, judge, members, joined: 0, queues, errands };
        stage.join().await;
        if stage.script.start_from == "last" {
            // A group that a broker has lost every offset of is a new one again.
            sleep(OFFSETS_ARE_FLUSHED).await;
        }
        let (judge, backstage, rate) =
            (stage.judge.clone(), stage.kit.backstage.clone(), stage.script.disturbed_requests);
        stage.kit.network.intercept(Box::new(move |member, request| {
            disturb(&mut judge.lock(), member, backstage.broker_at(request.server()), request, rate)
        }));
        stage
    }

    async fn play(mut self) -> Arc<Mutex<Judge>> {
        for _ in 0..STEPS {
            let (pause, step) = self.script.step(&mut self.random);
            self.pass(pause).await;
            self.judge.lock().note(format_args!("{step:?}"));
            self.take(step).await;
        }
        while !self.errands.is_empty() {
            self.pass(LOOK_INTERVAL).await;
        }
        self.judge.lock().faults_are_over = true;
        while self.members.is_empty() {
            self.join().await;
        }
        self.pass(LOOK_INTERVAL * 8).await;
        if let Err(report) = self.kit.try_settle(RECOVERY).await {
            self.judge.lock().breach("no silent stop", report);
        }
        let names = Vec::from_iter(self.members.iter().map(|member| member.name().to_owned()));
        self.judge.lock().conclude(&names);
        for member in &self.members {
            if let (Err(error), false) = (member.stop().await, self.script.has_faults) {
                self.judge.lock().breach("a clean shutdown", error);
            }
        }
        self.judge.clone()
    }

    /// Lets time pass, and shows the judge each member's status meanwhile.
    async fn pass(&mut self, time: Duration) {
        let end = Instant::now() + time;
        loop {
            sleep(LOOK_INTERVAL.min(end.saturating_duration_since(Instant::now()))).await;
            while let Some(errand) = self.errands.try_join_next() {
                errand.unwrap();
            }
            for member in &self.members {
                let is_awake = self
                    .judge
                    .lock()
                    .deaf_until
                    .get(member.name())
                    .is_none_or(|it| *it < Instant::now());
                if is_awake {
                    let status = member.handle().status().await;
                    self.judge.lock().status(member.name(), &status);
                }
            }
            for ((member, _, queue), offset) in self.kit.stores.0.lock().iter() {
                self.judge.lock().commit(member, queue, *offset);
            }
            if Instant::now() >= end {
                return;
            }
        }
    }

    async fn join(&mut self) {
        self.joined += 1;
        let member = format!("m{}-{}", self.random.u32(..10), self.joined);
        let handlers = if self.script.is_batched { handlers![many] } else { handlers![one] };
        let app = App::new(Config::from_toml(self.script.settings()).unwrap()).handlers(handlers);
        let app = app.state(Desk { judge: self.judge.clone(), member: member.clone() });
        // A start fails if the name server's answer is lost.
        self.members.extend(self.kit.start_as(&member, app).await.ok());
    }

    async fn take(&mut self, step: Step) {
        let chosen = self.random.usize(..self.members.len().max(1));
        match (step, self.members.get(chosen).cloned()) {
            (Step::Publish(count), _) => self.publish(count).await,
            (Step::Join, _) if self.members.len() < MOST_MEMBERS => self.join().await,
            (Step::AddQueue, _) => {
                self.queues += 1;
                self.kit.create_topic(TOPIC, self.queues);
            }
            (Step::Restart(broker, outage), _) => {
                self.kit.stop_broker(broker);
                let backstage = self.kit.backstage.clone();
                self.later(outage, async move { _ = backstage.set_up(broker, true) });
            }
            (Step::Reset { to_end }, _) if !self.script.is_broadcasting => {
                if to_end {
                    self.judge.lock().skip_to_the_end();
                }
                for broker in &BROKERS[..self.script.brokers.into()] {
                    let _ = self.operator.reset(GROUP, TOPIC, broker, (!to_end).then_some(0)).await;
                }
            }
            (Step::Drain, Some(member)) => {
                self.members.remove(chosen);
                self.errands.spawn(async move { _ = member.stop().await });
            }
            (Step::Crash, Some(member)) => {
                self.members.remove(chosen);
                self.deafen(&member, Duration::ZERO);
                member.crash();
            }
            (Step::Stall(time), Some(member)) => {
                self.deafen(&member, time);
                member.stall(time);
                self.later(time + LOOK_INTERVAL, async {});
            }
            (Step::Pause(time), Some(member)) => {
                drop(member.handle().set_paused(GROUP, crate::actors::Scope::Group, true));
                self.later(time, async move { _ = member.handle().resume(GROUP).await });
            }
            (Step::Panic(level), Some(member)) => {
                drop(
                    member
                        .handle()
                        .ask(async move |app| app.group(GROUP).map(|it| it.tripwires.trip(level))),
                );
            }
            _ => {}
        }
    }

    fn deafen(&self, member: &Member, time: Duration) {
        let mut judge = self.judge.lock();
        // Timers fire on the next whole millisecond.
        let end = Instant::now() + time + Duration::from_millis(2);
        let until = judge.deaf_until.entry(member.name().to_owned()).or_insert(end);
        *until = end.max(*until);
        judge.forget_stillness(member.name());
    }

    fn later(&mut self, time: Duration, errand: impl Future<Output = ()> + Send + 'static) {
        self.errands.spawn(async move {
            sleep(time).await;
            errand.await;
        });
    }

    async fn publish(&mut self, count: usize) {
        let (producer, queues) = (self.kit.producer().await, self.kit.backstage.ends(TOPIC));
        let messages = Vec::from_iter((0..count).map(|_| {
            let key = self.random.u32(..self.script.keys);
            let queue = queues[key as usize % queues.len()].0.clone();
            Outgoing::new(TOPIC, vec![b'x'; self.script.body_size])
                .order_key(key.to_string())
                .queue(queue)
        }));
        // The judge goes by what was stored, so a send to a broker that is down does no harm.
        let _ = producer.compression(crate::Compression::None).send_batch(messages).await;
    }
}

fn disturb(
    judge: &mut Judge,
    member: &str,
    broker: Option<String>,
    request: &Request<'_>,
    rate: u32,
) -> Fault {
    let field = |name| request.field(name).unwrap_or_default();
    let (broker, random) = (broker.unwrap_or_default(), &mut judge.random);
    let fault = match random.u32(..5) {
        _ if judge.faults_are_over || random.u32(..1000) >= rate => Fault::None,
        // A broker drops a request that has waited 5 s, so none takes effect after its timeout.
        0 => Fault::Delay(Duration::from_millis(random.u64(1..4500))),
        1 => Fault::DelayReply(Duration::from_millis(random.u64(1..8000))),
        2 => Fault::Drop,
        3 => Fault::DropReply,
        _ => Fault::Answer(random.i32(1..=2), "a simulated failure".to_owned()),
    };
    let (topic, queue, offset) =
        (field("topic"), field("queueId"), [field("queueOffset"), field("commitOffset")]);
    judge.note(format_args!(
        "{member} asks {broker} for {} {topic} {queue} {offset:?}: {fault:?}",
        request.code()
    ));
    if request.code() == code::COMMIT {
        judge.commit(
            member,
            &MessageQueue::new(topic, broker, queue.parse().unwrap()),
            offset[1].parse().unwrap(),
        );
    }
    fault
}

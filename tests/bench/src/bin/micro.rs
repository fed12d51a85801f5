//! Times the codec, the dispatch path and the calls on one thread, for one reply of 32 messages.

use divan::counter::ItemsCount;
use divan::{Bencher, Divan};
use rocketmq_actors::micro_benchmarks::{self, MESSAGES};

#[divan::bench]
fn decode(bencher: Bencher<'_, '_>) {
    bencher.counter(ItemsCount::new(MESSAGES)).bench_local(micro_benchmarks::decode());
}

#[divan::bench(args = ["none", "key", "queue"])]
fn dispatch(bencher: Bencher<'_, '_>, order: &str) {
    bencher.counter(ItemsCount::new(MESSAGES)).bench_local(micro_benchmarks::dispatch(order));
}

#[divan::bench(args = [0, 1, 2])]
fn call(bencher: Bencher<'_, '_>, layers: usize) {
    bencher.counter(ItemsCount::new(MESSAGES)).bench_local(micro_benchmarks::call(layers));
}

fn main() {
    Divan::from_args().sample_count(20_000).run_benches();
}

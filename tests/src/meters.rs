//! The framework's metrics, as one number for each series.

use std::collections::BTreeMap;
use std::sync::Arc;

use metrics::{
    Counter, CounterFn, Gauge, GaugeFn, Histogram, HistogramFn, Key, KeyName, Metadata, Recorder,
    SharedString, Unit,
};
use parking_lot::Mutex;

static SERIES: Mutex<BTreeMap<Key, Arc<Value>>> = Mutex::new(BTreeMap::new());

/// The sum over the series called `name` that have all of `labels`, or `None` if there are none.
///
/// A histogram's value is the sum of its samples.
pub fn metric(name: &str, labels: &[(&str, &str)]) -> Option<f64> {
    let has = |key: &Key, wanted| key.labels().any(|label| (label.key(), label.value()) == wanted);
    let series = SERIES.lock();
    series
        .iter()
        .filter(|(key, _)| key.name() == name && labels.iter().all(|label| has(key, *label)))
        .map(|(_, value)| *value.0.lock())
        .reduce(|sum, value| sum + value)
}

#[derive(Default)]
struct Value(Mutex<f64>);

impl CounterFn for Value {
    fn increment(&self, by: u64) {
        *self.0.lock() += by as f64;
    }

    fn absolute(&self, value: u64) {
        *self.0.lock() = value as f64;
    }
}

impl GaugeFn for Value {
    fn increment(&self, by: f64) {
        *self.0.lock() += by;
    }

    fn decrement(&self, by: f64) {
        *self.0.lock() -= by;
    }

    fn set(&self, value: f64) {
        *self.0.lock() = value;
    }
}

impl HistogramFn for Value {
    fn record(&self, sample: f64) {
        *self.0.lock() += sample;
    }
}

fn value_of(key: &Key) -> Arc<Value> {
    SERIES.lock().entry(key.clone()).or_default().clone()
}

struct Capture;

impl Recorder for Capture {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
        Counter::from_arc(value_of(key))
    }

    fn register_gauge(&self, key: &Key, _: &Metadata<'_>) -> Gauge {
        Gauge::from_arc(value_of(key))
    }

    fn register_histogram(&self, key: &Key, _: &Metadata<'_>) -> Histogram {
        Histogram::from_arc(value_of(key))
    }
}

/// Makes [`metric`] work in this process. A [`Fixture`](crate::Fixture) does so by itself.
pub fn capture_metrics() {
    metrics::set_global_recorder(Capture).expect("no other recorder");
}

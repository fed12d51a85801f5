//! Delays that are longer than a broker can wait in one go, through a whole app.

use std::time::Duration;

use crate::testing::TestKit;
use crate::{App, Config, Message, Outcome, Outgoing, consumer, handlers};

const HOUR: Duration = Duration::from_secs(3600);

#[consumer(topic = "orders", retry(attempts = 2))]
async fn wait(message: Message, hours: String) -> Outcome {
    match message.attempt() {
        1 => Outcome::retry_after(HOUR * hours.parse().unwrap()),
        _ => Outcome::Done,
    }
}

#[tokio::test(start_paused = true)]
async fn a_delay_beyond_the_longest_level_or_timer_is_kept_whatever_the_members_clock_says() {
    for (is_version_4, hours) in [(true, 24), (false, 25)] {
        let mut builder = TestKit::builder().queues(1);
        builder.is_version_4 = is_version_4;
        let kit = builder.build();
        kit.clock_offsets.lock().insert("skewed".into(), 5 * 3_600_000);
        let settings = "client.instance = 'skewed'\ngroups.billing.handlers = ['wait']";
        let app = App::new(Config::from_toml(settings).unwrap()).handlers(handlers![wait]);
        kit.start(app).await.unwrap();
        kit.publish(Outgoing::new("orders", hours.to_string())).await;
        kit.settled_within(HOUR * (hours + 1)).await;

        let [first, second] = &kit.deliveries()[..] else { panic!("not two deliveries") };
        let late = (second.began - first.began).checked_sub(HOUR * hours);
        assert!(late.is_some_and(|late| late <= Duration::from_secs(2)), "{hours} h: {late:?}");
        assert_eq!((second.message.attempt(), &second.outcome), (2, &Outcome::Done));
    }
}

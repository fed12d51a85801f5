//! Errors that code can inspect.

use std::error::Error;
use std::io;

use harness::{Fixture, Gate, Recorder};
use rocketmq_actors::{Config, Producer, ShortfallKind};
use tokio::net::{TcpListener, TcpSocket};

fn io_kind(error: &dyn Error) -> Option<io::ErrorKind> {
    error.source()?.downcast_ref().map(io::Error::kind)
}

#[test]
fn a_config_error_gives_its_file_its_mistakes_and_its_source() {
    let error = Config::load_section("absent.toml", "rocketmq").unwrap_err();
    assert_eq!((error.file(), error.section()), (Some("absent.toml".as_ref()), Some("rocketmq")));
    assert!(error.is_not_found() && io_kind(&error) == Some(io::ErrorKind::NotFound));

    let error =
        Config::from_toml("client.memory = 1\ngroups.g = { handlers = 'a', order = 'keys' }");
    let error = error.unwrap_err();
    let keys = Vec::from_iter(error.problems().iter().map(|it| it.key()));
    assert_eq!(keys, ["client.memory", "groups.g.order"]);
    assert!(error.problems()[1].message().contains("did you mean") && !error.is_not_found());
}

#[tokio::test]
async fn a_server_that_is_silent_is_a_timeout_and_one_that_is_down_is_unreachable() {
    let silent = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let down = TcpSocket::new_v4().unwrap();
    down.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let connect = async |address: std::net::SocketAddr| {
        let config = Config::from_toml("client.request_timeout = '300ms'").unwrap();
        Producer::connect(&config.with_name_servers([address.to_string()])).await.unwrap_err()
    };
    let error = connect(silent.local_addr().unwrap()).await;
    assert!(error.is_timeout() && !error.is_unreachable() && !error.is_denied(), "{error}");
    let error = connect(down.local_addr().unwrap()).await;
    assert!(error.is_unreachable() && !error.is_timeout(), "{error}");
    assert_eq!(io_kind(&error), Some(io::ErrorKind::ConnectionRefused));
}

#[tokio::test]
async fn a_drain_error_names_the_group_the_queue_and_the_kind() {
    let (fixture, seen) = (Fixture::new(1).await, Recorder::holding_all(&Gate::default()));
    let app = fixture.start(&seen, "group.drain_timeout = '50ms'").await;
    fixture.publish([0]).await;
    seen.began.count(1).await;
    let error = app.shutdown().await.unwrap_err();
    let [only] = error.shortfalls() else { panic!("{error}") };
    assert_eq!((only.group(), only.queue()), (Some(&*fixture.group), Some(&fixture.queues[0])));
    assert!(error.is_timeout() && only.kind() == ShortfallKind::TimedOut);
}

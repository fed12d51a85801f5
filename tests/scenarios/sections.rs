//! Settings inside a service's own file.

use std::path::PathBuf;
use std::process::Command;

use harness::{Fixture, Recorder, rmqa, start, stock_app, stop, until_status};
use rocketmq_actors::testing::TestKit;
use rocketmq_actors::{App, Config, Handler};
use serde::Deserialize;
use tempfile::TempDir;

#[derive(Debug, Deserialize)]
struct Settings {
    rocketmq: Config,
}

const YAML: &str = "
database: { url: shop }
rocketmq:
  handlers:
  groups:
    OrderService:
      handlers: [bill]
      start_from: 2025-03-01T08:00:00Z
      concurrency: 7
";
const TOML: &str = "
[database]
url = 'shop'
[rocketmq.groups.OrderService]
handlers = ['bill']
start_from = 2025-03-01T08:00:00Z
concurrency = 7
";
const JSON: &str =
    r#"{"rocketmq": {"groups": {"OrderService": {"handlers": "bill", "concurrency": 7}}}}"#;

fn saved(folder: &TempDir, name: &str, text: &str) -> PathBuf {
    let path = folder.path().join(name);
    std::fs::write(&path, text).unwrap();
    path
}

/// The three texts after `edit`, read in every way.
fn read_all(edit: impl Fn(&str) -> String) -> Vec<Result<Config, String>> {
    let folder = tempfile::tempdir().unwrap();
    let (yaml, toml) =
        (saved(&folder, "s.yml", &edit(YAML)), saved(&folder, "s.toml", &edit(TOML)));
    let windows =
        saved(&folder, "S.YAML", &format!("\u{feff}{}", edit(YAML).trim().replace('\n', "\r\n")));
    let layered = config::Config::builder().add_source(config::File::from(&*yaml)).build().unwrap();
    let deserialized = [
        layered.try_deserialize::<Settings>().map_err(|it| it.to_string()),
        toml::from_str(&edit(TOML)).map_err(|it| it.to_string()),
        serde_json::from_str(&edit(JSON)).map_err(|it| it.to_string()),
    ];
    let loaded = [yaml, toml, windows]
        .map(|file| Config::load_section(file, "rocketmq").map_err(|it| it.to_string()));
    deserialized.into_iter().map(|it| Ok(it?.rocketmq)).chain(loaded).collect()
}

async fn concurrency(config: Config) -> usize {
    let (kit, bill) = (TestKit::new(), Handler::from_fn("bill", async || ()).topic("orders"));
    let member = kit.start(App::new(config).handlers([bill])).await.unwrap();
    let group = member.handle().status().await.groups.remove(0);
    assert_eq!(group.name, "OrderService");
    group.concurrency
}

#[tokio::test]
async fn every_format_gives_the_same_settings_and_the_same_errors() {
    for config in read_all(str::to_owned) {
        assert_eq!(concurrency(config.unwrap()).await, 7);
    }
    for (wrong, text) in [
        (
            "concurency",
            "groups.OrderService.concurency: unknown key; did you mean \"concurrency\"?",
        ),
        ("topic", "groups.OrderService.topic: unknown key; it belongs under [handlers.NAME]"),
        ("retry", "groups.OrderService.retry: unknown key; it belongs under [handlers.NAME]"),
    ] {
        for result in read_all(|all| all.replace("concurrency", wrong)) {
            assert!(result.as_ref().unwrap_err().contains(text), "{result:?}");
        }
    }
}

#[tokio::test]
async fn variables_apply_to_every_way_of_reading_or_are_named_as_ignored() {
    const VARIABLE: &str = "RMQA__GROUPS__ORDER_SERVICE__CONCURRENCY";
    // A variable would reach the other tests of this process.
    if std::env::var_os(VARIABLE).is_none() {
        let mut again = Command::new(std::env::current_exe().unwrap());
        again.args(["sections::variables_apply", "--nocapture"]).env(VARIABLE, "9");
        let ran = again.output().unwrap();
        let printed = String::from_utf8_lossy(&ran.stdout);
        assert!(ran.status.success(), "{ran:?}");
        let warns = |line: &str| line.contains("from_toml_and_env") && line.contains(VARIABLE);
        return assert!(printed.lines().any(warns), "{printed}");
    }
    tracing_subscriber::fmt().with_max_level(tracing::Level::WARN).init();
    let text = "groups.OrderService = { handlers = ['bill'], concurrency = 7 }";
    for config in read_all(str::to_owned) {
        assert_eq!(concurrency(config.unwrap()).await, 9);
    }
    assert_eq!(concurrency(Config::from_toml_and_env(text).unwrap()).await, 9);
    assert_eq!(concurrency(Config::from_toml(text).unwrap()).await, 7);
}

#[test]
fn a_section_that_is_missing_names_those_that_are_there() {
    let folder = tempfile::tempdir().unwrap();
    let file = saved(&folder, "service.yaml", YAML);
    for (section, cause) in [
        (
            "rocket",
            "has no section \"rocket\"; did you mean \"rocketmq\"? The sections are: database, rocketmq",
        ),
        ("rocketmq.eu", "the sections there are: rocketmq.groups, rocketmq.handlers"),
        ("database.url", "has no section \"database.url\"; there are no sections"),
    ] {
        let error = Config::load_section(&file, section).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    assert!(Config::load(&file).unwrap_err().to_string().contains("use `Config::load_section`"));
}

#[test]
fn mistakes_that_only_yaml_allows_are_named() {
    let doubling = (1..60).map(|n| format!("a{n}: &a{n} [*a{0}, *a{0}]\n", n - 1));
    let aliases = format!("a0: &a0 [x]\n{}", String::from_iter(doubling));
    let folder = tempfile::tempdir().unwrap();
    for (text, cause) in [
        ("client:\n  tls:\n", "client.tls: is empty; give true or false"),
        ("client:\n  credentials:\n", "access_key: is missing"),
        (
            "client: { credentials: { access_key: a, secret_key: 0123 } }",
            "is a number; give secret text, in quotes",
        ),
        ("client:\n\tmemory: 1MiB\n  id: a", "cannot be read as YAML"),
        ("app: {}\napp: {}", "duplicated key"),
        ("client.credentials.secret_key = 'hunter2'", "write each as `key: value`"),
        ("client: { credentials: { secret_key:hunter2 } }", "secret_key: is joined to its value"),
        ("client:\n  id: {{ hunter2 }}", "in quotes"),
        (&format!("a:\n{}x", "- ".repeat(100_000)), "more than 64 levels"),
        (&aliases, "100000 values"),
        ("app: {}\n---\napp: {}", "2 YAML documents"),
        (&format!("a: {}", "[".repeat(100_000)), "cannot be read as YAML"),
    ] {
        let error = Config::load(saved(&folder, "a.yaml", text)).unwrap_err().to_string();
        assert!(error.contains(cause) && !error.contains("hunter2"), "{error}");
    }
}

#[tokio::test]
async fn a_section_is_watched_and_the_command_reads_it() {
    let (fixture, folder) = (Fixture::new(1).await, tempfile::tempdir().unwrap());
    let save = |calls: usize| {
        let settings =
            fixture.stock_settings(&format!("app.watch = '20ms'\ngroup.concurrency = {calls}"));
        let section = serde_json::to_string(&settings).unwrap();
        saved(&folder, "service.yaml", &format!("port: 80\nmessaging:\n  orders: {section}\n"))
    };
    let file = save(3);
    let config = Config::load_section(&file, "messaging.orders").unwrap();
    let app = start(stock_app(config, &Recorder::default())).await;
    save(5);
    until_status(&app, |it| it.groups[0].concurrency == 5 && it.warnings.is_empty()).await;

    // Only the file has the right name server.
    let lag = async |section| {
        rmqa("127.0.0.1:1", &format!("--config {} --section {section} lag", file.display()), b"")
            .await
    };
    assert!(lag("messaging.orders").await.text().contains(&fixture.group));
    let wrong = lag("rocketmq").await;
    assert!(wrong.code == 2 && wrong.errors.contains("the sections are: messaging"), "{wrong:?}");
    stop(app).await;
}

//! New settings for a running app.

use std::fs;
use std::path::PathBuf;

use harness::{Fixture, Gate, Recorder, code, start, stock_app, stop, until_status};
use rocketmq_actors::{AppHandle, Config, GroupState};
use tempfile::TempDir;

/// An app's file, laid out as Kubernetes lays out a mounted ConfigMap.
pub struct Mounted {
    fixture: Fixture,
    folder: TempDir,
}

impl Mounted {
    pub fn new(fixture: &Fixture, snippet: &str) -> Self {
        let mounted = Self { fixture: fixture.clone(), folder: tempfile::tempdir().unwrap() };
        mounted.set(snippet);
        std::os::unix::fs::symlink("..data/consumers.toml", mounted.path()).unwrap();
        mounted
    }

    pub fn path(&self) -> PathBuf {
        self.folder.path().join("consumers.toml")
    }

    pub fn set(&self, snippet: &str) {
        self.set_text(&self.fixture.stock_settings(snippet).to_string());
    }

    fn set_text(&self, text: &str) {
        let (version, link) =
            (self.folder.path().join(harness::unique("v")), self.folder.path().join("new"));
        fs::create_dir(&version).unwrap();
        fs::write(version.join("consumers.toml"), text).unwrap();
        std::os::unix::fs::symlink(version, &link).unwrap();
        fs::rename(link, self.folder.path().join("..data")).unwrap();
    }

    pub async fn start(&self, seen: &Recorder) -> AppHandle {
        start(stock_app(Config::load(self.path()).unwrap(), seen)).await
    }
}

#[tokio::test]
async fn a_reload_applies_without_a_rebalance_and_names_what_needs_a_restart() {
    let ((fixture, relay), gate) = (Fixture::new(1).await.relayed().await, Gate::default());
    let (file, seen) =
        (Mounted::new(&fixture, "group.concurrency = 2"), Recorder::holding_all(&gate));
    let app = file.start(&seen).await;
    fixture.publish(0..10).await;
    seen.began.count(2).await;
    let unlocks = relay.sent(code::UNLOCK).len();

    file.set(
        "client.memory = '1MiB'
         group = { concurrency = 5, order = 'queue' }
         handlers.record = { timeout = '1m', tag = 'a' }",
    );
    let reloaded = app.reload().await.unwrap();
    let in_group = |key| format!("groups.{}.{key}", fixture.group);
    assert_eq!(
        reloaded.applied,
        ["client.memory", &in_group("concurrency"), "handlers.record.timeout"]
    );
    assert_eq!(reloaded.need_restart, [&in_group("order"), "handlers.record.tag"]);
    seen.began.count(5).await;
    assert!(app.status().await.warnings[0].contains("handlers.record.tag"));
    gate.open();
    fixture.until_committed(10).await;
    assert_eq!((seen.peak(), seen.failed.size(), relay.sent(code::UNLOCK).len()), (5, 0, unlocks));
    stop(app).await;
}

#[tokio::test]
async fn a_watched_file_applies_when_its_link_is_swapped_and_a_bad_one_changes_nothing() {
    let fixture = Fixture::new(1).await;
    let file = Mounted::new(&fixture, "app.watch = '20ms'");
    let app = file.start(&Recorder::default()).await;
    file.set("app.watch = '20ms'\ngroup.concurrency = 7");
    until_status(&app, |status| status.groups[0].concurrency == 7).await;

    for (bad, cause) in [("[groups", "not valid TOML"), ("", "there are none")] {
        file.set_text(bad);
        let status =
            until_status(&app, |status| status.warnings.iter().any(|it| it.contains(cause))).await;
        assert!(status.live && status.groups[0].concurrency == 7);
    }
    file.set("app.watch = '20ms'\ngroup.concurrency = 9");
    until_status(&app, |status| status.groups[0].concurrency == 9 && status.warnings.is_empty())
        .await;
    stop(app).await;
}

#[tokio::test]
async fn paused_in_a_watched_file_takes_the_group_out_and_brings_it_back() {
    let (fixture, seen) = (Fixture::new(1).await, Recorder::default());
    let settings = |paused: bool| format!("app.watch = '20ms'\ngroup.paused = {paused}");
    let file = Mounted::new(&fixture, &settings(true));
    let app = file.start(&seen).await;
    for round in 0..2 {
        fixture.publish([round]).await;
        assert_eq!((fixture.members().await.len(), seen.began.size()), (0, round));
        file.set(&settings(false));
        seen.done.count(round + 1).await;
        file.set(&settings(true));
        let status = until_status(&app, |it| it.groups[0].state == GroupState::Out).await;
        assert!(status.ready && status.warnings.is_empty(), "{status:?}");
    }

    // A reload that leaves the key alone does not undo what the code has asked for.
    app.resume(&fixture.group).await.unwrap();
    app.reload().await.unwrap();
    until_status(&app, |it| it.groups[0].state == GroupState::Running).await;
    stop(app).await;
}

#[tokio::test]
async fn settings_from_code_change_a_batch_that_is_waiting_and_a_timeout() {
    let (fixture, seen) = (Fixture::new(1).await, Recorder::holding_all(&Gate::default()));
    let settings =
        |rest| format!("group.handlers = ['record_batch']\nhandlers.record_batch = {{ {rest} }}");
    let app = fixture.start(&seen, &settings("batch.wait = '1h'")).await;
    assert!(app.reload().await.unwrap_err().to_string().contains("Config::load"));
    fixture.publish([0]).await;
    until_status(&app, |status| status.queues().any(|queue| queue.buffered_messages == 1)).await;

    let new =
        fixture.stock_config(&settings("batch.wait = '1ms', timeout = '10ms', retry.attempts = 1"));
    app.reconfigure(new).await.unwrap();
    assert!(
        fixture.dead_letters(1).await[0]
            .property("DEAD_LETTER_REASON")
            .contains("timed out after 10ms")
    );
    stop(app).await;
}

//! A broadcasting member's offset file: restarts, damage, sharing, and the import of Java's.

use std::fs;
use std::path::PathBuf;
use std::process::Stdio;

use harness::{
    BROKER_A, BROKER_B, Behaviour, Fixture, Recorder, Signal, eventually, numbers, stop, unique,
};
use rocketmq_actors::StartError;
use serde_json::Value;
use tempfile::TempDir;

/// A place for one member's offsets.
pub struct OffsetFile {
    folder: TempDir,
    path: PathBuf,
}

impl OffsetFile {
    pub fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        Self { path: folder.path().join("my offsets.json"), folder }
    }

    pub fn settings(&self, more: &str) -> String {
        format!("group.model = 'broadcasting'\ngroup.offset_file = {:?}\n{more}", self.path)
    }

    /// Waits until the file's offsets add up to `total`.
    pub async fn until_total(&self, total: u64) {
        fn sum(value: &Value) -> u64 {
            value.as_u64().unwrap_or_else(|| value.as_object().unwrap().values().map(sum).sum())
        }
        let read = async || {
            let bytes = fs::read(&self.path).ok()?;
            Some(sum(&serde_json::from_slice::<Value>(&bytes).expect("a whole file")["topics"]))
        };
        eventually(&format!("offsets that add up to {total}"), read, |it| *it == Some(total)).await;
    }

    /// Runs a member until its offsets add up to `total`, and gives what it handled.
    pub async fn run_until(&self, fixture: &Fixture, total: u64, more: &str) -> Vec<usize> {
        let seen = Recorder::default();
        let app = fixture.start(&seen, &self.settings(more)).await;
        self.until_total(total).await;
        stop(app).await;
        numbers(&seen.began.all())
    }

    /// Makes writes fail, even for root, until the folder that it gives is removed.
    fn obstruct(&self) -> PathBuf {
        let obstacle = self.path.with_added_extension("tmp");
        fs::create_dir(&obstacle).unwrap();
        obstacle
    }

    async fn refusal(&self, fixture: &Fixture, more: &str) -> String {
        match fixture.app(&Recorder::default(), &self.settings(more)).start().await {
            Err(error @ StartError::OffsetFile(_)) => error.to_string(),
            other => panic!("{other:?}"),
        }
    }
}

#[tokio::test]
async fn a_member_resumes_from_its_file_and_goes_back_if_that_is_cut_short() {
    let (fixture, file) = (Fixture::on(&[BROKER_A, BROKER_B], 2).await, OffsetFile::new());
    fixture.publish(0..8).await;
    assert_eq!(file.run_until(&fixture, 8, "").await, [0; 0]);
    fixture.publish(8..20).await;
    assert_eq!(file.run_until(&fixture, 20, "").await, Vec::from_iter(8..20));

    let whole = fs::read(&file.path).unwrap();
    fs::write(&file.path, &whole[..whole.len() / 2]).unwrap();
    fixture.publish(20..24).await;
    assert_eq!(file.run_until(&fixture, 24, "").await, Vec::from_iter(0..24));
    let log = fixture.logs().find("the warning", |log| log.warns_of("cut short")).await;
    assert!(log.field("file").ends_with("my offsets.json"), "{log:?}");
}

#[tokio::test]
async fn a_member_that_cannot_write_goes_on_and_its_restart_skips_nothing() {
    let (fixture, file) = (Fixture::new(2).await, OffsetFile::new());
    fixture.publish(0..4).await;
    file.run_until(&fixture, 4, "").await;
    let obstacle = file.obstruct();
    let seen = Recorder::default();
    let app = fixture.start(&seen, &file.settings("client.request_timeout = '1s'")).await;
    fixture.publish(4..8).await;
    seen.done.count(4).await;
    let is_it = |log: &harness::Log| log.warns_of("cannot commit") && log.warns_of("my offsets");
    fixture.logs().find("the warning", is_it).await;
    let error = app.shutdown().await.unwrap_err().to_string();
    assert!(error.contains("cannot write the offset file"), "{error}");

    fixture.publish(8..12).await;
    let seen = Recorder::default();
    let app = fixture.start(&seen, &file.settings("")).await;
    assert_eq!(numbers(&seen.done.count(8).await), Vec::from_iter(4..12));
    fs::remove_dir(obstacle).unwrap();
    file.until_total(12).await;
    stop(app).await;
}

#[tokio::test]
async fn last_does_not_apply_where_it_cannot_be_stored() {
    let (fixture, mut file) = (Fixture::new(2).await, OffsetFile::new());
    let obstacle = file.path.clone();
    fs::write(&obstacle, "a file where a folder should be").unwrap();
    file.path.push("offsets.json");
    fixture.publish(0..4).await;
    let seen = Recorder::default();
    let app = fixture.start(&seen, &file.settings("")).await;

    assert_eq!(numbers(&seen.done.count(4).await), [0, 1, 2, 3]);
    fixture.logs().find("the warning", |log| log.warns_of("begin at their first message")).await;
    fs::remove_file(obstacle).unwrap();
    file.until_total(4).await;
    stop(app).await;
}

#[tokio::test]
async fn a_file_that_another_process_uses_is_refused_until_that_dies() {
    let (fixture, file) = (Fixture::new(1).await, OffsetFile::new());
    fixture.publish(0..3).await;
    let mut other = fixture.member(&Recorder::default(), &file.settings(""), Behaviour::default());
    file.until_total(3).await;
    let error = file.refusal(&fixture, "").await;
    assert!(
        error.contains("another member is using it") && error.contains("my offsets"),
        "{error}"
    );

    other.stop(Signal::SIGKILL).await;
    fixture.publish(3..5).await;
    assert_eq!(file.run_until(&fixture, 5, "").await, [3, 4]);
}

#[tokio::test]
async fn the_default_file_is_found_again_by_the_next_process() {
    let (fixture, mut file) = (Fixture::new(1).await, OffsetFile::new());
    file.path = file.folder.path().join(format!(".rocketmq-actors/{}.json", fixture.group));
    let settings = fixture.settings(
        "group.model = 'broadcasting'
         handlers = { record_other.enabled = false, record_batch.enabled = false }",
    );
    for (published, handled) in [(0..3, 0), (3..8, 5)] {
        fixture.publish(published.clone()).await;
        let mut member = tokio::process::Command::new(env!("CARGO_BIN_EXE_member"));
        member.args([settings.to_string(), serde_json::to_string(&Behaviour::default()).unwrap()]);
        member.env("HOME", file.folder.path()).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut member = member.kill_on_drop(true).spawn().unwrap();
        file.until_total(published.end as u64).await;
        member.start_kill().unwrap();
        let printed = String::from_utf8(member.wait_with_output().await.unwrap().stdout).unwrap();
        assert_eq!(printed.matches(r#""event":"began""#).count(), handled, "{printed}");
    }
}

#[tokio::test]
async fn an_import_falls_back_on_the_backup_happens_once_and_never_fails_in_silence() {
    let (fixture, file) = (Fixture::new(1).await, OffsetFile::new());
    let java = file.folder.path().join("offsets.json");
    let import = format!("group.import_offsets = {java:?}");
    fixture.publish(0..5).await;
    fs::write(&java, "").unwrap();
    let error = file.refusal(&fixture, &import).await;
    assert!(error.contains("correct `import_offsets`"), "{error}");

    let queue = format!(r#"{{"brokerName":"{BROKER_A}","queueId":0,"topic":"{}"}}"#, fixture.topic);
    let backup = format!("\u{feff}{{\r\n\t\"offsetTable\":{{{queue}:2\r\n\t}}\r\n}}");
    fs::write(java.with_added_extension("bak"), backup).unwrap();
    assert_eq!(file.run_until(&fixture, 5, &import).await, [2, 3, 4]);
    fixture.logs().find("the warning", |log| log.warns_of("took its backup")).await;
    fixture.publish([5]).await;
    assert_eq!(file.run_until(&fixture, 6, &import).await, [5]);
}

#[tokio::test]
#[ignore = "needs Java and Apache's broker: run tests/real-broker"]
async fn a_member_goes_on_where_the_java_member_stopped() {
    let (fixture, file) = (Fixture::on(&[BROKER_A, BROKER_B], 2).await, OffsetFile::new());
    fixture.publish(0..12).await;
    let mut java = fixture.java("consume", &["--broadcast", "--instance", &unique("java")]);
    let started = java.events.find("its start", |event| event["event"] == "started").await;
    let deliveries = |all: &[Value]| all.iter().filter(|it| it["event"] == "delivery").count();
    java.events.until("12 deliveries", |all| deliveries(all) == 12).await;
    assert!(java.stop(Signal::SIGTERM).await.success());

    fixture.publish(12..20).await;
    let (id, group) = (started["client_id"].as_str().unwrap(), &fixture.group);
    let written = PathBuf::from(env!("CARGO_TARGET_TMPDIR"))
        .with_file_name("java-peer")
        .join(format!("home/.rocketmq_offsets/{id}/{group}/offsets.json"));
    let import = format!("group.import_offsets = {written:?}");
    assert_eq!(file.run_until(&fixture, 20, &import).await, Vec::from_iter(12..20));
}

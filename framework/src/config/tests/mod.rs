mod changes;
mod environment;
mod file;
mod resolve;
mod values;

use super::environment::Environment;
use super::error::Origins;
use super::{Config, ConfigError, Declared, GroupPlan, Plan};

const BILLING: &str = "[groups.billing]\nhandlers = ['bill']\n";

/// Reads `text` with these variables alone, and with a name server unless they give one.
fn read_in(text: &str, variables: &[(&str, &str)]) -> Result<Config, ConfigError> {
    let variables = [&[("NAMESRV_ADDR", "ns:9876")], variables].concat();
    Config::read(text, &Environment::new(variables), Origins::default())
}

fn read(text: &str) -> Result<Config, ConfigError> {
    read_in(text, &[])
}

fn handler(name: &'static str) -> Declared {
    Declared::named(name, "orders")
}

fn join(config: Result<Config, ConfigError>, handlers: &[Declared]) -> Result<Plan, ConfigError> {
    let (handlers, strategies) = (handlers.to_vec(), vec!["by_zone".to_owned()]);
    config?.resolve(&super::AppCode { handlers, strategies, ..Default::default() }, Vec::new())
}

/// The group `billing`, with these further lines.
fn billing(lines: &str) -> Result<GroupPlan, ConfigError> {
    Ok(join(read(&format!("{BILLING}{lines}")), &[handler("bill")])?.groups.remove(0))
}

/// Asserts that the error has exactly these mistakes: for each, its key and part of its text.
#[track_caller]
fn assert_mistakes<T: std::fmt::Debug>(result: Result<T, ConfigError>, expected: &[(&str, &str)]) {
    let error = result.unwrap_err().to_string();
    let lines: Vec<_> = error.lines().skip(1).collect();
    assert_eq!(lines.len(), expected.len(), "{error}");
    for (line, (key, text)) in lines.iter().zip(expected) {
        assert!(line.starts_with(&format!("  {key}: ")), "expected {key} in {error}");
        assert!(line.contains(text), "expected {text} in {error}");
    }
}

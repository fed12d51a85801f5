//! The settings that an operator changes on a running broker.

use std::str::FromStr;
use std::time::Duration;

use super::Broker;
use crate::embedded::request::{Answer, Refusal, Request, success};
use crate::protocol::response::{
    FLUSH_SLAVE_TIMEOUT, NOT_SUPPORTED, SLAVE_NOT_AVAILABLE, SYSTEM_ERROR,
};
use crate::protocol::{PERM_READ, PERM_WRITE};

#[derive(Clone, Copy)]
pub struct BrokerConfig {
    pub permissions: i32,
    pub max_body_size: usize,
    /// What sends are answered with while a disk or a replica fails, whatever the settings are.
    pub failure_code: Option<i32>,
    pub allows_recall: bool,
    /// How long after a half message its first check comes, and then each further one.
    pub first_check: Duration,
    pub check_interval: Duration,
    pub most_checks: u32,
    is_sync_master: bool,
    in_sync_replicas: u32,
}

impl Default for BrokerConfig {
    fn default() -> Self {
        Self {
            permissions: PERM_READ | PERM_WRITE,
            max_body_size: 4 << 20,
            failure_code: None,
            allows_recall: true,
            first_check: Duration::from_secs(6),
            check_interval: Duration::from_secs(30),
            most_checks: 15,
            is_sync_master: false,
            in_sync_replicas: 1,
        }
    }
}

impl BrokerConfig {
    pub fn is_readable(&self) -> bool {
        self.permissions & PERM_READ != 0
    }

    pub fn is_writable(&self) -> bool {
        self.permissions & PERM_WRITE != 0
    }
}

impl Broker {
    /// The body has a `key=value` on each line. All of them apply, or none.
    pub(super) fn update_config(&mut self, request: &Request) -> Answer {
        let (text, mut config) = (String::from_utf8_lossy(&request.frame.body), self.config);
        for (key, value) in text.lines().filter_map(|line| line.split_once('=')) {
            match key.trim() {
                "brokerPermission" => config.permissions = number(key, value)?,
                "maxMessageSize" => config.max_body_size = number(key, value)?,
                "brokerRole" => config.is_sync_master = value.trim() == "SYNC_MASTER",
                "inSyncReplicas" => config.in_sync_replicas = number(key, value)?,
                "recallMessageEnable" => config.allows_recall = value.trim() == "true",
                "transactionTimeOut" => config.first_check = millis(key, value)?,
                "transactionCheckInterval" => config.check_interval = millis(key, value)?,
                "transactionCheckMax" => config.most_checks = number(key, value)?,
                _ => {
                    let remark = format_args!("the embedded broker lacks the setting {key:?}");
                    return Err(Refusal::new(NOT_SUPPORTED, remark));
                }
            }
        }
        self.config = config;
        Ok(success())
    }

    /// The code that a stored message is answered with, when it is less safe than it should be.
    pub(super) fn unsafe_code(&self) -> Option<i32> {
        // No embedded broker has a replica. 5.x counts the master as one.
        self.config.failure_code.or(
            match (self.config.is_sync_master, self.settings.is_version_4) {
                (true, true) => Some(SLAVE_NOT_AVAILABLE),
                (true, false) if self.config.in_sync_replicas > 1 => Some(FLUSH_SLAVE_TIMEOUT),
                _ => None,
            },
        )
    }
}

fn number<T: FromStr>(key: &str, value: &str) -> Result<T, Refusal> {
    let refuse = |_| Refusal::new(SYSTEM_ERROR, format_args!("{key:?} must be a whole number"));
    value.trim().parse().map_err(refuse)
}

fn millis(key: &str, value: &str) -> Result<Duration, Refusal> {
    number::<u32>(key, value).map(|millis| Duration::from_millis(millis.max(1).into()))
}

//! What differs between the settings that an app runs with and new ones.

use super::error::key_path;
use super::{Config, GroupPlan, HandlerPlan, Plan};

/// The keys that differ.
#[derive(Debug, Default)]
pub(crate) struct Changes {
    pub applied: Vec<String>,
    pub need_restart: Vec<String>,
}

/// Copies each `live` field that differs, and only names each `fixed` one.
macro_rules! merge {
    ($changes:ident, $table:expr, $old:expr, $new:expr,
     live [$($live:ident $live_key:literal),*], fixed [$($fixed:ident $fixed_key:literal),*]) => {
        $(if $old.$live != $new.$live {
            $old.$live = $new.$live;
            $changes.applied.push(key_path($table, $live_key));
        })*
        $(if $old.$fixed != $new.$fixed {
            $changes.need_restart.push(key_path($table, $fixed_key));
        })*
    };
}

impl Plan {
    /// Takes over from `new` what can change while the app runs.
    pub fn merge(&mut self, new: &Self, (started_with, now): (&Config, &Config)) -> Changes {
        let mut changes = Changes::default();
        merge!(changes, "client", self.client, new.client, live [memory "memory"], fixed [
            name_servers "name_servers", instance "instance", id "id",
            max_body_size "max_body_size", request_timeout "request_timeout",
            heartbeat_interval "heartbeat_interval", route_interval "route_interval",
            delay_levels "delay_levels", namespace "namespace", discovery "discovery",
            trace_topic "trace"
        ]);
        let [old_keys, new_keys] = [&self.client, &new.client].map(|it| it.credentials.as_ref());
        if old_keys.map(|it| &it.settings) != new_keys.map(|it| &it.settings) {
            changes.applied.push(key_path("client", "credentials"));
        }
        self.client.credentials = new_keys.cloned();
        let clients = (&started_with.settings.client, &now.settings.client);
        merge!(changes, "client", clients.0, clients.1, live [], fixed [tls "tls"]);
        merge!(changes, "app", self.operation, new.operation, live [], fixed [
            http_address "http", watch_interval "watch"
        ]);
        let namespace = &self.client.namespace;
        let table = |group: &GroupPlan| key_path("groups", namespace.unwrap(&group.name));
        for old in &mut self.groups {
            match new.groups.iter().find(|new| new.name == old.name) {
                Some(new) => changes.group(&table(old), old, new),
                None => changes.need_restart.push(table(old)),
            }
        }
        let is_new = |group: &&GroupPlan| self.groups.iter().all(|old| old.name != group.name);
        changes.need_restart.extend(new.groups.iter().filter(is_new).map(table));
        for keys in [&mut changes.applied, &mut changes.need_restart] {
            keys.sort();
            keys.dedup();
        }
        changes
    }
}

impl Changes {
    fn group(&mut self, table: &str, old: &mut GroupPlan, new: &GroupPlan) {
        merge!(self, table, old, new, live [
            concurrency "concurrency", pull "pull", queue_limits "queue_limits",
            topic_limits "topic_limits", drain_timeout "drain_timeout",
            commit_interval "commit_interval", rebalance_interval "rebalance_interval",
            paused "paused"
        ], fixed [
            start_from "start_from", model "model", order "order", order_key "order_key",
            strategy "strategy", offset_file "offset_file", import_offsets "import_offsets"
        ]);
        if !old.handlers.iter().map(|it| &it.name).eq(new.handlers.iter().map(|it| &it.name)) {
            self.need_restart.push(key_path(table, "handlers"));
        }
        for old in &mut old.handlers {
            if let Some(new) = new.handlers.iter().find(|new| new.name == old.name) {
                self.handler(old, new);
            }
        }
    }

    fn handler(&mut self, old: &mut HandlerPlan, new: &HandlerPlan) {
        let table = &key_path("handlers", &new.name);
        merge!(self, table, old, new, live [
            timeout "timeout", retry "retry", batch "batch", concurrency "concurrency",
            spacing "rate_limit", shed "shed", breaker "breaker",
            on_undecodable "on_undecodable"
        ], fixed [topics "topic", tags "tag", sql "sql"]);
    }
}

//! Typed settings, their validation and the environment's overrides.
//!
//! `document` parses the text, `environment` lays variables over it, and `keys` reads the result.
//! `resolve` then joins that with the app's handlers into a `plan`.

mod checks;
mod document;
mod environment;
mod error;
mod flow_keys;
mod keys;
mod kinds;
mod plan;
#[cfg(test)]
mod reference;
mod resolve;
mod strategy;
mod table;
#[cfg(test)]
mod tests;

use std::io::ErrorKind;
use std::path::Path;

use config::{Value, ValueKind};

use self::environment::{Environment, NAMESRV_ADDR};
pub use self::error::ConfigError;
pub(crate) use self::error::Problem;
use self::error::{Origins, key_path};
use self::keys::{HandlerSettings, Settings};
pub(crate) use self::plan::*;
use self::table::{Findings, Table};

/// An operator's settings: the cluster, the consumer groups, and overrides for handlers.
///
/// `docs/configuration.md` lists the keys. Mistakes that the text shows are reported when it is
/// read. Those that depend on the app's handlers are reported when the app starts.
///
/// ```
/// use rocketmq_actors::Config;
///
/// let config = Config::from_toml(
///     r#"
///     [client]
///     name_servers = ["127.0.0.1:9876"]
///
///     [groups.billing]
///     handlers = ["bill", "refund"]
///     "#,
/// )?;
/// # Ok::<(), rocketmq_actors::ConfigError>(())
/// ```
#[derive(Debug, Clone)]
pub struct Config {
    settings: Settings,
    /// Name servers from outside the file, and who gave them. They are checked only when used,
    /// so that a stray `NAMESRV_ADDR` does no harm where code names others.
    other_name_servers: Option<(&'static str, ValueKind)>,
    origins: Origins,
}

impl Config {
    /// Reads a TOML file. A variable such as `RMQA__GROUPS__BILLING__CONCURRENCY` overrides any
    /// key, and `NAMESRV_ADDR` is the default for `client.name_servers`.
    ///
    /// # Errors
    ///
    /// If the file cannot be read, or it or the variables have mistakes. All are listed at once.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, ConfigError> {
        Self::load_in(path.as_ref(), &Environment::new(std::env::vars_os()))
    }

    /// Reads TOML text. Of the environment it takes only `NAMESRV_ADDR`, as the default for
    /// `client.name_servers`. Empty text gives the defaults, which is enough for a producer.
    ///
    /// # Errors
    ///
    /// If the text has mistakes. All are listed at once.
    pub fn from_toml(text: impl AsRef<str>) -> Result<Self, ConfigError> {
        let environment = Environment::new(std::env::vars_os()).without_overrides();
        Self::read(text.as_ref(), &environment, Origins::default())
    }

    /// Uses these name servers, each `host:port`, whatever the file and the environment say.
    #[must_use]
    pub fn with_name_servers(
        mut self,
        addresses: impl IntoIterator<Item = impl Into<String>>,
    ) -> Self {
        let addresses: Vec<String> = addresses.into_iter().map(Into::into).collect();
        self.other_name_servers = Some(("Config::with_name_servers", addresses.into()));
        self
    }

    /// The settings of the connection alone, as a producer needs them.
    pub(crate) fn client(&self) -> Result<ClientPlan, ConfigError> {
        let mut problems = Vec::new();
        let client = self.client_plan(&mut problems);
        self.origins.verdict(client, problems)
    }

    /// Joins the settings with the app's handlers and the names of its own strategies. The app's
    /// other mistakes, in `more`, are reported with those found here.
    pub(crate) fn resolve(
        &self,
        handlers: &[&Declared],
        strategies: &[&str],
        more: Vec<Problem>,
    ) -> Result<Plan, ConfigError> {
        let mut problems = Vec::new();
        let client = self.client_plan(&mut problems);
        let groups = resolve::groups(self, handlers, strategies, &mut problems);
        problems.extend(more);
        self.origins.verdict(Plan { client, groups }, problems)
    }

    /// What is wrong with giving `group` an offset store of the app's own.
    pub(crate) fn check_own_store(&self, group: &str) -> Option<Problem> {
        checks::own_store(self, group)
    }

    fn load_in(path: &Path, environment: &Environment) -> Result<Self, ConfigError> {
        let origins = Origins { file: Some(path.to_owned()), ..Origins::default() };
        let text = std::fs::read_to_string(path).map_err(|error| {
            let text = match error.kind() {
                ErrorKind::InvalidData => "is not UTF-8 text; save it as UTF-8".to_owned(),
                _ => {
                    let tried = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
                    format!("cannot read {}: {error}", tried.display())
                }
            };
            origins.error(vec![Problem::new("the file", text)])
        })?;
        Self::read(&text, environment, origins)
    }

    fn read(
        text: &str,
        environment: &Environment,
        mut origins: Origins,
    ) -> Result<Self, ConfigError> {
        let mut root = document::parse(text).map_err(|problem| origins.error(vec![problem]))?;
        let mut findings = Findings { known: keys::declarations(), ..Findings::default() };
        origins.variables = environment.apply(&mut root, &mut findings.problems);
        let root = Some(Value::new(None, root));
        let settings = Table::read(String::new(), root, &mut findings, keys::root);

        let other_name_servers = (environment.name_servers.as_deref())
            .filter(|addresses| {
                settings.client.name_servers.is_empty() && !addresses.trim().is_empty()
            })
            .map(|addresses| (NAMESRV_ADDR, addresses.into()));
        let config = Self { settings, other_name_servers, origins: origins.clone() };
        checks::across_tables(&config, &mut findings.problems);
        origins.verdict(config, findings.problems)
    }

    fn client_plan(&self, problems: &mut Vec<Problem>) -> ClientPlan {
        let mut client = self.settings.client.clone();
        match &self.other_name_servers {
            Some((origin, addresses)) => match kinds::name_servers().parse(addresses) {
                Ok(addresses) => client.name_servers = addresses,
                Err(text) => problems.push(Problem::new(*origin, text)),
            },
            None if client.name_servers.is_empty() => problems.push(Problem::new(
                "client.name_servers",
                "is missing; give a list such as [\"127.0.0.1:9876\"], or set NAMESRV_ADDR",
            )),
            None => {}
        }
        client
    }

    /// The path and the contents of the table that configures `handler`.
    fn handler_table(&self, handler: &str) -> Option<(String, &HandlerSettings)> {
        let tables = &self.settings.handlers;
        let (table, settings) = (tables.get_key_value(handler))
            .or_else(|| tables.iter().find(|(table, _)| self.is_table_of(table, handler)))?;
        Some((key_path("handlers", table), settings))
    }

    /// A table that only a variable made has lost its name's case and punctuation.
    fn is_table_of(&self, table: &str, handler: &str) -> bool {
        table == handler
            || (kinds::loose(table) == kinds::loose(handler)
                && self.origins.variables.contains_key(&key_path("handlers", table)))
    }
}

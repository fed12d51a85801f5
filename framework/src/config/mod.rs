//! Typed settings, their validation and the environment's overrides.
//!
//! `document` parses the text, `environment` lays variables over it, and `keys` reads the result.
//! `resolve` then joins that with the app's handlers into a `plan`.

mod breaker_keys;
mod changes;
mod checks;
mod client_keys;
mod credentials;
mod declared;
mod document;
mod environment;
pub(crate) mod error;
mod flow_keys;
mod keys;
mod kinds;
#[cfg(feature = "cli")]
mod outline;
mod plan;
#[cfg(test)]
mod reference;
mod resolve;
#[cfg(test)]
mod schema;
#[cfg(feature = "testing")]
mod sealed;
mod strategy;
mod stream;
mod table;
#[cfg(test)]
mod tests;
mod tls;

use std::io::ErrorKind;
use std::path::Path;

use config::{Value, ValueKind};

pub(crate) use self::changes::Changes;
use self::credentials::CredentialSettings;
pub(crate) use self::credentials::{Credentials, Secret};
pub(crate) use self::declared::Declared;
use self::environment::{Environment, NAMESRV_ADDR};
use self::error::ConfigError;
pub(crate) use self::error::Problem;
use self::error::{Origins, key_path};
use self::keys::{HandlerSettings, Settings};
#[cfg(feature = "cli")]
pub(crate) use self::outline::{Outline, parse_start};
pub(crate) use self::plan::*;
use self::table::{Findings, Table};
pub(crate) use self::tls::Tls;
use crate::RequestHook;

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
    /// `NAMESRV_ADDR`, where the file names no server. It is checked only when used, so that a
    /// stray one does no harm where code names others.
    default_name_servers: Option<String>,
    origins: Origins,
    text: Secret,
    /// What code has set, to be set again on a reloaded file.
    from_code: FromCode,
}

#[derive(Debug, Clone, Default)]
struct FromCode {
    name_servers: Option<Vec<String>>,
    credentials: Option<CredentialSettings>,
    hooks: crate::hook::Hooks,
}

fn needs_feature(name: &str) -> String {
    format!("needs the feature `{name}`; add it to rocketmq-actors in Cargo.toml")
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
        self.from_code.name_servers = Some(addresses.into_iter().map(Into::into).collect());
        self
    }

    /// Signs requests with these keys, whatever the file and the environment say.
    #[must_use]
    pub fn with_credentials(
        mut self,
        access_key: impl Into<String>,
        secret_key: impl Into<String>,
    ) -> Self {
        let keys = CredentialSettings::new(Secret::new(access_key), Secret::new(secret_key));
        self.from_code.credentials = Some(keys);
        self
    }

    /// Shows `hook` each request of whatever connects with these settings.
    #[must_use]
    pub fn with_request_hook(mut self, hook: impl RequestHook) -> Self {
        self.from_code.hooks.push(hook);
        self
    }

    /// The file that the settings were loaded from.
    pub(crate) fn file(&self) -> Option<&Path> {
        self.origins.file.as_deref()
    }

    pub(crate) fn text(&self) -> &str {
        self.text.expose()
    }

    /// Reads the file again.
    pub(crate) fn reloaded(&self) -> Result<Self, ConfigError> {
        let file = self.file().ok_or_else(|| {
            let text =
                "there is none; use `Config::load`, or give the new settings to `reconfigure`";
            self.origins.error(vec![Problem::new("the file", text)])
        })?;
        Ok(Self { from_code: self.from_code.clone(), ..Self::load(file)? })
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
        self.origins.verdict(Plan { client, groups, operation: self.settings.operation }, problems)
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

        let client = &settings.client.plan;
        let is_needed = client.name_servers.is_empty() && client.discovery.is_none();
        let default_name_servers = environment
            .name_servers
            .clone()
            .filter(|addresses| is_needed && !addresses.trim().is_empty());
        let from_code = FromCode::default();
        let config = Self {
            settings,
            default_name_servers,
            origins: origins.clone(),
            text: Secret::new(text),
            from_code,
        };
        checks::across_tables(&config, &mut findings.problems);
        origins.verdict(config, findings.problems)
    }

    fn client_plan(&self, problems: &mut Vec<Problem>) -> ClientPlan {
        let (settings, from_code) = (&self.settings.client, &self.from_code);
        let mut client = ClientPlan { hooks: from_code.hooks.clone(), ..settings.plan.clone() };
        let given = match (&from_code.name_servers, &self.default_name_servers) {
            (Some(addresses), _) => Some(("Config::with_name_servers", addresses.clone().into())),
            (None, addresses) => addresses.clone().map(|it| (NAMESRV_ADDR, ValueKind::from(it))),
        };
        match given {
            Some((origin, addresses)) => match kinds::name_servers().parse(&addresses) {
                Ok(addresses) => (client.name_servers, client.discovery) = (addresses, None),
                Err(text) => problems.push(Problem::new(origin, text)),
            },
            None if client.name_servers.is_empty() && client.discovery.is_none() => {
                problems.push(Problem::new(
                    "client.name_servers",
                    "is missing; give a list such as [\"127.0.0.1:9876\"], or set NAMESRV_ADDR",
                ))
            }
            None => {}
        }
        let credentials = from_code.credentials.as_ref().or(settings.credentials.as_ref());
        client.credentials =
            credentials.and_then(|it| it.load().map_err(|it| problems.push(it)).ok());
        client.tls =
            settings.tls.as_ref().and_then(|it| Tls::load(it).map_err(|it| problems.push(it)).ok());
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

/// Reads a list of name servers, as `NAMESRV_ADDR` holds it.
#[cfg(feature = "discovery")]
pub(crate) fn parse_name_servers(text: &str) -> Result<Vec<String>, String> {
    kinds::name_servers().parse(&text.into())
}

//! The ways to get a [`Config`]: from a file, a section of one, text, or any serde format.

use std::io::ErrorKind;
use std::path::Path;

use config::Value;
use serde::de::{Deserialize, Deserializer, Error};

use super::document::{self, Document, Entries};
use super::environment::Environment;
use super::error::{Origins, Problem};
use super::{Config, ConfigError, Secret};

impl Config {
    /// Reads a TOML file, or with the feature `yaml` one that is named `*.yaml` or `*.yml`.
    ///
    /// A variable such as `RMQA__GROUPS__BILLING__CONCURRENCY` overrides any key, and
    /// `NAMESRV_ADDR` is the default for `client.name_servers`.
    ///
    /// # Errors
    ///
    /// If the file cannot be read, or it or the variables have mistakes. All are listed at once.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, ConfigError> {
        Self::load_in(path.as_ref(), None, &Environment::current())
    }

    /// Like [`load`](Self::load), for one section of a service's own file, such as `"rocketmq"` or
    /// `"messaging.orders"`. It can be reloaded and watched too.
    ///
    /// # Errors
    ///
    /// As for `load`, and if the file has no such section.
    pub fn load_section(path: impl AsRef<Path>, section: &str) -> Result<Self, ConfigError> {
        Self::load_in(path.as_ref(), Some(section), &Environment::current())
    }

    /// Reads TOML text. Empty text gives the defaults, which is enough for a producer.
    ///
    /// Of the environment it takes only `NAMESRV_ADDR`, as the default for `client.name_servers`.
    /// If `RMQA__` variables are set, connecting logs a warning that they are ignored.
    ///
    /// # Errors
    ///
    /// If the text has mistakes. All are listed at once.
    pub fn from_toml(text: impl AsRef<str>) -> Result<Self, ConfigError> {
        let mut environment = Environment::current();
        let ignored_variables = environment.take_overrides();
        let config = Self::read(text.as_ref(), &environment, Origins::default())?;
        Ok(Self { ignored_variables, ..config })
    }

    /// Reads TOML text, which the `RMQA__` variables override as they do a file.
    ///
    /// # Errors
    ///
    /// If the text or the variables have mistakes. All are listed at once.
    pub fn from_toml_and_env(text: impl AsRef<str>) -> Result<Self, ConfigError> {
        Self::read(text.as_ref(), &Environment::current(), Origins::default())
    }

    /// Reads the file again.
    pub(crate) fn reloaded(&self) -> Result<Self, ConfigError> {
        let file = self.file().ok_or_else(|| {
            let text = "there is none; use `Config::load` or `Config::load_section`, or give the \
                        new settings to `reconfigure`";
            self.origins.error(vec![Problem::new("the file", text)])
        })?;
        let new = Self::load_in(file, self.origins.section.as_deref(), &Environment::current())?;
        Ok(Self { from_code: self.from_code.clone(), ..new })
    }

    pub(super) fn load_in(
        path: &Path,
        section: Option<&str>,
        environment: &Environment,
    ) -> Result<Self, ConfigError> {
        let (file, section) = (Some(path.to_owned()), section.map(str::to_owned));
        let origins = Origins { file, section, ..Origins::default() };
        let text = std::fs::read_to_string(path).map_err(|error| {
            let text = match error.kind() {
                ErrorKind::InvalidData => "is not UTF-8 text; save it as UTF-8".to_owned(),
                _ => {
                    let tried = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
                    format!("cannot read {}: {error}", tried.display())
                }
            };
            origins.error(vec![Problem::new("the file", text)]).caused_by(error)
        })?;
        Self::read(&text, environment, origins)
    }

    pub(super) fn read(
        text: &str,
        environment: &Environment,
        origins: Origins,
    ) -> Result<Self, ConfigError> {
        let root = document::parse_file(origins.file.as_deref(), text)
            .and_then(|root| document::section(root, origins.section.as_deref()))
            .map_err(|problem| origins.error(vec![problem]))?;
        Ok(Self { text: Secret::new(text), ..Self::overridden(root, environment, origins)? })
    }

    fn overridden(
        mut root: Entries,
        environment: &Environment,
        mut origins: Origins,
    ) -> Result<Self, ConfigError> {
        let mut problems = Vec::new();
        origins.variables = environment.apply(&mut root, &mut problems);
        let config = Self::from_document(Document(root), origins, problems)?;
        Ok(Self { default_name_servers: environment.name_servers.clone(), ..config })
    }
}

/// Takes the keys, the checks and the variables of [`Config::load`]. There is then no file to
/// reload or watch: for that, use [`Config::load_section`].
///
/// ```
/// #[derive(serde::Deserialize)]
/// struct Settings {
///     database: String,
///     rocketmq: rocketmq_actors::Config,
/// }
///
/// let json = r#"{ "database": "shop", "rocketmq": { "groups": { "billing": { "handlers": "bill" } } } }"#;
/// let settings: Settings = serde_json::from_str(json)?;
/// # Ok::<(), serde_json::Error>(())
/// ```
impl<'de> Deserialize<'de> for Config {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (root, origins) = (Value::deserialize(deserializer)?, Origins::default());
        let root = document::root(root).map_err(|problem| origins.error(vec![problem]));
        root.and_then(|root| Self::overridden(root, &Environment::current(), origins))
            .map_err(D::Error::custom)
    }
}

//! Access keys, and where they come from.

use std::fmt;
use std::path::{Path, PathBuf};

use super::error::Problem;
use super::kinds::{path, secret};
use super::table::Table;

/// Text that neither errors nor `Debug` show.
#[derive(Clone, Default, PartialEq, Eq)]
pub(crate) struct Secret(String);

impl Secret {
    pub fn new(text: impl Into<String>) -> Self {
        Self(text.into())
    }

    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<secret>")
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Credentials {
    pub access_key: Secret,
    pub secret_key: Secret,
    pub security_token: Option<Secret>,
    pub(super) settings: CredentialSettings,
}

impl Credentials {
    pub fn has_files(&self) -> bool {
        let CredentialSettings { access_key, secret_key, security_token } = &self.settings;
        [access_key, secret_key, security_token]
            .iter()
            .any(|it| matches!(it, Some(Source::File { .. })))
    }

    /// What the files hold now, unless that is the same. It may block.
    pub fn read_again(&self) -> Result<Option<Self>, Problem> {
        Ok(Some(self.settings.load()?).filter(|new| new != self))
    }
}

/// The credentials before their files are read.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct CredentialSettings {
    access_key: Option<Source>,
    secret_key: Option<Source>,
    security_token: Option<Source>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
enum Source {
    Given(Secret),
    File { key: &'static str, path: PathBuf },
}

impl CredentialSettings {
    pub fn new(access_key: Secret, secret_key: Secret) -> Self {
        let [access_key, secret_key] = [access_key, secret_key].map(|it| Some(Source::Given(it)));
        Self { access_key, secret_key, security_token: None }
    }

    pub fn read(table: &mut Table<'_>) -> Self {
        let access_key = source(
            table,
            ["access_key", "access_key_file"],
            "The account, in a table that turns [signing](connecting.md#access-keys) on. Under \
             ACL 2 it is the user's name.",
        );
        if access_key.is_none() && table.is_sound("access_key") && table.is_sound("access_key_file")
        {
            table.refuse("access_key", "is missing; give the account, or `access_key_file`");
        }
        let secret_key = source(
            table,
            ["secret_key", "secret_key_file"],
            "The account's secret or password. Set it in the environment rather than here.",
        );
        if secret_key.is_none() && table.is_sound("secret_key") && table.is_sound("secret_key_file")
        {
            let fix = "is missing; set RMQA__CLIENT__CREDENTIALS__SECRET_KEY, or `secret_key_file`";
            table.refuse("secret_key", fix);
        }
        let security_token = source(
            table,
            ["security_token", "security_token_file"],
            "A temporary account's token.",
        );
        Self { access_key, secret_key, security_token }
    }

    pub fn load(&self) -> Result<Credentials, Problem> {
        let load = |source: &Option<Source>| source.as_ref().map(Source::load).transpose();
        Ok(Credentials {
            access_key: load(&self.access_key)?.unwrap_or_default(),
            secret_key: load(&self.secret_key)?.unwrap_or_default(),
            security_token: load(&self.security_token)?,
            settings: self.clone(),
        })
    }
}

fn source(
    table: &mut Table<'_>,
    [name, key]: [&'static str; 2],
    doc: &'static str,
) -> Option<Source> {
    let given = table.optional(name, secret(), "none", doc);
    let file = table.optional(
        key,
        path(),
        "none",
        "A file that holds it instead. It is read again when it changes.",
    );
    if given.is_some() && file.is_some() {
        table.refuse(key, format!("has no effect, since `{name}` is set; remove one of the two"));
    }
    given.map(Source::Given).or(file.map(|path| Source::File { key, path }))
}

impl Source {
    fn load(&self) -> Result<Secret, Problem> {
        match self {
            Self::Given(secret) => Ok(secret.clone()),
            Self::File { key, path } => read_secret(path)
                .map_err(|text| Problem::new(format!("client.credentials.{key}"), text)),
        }
    }
}

fn read_secret(path: &Path) -> Result<Secret, String> {
    let text =
        std::fs::read_to_string(path).map_err(|error| format!("cannot read {path:?}: {error}"))?;
    let secret = secret().parse(&text.trim_start_matches('\u{feff}').into());
    secret.map_err(|_| format!("{path:?} must hold the secret alone, on one line, as UTF-8"))
}

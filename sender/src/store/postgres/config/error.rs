//! The errors in connection settings. None quotes a value, which could be part of a password.

use std::path::PathBuf;

pub type Result<T> = std::result::Result<T, ConfigError>;

#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    #[error(
        "--database-url is not a URL such as postgres://user@host/database, \
         or settings such as \"host=db user=app\": {0}"
    )]
    Syntax(&'static str),
    #[error("the database setting {0:?} does not exist")]
    UnknownKeyword(String),
    #[error("the database setting {keyword} must be {expected}")]
    InvalidValue { keyword: &'static str, expected: String },
    #[error("the database setting {keyword} is not supported with this value; {advice}")]
    Unsupported { keyword: &'static str, advice: &'static str },
    #[error("no service file defines the database service {0:?}; name one with PGSERVICEFILE")]
    ServiceNotFound(String),
    #[error("cannot use {} as {keyword}: {cause}", path.display())]
    File { keyword: &'static str, path: PathBuf, cause: String },
    #[error("cannot set up TLS for the database: {0}")]
    Tls(String),
    #[error(transparent)]
    Runtime(#[from] hookproof_runtime::Error),
}

impl ConfigError {
    pub fn invalid_value(keyword: &'static str, expected: impl Into<String>) -> Self {
        Self::InvalidValue { keyword, expected: expected.into() }
    }

    pub fn file(keyword: &'static str, path: impl Into<PathBuf>, cause: impl ToString) -> Self {
        Self::File { keyword, path: path.into(), cause: cause.to_string() }
    }
}

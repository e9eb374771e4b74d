//! A signature scheme and its secrets, from a `[signing]` table or from flags.

use std::{path::PathBuf, time::Duration};

use anyhow::{Error, ensure};
use hookproof_proto::{
    Signer,
    signing::{SCHEMES, Scheme},
    time, v1,
};
use hookproof_runtime::auth::read_secret;

use super::{
    table::Table,
    variables::{read_env_secret, resolve_secrets},
};

/// Reads a `[signing]` table. `Signer::new` accepts the result. The caller may read further keys
/// from the table.
pub fn read_signing(table: &mut Table<'_>) -> Option<v1::Signing> {
    let literal_secrets: Option<Vec<String>> = table.convert_value("secrets", resolve_secrets);
    let env_secrets = table.convert_value("secrets_env", |names: Vec<String>| {
        names.iter().map(|name| read_env_secret(name)).collect::<Result<Vec<_>, _>>()
    });
    if table.has_key("secrets") && table.has_key("secrets_env") {
        table.report_error("secrets_env", "cannot be set together with secrets; keep one");
    }
    let signing = v1::Signing {
        scheme: table
            .convert_value("scheme", |name: String| parse_scheme_name(&name))
            .unwrap_or_default(),
        secrets: literal_secrets.or(env_secrets).unwrap_or_default(),
        tolerance: table.get_value("tolerance"),
        custom: table.read_table("custom", read_custom_scheme),
    };
    if !table.has_key("secrets") && !table.has_key("secrets_env") && needs_secret(&signing) {
        table.report_error("secrets", "is required, or secrets_env in its place");
    }
    let signer = table.check_validation(Signer::new(&signing))?;
    table.register_secrets(&[signing.secrets.clone(), signer.list_credentials()].concat());
    Some(signing)
}

fn needs_secret(signing: &v1::Signing) -> bool {
    Scheme::new(signing).ok().is_none_or(|scheme| scheme.needs_secret())
}

/// In the API an empty name selects the default scheme. In a file or a flag it is invalid, because
/// it usually comes from an unset variable.
fn parse_scheme_name(name: &str) -> Result<String, String> {
    if name.trim().is_empty() {
        return Err(format!("is empty; give one of {}", SCHEMES.join(", ")));
    }
    Ok(name.into())
}

fn read_custom_scheme(table: &mut Table<'_>) -> Option<v1::CustomScheme> {
    Some(v1::CustomScheme {
        signature_header: table.get_value("signature_header").unwrap_or_default(),
        signature_format: table.get_value("signature_format").unwrap_or_default(),
        signed_content: table.get_value("signed_content").unwrap_or_default(),
        timestamp_header: table.get_value("timestamp_header").unwrap_or_default(),
        id_header: table.get_value("id_header").unwrap_or_default(),
        hash: table.get_value("hash").unwrap_or_default(),
    })
}

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Signing")]
pub struct SigningFlags {
    /// standard-webhooks (the default), svix, stripe, github, shopify, slack, paddle,
    /// timestamped-hmac, twilio, discord, sendgrid, mailgun, gitlab, basic, bearer, none or custom
    #[arg(long, value_name = "NAME", value_parser = parse_scheme_name)]
    scheme: Option<String>,
    /// A secret; repeat it during a rotation, newest first. Other users of this machine can see it
    #[arg(long, value_name = "SECRET", allow_hyphen_values = true)]
    secret: Vec<String>,
    /// An environment variable that holds a secret
    #[arg(long, value_name = "NAME", conflicts_with = "secret")]
    secret_env: Vec<String>,
    /// A file that holds a secret
    #[arg(long, value_name = "FILE", conflicts_with_all = ["secret", "secret_env"])]
    secret_file: Vec<PathBuf>,
    /// Accepted distance of a signed timestamp from now [default: the scheme's]
    #[arg(long, value_name = "DURATION", value_parser = time::parse)]
    tolerance: Option<Duration>,
    /// For a custom scheme: the header that carries the signature
    #[arg(long, value_name = "NAME")]
    signature_header: Option<String>,
    /// For a custom scheme: that header's value, such as 'sha256={hex}'
    #[arg(long, value_name = "TEMPLATE")]
    signature_format: Option<String>,
    /// For a custom scheme: what is signed, such as '{timestamp}.{body}'
    #[arg(long, value_name = "TEMPLATE")]
    signed_content: Option<String>,
    /// For a custom scheme: the header that carries the timestamp
    #[arg(long, value_name = "NAME")]
    timestamp_header: Option<String>,
    /// For a custom scheme: the header that carries the event id
    #[arg(long, value_name = "NAME")]
    id_header: Option<String>,
    /// For a custom scheme: sha1, sha256 (the default) or sha512
    #[arg(long, value_name = "NAME")]
    hash: Option<String>,
}

impl SigningFlags {
    /// Returns `None` if no flag was given, and an error for signing flags without a secret.
    pub fn load_signing(&self) -> anyhow::Result<Option<v1::Signing>> {
        let signing = self.load_signing_with_optional_secret()?;
        ensure!(
            signing
                .as_ref()
                .is_none_or(|signing| !signing.secrets.is_empty() || !needs_secret(signing)),
            "signing needs --secret, --secret-env or --secret-file"
        );
        Ok(signing)
    }

    /// Returns `None` if no flag was given. An endpoint needs no secret, because the sender
    /// generates one or keeps the current one.
    pub fn load_signing_with_optional_secret(&self) -> anyhow::Result<Option<v1::Signing>> {
        let mut secrets = self.secret.clone();
        for name in &self.secret_env {
            secrets.push(read_env_secret(name).map_err(Error::msg)?);
        }
        for path in &self.secret_file {
            secrets.push(read_secret("a secret file", path)?);
        }
        let custom = v1::CustomScheme {
            signature_header: self.signature_header.clone().unwrap_or_default(),
            signature_format: self.signature_format.clone().unwrap_or_default(),
            signed_content: self.signed_content.clone().unwrap_or_default(),
            timestamp_header: self.timestamp_header.clone().unwrap_or_default(),
            id_header: self.id_header.clone().unwrap_or_default(),
            hash: self.hash.clone().unwrap_or_default(),
        };
        let signing = v1::Signing {
            scheme: self.scheme.clone().unwrap_or_default(),
            secrets,
            tolerance: self.tolerance.map(time::to_proto),
            custom: (custom != v1::CustomScheme::default()).then_some(custom),
        };
        Ok((signing != v1::Signing::default()).then_some(signing))
    }
}

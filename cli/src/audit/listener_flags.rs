//! The flags that configure the HTTP listener to which the audited sender delivers.

use std::{net::SocketAddr, path::PathBuf};

use anyhow::{Context, ensure};
use hookproof_proto::headers::parse_url;

use super::scripted_inbox::FIXED_INBOX_NAME;
use crate::{client::embedded, config::contract::Contract};

#[derive(Default, PartialEq, clap::Args)]
#[command(next_help_heading = "Webhook port")]
pub struct ListenerFlags {
    /// Receive webhooks on this address, such as 0.0.0.0:9000 for a sender in another container
    #[arg(long, value_name = "ADDRESS")]
    http_listen: Option<SocketAddr>,
    /// The URL at which the sender reaches the webhook port; HOOKPROOF_URL starts with it
    #[arg(long, value_name = "URL")]
    public_url: Option<String>,
    /// Serve https with this PEM certificate chain
    #[arg(long, value_name = "FILE", requires = "http_tls_key")]
    http_tls_cert: Option<PathBuf>,
    /// The PEM private key of --http-tls-cert
    #[arg(long, value_name = "FILE", requires = "http_tls_cert")]
    http_tls_key: Option<PathBuf>,
    /// Serve https with a new certificate, and write its CA to this file for the sender to trust
    #[arg(long, value_name = "FILE", conflicts_with = "http_tls_cert")]
    http_tls_self_signed: Option<PathBuf>,
}

impl ListenerFlags {
    pub fn to_verifier_config(
        &self,
        contract: &Contract,
    ) -> anyhow::Result<hookproof_verifier::Config> {
        ensure!(
            contract.sender.is_some() || *self == Self::default(),
            "--http-listen, --public-url and --http-tls-* require a contract with a [sender] table"
        );
        let fixed_address = contract.get_fixed_address();
        let mut config = embedded::build_verifier_config();
        if let Some(address) = self.http_listen.or(fixed_address) {
            config.http_listen = address;
        } else if let Some(url) = &self.public_url {
            let port = parse_url("--public-url", url)?.port().context(
                "--public-url has no port; set the address that it forwards to with --http-listen",
            )?;
            config.http_listen.set_port(port);
        }
        if fixed_address.is_some() {
            config.default_inbox = Some(FIXED_INBOX_NAME.into());
        }
        config.public_url = self.public_url.clone();
        config.http_tls_cert = self.http_tls_cert.clone();
        config.http_tls_key = self.http_tls_key.clone();
        config.http_tls_self_signed = self.http_tls_self_signed.clone();
        Ok(config)
    }
}

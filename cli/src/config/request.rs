//! The flags that give a request's headers, payload and labels.

use std::{
    collections::BTreeMap,
    ffi::OsString,
    fs::File,
    io::{self, Read},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use bytes::Bytes;
use hookproof_proto::{limits::MAX_PAYLOAD_BYTES, text::parse_size};

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Request")]
pub struct HeaderFlags {
    /// A header, as 'Name: value'; repeat it for more
    #[arg(short = 'H', long = "header", value_name = "HEADER")]
    headers: Vec<String>,
}

impl HeaderFlags {
    /// Returns the headers with lower-case names. Errors omit the value, which may be a credential.
    pub fn parse_headers(&self) -> anyhow::Result<BTreeMap<String, String>> {
        let mut headers = BTreeMap::new();
        for header in &self.headers {
            let (name, value) =
                header.split_once(':').context("a --header has no colon; write 'Name: value'")?;
            let name = name.trim().to_ascii_lowercase();
            let is_duplicate = headers.insert(name.clone(), value.trim().to_owned()).is_some();
            ensure!(!is_duplicate, "--header {name:?} is given twice; keep one");
        }
        Ok(headers)
    }
}

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Request")]
pub struct PayloadFlags {
    /// The payload, byte for byte
    #[arg(short, long, value_name = "TEXT", aliases = ["payload", "body"], required_unless_present = "data_file")]
    data: Option<OsString>,
    /// A file with the payload, or - for standard input
    #[arg(long, value_name = "FILE", aliases = ["payload-file", "body-file"], conflicts_with = "data")]
    data_file: Option<PathBuf>,
    /// Maximum payload size to read
    #[arg(long, value_name = "SIZE", default_value_t = MAX_PAYLOAD_BYTES, value_parser = parse_size)]
    max_payload: usize,
}

impl PayloadFlags {
    pub fn read_payload(&self) -> anyhow::Result<Bytes> {
        let Some(path) = &self.data_file else {
            return Ok(Bytes::copy_from_slice(self.data.as_deref().unwrap_or_default().as_bytes()));
        };
        let limit = self.max_payload;
        let payload = read_with_limit(path, limit)
            .with_context(|| format!("cannot read {}", path.display()))?;
        ensure!(
            payload.len() <= limit,
            "the payload is over the limit of {limit} bytes; raise it with --max-payload"
        );
        Ok(payload.into())
    }
}

/// Reads at most `limit + 1` bytes, so that the caller can detect input over the limit.
fn read_with_limit(path: &Path, limit: usize) -> io::Result<Vec<u8>> {
    let source: Box<dyn Read> =
        if path == Path::new("-") { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
    let mut bytes = Vec::new();
    source.take((limit as u64).saturating_add(1)).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Parses the `KEY=VALUE` argument of `--label` and `--match`.
pub fn parse_key_value(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("write it as KEY=VALUE")?;
    Ok((key.into(), value.into()))
}

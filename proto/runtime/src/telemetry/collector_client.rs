//! Sends encoded trace exports to a collector. opentelemetry-otlp cannot do this: it takes only
//! the SDK's own spans, and the verifier also relays those of other programs.

use std::{
    io::Read,
    sync::atomic::{AtomicUsize, Ordering},
    time::Duration,
};

use bytes::Bytes;
use flate2::{Compression, bufread::GzEncoder};
use hookproof_proto::{error::format_chain, limits::MIB};
use http::{
    HeaderMap, StatusCode,
    header::{CONTENT_TYPE, TE},
};
use http_body_util::{BodyExt, Limited};
use opentelemetry_otlp::Protocol;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use prost::Message;
use reqwest::{Client, RequestBuilder};
use tokio::time::{sleep, timeout};
use tonic::{Code, Status};

use super::settings::CollectorSettings;
use crate::{
    error::Error,
    request_limit::build_prefix,
    tls,
    transcoding::{TRACES_METHOD, get_code_name},
};

const BASE_RETRY_DELAY: Duration = Duration::from_millis(200);
const MAX_RESPONSE_BYTES: usize = 4 * MIB;
const USER_AGENT: &str = concat!("hookproof/", env!("CARGO_PKG_VERSION"));

/// `cause` contains neither the collector's URL nor its response body, which can contain a key.
#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
pub(super) struct ExportError {
    cause: String,
    is_retryable: bool,
}

impl ExportError {
    fn permanent(cause: impl ToString) -> Self {
        Self { cause: cause.to_string(), is_retryable: false }
    }

    fn retryable(cause: impl ToString) -> Self {
        Self { cause: cause.to_string(), is_retryable: true }
    }
}

pub(super) struct CollectorClient {
    settings: CollectorSettings,
    transports: Vec<(Protocol, Client)>,
    /// The index in `transports` of the last that succeeded, or `usize::MAX` before a success.
    detected_index: AtomicUsize,
}

impl CollectorClient {
    pub fn new(settings: CollectorSettings) -> Result<Self, Error> {
        let tls_config = settings.load_tls_config()?;
        let build_transport = |protocol: &Protocol| {
            let mut tls_config = tls_config.clone();
            let builder = if *protocol == Protocol::Grpc {
                tls_config.alpn_protocols = vec![b"h2".to_vec()];
                tls::configure_http_client(tls_config).http2_prior_knowledge()
            } else {
                tls::configure_http_client(tls_config)
            };
            let client = builder.user_agent(USER_AGENT).build();
            Ok((*protocol, client.map_err(|error| Error::Telemetry(error.to_string()))?))
        };
        let transports =
            settings.protocols.iter().map(build_transport).collect::<Result<_, Error>>()?;
        Ok(Self { settings, transports, detected_index: usize::MAX.into() })
    }

    /// Sends an encoded `ExportTraceServiceRequest`, at most `max_attempts` times.
    pub async fn send_export(&self, export: &Bytes, max_attempts: u32) -> Result<(), ExportError> {
        for attempt in 1..max_attempts {
            match self.try_transports(export).await {
                Err(error) if error.is_retryable => sleep(BASE_RETRY_DELAY * attempt).await,
                result => return result,
            }
        }
        self.try_transports(export).await
    }

    async fn try_transports(&self, export: &Bytes) -> Result<(), ExportError> {
        if let Some(transport) = self.transports.get(self.detected_index.load(Ordering::Relaxed)) {
            return self.send_request(transport, export).await;
        }
        let (mut causes, mut is_retryable) = (Vec::new(), false);
        for (index, transport) in self.transports.iter().enumerate() {
            let Err(error) = self.send_request(transport, export).await else {
                self.detected_index.store(index, Ordering::Relaxed);
                return Ok(());
            };
            let protocol_name = if transport.0 == Protocol::Grpc { "gRPC" } else { "HTTP" };
            causes.push(format!("over {protocol_name}, {error}"));
            is_retryable |= error.is_retryable;
        }
        Err(ExportError { cause: causes.join("; "), is_retryable })
    }

    async fn send_request(
        &self,
        (protocol, client): &(Protocol, Client),
        export: &Bytes,
    ) -> Result<(), ExportError> {
        let request = self.build_request(*protocol, client, export.clone())?;
        let exchange = timeout(self.settings.timeout, read_response(request)).await;
        let (status, headers) =
            exchange.map_err(|_| ExportError::permanent("the request timed out"))??;
        if !status.is_success() {
            let is_retryable = matches!(status.as_u16(), 429 | 502..=504);
            return Err(ExportError { cause: format!("the status was {status}"), is_retryable });
        }
        if *protocol != Protocol::Grpc {
            return Ok(());
        }
        match Status::from_header_map(&headers).map_or(Code::Unknown, |status| status.code()) {
            Code::Ok => Ok(()),
            code => Err(ExportError {
                cause: format!("the status was {}", get_code_name(code)),
                is_retryable: matches!(code, Code::Unavailable | Code::ResourceExhausted),
            }),
        }
    }

    fn build_request(
        &self,
        protocol: Protocol,
        client: &Client,
        mut body: Bytes,
    ) -> Result<RequestBuilder, ExportError> {
        let CollectorSettings { url, headers, is_gzip, .. } = &self.settings;
        if protocol == Protocol::HttpJson {
            let export = ExportTraceServiceRequest::decode(body).map_err(ExportError::permanent)?;
            body = serde_json::to_vec(&export).map_err(ExportError::permanent)?.into();
        }
        if *is_gzip {
            let mut compressed = Vec::new();
            let mut encoder = GzEncoder::new(&body[..], Compression::fast());
            encoder.read_to_end(&mut compressed).map_err(ExportError::permanent)?;
            body = compressed.into();
        }
        let (request, encoding_header) = match protocol {
            Protocol::Grpc => {
                let prefix = build_prefix(u8::from(*is_gzip), body.len());
                body = [&prefix[..], &body].concat().into();
                let request = client.post(url.join(TRACES_METHOD).map_err(ExportError::permanent)?);
                let request = request.header(CONTENT_TYPE, "application/grpc");
                (request.header(TE, "trailers"), "grpc-encoding")
            }
            _ => {
                let is_json = protocol == Protocol::HttpJson;
                let media_type =
                    if is_json { "application/json" } else { "application/x-protobuf" };
                (client.post(url.clone()).header(CONTENT_TYPE, media_type), "content-encoding")
            }
        };
        let request = if *is_gzip { request.header(encoding_header, "gzip") } else { request };
        Ok(request.headers(headers.clone()).body(body))
    }
}

/// Returns the HTTP status, and the headers together with the trailers.
async fn read_response(request: RequestBuilder) -> Result<(StatusCode, HeaderMap), ExportError> {
    let response = request.send().await;
    let response =
        response.map_err(|error| ExportError::retryable(format_chain(&error.without_url())))?;
    let (mut head, body) = http::Response::from(response).into_parts();
    let body = Limited::new(body, MAX_RESPONSE_BYTES).collect().await;
    let body =
        body.map_err(|_| ExportError::permanent("the response was incomplete or too large"))?;
    head.headers.extend(body.trailers().cloned().unwrap_or_default());
    Ok((head.status, head.headers))
}

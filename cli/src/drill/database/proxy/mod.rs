//! Relays one connection from the receiver to PostgreSQL.
//!
//! The receiver's side is plaintext on loopback, and the server's side has the TLS that the
//! database's URL requires. The receiver authenticates itself to the server, through the proxy.

mod tracker;

use std::{io, sync::Arc, time::Duration};

use bytes::{BufMut, Bytes, BytesMut};
use hookproof_sender::PostgresConfig;
use parking_lot::Mutex;
use postgres_protocol::message::backend::Header;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufWriter, split},
    net::TcpStream,
    sync::SetOnce,
    time::sleep,
};

use self::tracker::Tracker;
use super::monitor::{FaultTrigger, LogEntry, Monitor};

const HEADER_SIZE: usize = 5;
/// The server's own limit.
const MAX_STARTUP_SIZE: u32 = 10_000;
/// The codes of SSLRequest and GSSENCRequest.
const ENCRYPTION_REQUESTS: [u32; 2] = [80_877_103, 80_877_104];
const SASL_REQUEST: [u8; 4] = 10_u32.to_be_bytes();
/// A client that pipelines may never send the Sync that would end a withheld response.
const MAX_WITHHOLDING_DURATION: Duration = Duration::from_secs(1);

struct Relay {
    monitor: Arc<Monitor>,
    tracker: Mutex<Tracker>,
    /// The fault to fire once the server has answered. Until then, the client receives nothing.
    deferred_fault: Mutex<Option<(FaultTrigger, LogEntry)>>,
    is_withholding: SetOnce<()>,
}

/// Returns when either side has closed, or a fault has cut the connection. The server then rolls
/// back any open transaction.
pub async fn relay_connection(
    mut client: TcpStream,
    config: PostgresConfig,
    monitor: Arc<Monitor>,
) -> io::Result<()> {
    client.set_nodelay(true)?;
    let startup = read_startup_message(&mut client).await?;
    let (server_reader, mut server_writer) = split(config.open_stream().await?);
    server_writer.write_all(&startup).await?;
    server_writer.flush().await?;
    let (client_reader, client_writer) = client.split();
    let relay = Relay {
        tracker: Tracker::new(monitor.clone()).into(),
        monitor,
        deferred_fault: Mutex::default(),
        is_withholding: SetOnce::new(),
    };
    let result = tokio::select! {
        result = relay.forward_requests(client_reader, server_writer) => result,
        result = relay.forward_responses(server_reader, client_writer) => result,
        () = async { relay.is_withholding.wait().await; sleep(MAX_WITHHOLDING_DURATION).await } => Ok(()),
    };
    let deferred_fault = relay.deferred_fault.lock().take();
    if let Some((trigger, entry)) = deferred_fault {
        trigger.fire(&relay.monitor, entry).await;
    }
    result
}

/// Declines encryption, and returns the StartupMessage or CancelRequest that follows.
async fn read_startup_message(client: &mut TcpStream) -> io::Result<Vec<u8>> {
    loop {
        let (size, code) = (client.read_u32().await?, client.read_u32().await?);
        if ENCRYPTION_REQUESTS.contains(&code) {
            client.write_all(b"N").await?;
        } else if (8..=MAX_STARTUP_SIZE).contains(&size) {
            let mut message = [size.to_be_bytes(), code.to_be_bytes()].concat();
            message.resize(size as usize, 0);
            client.read_exact(&mut message[8..]).await?;
            return Ok(message);
        } else {
            return Err(io::ErrorKind::InvalidData.into());
        }
    }
}

impl Relay {
    async fn forward_requests(
        &self,
        mut reader: impl AsyncRead + Unpin,
        writer: impl AsyncWrite + Unpin,
    ) -> io::Result<()> {
        let (mut buffer, mut writer) = (BytesMut::new(), BufWriter::new(writer));
        while let Some(message) = read_message(&mut reader, &mut buffer, &mut writer).await? {
            let fault =
                self.tracker.lock().read_client_message(message[0], message.slice(HEADER_SIZE..));
            match fault {
                Some(fault) if fault.0.is_after => {
                    *self.deferred_fault.lock() = Some(fault);
                    let _ = self.is_withholding.set(());
                }
                Some((trigger, entry)) => {
                    // The earlier statements of a pipeline run while this one is held.
                    writer.flush().await?;
                    if trigger.fire(&self.monitor, entry).await {
                        break;
                    }
                }
                None => {}
            }
            writer.write_all(&message).await?;
        }
        Ok(())
    }

    async fn forward_responses(
        &self,
        mut reader: impl AsyncRead + Unpin,
        writer: impl AsyncWrite + Unpin,
    ) -> io::Result<()> {
        let (mut buffer, mut writer) = (BytesMut::new(), BufWriter::new(writer));
        while let Some(message) = read_message(&mut reader, &mut buffer, &mut writer).await? {
            let (tag, body) = (message[0], message.slice(HEADER_SIZE..));
            self.tracker.lock().read_server_message(tag, body.clone());
            if self.is_withholding.initialized() {
                if tag == b'Z' && self.tracker.lock().is_idle() {
                    break;
                }
            } else if tag == b'R'
                && let Some(mechanisms) = body.strip_prefix(&SASL_REQUEST)
            {
                writer.write_all(&build_sasl_request(mechanisms)).await?;
            } else {
                writer.write_all(&message).await?;
            }
        }
        Ok(())
    }
}

/// Returns the next whole message, or `None` at the end of the stream. It flushes `writer` before
/// it waits, so that messages that arrived together leave together.
async fn read_message(
    reader: &mut (impl AsyncRead + Unpin),
    buffer: &mut BytesMut,
    writer: &mut (impl AsyncWrite + Unpin),
) -> io::Result<Option<Bytes>> {
    loop {
        // The length excludes the tag. Both directions have this header.
        let size = Header::parse(buffer)?.map(|header| header.len() as usize + 1);
        if let Some(size) = size.filter(|size| *size <= buffer.len()) {
            return Ok(Some(buffer.split_to(size).freeze()));
        }
        writer.flush().await?;
        buffer.reserve(8192);
        if reader.read_buf(buffer).await? == 0 {
            return Ok(None);
        }
    }
}

/// Omits the mechanisms with channel binding, which a client refuses on a plaintext connection.
fn build_sasl_request(mechanisms: &[u8]) -> Vec<u8> {
    let names =
        mechanisms.split_inclusive(|byte| *byte == 0).filter(|name| !name.ends_with(b"-PLUS\0"));
    let names = names.collect::<Vec<_>>().concat();
    let mut message = vec![b'R'];
    message.put_u32((size_of::<u32>() + SASL_REQUEST.len() + names.len()) as u32);
    message.extend(SASL_REQUEST.iter().chain(&names));
    message
}

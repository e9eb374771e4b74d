//! A DNS server on loopback, for the sender's `--name-server`. A name under `silent.test` gets no
//! response, one under `missing.test` does not exist, and any other has the address 127.0.0.1.

use std::net::Ipv4Addr;

use hickory_resolver::proto::{
    op::{Message, ResponseCode},
    rr::{RData, Record, RecordType},
};
use tokio::{net::UdpSocket, sync::watch};
use tokio_util::task::AbortOnDropHandle;

use crate::timing::with_timeout;

pub struct NameServer {
    /// The flag that makes a sender use this server.
    pub flag: String,
    ignored_count: watch::Receiver<usize>,
    _task: AbortOnDropHandle<()>,
}

impl NameServer {
    pub async fn start() -> Self {
        let socket = UdpSocket::bind("127.0.0.1:0").await.expect("a port is free");
        let flag = format!("--name-server={}", socket.local_addr().expect("the socket is bound"));
        let (counter, ignored_count) = watch::channel(0);
        let task = tokio::spawn(async move {
            let mut buffer = [0; 1500];
            while let Ok((length, client)) = socket.recv_from(&mut buffer).await {
                match build_response(&buffer[..length]) {
                    Some(response) => drop(socket.send_to(&response, client).await),
                    None => counter.send_modify(|count| *count += 1),
                }
            }
        });
        Self { flag, ignored_count, _task: AbortOnDropHandle::new(task) }
    }

    pub async fn wait_for_ignored_queries(&mut self, count: usize) {
        let wait = self.ignored_count.wait_for(|ignored_count| *ignored_count >= count);
        with_timeout("queries under silent.test", wait).await.expect("the server is running");
    }
}

fn build_response(request: &[u8]) -> Option<Vec<u8>> {
    let request = Message::from_vec(request).ok()?;
    let query = request.queries.first()?.clone();
    let name = query.name().to_lowercase().to_ascii();
    if name.ends_with("silent.test.") {
        return None;
    }
    let mut response = Message::response(request.metadata.id, request.metadata.op_code);
    if name.ends_with("missing.test.") {
        response.metadata.response_code = ResponseCode::NXDomain;
    } else if query.query_type() == RecordType::A {
        let address = RData::A(Ipv4Addr::LOCALHOST.into());
        response.add_answer(Record::from_rdata(query.name().clone(), 60, address));
    }
    response.add_query(query);
    response.to_vec().ok()
}

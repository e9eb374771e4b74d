//! Loopback ports for programs that cannot bind port 0.

use std::net::{Ipv4Addr, SocketAddr};

use tokio::net::TcpSocket;

/// A loopback port that is bound but not listening. It refuses connections, and the kernel
/// assigns it to no other test. On Linux a child process can listen on it with `SO_REUSEADDR`.
pub struct ReservedPort {
    pub address: SocketAddr,
    _socket: TcpSocket,
}

impl ReservedPort {
    pub fn bind() -> Self {
        let socket = TcpSocket::new_v4().expect("a socket is available");
        socket.set_reuseaddr(true).expect("SO_REUSEADDR is supported");
        socket.bind((Ipv4Addr::LOCALHOST, 0).into()).expect("a loopback port is free");
        Self { address: socket.local_addr().expect("the socket is bound"), _socket: socket }
    }
}

/// Returns a loopback port that was free at the time of the call.
pub fn find_free_port() -> u16 {
    ReservedPort::bind().address.port()
}

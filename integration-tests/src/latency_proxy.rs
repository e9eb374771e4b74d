//! A TCP proxy on loopback that makes a server seem distant, without limiting bandwidth. It uses
//! threads, because Tokio's timers round up to whole milliseconds.

use std::{
    io::{self, Read, Write},
    net::{Ipv4Addr, Shutdown, TcpListener, TcpStream},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
        mpsc,
    },
    thread,
    time::{Duration, Instant},
};

pub struct LatencyProxy {
    pub port: u16,
    state: Arc<ProxyState>,
}

#[derive(Default)]
struct ProxyState {
    round_trip_time: Duration,
    round_trip_count: AtomicUsize,
    is_closed: AtomicBool,
}

impl LatencyProxy {
    pub fn start(server_port: u16, round_trip_time: Duration) -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).expect("a port is free");
        let port = listener.local_addr().expect("the listener is bound").port();
        let state = Arc::new(ProxyState { round_trip_time, ..ProxyState::default() });
        let proxy = Self { port, state: state.clone() };
        thread::spawn(move || {
            for client in
                listener.incoming().flatten().take_while(|_| !state.is_closed.load(SeqCst))
            {
                let state = state.clone();
                thread::spawn(move || forward_connection(&client, server_port, &state));
            }
        });
        proxy
    }

    /// Counts the times that a client has sent data after receiving some, on all connections.
    pub fn count_round_trips(&self) -> usize {
        self.state.round_trip_count.load(SeqCst)
    }
}

impl Drop for LatencyProxy {
    fn drop(&mut self) {
        self.state.is_closed.store(true, SeqCst);
        // This ends the blocking `accept`.
        let _ = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port));
    }
}

/// Passes each chunk from `source` to `handle_chunk`, until either fails or the stream ends.
fn read_chunks(mut source: &TcpStream, mut handle_chunk: impl FnMut(&[u8]) -> bool) {
    let mut buffer = vec![0; 1 << 16];
    while let Ok(length @ 1..) = source.read(&mut buffer)
        && handle_chunk(&buffer[..length])
    {}
}

/// The whole delay applies to what the client sends.
fn forward_connection(
    mut client: &TcpStream,
    server_port: u16,
    state: &ProxyState,
) -> io::Result<()> {
    let mut server = &TcpStream::connect((Ipv4Addr::LOCALHOST, server_port))?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let (sender, receiver) = mpsc::channel::<(Instant, Vec<u8>)>();
    let has_response = &AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(move || {
            for (due_at, chunk) in receiver {
                thread::sleep(due_at.saturating_duration_since(Instant::now()));
                server.write_all(&chunk)?;
            }
            server.shutdown(Shutdown::Both)
        });
        scope.spawn(move || {
            read_chunks(server, |chunk| {
                has_response.store(true, SeqCst);
                client.write_all(chunk).is_ok()
            });
            client.shutdown(Shutdown::Both)
        });
        read_chunks(client, move |chunk| {
            state.round_trip_count.fetch_add(has_response.swap(false, SeqCst).into(), SeqCst);
            sender.send((Instant::now() + state.round_trip_time, chunk.into())).is_ok()
        });
    });
    Ok(())
}

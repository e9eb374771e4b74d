//! The sender against the fastest durable peer: Redis Streams and a worker with no retries or
//! history. Both sides have 64 producers in the same language, each of which awaits every event.

use std::path::Path;

use hookproof::{Client, ClientOptions};
use hookproof_integration_tests::{
    Process, build_example,
    sender::{SenderFixture, Storage},
    sink::Sink,
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::{
    peer_processes::{RedisServer, post_workload, start_script},
    producer::*,
    statistics::*,
};

const PEER: &str = "Redis Streams";

/// Both systems, each with a new store.
struct Systems {
    sender: SenderFixture,
    redis: RedisServer,
    _worker: Process,
    sink: Sink,
    workload: Workload,
}

impl Systems {
    async fn start(preload: Option<&Path>, delivery_count: usize) -> Self {
        let storage = Storage::new_sled();
        let mut command = storage.build_command();
        let process = Process::start(command.envs(preload.map(|path| ("LD_PRELOAD", path)))).await;
        let redis = RedisServer::start(preload);
        let _worker = start_script("queue.mjs", ["redis-streams", &redis.port, "worker"]).await;
        let sink = Sink::start(None);
        let workload = Workload { delivery_count, ..Workload::for_url(sink.url.clone()) };
        Self {
            sender: SenderFixture::from_process(process, storage),
            redis,
            _worker,
            sink,
            workload,
        }
    }

    /// The runs alternate, so that changes in machine load affect both sides equally.
    async fn compare_rates(
        &self,
        description: &str,
        goal: Option<f64>,
        load: impl AsyncFn(),
        peer_load: impl AsyncFn(),
    ) {
        let (mut rates, mut peer_rates) = (Vec::new(), Vec::new());
        let count = self.workload.delivery_count;
        for _ in 0..=RUN_COUNT {
            rates.push(compute_rate(&collect_timings(&self.sink, count, load()).await));
            peer_rates.push(compute_rate(&collect_timings(&self.sink, count, peer_load()).await));
        }
        // The first run is discarded, because it warms up the JIT compilers.
        let [rate, peer_rate] = [rates, peer_rates].map(|rates| compute_median(rates[1..].into()));
        print_comparison(description, "/s", rate, (PEER, peer_rate), goal);
    }

    /// `mode` is the script's last argument.
    async fn compare_scripts(&self, description: &str, script: &str, mode: &str) {
        let address = self.sender.process.get_address("grpc");
        let producer = start_script(script, ["hookproof", address, mode]).await;
        let peer_producer = start_script(script, ["redis-streams", &self.redis.port, mode]).await;
        let load = async || post_workload(&producer, &self.workload).await;
        let peer_load = async || post_workload(&peer_producer, &self.workload).await;
        self.compare_rates(description, Some(2.0), load, peer_load).await;
    }
}

pub async fn compare_with_redis_streams() {
    let slow_sync = build_example("slow_sync");
    for (description, script, mode, preload, delivery_count) in [
        ("Node, ioredis", "queue.mjs", "producer", None, 20_000),
        ("Node, ioredis, 3 ms more per sync", "queue.mjs", "producer", Some(&*slow_sync), 6000),
        ("asyncio, redis-py", "producer.py", "asyncio", None, 10_000),
        ("asyncio, redis-py, 3 ms more per sync", "producer.py", "asyncio", Some(&slow_sync), 6000),
        ("Python threads, redis-py", "producer.py", "threads", None, 10_000),
    ] {
        let systems = Systems::start(preload, delivery_count).await;
        systems.compare_scripts(description, script, mode).await;
    }

    let systems = Systems::start(None, 20_000).await;
    let Systems { sender, redis, workload, .. } = &systems;
    let peer_load = async || append_to_stream(&redis.port, workload).await;
    let load = async || enqueue_workload(sender, workload).await;
    systems.compare_rates("Rust, one Enqueue per event", Some(3.0), load, &peer_load).await;
    let client = Client::new(sender.process.connect(), ClientOptions::default());
    let load = async || send_workload(&client, workload).await;
    systems.compare_rates("Rust, the kit's Client", Some(3.0), load, &peer_load).await;
}

async fn send_workload(client: &Client, workload: &Workload) {
    let template = build_request_template(workload);
    let payload = build_payload_generator(workload.delivery_count, workload.size);
    let run_producer = async |first: usize| {
        for number in (first..workload.delivery_count).step_by(workload.producers) {
            let mut delivery = client.send(&workload.urls[0], payload(number));
            delivery.request.policy.clone_from(&template.policy);
            delivery.request.signing.clone_from(&template.signing);
            delivery.event_id(generate_event_id(number)).await.expect("the sender accepts it");
        }
    };
    futures_util::future::join_all((0..workload.producers).map(run_producer)).await;
}

/// Keeps one XADD pending for each producer, on one connection, as a multiplexing client does.
async fn append_to_stream(port: &str, workload: &Workload) {
    let mut stream = TcpStream::connect(format!("127.0.0.1:{port}")).await.expect("Redis runs");
    stream.set_nodelay(true).expect("the socket is open");
    let payload = build_payload_generator(workload.delivery_count, workload.size);
    let (mut sent_count, mut line_count) = (0, 0);
    let mut replies = [0; 16 << 10];
    // Each reply is a bulk string, which has two lines.
    while line_count / 2 < workload.delivery_count {
        let mut commands = Vec::new();
        while sent_count < workload.delivery_count.min(line_count / 2 + workload.producers) {
            let (id, body) = (generate_event_id(sent_count), payload(sent_count));
            let head = ["XADD", "hooks", "*", "id", &id, "url", &workload.urls[0], "body"];
            commands.extend(b"*9\r\n");
            for argument in head.map(str::as_bytes).into_iter().chain([&body[..]]) {
                commands.extend(format!("${}\r\n", argument.len()).as_bytes());
                commands.extend(argument);
                commands.extend(b"\r\n");
            }
            sent_count += 1;
        }
        stream.write_all(&commands).await.expect("Redis reads the commands");
        let length = stream.read(&mut replies).await.expect("Redis replies");
        assert!(length > 0, "Redis closed the connection");
        line_count += replies[..length].iter().filter(|byte| **byte == b'\n').count();
    }
}

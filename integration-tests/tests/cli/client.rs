//! The Rust kit's production client, against a sender process.

use std::{collections::BTreeSet, time::Duration};

use bytes::Bytes;
use futures_util::{FutureExt, future::join_all};
use hookproof::{Client, ClientOptions, Dial, Error, Result, v1};
use hookproof_integration_tests::{Receiver, ReservedPort, sender::*};
use opentelemetry::{
    Context,
    trace::{SpanContext, TraceContextExt, TraceFlags},
};
use rustix::process::Signal;
use tonic::Code;

async fn list_event_ids(sender: &SenderFixture) -> Vec<String> {
    sender.list_deliveries(None).await.into_iter().map(|delivery| delivery.event_id).collect()
}

fn create_client(sender: &SenderFixture) -> Client {
    Client::new(sender.process.connect(), ClientOptions::default())
}

fn describe_failure<T>(result: Result<T>) -> Option<(Code, String)> {
    let error = result.err()?;
    let Error::Call(status) = &error else { panic!("{error}") };
    Some((status.code(), error.get_reason().unwrap_or_default()))
}

#[tokio::test]
async fn concurrent_calls_keep_their_order_and_fail_alone_within_the_request_limit() -> Result {
    let sender = SenderFixture::with_flags(&["--max-request", "16KiB"]).await;
    let (client, receiver) = (create_client(&sender), Receiver::with_status(200));
    let send = |index: usize| {
        let url = if index == 7 { "not a URL" } else { &receiver.url };
        let payload = vec![b'a'; if index == 9 { 20_000 } else { 1000 }];
        client.send(url, payload).event_id(index.to_string()).ordering_key("key").into_future()
    };
    let mut expected_ids = Vec::new();
    for (index, result) in join_all((0..300).map(send)).await.into_iter().enumerate() {
        match index {
            7 => assert_eq!(describe_failure(result).unwrap().1, "INVALID_FIELD"),
            9 => assert_eq!(describe_failure(result).unwrap().1, "LIMIT_EXCEEDED"),
            _ => expected_ids.push(result?.event_id),
        }
    }
    assert_eq!(list_event_ids(&sender).await, expected_ids);
    assert!(send(0).await?.duplicate);
    Ok(())
}

#[tokio::test]
async fn each_caller_has_its_own_trace_and_close_cancels_nothing() -> Result {
    let sender = SenderFixture::start().await;
    let (client, receiver) = (create_client(&sender), Receiver::with_status(503));
    let endpoint =
        v1::Endpoint { tenant: "acme".into(), url: receiver.url.clone(), ..Default::default() };
    sender.put_endpoint(endpoint).await?;
    let enter_trace = |number: u128| {
        let (flags, state) = (TraceFlags::SAMPLED, Default::default());
        let span = SpanContext::new(number.into(), 1.into(), flags, false, state);
        Context::new().with_remote_span_context(span).attach()
    };
    let mut send = (enter_trace(1), client.send(&receiver.url, "{}")).1.into_future();
    let mut publish = (enter_trace(2), client.publish("acme", "a", "{}")).1.into_future();
    assert!((&mut send).now_or_never().is_none() && (&mut publish).now_or_never().is_none());
    drop((send, publish));
    client.close().await;

    let deliveries = sender.list_deliveries(None).await;
    let trace_ids: Vec<_> = deliveries.iter().map(|delivery| delivery.trace_id.clone()).collect();
    assert_eq!(trace_ids, [1, 2].map(|number| format!("{number:032x}")));
    assert!(deliveries.iter().all(|delivery| delivery.outcome.is_none()));
    let result = client.send(&receiver.url, "{}").await;
    assert_eq!(describe_failure(result).unwrap().1, "CLIENT_CLOSED");
    Ok(())
}

#[tokio::test]
async fn client_retains_no_payload_of_a_call_that_has_returned() -> Result {
    let sender = SenderFixture::start().await;
    let (client, receiver) = (create_client(&sender), Receiver::with_status(200));
    let payload = Bytes::from(vec![b'a'; 1000]);
    let urls = [&receiver.url, "not a URL"].into_iter().cycle().take(100);
    let results = join_all(urls.map(|url| client.send(url, payload.clone()).into_future())).await;
    assert_eq!(results.into_iter().filter(Result::is_ok).count(), 50);
    assert!(payload.is_unique());
    Ok(())
}

#[tokio::test]
async fn stalled_sender_causes_timeouts_and_a_full_queue() {
    let sender = SenderFixture::start().await;
    let receiver = Receiver::with_status(200);
    let options = ClientOptions { timeout: Duration::from_millis(50), max_queued_bytes: 2000 };
    let client = Client::new(sender.process.connect(), options);
    sender.process.send_signal(Signal::STOP);
    let calls = (0..3).map(|_| client.send(&receiver.url, "{}").into_future());
    let failures: Vec<_> = join_all(calls).await.into_iter().flat_map(describe_failure).collect();
    let timeout = (Code::DeadlineExceeded, String::new());
    let queue_full = (Code::ResourceExhausted, "QUEUE_FULL".into());
    assert_eq!(failures, [timeout.clone(), timeout, queue_full]);
}

#[tokio::test]
async fn calls_that_a_crash_interrupts_are_stored_once_when_repeated() -> Result {
    let port = ReservedPort::bind();
    let address = port.address.to_string();
    let mut sender = SenderFixture::with_flags(&["--listen", &address]).await;
    let (client, receiver) = (Client::connect(&Dial::plain(&address))?, Receiver::with_status(200));
    let run_producer = async |_| {
        let mut event_ids = Vec::new();
        loop {
            match client.send(&receiver.url, "{}").await {
                Ok(delivery) => event_ids.push(delivery.event_id),
                Err(error) => return (event_ids, error.get_event_id().unwrap().to_owned()),
            }
        }
    };
    let crash = async {
        receiver.wait_for_requests(100).await;
        sender.process.kill().await;
    };
    let (results, ()) = tokio::join!(join_all((0..40).map(run_producer)), crash);
    sender.restart().await;

    let mut expected_ids = BTreeSet::new();
    for (event_ids, failed_id) in results {
        expected_ids.extend(event_ids);
        expected_ids.insert(client.send(&receiver.url, "{}").event_id(failed_id).await?.event_id);
    }
    let mut stored_ids = list_event_ids(&sender).await;
    stored_ids.sort();
    assert_eq!(stored_ids, Vec::from_iter(expected_ids));
    Ok(())
}

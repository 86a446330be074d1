//! A peer that has said hello, and then sends any frames. A newline ends each.
#![no_main]

use berth_link::{Event, Link, Role};
use berth_protocol::message::{Hello, Up};
use tokio::io::AsyncWriteExt;

/// As a WebSocket server sends it.
fn message(body: &[u8]) -> Vec<u8> {
    [&[0x82, 127][..], &(body.len() as u64).to_be_bytes(), body].concat()
}

async fn hear(frames: Vec<&[u8]>) -> Result<(), Box<dyn std::error::Error>> {
    let (mut peer, own) = tokio::io::duplex(1 << 20);
    peer.write_all(&message(&serde_json::to_vec(&Hello::ours())?)).await?;
    peer.write_all(&frames.into_iter().flat_map(message).collect::<Vec<_>>()).await?;
    peer.shutdown().await?;
    let (mut link, mut streams) = (Link::<Up, ()>::upgraded(own, Role::Client).await?, Vec::new());
    while let Ok(event) = link.next().await {
        if let Event::Stream(_, stream) = event {
            streams.push(stream);
        }
    }
    for mut stream in streams {
        while stream.reader.next().await.is_some() {}
    }
    Ok(())
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().expect("a runtime");
    runtime.block_on(hear(bytes.split(|byte| *byte == b'\n').collect())).expect("the hello is sound");
});

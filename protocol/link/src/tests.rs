//! On the real clock: with tokio's `test-util`, tests and programs could share no compiled crate that uses tokio.

use berth_protocol::id::AttemptId;
use bytes::Bytes;
use tokio::time::timeout;

use super::*;
use crate::{frame::Frame, stream::WINDOW};

type TestLink = Link<String, String>;
const PURPOSE: Purpose = Purpose::Log { attempt: AttemptId(1) };
const CHUNK: usize = 64 << 10;

async fn pair() -> (TestLink, TestLink) {
    let (near, far) = tokio::io::duplex(4096);
    tokio::try_join!(Link::dial(near), Link::accept(far)).unwrap()
}

async fn open(from: &TestLink, to: &mut TestLink) -> (Stream, Stream) {
    let opened = from.sender().open(&PURPOSE).unwrap();
    let Ok(Event::Stream(PURPOSE, accepted)) = to.next().await else { panic!("no stream arrived") };
    (opened, accepted)
}

#[tokio::test]
async fn an_unread_stream_stops_its_writer_and_nothing_else() {
    let (shim, mut coordinator) = pair().await;
    let (flooding, mut unread) = open(&shim, &mut coordinator).await;
    let mut sent = 0;
    while timeout(SILENCE_LIMIT + HEARTBEAT, flooding.writer.send(vec![7; CHUNK].into())).await.is_ok() {
        sent += CHUNK;
    }
    assert!(sent > 0 && sent <= WINDOW as usize);

    shim.sender().send(&"control".to_owned());
    assert!(matches!(coordinator.next().await, Ok(Event::Message(text)) if text == "control"));
    let (second, mut second_end) = open(&shim, &mut coordinator).await;
    second.writer.send(Bytes::from_static(b"other")).await.unwrap();
    assert_eq!(second_end.reader.next().await.unwrap(), "other");

    let write = async move {
        for _ in 0..100 {
            flooding.writer.send(vec![7; CHUNK].into()).await.unwrap();
        }
    };
    let read = async {
        let mut received = 0;
        while let Some(message) = unread.reader.next().await {
            received += message.len();
        }
        received
    };
    assert_eq!(tokio::join!(write, read).1, sent + 100 * CHUNK);
}

#[tokio::test]
async fn a_control_message_overtakes_queued_data() {
    let (shim, mut coordinator) = pair().await;
    let (sending, mut receiving) = open(&shim, &mut coordinator).await;
    for _ in 0..20 {
        sending.writer.send(vec![0; CHUNK].into()).await.unwrap();
    }
    shim.sender().send(&"urgent".to_owned());
    assert!(matches!(coordinator.next().await, Ok(Event::Message(_))));
    drop(coordinator);
    let mut ahead = 0;
    while receiving.reader.next().await.is_some() {
        ahead += 1;
    }
    assert!(ahead < 20, "all the data went first");
}

#[tokio::test]
async fn a_silent_peer_ends_the_link_and_its_streams() {
    let (near, far) = tokio::io::duplex(1 << 20);
    let mute = async { greet(tokio_tungstenite::accept_async(far).await?).await };
    let (mut link, _mute) = tokio::try_join!(TestLink::dial(near), mute).unwrap();
    let mut stream = link.sender().open(&PURPOSE).unwrap();
    assert!(matches!(link.next().await, Err(Error::Silent)));
    assert_eq!(stream.reader.next().await, None);
    assert!(stream.writer.send(Bytes::new()).await.is_err());
}

#[tokio::test]
async fn a_peer_that_ignores_the_window_is_cut_off() {
    let (shim, mut coordinator) = pair().await;
    let _streams = open(&shim, &mut coordinator).await;
    for _ in 0..=WINDOW as usize / CHUNK {
        shim.sender.shared.send_in_turn(Frame::Data(1, vec![0; CHUNK].into()));
    }
    assert!(matches!(coordinator.next().await, Err(Error::Protocol(_))));
}

#[tokio::test]
async fn a_peer_with_no_common_version_is_refused_by_name() {
    let (near, far) = tokio::io::duplex(4096);
    let future = async {
        let mut socket = tokio_tungstenite::accept_async(far).await.unwrap();
        let hello = Hello { oldest: 90, newest: 99, release: "9.0.0".into(), capabilities: Vec::new() };
        socket.send(Message::text(serde_json::to_string(&hello).unwrap())).await.unwrap();
        socket
    };
    let (dialled, _socket) = tokio::join!(TestLink::dial(near), future);
    assert!(matches!(dialled, Err(Error::Version { peer, .. }) if peer == "9.0.0"));
}

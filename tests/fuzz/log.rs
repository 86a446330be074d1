//! A log's index, its pieces, and the frames of the feed.
#![no_main]

use std::io::Write;

use berth_protocol::{
    feed::Frame,
    log::{Index, Piece},
    time::Timestamp,
};
use bytes::{Bytes, BytesMut};

fn search(bytes: &[u8], wanted: u64) -> std::io::Result<()> {
    let mut file = tempfile::tempfile()?;
    file.write_all(bytes)?;
    let index = Index(file);
    // Or a reader would never get past that offset.
    assert!(index.time_at(wanted)?.1 > wanted || wanted == u64::MAX);
    index.offset_since(Timestamp(wanted)).map(drop)
}

libfuzzer_sys::fuzz_target!(|input: (u64, &[u8])| {
    let (wanted, bytes) = input;
    search(bytes, wanted).expect("any index can be searched");
    if let Some(piece) = Piece::decode(Bytes::copy_from_slice(bytes)) {
        assert_eq!(Piece::decode(piece.encode()).map(|again| again.end()), Some(piece.end()));
    }
    let mut buffer = BytesMut::from(bytes);
    while let Ok(Some(_)) = Frame::decode(&mut buffer) {}
});

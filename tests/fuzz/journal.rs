//! The two-slot files of the journal and the exit record. One that is made anew over anything reads rightly.
#![no_main]

use std::os::unix::fs::FileExt;

use berth_protocol::slots::SlotFile;

fn check(slots: [&[u8]; 2], is_signed: bool) -> std::io::Result<()> {
    let file = tempfile::tempfile()?;
    for (slot, place) in slots.into_iter().zip([0, 8192]) {
        // A checksum is not found by chance.
        let checksum = is_signed.then(|| crc32fast::hash(slot).to_le_bytes());
        file.write_all_at(&[checksum.as_ref().map_or(&[][..], |it| it), slot].concat(), place)?;
    }
    let _ = SlotFile::<serde_json::Value>::open(file.try_clone()?, 1).read();
    SlotFile::create(file.try_clone()?, 1, &serde_json::json!("new"))?;
    assert_eq!(SlotFile::<serde_json::Value>::open(file, 1).read()?, "new");
    Ok(())
}

libfuzzer_sys::fuzz_target!(|input: ([&[u8]; 2], bool)| check(input.0, input.1).expect("a scratch file"));

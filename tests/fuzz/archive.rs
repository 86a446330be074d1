//! The archives of `berth cp`, of which nothing may land outside its folder, and the manifests of uploads.
#![no_main]

use std::{fs, path::Path};

use berth_protocol::{archive, upload::Manifest};

/// A kind, a path and a link's target. The header is made here, since its checksum is not found by chance.
type Entry<'a> = (u8, &'a str, &'a str);

fn header((kind, path, target): Entry) -> [u8; 512] {
    let mut block = [0; 512];
    let mut put = |place: usize, most: usize, text: &[u8]| {
        block[place..][..text.len().min(most)].copy_from_slice(&text[..text.len().min(most)])
    };
    // Only a relative link is made, and within the scratch folder, in case the guard is broken.
    let target = target.trim_start_matches('/').replacen("..", "\u{1}", 2).replace("..", "").replace('\u{1}', "..");
    put(0, 100, path.as_bytes());
    put(100, 57, format!("{0:04}755\0{0:07}\0{0:07}\0{0:011}\0{0:011}\0        {1}", 0, kind % 6).as_bytes());
    put(157, 100, target.as_bytes());
    let checksum = format!("{:06o}\0", block.iter().map(|byte| u32::from(*byte)).sum::<u32>());
    block[148..155].copy_from_slice(checksum.as_bytes());
    block
}

fn unpack(archives: [Vec<Entry>; 2], name: Option<&Path>) -> std::io::Result<()> {
    let scratch = tempfile::tempdir()?;
    let destination = scratch.path().join("a/b/c");
    fs::create_dir_all(&destination)?;
    // The second meets the links of the first.
    for entries in archives {
        let bytes: Vec<_> = entries.into_iter().flat_map(header).chain([0; 1024]).collect();
        let _ = archive::unpack(&bytes[..], name, &destination);
    }
    for folder in destination.ancestors().skip(1).take(3) {
        assert_eq!(fs::read_dir(folder)?.count(), 1, "something has left the folder");
    }
    Ok(())
}

libfuzzer_sys::fuzz_target!(|input: ([Vec<Entry>; 2], bool, &[u8])| {
    unpack(input.0, input.1.then_some(Path::new("a"))).expect("a scratch folder");
    let _ = serde_json::from_slice::<Manifest>(input.2).map(|manifest| manifest.check());
});

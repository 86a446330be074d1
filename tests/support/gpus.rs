//! GPUs in a fake NVML library, which the real nvml-wrapper code loads.

use std::{
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    sync::OnceLock,
};

use super::{Berth, process::tool};

pub fn library() -> &'static Path {
    static LIBRARY: OnceLock<PathBuf> = OnceLock::new();
    LIBRARY.get_or_init(|| {
        let folder = PathBuf::from(env!("CARGO_TARGET_TMPDIR"));
        let (draft, library) = (folder.join(format!("nvml-{}", std::process::id())), folder.join("libnvidia-ml.so.1"));
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fakes/nvml.c");
        tool("cc", &["-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", "-o", draft.to_str().unwrap(), source]);
        std::fs::rename(draft, &library).unwrap();
        library
    })
}

pub fn with_gpus(count: u32) -> Berth {
    let mut berth = Berth::new();
    berth.set("BERTH_NVML_LIBRARY", library());
    berth.set("FAKE_NVML_GPUS", count.to_string());
    berth.set("FAKE_NVML_STATE", berth.out.clone());
    berth
}

pub fn uuid(index: u32) -> String {
    format!("GPU-00000000-0000-0000-0000-{index:012}")
}

/// tests/fakes/nvml.c lists the keys.
pub fn inject(berth: &Berth, card: u32, key: &str, value: impl ToString) {
    let draft = berth.scratch.path().join(format!("{card}.draft"));
    fs::write(&draft, value.to_string()).unwrap();
    fs::rename(draft, berth.out.join(format!("{card}.{key}"))).unwrap();
}

/// Fills a stand-in for `/sys`, `/proc` and `/dev`. Each node is the null device.
pub fn devices(berth: &mut Berth, files: &[(&str, &str)], nodes: &[&str]) -> PathBuf {
    let root = berth.scratch.path().join("root");
    let path = |name: &str| {
        fs::create_dir_all(root.join(name).parent().unwrap()).unwrap();
        root.join(name)
    };
    files.iter().for_each(|(name, text)| fs::write(path(name), format!("{text}\n")).unwrap());
    nodes.iter().for_each(|node| symlink("/dev/null", path(&format!("dev/{node}"))).unwrap());
    berth.set("BERTH_DEVICE_ROOT", &root);
    root
}

//! A home on a disk that can be filled. It takes root.

use std::{fs, io::Write, path::PathBuf, process::Command};

use super::{Berth, process::tool};

/// Detaches when dropped, and goes once the daemons have let go of it.
pub struct SmallDisk(PathBuf);

impl SmallDisk {
    pub fn under(berth: &Berth, size: &str) -> Self {
        let settings = fs::read(berth.home.join("server.yml")).unwrap();
        let disk = Self::at(berth.home.clone(), size);
        fs::write(berth.home.join("server.yml"), settings).unwrap();
        disk
    }

    pub fn at(folder: PathBuf, size: &str) -> Self {
        tool("mount", &["-t", "tmpfs", "-o", &format!("size={size}"), "berth-test", folder.to_str().unwrap()]);
        Self(folder)
    }

    pub fn fill(&self) {
        let mut filler = fs::File::options().append(true).create(true).open(self.0.join("filler")).unwrap();
        while filler.write_all(&[1; 4096]).is_ok() {}
    }

    pub fn free(&self) {
        fs::remove_file(self.0.join("filler")).unwrap();
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", fs::read_to_string(self.0.join("coordinator.log")).unwrap_or_default());
        }
        let _ = Command::new(env!("CARGO_BIN_EXE_berth")).args(["server", "stop"]).env("BERTH_HOME", &self.0).output();
        let _ = Command::new("umount").arg("-l").arg(&self.0).output();
    }
}

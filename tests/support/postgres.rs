//! A PostgreSQL of a test's own, on a Unix socket alone. The store's unit tests use this file too.

use std::{fs, os::unix::process::CommandExt, path::PathBuf, process::Command};

pub struct Postgres(tempfile::TempDir);

/// It refuses to run as root.
const NOBODY: u32 = 65_534;

/// Debian keeps them off the PATH.
fn program(name: &str) -> PathBuf {
    let versions = fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    versions
        .map(|version| version.path().join("bin").join(name))
        .filter(|path| path.exists())
        .max()
        .unwrap_or(name.into())
}

impl Postgres {
    pub fn start() -> Self {
        let server = Self(tempfile::tempdir().unwrap());
        if nix::unistd::geteuid().is_root() {
            std::os::unix::fs::chown(server.0.path(), Some(NOBODY), Some(NOBODY)).unwrap();
        }
        server
            .run("initdb", &["--no-sync", "--auth=trust", "--username=berth", "--encoding=UTF8", "--locale=C", "data"]);
        server.resume();
        server
    }

    fn command(&self, name: &str, arguments: &[&str]) -> Command {
        let mut command = Command::new(program(name));
        command.args(arguments).current_dir(self.0.path());
        if nix::unistd::geteuid().is_root() {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    }

    fn run(&self, name: &str, arguments: &[&str]) -> String {
        let output = self.command(name, arguments).output().unwrap();
        assert!(output.status.success(), "{name}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    pub fn url(&self) -> String {
        format!("postgres://berth@localhost/postgres?host={}", self.0.path().display())
    }

    pub fn resume(&self) {
        let options = format!("-c listen_addresses= -k {}", self.0.path().display());
        self.run("pg_ctl", &["-D", "data", "-l", "log", "-o", &options, "--wait", "start"]);
    }

    /// As a crash would.
    pub fn halt(&self) {
        let _ = self.command("pg_ctl", &["-D", "data", "-m", "immediate", "--wait", "stop"]).output();
    }

    pub fn query(&self, sql: &str) -> String {
        self.run("psql", &["-XAtc", sql, &self.url()]).trim().into()
    }

    pub fn load(&self, dump: &str) {
        fs::write(self.0.path().join("dump.sql"), dump).unwrap();
        self.run("psql", &["-X", "-v", "ON_ERROR_STOP=1", "-f", "dump.sql", &self.url()]);
    }

    pub fn dump(&self) -> String {
        self.run("pg_dump", &[&self.url()])
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        self.halt();
    }
}

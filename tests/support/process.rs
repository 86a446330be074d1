//! Child processes with deadlines, and waiting for a condition.

use std::{
    fs::{self, File},
    os::unix::fs::FileExt,
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use nix::{sys::signal::Signal, unistd::Pid};

/// Only bounds a test that has gone wrong. None measures with it.
pub const PATIENCE: Duration = Duration::from_secs(90);

pub fn within(limit: Duration, mut holds: impl FnMut() -> bool) -> bool {
    let since = Instant::now();
    while !holds() {
        if since.elapsed() > limit {
            return false;
        }
        std::thread::sleep((since.elapsed() / 8).clamp(Duration::from_millis(1), Duration::from_millis(100)));
    }
    true
}

#[track_caller]
pub fn until(what: &str, holds: impl FnMut() -> bool) {
    assert!(within(PATIENCE, holds), "gave up waiting until {what}");
}

pub fn signal(pid: i32, signal: Signal) {
    let _ = nix::sys::signal::kill(Pid::from_raw(pid), signal);
}

/// A line of `/proc/PID/status`, such as `State` or `VmRSS`.
pub fn status(pid: i32, key: &str) -> Option<String> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    Some(status.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(':'))?.trim().into())
}

/// A main thread can be a zombie while the others still hold the process's files.
pub fn is_alive(pid: i32) -> bool {
    status(pid, "State").is_some_and(|state| !state.starts_with(['Z', 'X']))
        || status(pid, "Threads").is_some_and(|count| count != "1")
}

pub fn kill(pid: i32) {
    signal(pid, Signal::SIGKILL);
    until("the process is gone", || !is_alive(pid));
}

/// Those with this text in their command line.
pub fn find(text: &str) -> Vec<i32> {
    let pids = fs::read_dir("/proc").unwrap().flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let command_line =
        |pid| String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default()).into_owned();
    pids.filter(|pid| command_line(*pid).contains(text)).collect()
}

/// Its output goes to files, so it can be looked at any time. Dropping it kills it.
pub struct Running {
    child: Child,
    description: String,
    stdout: File,
    stderr: File,
}

fn contents(file: &File) -> Vec<u8> {
    let mut bytes = vec![0; file.metadata().unwrap().len().try_into().unwrap()];
    file.read_exact_at(&mut bytes, 0).unwrap();
    bytes
}

impl Running {
    pub fn start(command: Command) -> Self {
        Self::start_with(command, |_| {})
    }

    /// `adjust` can give it other files.
    pub fn start_with(mut command: Command, adjust: impl FnOnce(&mut Command)) -> Self {
        let [stdout, stderr] = [(); 2].map(|()| tempfile::tempfile().unwrap());
        command.stdin(Stdio::null()).stdout(stdout.try_clone().unwrap()).stderr(stderr.try_clone().unwrap());
        adjust(&mut command);
        let description =
            format!("{:?} {:.300}", command.get_program(), format!("{:?}", command.get_args().collect::<Vec<_>>()));
        let child = command.spawn().unwrap_or_else(|error| panic!("cannot start {description}: {error}"));
        Self { child, description, stdout, stderr }
    }

    pub fn pid(&self) -> i32 {
        self.child.id().cast_signed()
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    #[track_caller]
    pub fn await_output(&self, ending: &[u8]) {
        until(&format!("the output ends with {:?}", String::from_utf8_lossy(ending)), || {
            contents(&self.stdout).ends_with(ending)
        });
    }

    #[track_caller]
    pub fn await_message(&self, text: &str) {
        until(&format!("it says {text:?}"), || self.messages().contains(text));
    }

    pub fn messages(&self) -> String {
        String::from_utf8_lossy(&contents(&self.stderr)).into()
    }

    pub fn finish(self) -> Finished {
        self.finish_within(PATIENCE)
    }

    /// One that is late has no code.
    pub fn finish_within(mut self, limit: Duration) -> Finished {
        within(limit, || self.has_ended());
        let code = self.child.try_wait().unwrap().and_then(|status| status.code());
        let stderr = String::from_utf8_lossy(&contents(&self.stderr)).into_owned();
        Finished { description: self.description.clone(), code, stdout: contents(&self.stdout), stderr }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub struct Finished {
    description: String,
    pub code: Option<i32>,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

impl Finished {
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(
            self.code,
            Some(code),
            "{}\nstdout: {:.2000}\nstderr: {}",
            self.description,
            self.text(),
            self.stderr
        );
        self
    }

    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(self.stderr.contains(text), "{} did not say {text:?}, but: {}", self.description, self.stderr);
        self
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.stdout).into_owned()
    }
}

#[track_caller]
pub fn tool(program: &str, arguments: &[&str]) -> String {
    let mut command = Command::new(program);
    command.args(arguments);
    Running::start(command).finish().exits(0).text()
}

/// For a program that runs cargo. Cargo tells a test of its package, and ring is built again whenever those variables change.
pub fn builder(program: &str) -> Command {
    let mut command = Command::new(program);
    for (name, _) in std::env::vars() {
        if name == "OUT_DIR" || name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_") {
            command.env_remove(name);
        }
    }
    command
}

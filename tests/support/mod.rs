//! Drives the built programs as a user would, for the tests and the benchmark.

pub mod cloud;
#[allow(dead_code, reason = "the conformance suite uses the rest")]
pub mod cluster;
pub mod disk;
pub mod docker;
pub mod gpus;
pub mod joined;
pub mod lab;
pub mod market;
pub mod people;
pub mod phantoms;
pub mod postgres;
pub mod process;
pub mod registry;
pub mod service;
pub mod site;
pub mod webhook;

use std::{
    ffi::OsString,
    fs::{self, Permissions},
    io::{Read, Write},
    net::TcpStream,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
};

use nix::sys::signal::Signal;
use serde_json::{Value, json};
use tempfile::TempDir;

use self::process::{Finished, Running, signal, until};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Runtime {
    Host,
    Docker,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Daemon {
    Coordinator,
    Shim,
}

/// A home of its own. Dropping it ends its jobs and its daemons.
pub struct Berth {
    pub program: PathBuf,
    pub home: PathBuf,
    /// The commands' current folder. Jobs of either runtime see it as `$OUT`.
    pub out: PathBuf,
    pub env: Vec<(&'static str, OsString)>,
    pub scratch: TempDir,
}

impl Berth {
    /// Offers more CPUs than small machines have, so that jobs run side by side.
    pub fn new() -> Self {
        Self::with_settings("cpu: 8")
    }

    pub fn with_settings(settings: &str) -> Self {
        let scratch = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let (home, out) = (scratch.path().join("home"), scratch.path().join("out"));
        [&home, &out].into_iter().for_each(|folder| fs::create_dir(folder).unwrap());
        fs::set_permissions(&out, Permissions::from_mode(0o777)).unwrap();
        fs::write(home.join("server.yml"), settings).unwrap();
        Self { program: env!("CARGO_BIN_EXE_berth").into(), home, out, env: Vec::new(), scratch }
    }

    pub fn set(&mut self, name: &'static str, value: impl Into<OsString>) {
        self.env.push((name, value.into()));
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(&self.program);
        for name in [
            "BERTH_SERVER",
            "BERTH_TOKEN",
            "BERTH_PROJECT",
            "BERTH_NVML_LIBRARY",
            "BERTH_DEVICE_ROOT",
            "SSH_AUTH_SOCK",
            "SSH_ASKPASS",
        ] {
            command.env_remove(name);
        }
        command
            .args(arguments)
            .current_dir(&self.out)
            .env("BERTH_HOME", &self.home)
            .env("HOME", self.scratch.path())
            .envs(self.env.clone());
        command
    }

    /// A user's script, which finds `berth` on its PATH and stops at the first failure.
    pub fn script(&self, script: &str) -> Running {
        let (own, mut bash) = (self.command(&[]), Command::new("bash"));
        for (name, value) in own.get_envs() {
            if let Some(value) = value {
                bash.env(name, value)
            } else {
                bash.env_remove(name)
            };
        }
        let path = format!("{}:{}", self.program.parent().unwrap().display(), std::env::var("PATH").unwrap());
        bash.args(["-euxo", "pipefail", "-c", script]).current_dir(&self.out).env("PATH", path);
        Running::start(bash)
    }

    pub fn spawn(&self, arguments: &[&str]) -> Running {
        Running::start(self.command(arguments))
    }

    pub fn run(&self, arguments: &[&str]) -> Finished {
        self.spawn(arguments).finish()
    }

    #[track_caller]
    pub fn ok(&self, arguments: &[&str]) -> String {
        self.run(arguments).exits(0).text()
    }

    #[track_caller]
    pub fn json(&self, arguments: &[&str]) -> Value {
        serde_json::from_str(&self.ok(&[arguments, &["--json"]].concat())).unwrap()
    }

    #[track_caller]
    pub fn get(&self, name: &str) -> Value {
        self.json(&["get", name])
    }

    /// Writes the file of a task that runs `script`, with the keys of `more`, and gives its name.
    pub fn task(&self, runtime: Runtime, name: &str, script: &str, more: Value) -> String {
        let out = self.out.to_str().unwrap();
        let mut task = json!({"type": "task", "name": name, "commands": [script], "env": {"OUT": out}});
        match runtime {
            Runtime::Host => task["runtime"] = "host".into(),
            Runtime::Docker => {
                task["image"] = docker::busybox().into();
                task["volumes"] = json!([{"instance_path": out, "path": out}]);
            }
        }
        more.as_object().unwrap().iter().for_each(|(key, value)| task[key] = value.clone());
        let file = format!("{name}.yml");
        fs::write(self.out.join(&file), task.to_string()).unwrap();
        file
    }

    #[track_caller]
    pub fn submit(&self, runtime: Runtime, name: &str, script: &str, more: Value) {
        self.ok(&["apply", "-y", "-d", "-f", &self.task(runtime, name, script, more)]);
    }

    pub fn attach(&self, runtime: Runtime, name: &str, script: &str, more: Value) -> Running {
        self.spawn(&["apply", "-y", "-f", &self.task(runtime, name, script, more)])
    }

    /// A file in `$OUT`, or nothing if there is none.
    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.out.join(name)).unwrap_or_default()
    }

    pub fn touch(&self, name: &str) {
        fs::write(self.out.join(name), "").unwrap();
    }

    #[track_caller]
    pub fn await_file(&self, name: &str) {
        until(&format!("the job makes {name}"), || self.out.join(name).exists());
    }

    /// Starts no daemon, unlike a command.
    #[track_caller]
    pub fn await_status(&self, name: &str, status: &str) {
        until(&format!("{name} is {status}"), || self.api("GET", &format!("/runs/{name}"), "").1["status"] == status);
    }

    /// Null if there is none of that name.
    pub fn host(&self, name: &str) -> Value {
        self.json(&["fleet"]).as_array().unwrap().iter().find(|host| host["name"] == name).cloned().unwrap_or_default()
    }

    #[track_caller]
    pub fn await_host(&self, name: &str, status: &str) {
        until(&format!("{name} is {status}"), || self.host(name)["status"] == status);
    }

    pub fn pid(&self, daemon: Daemon) -> i32 {
        let key = if daemon == Daemon::Shim { "shim_pid" } else { "coordinator_pid" };
        self.json(&["server", "status"])[key].as_i64().unwrap().try_into().unwrap()
    }

    pub fn kill(&self, daemon: Daemon) {
        process::kill(self.pid(daemon));
    }

    fn home_file(&self, name: &str) -> String {
        fs::read_to_string(self.home.join(name)).unwrap_or_default().trim().into()
    }

    pub fn port(&self) -> u16 {
        self.home_file("api.address").parse::<std::net::SocketAddr>().unwrap().port()
    }

    pub fn http(&self, method: &str, path: &str, token: &str, body: impl AsRef<[u8]>) -> (u16, Vec<u8>) {
        http(&self.home_file("api.address"), method, path, token, body.as_ref())
    }

    pub fn token(&self) -> String {
        self.home_file("token")
    }

    /// `path` is within the first project.
    pub fn api(&self, method: &str, path: &str, body: &str) -> (u16, Value) {
        let (status, body) = self.http(method, &format!("/api/v1/projects/main{path}"), &self.token(), body);
        (status, serde_json::from_slice(&body).unwrap_or_default())
    }

    /// `path` is within `/cluster/`.
    pub fn cluster(&self, path: &str, token: &str) -> Value {
        serde_json::from_slice(&self.http("GET", &format!("/api/v1/cluster/{path}"), token, "").1).unwrap()
    }

    pub fn attempt_id(&self, name: &str) -> String {
        self.get(name)["jobs"][0]["attempts"].as_array().unwrap().last().unwrap()["id"].as_str().unwrap().into()
    }

    pub fn spool(&self) -> PathBuf {
        self.home.join("shim/attempts")
    }

    /// The shim lets go of an attempt's folder last of all.
    pub fn is_idle(&self) -> bool {
        is_empty(&self.spool())
    }

    pub fn docker(&self, arguments: &[&str]) -> Finished {
        let mut command = Command::new("docker");
        command.args(arguments).envs(self.env.clone());
        Running::start(command).finish()
    }

    /// The ids of the networks that shims have made.
    pub fn networks(&self) -> Vec<String> {
        self.docker(&["network", "ls", "-q", "--filter", "label=berth.network"])
            .text()
            .lines()
            .map(Into::into)
            .collect()
    }

    pub fn containers(&self) -> Vec<String> {
        let label = format!("label=berth.shim={}", self.home_file("shim/id"));
        self.docker(&["ps", "-aq", "--filter", &label]).exits(0).text().lines().map(Into::into).collect()
    }

    /// No folder, container, CPU or GPU is left held.
    #[track_caller]
    pub fn await_all_released(&self, runtime: Runtime) {
        let reserved = || self.json(&["fleet"])[0]["reserved"].clone();
        until("nothing is reserved", || reserved() == json!({"cpu_millis": 0, "memory_mib": 0, "gpus": []}));
        until("the shim has let go of every attempt", || self.is_idle());
        if runtime == Runtime::Docker {
            assert_eq!(self.containers(), [""; 0]);
        }
    }

    /// Also frees daemons that a test has left frozen.
    fn end_everything(&self) -> Option<()> {
        let json = |arguments| serde_json::from_slice::<Value>(&self.run(arguments).stdout).ok();
        if !self.is_idle() {
            let status = json(&["server", "status", "--json"])?;
            signal(status["shim_pid"].as_i64()?.try_into().ok()?, Signal::SIGCONT);
            for project in json(&["project", "--json"])?.as_array()? {
                let project = project["name"].as_str()?;
                let runs = self.run(&["ps", "--json", "--project", project]).stdout;
                for run in serde_json::from_slice::<Value>(&runs).ok()?.as_array()? {
                    self.run(&["stop", "-x", "-y", "--project", project, run["id"].as_str()?]);
                }
            }
            process::within(process::PATIENCE, || self.is_idle());
        }
        Some(())
    }
}

impl Drop for Berth {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!(
                "coordinator.log:\n{}\nshim.log:\n{}",
                self.home_file("coordinator.log"),
                self.home_file("shim.log")
            );
        }
        // The admin may stop every run.
        self.env.retain(|(name, _)| !["BERTH_SERVER", "BERTH_TOKEN", "BERTH_PROJECT"].contains(name));
        let _ = fs::remove_file(self.home.join("logins.json"));
        self.end_everything();
        self.run(&["server", "stop"]);
    }
}

/// The status is 0 if no answer came.
pub fn http(address: &str, method: &str, path: &str, token: &str, body: &[u8]) -> (u16, Vec<u8>) {
    let exchange = || {
        let mut socket = TcpStream::connect(address).ok()?;
        socket.set_read_timeout(Some(process::PATIENCE)).ok()?;
        let head =
            format!("{method} {path} HTTP/1.0\r\nAuthorization: Bearer {token}\r\nContent-Length: {}", body.len());
        socket.write_all(&[head.as_bytes(), b"\r\n\r\n", body].concat()).ok()?;
        let mut answer = Vec::new();
        socket.read_to_end(&mut answer).ok()?;
        let start = answer.windows(4).position(|window| window == b"\r\n\r\n")? + 4;
        Some((str::from_utf8(answer.get(9..12)?).ok()?.parse().ok()?, answer.split_off(start)))
    };
    exchange().unwrap_or_default()
}

pub fn is_empty(folder: &Path) -> bool {
    fs::read_dir(folder).map_or(true, |mut entries| entries.next().is_none())
}

/// Below the ports that the kernel gives to outgoing connections, and those that a coordinator picks.
pub fn free_port() -> u16 {
    static NEXT: std::sync::atomic::AtomicU16 = std::sync::atomic::AtomicU16::new(0);
    let next = || {
        10_000
            + (u16::try_from(std::process::id() % 90).unwrap() * 100
                + NEXT.fetch_add(1, std::sync::atomic::Ordering::Relaxed))
    };
    std::iter::repeat_with(next).find(|port| TcpStream::connect(("127.0.0.1", *port)).is_err()).unwrap()
}

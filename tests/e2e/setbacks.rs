//! Faults between a job's placement and its start, which cost it no attempt. The shim is frozen as in `crashes`.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::json;

use crate::support::{
    Berth,
    Daemon::Shim,
    Runtime,
    disk::SmallDisk,
    process::{Running, signal, status, tool, until},
};

/// Gives the attached command and the frozen shim.
fn freeze_at(berth: &Berth, runtime: Runtime, step: &str) -> (Running, i32) {
    let shim = berth.pid(Shim);
    fs::write(berth.scratch.path().join(step), "").unwrap();
    let attached = berth.attach(runtime, "a", "echo ran", json!({}));
    until("the step is reached", || status(shim, "State").is_some_and(|state| state.starts_with('T')));
    (attached, shim)
}

fn with_pauses() -> Berth {
    let mut berth = Berth::new();
    let pauses = berth.scratch.path().to_owned();
    berth.set("BERTH_PAUSE_DIR", &pauses);
    berth
}

mod docker {
    use super::*;

    #[test]
    fn a_container_that_is_killed_before_it_has_the_job_is_made_again() {
        let berth = with_pauses();
        let (attached, shim) = freeze_at(&berth, Runtime::Docker, "connected");
        let name = format!("berth-{}", berth.get("a")["jobs"][0]["attempts"][0]["id"].as_str().unwrap());
        tool("docker", &["kill", &name]);
        tool("docker", &["wait", &name]);
        signal(shim, Signal::SIGCONT);
        assert_eq!(attached.finish().exits(0).text(), "ran\n");
        assert_eq!(berth.get("a")["attempts"], 1);
    }
}

mod root {
    use super::*;

    on_both_runtimes!(a_disk_that_fills_during_a_start_is_waited_out);

    fn a_disk_that_fills_during_a_start_is_waited_out(runtime: Runtime) {
        let berth = with_pauses();
        berth.ok(&["ps"]);
        let disk = SmallDisk::at(berth.home.join("shim/attempts"), "512m");
        let (attached, shim) = freeze_at(&berth, runtime, "journalled");
        disk.fill();
        signal(shim, Signal::SIGCONT);
        attached.await_message("No space left");
        disk.free();
        assert_eq!(attached.finish().exits(0).text(), "ran\n");
        assert_eq!(berth.get("a")["attempts"], 1);
    }
}

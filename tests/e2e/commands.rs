//! The commands' own behaviour: questions, Ctrl-C, files, names and output.

use std::{
    fs::{self, File},
    io::{Read, Write},
    os::unix::fs::PermissionsExt,
};

use nix::{
    fcntl::{FcntlArg, OFlag, fcntl},
    sys::signal::Signal,
};
use serde_json::json;

use crate::{
    HOLD,
    support::{
        Berth,
        Runtime::Host,
        process::{Running, signal, until},
    },
};

/// A command with a terminal for stdin and stderr.
struct Dialogue {
    command: Running,
    terminal: File,
}

impl Dialogue {
    fn start(berth: &Berth, arguments: &[&str]) -> Self {
        let pty = nix::pty::openpty(None, None).unwrap();
        fcntl(&pty.master, FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).unwrap();
        let give = |command: &mut std::process::Command| {
            command.stdin(pty.slave.try_clone().unwrap()).stderr(pty.slave);
        };
        Self { command: Running::start_with(berth.command(arguments), give), terminal: pty.master.into() }
    }

    fn answer(&mut self, question: &str, answer: &str) {
        let mut shown = Vec::new();
        until(&format!("it asks {question:?}"), || {
            let _ = self.terminal.read_to_end(&mut shown);
            String::from_utf8_lossy(&shown).contains(question)
        });
        writeln!(self.terminal, "{answer}").unwrap();
    }

    fn interrupt(&mut self, answer: &str) {
        signal(self.command.pid(), Signal::SIGINT);
        self.answer("or detach", answer);
    }
}

#[test]
fn ctrl_c_asks_whether_to_stop_or_detach() {
    let berth = Berth::new();
    let file = berth.task(Host, "a", &format!("trap 'echo saved; exit 5' INT; echo up; {HOLD}"), json!({}));
    let mut first = Dialogue::start(&berth, &["apply", "-f", &file]);
    first.answer("Submit the run?", "y");
    first.command.await_output(b"up\n");
    first.interrupt("d");
    first.command.finish().exits(130);

    let unattended = berth.spawn(&["apply", "-f", &file]);
    unattended.await_output(b"up\n");
    signal(unattended.pid(), Signal::SIGINT);
    unattended.finish().exits(130).says("a goes on");

    let mut last = Dialogue::start(&berth, &["apply", "-f", &file]);
    last.command.await_output(b"up\n");
    last.interrupt("s");
    assert_eq!(last.command.finish().exits(5).text(), "up\nsaved\n");
    assert_eq!(
        berth.json(&["ps", "-a"]).as_array().unwrap().iter().map(|run| &run["status"]).collect::<Vec<_>>(),
        ["stopped"]
    );
}

#[test]
fn without_a_terminal_a_question_is_an_error_that_names_the_flag() {
    let berth = Berth::new();
    let file = berth.task(Host, "a", HOLD, json!({}));
    berth.run(&["apply", "-f", &file]).exits(2).says("starts now on").says("pass -y");
    assert_eq!(berth.ok(&["apply", "-y", "-d", "-f", &file]), "");
    berth.run(&["stop", "a"]).exits(2).says("pass -y");
    assert_eq!(berth.json(&["ps"]).as_array().unwrap().len(), 1);
}

#[test]
fn applying_a_changed_file_replaces_the_run_and_run_refuses_a_taken_name() {
    let berth = Berth::new();
    berth.submit(Host, "a", HOLD, json!({}));
    let first = berth.get("a")["id"].as_str().unwrap().to_owned();
    berth.run(&["run", "-n", "a", "true"]).exits(2).says("a run named a has not finished");
    assert_eq!(berth.attach(Host, "a", "echo second", json!({})).finish().exits(0).text(), "second\n");
    assert_eq!([&berth.get(&first)["status"], &berth.get("a")["status"]], ["stopped", "succeeded"]);
}

#[test]
fn delete_takes_a_finished_run_and_its_output_and_nothing_else() {
    let berth = Berth::new();
    berth.ok(&["run", "-n", "done", "echo", "hi"]);
    berth.submit(Host, "busy", HOLD, json!({}));
    let attempt = berth.attempt_id("done");
    let log = berth.home.join("coordinator/logs").join(&attempt[..2]).join(&attempt);
    berth.run(&["delete", "-y", "done", "busy"]).exits(2).says("nothing was deleted");
    berth.run(&["delete", "-y", "done", "../x"]).exits(2).says("there is no run named \"../x\"");
    assert!(log.exists());
    berth.ok(&["stop", "-y", "busy"]);
    berth.ok(&["delete", "-y", "done", "-f", "busy.yml"]);
    assert!(!log.exists());
    assert_eq!(berth.json(&["ps", "-a"]), json!([]));
}

#[test]
fn a_host_job_runs_in_the_callers_folder_with_their_path_and_exact_arguments() {
    let mut berth = Berth::new();
    berth.ok(&["server", "status"]);
    berth.out = berth.out.join("elsewhere");
    fs::create_dir(&berth.out).unwrap();
    std::os::unix::fs::symlink("/bin/sh", berth.out.join("my-shell")).unwrap();
    berth.set("PATH", berth.out.clone());
    let output = berth.ok(&["run", "--", "my-shell", "-c", "pwd; printf '[%s]' \"$@\"", "", "a b", "", "$HOME", "-d"]);
    assert_eq!(output, format!("{}\n[a b][][$HOME][-d]", berth.out.display()));
    fs::write(berth.out.join("data"), "").unwrap();
    fs::set_permissions(berth.out.join("data"), fs::Permissions::from_mode(0o644)).unwrap();
    berth.run(&["run", "./data"]).exits(126).says("is not executable");
    berth.run(&["run", "-e", "NEVER_SET", "true"]).exits(2).says("-e NEVER_SET=VALUE");
}

#[test]
fn ps_lists_what_is_unfinished_and_watches_for_changes() {
    let berth = Berth::new();
    berth.ok(&["run", "-n", "done", "true"]);
    berth.submit(Host, "busy", HOLD, json!({}));
    let names =
        |table: String| table.lines().map(|line| line.split(' ').next().unwrap().to_owned()).collect::<Vec<_>>();
    assert_eq!(names(berth.ok(&["ps"])), ["NAME", "busy"]);
    assert_eq!(names(berth.ok(&["ps", "-a"])), ["NAME", "busy", "done"]);
    assert!(berth.ok(&["get", "done"]).contains("exited with code 0"));
    let watch = berth.spawn(&["ps", "-w", "--json"]);
    watch.await_output(b"}]\n");
    berth.touch("go");
    watch.await_output(b"\n[]\n");
}

#[test]
fn check_and_completion_need_no_server_and_every_example_is_valid() {
    let berth = Berth::new();
    for example in ["hello.yml", "train.yml", "regression/train.dstack.yml", "regression/train.sky.yaml"] {
        let path = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("examples").join(example);
        fs::write(berth.out.join("normal.yml"), berth.ok(&["check", "-f", path.to_str().unwrap()])).unwrap();
        let again = berth.ok(&["check", "-f", "normal.yml"]);
        assert!(berth.read("normal.yml").lines().all(|line| again.contains(line)), "{again}");
    }
    fs::write(berth.out.join("bad.yml"), "type: task\ncomands: [ls]\n").unwrap();
    for command in ["check", "apply"] {
        berth.run(&[command, "-f", "bad.yml"]).exits(2).says("bad.yml:2:1").says("did you mean `commands`?");
        berth.run(&[command, "bad.yml"]).exits(2).says("bad.yml:2:1");
    }
    berth.run(&["check", "-f", "missing.yml"]).exits(2).says("cannot read missing.yml");
    assert!(berth.ok(&["completion", "bash"]).contains("--priority"));
    assert!(!berth.home.join("coordinator").exists());
}

#[test]
fn the_readmes_example_runs() {
    let example = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/hello.yml");
    assert!(Berth::new().ok(&["apply", "-y", "-f", example]).ends_with("step 3 of 3\n"));
}

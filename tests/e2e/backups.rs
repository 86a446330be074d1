//! `berth server backup` and `restore`

use std::fs;

use serde_json::json;

use crate::{
    HOLD, ending,
    support::{Berth, Runtime::Host, joined::Joined, process::until},
};

const NOTE: &str = "echo $BERTH_RUN_NAME >>$OUT/ran";

#[test]
fn an_older_backup_kills_no_running_job_and_reruns_none_that_has_finished() {
    let berth = Berth::with_settings("cpu: 3");
    let gated = |gate: &str| format!("{NOTE}; until [ -e $OUT/{gate} ]; do sleep 0.05; done");
    let fails_once = format!("{}; [ $BERTH_ATTEMPT = 2 ]", gated("first"));
    berth.submit(
        Host,
        "retried",
        &fails_once,
        json!({"retry": {"on_events": ["error"], "max_attempts": 3}, "resources": {"cpu": 3}}),
    );
    berth.await_status("retried", "running");
    berth.submit(Host, "queued", NOTE, json!({}));
    berth.submit(Host, "many", NOTE, json!({"array": 5, "after": ["queued"]}));
    berth.submit(Host, "long", &gated("last"), json!({"after": ["retried"], "lost_after": "10s"}));
    berth.submit(Host, "not-yet", NOTE, json!({"after": ["long"]}));
    berth.ok(&["server", "backup", "old.tar"]);

    berth.touch("first");
    berth.ok(&["wait", "retried", "many"]);
    berth.await_status("long", "running");
    let outlasts_its_lease =
        format!("{NOTE}; until [ -e $OUT/restored ]; do sleep 0.05; done; sleep 12; touch $OUT/survived; sleep 600");
    berth.submit(Host, "newer", &outlasts_its_lease, json!({"lost_after": "10s"}));
    berth.await_status("newer", "running");
    berth.run(&["server", "restore", "old.tar"]).exits(2).says("berth server stop");
    berth.ok(&["server", "stop"]);
    berth.run(&["server", "restore", "old.tar"]).exits(125).says("--force");
    berth.run(&["server", "restore", "old.tar", "--force"]).exits(0).says("the database that it replaced is in");

    berth.ok(&["wait", "retried", "queued", "many"]);
    berth.await_status("long", "running");
    berth.touch("restored");
    berth.await_file("survived");
    berth.ok(&["fleet", "stop-unknown", "-y", berth.json(&["fleet"])[0]["name"].as_str().unwrap()]);
    berth.touch("last");
    berth.ok(&["wait", "not-yet"]);
    berth.await_all_released(Host);
    let mut ran: Vec<_> = berth.read("ran").lines().map(String::from).collect();
    ran.sort();
    assert_eq!(ran.join(" "), "long many[0] many[1] many[2] many[3] many[4] newer not-yet queued retried retried");
    assert_eq!(
        ["retried", "long"].map(|name| ending(&berth.get(name))),
        [2, 1].map(|attempts| json!(["succeeded", "exited", 0, attempts]))
    );
}

#[test]
fn a_backup_with_its_keys_is_a_whole_coordinator_which_waits_for_its_hosts() {
    let (old, new) = (Berth::new(), Berth::new());
    let _absent = Joined::join(&old, "lab", "absent");
    old.ok(&["secret", "set", "word", "sesame"]);
    old.submit(Host, "a", &format!("echo up; {HOLD}"), json!({"fleets": ["local"]}));
    old.touch("go");
    old.ok(&["wait", "a"]);
    until("its log has arrived", || old.is_idle());
    let (token, file) = (old.token_for("ann", &["--role", "viewer"]), new.out.join("all.tar"));
    old.ok(&["server", "backup", file.to_str().unwrap(), "--with-keys"]);
    old.run(&["server", "backup", file.to_str().unwrap()]).exits(2).says("exists");
    Berth::new().run(&["server", "backup", "none.tar"]).exits(2).says("no coordinator has run");

    let bytes = fs::read(&file).unwrap();
    for (length, cause) in [(100, "not a backup"), (bytes.len() / 2, "cut off")] {
        fs::write(new.out.join("bad.tar"), &bytes[..length]).unwrap();
        new.run(&["server", "restore", "bad.tar"]).exits(125).says(cause);
    }
    new.ok(&["server", "restore", "all.tar"]);
    assert_eq!(new.ok(&["logs", "a"]), "up\n");
    assert_eq!(new.http("GET", "/api/v1/server", &token, "").0, 200);
    let pin = |berth: &Berth| berth.tls_url().split_once('#').unwrap().1.to_owned();
    assert_eq!(pin(&new), pin(&old));

    let waiting = new.spawn(&["run", "-n", "b", "-e", "WORD=${{ secrets.word }}", "printenv", "WORD"]);
    until("it says why it waits", || {
        String::from_utf8_lossy(&new.run(&["why", "b"]).stdout).contains("after a restore")
    });
    new.run(&["fleet"]).says("absent: since the restore nothing is placed");
    new.ok(&["fleet", "drain", "absent"]);
    assert_eq!(waiting.finish().exits(0).text(), "sesame\n");
}

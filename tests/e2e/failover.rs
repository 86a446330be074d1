//! Several coordinators on one PostgreSQL and one object store.

mod postgres {
    use std::fs;

    use nix::sys::signal::Signal;
    use serde_json::json;

    use crate::{
        HOLD, ending,
        support::{
            Berth, Daemon,
            Runtime::Host,
            joined::Joined,
            postgres::Postgres,
            process::{self, until},
            site::{ObjectStore, Site},
        },
    };

    const SINGLES: usize = 200;
    const ITEMS: usize = 800;

    #[test]
    fn a_thousand_jobs_each_run_once_with_their_whole_log_whatever_fails() {
        let mut site = Site::start();
        let (client, ran) = (&site.client, site.client.out.join("ran"));
        let count = || client.read("ran").lines().count();
        let job = format!("echo $BERTH_RUN_NAME >>{}; seq 3; echo $BERTH_RUN_NAME", ran.display());
        let submit = |stage: usize| {
            let (items, singles) = (ITEMS / 4, SINGLES / 4);
            client.script(&format!(
                "berth run -d -n a{stage} --array {items} sh -c '{job}'; for n in $(seq {singles}); do berth run -d -n s{stage}-$n sh -c '{job}'; done"
            ))
        };
        for stage in 0..4 {
            let (before, submitter, epoch) = (count(), submit(stage), site.epoch());
            let (leader, goes_on) = (site.leader(), |more: usize| {
                let now = count();
                until("jobs go on", || count() >= (now + more).min(before + 250));
            });
            let pid = leader.pid(Daemon::Coordinator);
            goes_on(20);
            match stage {
                0 => {
                    process::kill(pid);
                    until("the standby leads", || site.epoch() != epoch);
                    leader.ok(&["ps"]);
                }
                1 => {
                    process::signal(pid, Signal::SIGSTOP);
                    until("the standby leads", || site.epoch() != epoch);
                    process::signal(pid, Signal::SIGCONT);
                }
                2 => {
                    site.database.halt();
                    site.database.resume();
                }
                _ => {
                    site.objects.halt();
                    goes_on(20);
                    site.objects.resume();
                }
            }
            submitter.finish_within(std::time::Duration::from_secs(240)).exits(0);
            while count() < before + 250 {
                goes_on(20);
            }
        }
        until("all have ended, and the host has let go of them", || {
            client.json(&["ps"]) == json!([]) && crate::support::is_empty(&site.host.state.join("attempts"))
        });

        let mut names: Vec<_> = client.read("ran").lines().map(String::from).collect();
        names.sort();
        names.dedup();
        assert_eq!([names.len(), count()], [SINGLES + ITEMS; 2]);
        // From the object store alone.
        for coordinator in &site.coordinators {
            coordinator.ok(&["server", "stop"]);
            let _ = fs::remove_dir_all(coordinator.home.join("coordinator"));
        }
        let reader = &site.coordinators[0];
        reader.ok(&["ps"]);
        for name in names {
            let path = format!("/runs/{}", name.replace('[', "%5B").replace(']', "%5D"));
            assert_eq!(ending(&reader.api("GET", &path, "").1), json!(["succeeded", "exited", 0, 1]), "{name}");
            let log = reader.http("GET", &format!("/api/v1/projects/main{path}/logs"), &reader.token(), "").1;
            assert_eq!(String::from_utf8_lossy(&log), format!("1\n2\n3\n{name}\n"));
        }
    }

    #[test]
    fn a_standby_has_the_leaders_identity_secrets_and_files_and_an_attached_command_goes_on() {
        let site = Site::start();
        let client = &site.client;
        client.ok(&["secret", "set", "word", "sesame-secret"]);
        fs::write(client.out.join("data"), "uploaded").unwrap();
        let show = "cat data; echo ${#WORD}; head -c 20000000 /dev/zero >$BERTH_OUTPUT_DIR/large";
        client.ok(&["run", "-n", "a", "-e", "WORD=${{ secrets.word }}", "sh", "-c", show]);
        until("the outputs have arrived", || client.host("box")["undelivered"] == 0);
        let attached = client.attach(Host, "b", &format!("seq 400000; {HOLD}; seq 400001 800000"), json!({}));
        attached.await_output(b"\n400000\n");
        client.ok(&["server", "rotate-key"]);

        site.leader().kill(Daemon::Coordinator);
        client.touch("go");
        let all: String = (1..=800_000).map(|number| format!("{number}\n")).collect();
        assert!(attached.finish().exits(0).text() == all && client.ok(&["logs", "b"]) == all);
        client.ok(&["cp", "a:large", "fetched"]);
        assert_eq!(fs::metadata(client.out.join("fetched")).unwrap().len(), 20_000_000);
        assert_eq!(client.ok(&["rerun", "a"]), "uploaded13\n");

        let dump = site.database.dump();
        assert!(
            dump.contains("WORD")
                && ["sesame", "PRIVATE KEY", &site.leader().token()].iter().all(|secret| !dump.contains(secret))
        );
        let stranger = Berth::with_settings(&json!({"database": site.database.url()}).to_string());
        stranger.run(&["ps"]).exits(125).says("secrets.key is missing");
    }

    #[test]
    fn a_new_leader_keeps_an_old_upload_that_a_recent_run_had_and_a_wrong_key_is_named_at_the_start() {
        let (database, objects) = (Postgres::start(), ObjectStore::start());
        let mut wrong = objects.settings();
        wrong["options"]["secret_access_key"] = "wrong".into();
        Berth::with_settings(&json!({"storage": wrong}).to_string())
            .run(&["ps"])
            .exits(125)
            .says("cannot use `storage`");

        let settings = |keep: &str| {
            json!({"database": database.url(), "storage": objects.settings(), "keep_uploads": keep}).to_string()
        };
        let berth = Berth::with_settings(&settings("7d"));
        let _host = Joined::join(&berth, "lab", "box");
        let [needed, all] = ["recent", "old"].map(|name| {
            fs::write(berth.out.join(name), name).unwrap();
            berth.ok(&["run", "-n", name, "--files", name, "true"]);
            objects.count("uploads")
        });
        assert!(needed < all);
        // So that it stays recent, however long the test takes.
        database.query("UPDATE runs SET finished_at = finished_at * 2 WHERE name = 'recent'");

        let restart_keeping = |keep| {
            berth.ok(&["server", "stop"]);
            fs::write(berth.home.join("server.yml"), settings(keep)).unwrap();
            berth.ok(&["ps"]);
        };
        restart_keeping("1s");
        until("the later upload is swept", || objects.count("uploads") <= needed);
        restart_keeping("7d");
        berth.ok(&["rerun", "recent"]);
        berth.run(&["rerun", "old"]).says("`keep_uploads` has passed");
    }

    #[test]
    fn a_backup_moves_sqlite_to_postgresql_and_the_object_store_with_its_hosts() {
        let (database, objects) = (Postgres::start(), ObjectStore::start());
        let berth = Berth::with_settings("local_host: false");
        let _host = Joined::join(&berth, "lab", "box");
        berth.ok(&["run", "-n", "old", "sh", "-c", "echo old; echo kept >$BERTH_OUTPUT_DIR/a"]);
        berth.submit(Host, "held", HOLD, json!({}));
        berth.await_status("held", "running");
        until("the outputs have arrived", || berth.host("box")["undelivered"] == 0);
        berth.ok(&["server", "stop"]);
        berth.ok(&["server", "backup", "../all.tar"]);
        fs::remove_dir_all(berth.home.join("coordinator")).unwrap();
        fs::write(
            berth.home.join("server.yml"),
            json!({"database": database.url(), "storage": objects.settings()}).to_string(),
        )
        .unwrap();
        berth.ok(&["server", "restore", "../all.tar"]);

        berth.touch("go");
        berth.ok(&["wait", "held"]);
        berth.ok(&["cp", "old:a", "a"]);
        assert_eq!([berth.ok(&["logs", "old"]), berth.read("a")], ["old\n", "kept\n"]);
        assert_eq!(berth.events(&["--run", "old", "-n", "1"]), ["- succeeded old"]);
        berth.ok(&["server", "backup", "../again.tar"]);
        let other = Berth::with_settings(&json!({"database": database.url()}).to_string());
        other
            .run(&["server", "restore", "--force", berth.out.join("../again.tar").to_str().unwrap()])
            .exits(125)
            .says("stop every one first");
        berth.ok(&["server", "stop"]);
        berth.ok(&["server", "restore", "--force", "../again.tar"]);
        berth.ok(&["delete", "-y", "old"]);
        berth.ok(&["run", "true"]);
    }
}

//! Opens what each version has stored and sent, as tests/fixtures/make kept it.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use berth_link::{Event, Link, Role};
use berth_protocol::message::{Down, Up};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::json;
use tokio::io::AsyncWriteExt;

use crate::support::{Berth, process::tool};

fn fixtures() -> Vec<PathBuf> {
    let all = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures")).unwrap();
    let folders: Vec<_> = all.map(|entry| entry.unwrap().path()).filter(|path| path.is_dir()).collect();
    assert!(!folders.is_empty());
    folders
}

/// With no `members`, all of them.
fn unpack(archive: &Path, folder: &Path, members: &[&str]) {
    let flags = ["--no-same-owner", "-xzf", archive.to_str().unwrap(), "-C", folder.to_str().unwrap()];
    tool("tar", &[&flags, members].concat());
}

fn with_key_and_settings(fixture: &Path) -> Berth {
    let berth = Berth::new();
    unpack(&fixture.join("home.tar.gz"), &berth.home, &["./secrets.key", "./server.yml"]);
    berth
}

/// What every form of a fixture holds.
fn check_the_past(berth: &Berth) {
    assert_eq!(berth.ok(&["logs", "whole"]), "uploaded\n13\n");
    berth.ok(&["cp", "whole:result", "."]);
    assert_eq!(berth.read("result"), "saved\n");
    let array = berth.get("array");
    assert_eq!((&array["items"]["succeeded"], &array["items"]["failed"]), (&json!(1), &json!(1)));
    assert_eq!(berth.get("stopped")["reason"], "stopped_by_user");
    assert_eq!(berth.get("idle")["service"]["version"], 1);
    for (listing, name) in
        [("project", "other"), ("user", "ann"), ("secret", "KEY"), ("volume", "data"), ("event", "empty")]
    {
        assert!(berth.ok(&[listing]).contains(name), "{listing}");
    }
}

#[test]
fn a_home_opens_whole_and_its_shim_delivers_the_result_that_it_had() {
    for fixture in fixtures() {
        let berth = Berth::new();
        unpack(&fixture.join("home.tar.gz"), &berth.home, &[]);
        check_the_past(&berth);
        assert_ne!(berth.json(&["metrics", "measured"])[0]["samples"], json!([]));
        berth.run(&["wait", "pending"]).exits(7);
        assert_eq!(berth.ok(&["logs", "pending"]), "late\n");
        berth.run(&["wait", "waits"]);
        assert_eq!(berth.get("waits")["reason"], "dependency_failed");
        // Its upload and its secret are still of use.
        let spec = berth.get("whole")["spec"].clone();
        let spec = crate::support::market::merged(spec, &json!({"caller": null, "name": "again"}));
        assert_eq!(berth.api("POST", "/runs", &json!({"spec": spec}).to_string()).0, 200);
        assert_eq!(berth.ok(&["logs", "-f", "again"]), "uploaded\n13\n");
    }
}

#[test]
fn a_backup_is_restored() {
    for fixture in fixtures() {
        let berth = with_key_and_settings(&fixture);
        berth.ok(&["server", "restore", fixture.join("backup").to_str().unwrap()]);
        check_the_past(&berth);
    }
}

mod postgres {
    use super::*;
    use crate::support::{postgres::Postgres, site::ObjectStore};

    #[test]
    fn a_database_and_an_object_store_open_whole() {
        for fixture in fixtures() {
            let (database, objects) = (Postgres::start(), ObjectStore::start());
            let berth = with_key_and_settings(&fixture);
            unpack(&fixture.join("site.tar.gz"), &berth.out, &[]);
            database.load(&berth.read("postgres.sql"));
            let folder = berth.out.to_str().unwrap();
            for key in tool("find", &[folder, "-type", "f", "-path", "*/site/*", "-printf", "%P\n"]).lines() {
                let path = format!("berth/{}", key.replace('@', "%40"));
                assert_eq!(objects.put(&path, &["--data-binary", &format!("@{folder}/{key}")]), 200, "{key}");
            }
            let settings = berth.home.join("server.yml");
            let more = format!("database: {}\nstorage: {}\n", database.url(), objects.settings());
            fs::write(&settings, fs::read_to_string(&settings).unwrap() + &more).unwrap();
            check_the_past(&berth);
        }
    }
}

/// The `type` of each message and stream. One that this version does not know is `unknown`.
async fn replay<In: DeserializeOwned + Serialize>(recording: &Path, role: Role) -> BTreeSet<String> {
    let (mut peer, own) = tokio::io::duplex(1 << 20);
    peer.write_all(&fs::read(recording).unwrap()).await.unwrap();
    peer.shutdown().await.unwrap();
    let (mut link, mut kinds) = (Link::<In, ()>::upgraded(own, role).await.unwrap(), BTreeSet::new());
    loop {
        let heard = match link.next().await {
            Ok(Event::Message(message)) => json!(message),
            Ok(Event::Stream(purpose, _)) => json!(purpose),
            Err(error @ (berth_link::Error::Json(_) | berth_link::Error::Protocol(_))) => panic!("{error}"),
            Err(_) => return kinds,
        };
        kinds.insert(heard["type"].as_str().unwrap().into());
    }
}

#[tokio::test]
async fn both_directions_of_a_link_are_understood() {
    for fixture in fixtures() {
        let mut kinds = replay::<Up>(&fixture.join("link-up"), Role::Server).await;
        kinds.extend(replay::<Down>(&fixture.join("link-down"), Role::Client).await);
        let expected = ["report", "observed", "metrics", "delivered", "log", "upload", "outputs", "desired", "stored"];
        assert!(expected.iter().all(|kind| kinds.contains(*kind)) && !kinds.contains("unknown"), "{kinds:?}");
    }
}

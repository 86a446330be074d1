//! dstack's unmodified CLI and Python API. Each test sets a coordinator up, and tests/dstack/scenes.py does the rest.

use std::{fs, time::Duration};

use serde_json::Value;

use crate::support::{
    Berth,
    docker::busybox,
    gpus::{inject, with_gpus},
    market::Market,
};

fn play(berth: &Berth, scene: &str) {
    let folder = env!("CARGO_MANIFEST_DIR");
    let script = format!("TEST_IMAGE={} dstack-python -B {folder}/tests/dstack/scenes.py {scene}", busybox());
    berth.script(&script).finish_within(Duration::from_secs(600)).exits(0);
}

macro_rules! scenes {
    ($($name:ident),*) => {$(
        #[test]
        fn $name() {
            play(&Berth::new(), stringify!($name));
        }
    )*};
}

scenes!(
    a_task_with_files_and_secrets_shows_in_both_clients,
    applying_again_leaves_replaces_or_rolls_out,
    what_berth_will_not_do_is_refused_with_its_own_command,
    the_python_api_submits_follows_and_stops,
    projects_and_fleets_are_imported_from_a_dstack_server
);

#[test]
fn berths_own_runs_fleets_and_volumes_show_in_dstack() {
    let berth = with_gpus(2);
    inject(&berth, 0, "use", 97);
    play(&berth, "berths_own_runs_fleets_and_volumes_show_in_dstack");
}

#[test]
fn repos_arrive_with_their_changes() {
    let (mut berth, own) = (Berth::new(), rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap());
    fs::write(berth.out.join("forge.crt"), own.cert.pem()).unwrap();
    fs::write(berth.out.join("forge.key"), own.signing_key.serialize_pem()).unwrap();
    berth.set("GIT_SSL_CAINFO", berth.out.join("forge.crt"));
    play(&berth, "repos_arrive_with_their_changes");
}

#[test]
fn offers_are_listed_and_grouped() {
    play(&Market::new("lambda").berth, "offers_are_listed_and_grouped");
}

#[test]
fn every_route_wants_a_token_and_answers_nonsense_with_a_message() {
    let berth = Berth::new();
    berth.ok(&["run", "-n", "a", "true"]);
    let routes = include_str!("../../coordinator/dstack-api/src/lib.rs").split(".route(\"").skip(1);
    let bodies = [
        "[",
        r#"{"run_spec": {"configuration": {"type": "task", "resources": 1, "groups": [2], "commands": [3], "gateway": []}, "profile": []}}"#,
        r#"{"plan": {"run_spec": {"configuration": {"type": "task", "image": "i", "registry_auth": 1}}}, "run_name": "a", "within_runs": 1}"#,
    ];
    for route in routes.map(|rest| rest.split('"').next().unwrap()) {
        let path = if route.starts_with("/api") { route.into() } else { format!("/api/project/main{route}") };
        let path = path.replace("{project}", "main").replace("{run}", "a").replace(['{', '}'], "");
        let method = if path.contains("metrics") { "GET" } else { "POST" };
        assert_eq!(berth.http(method, &path, "", "{}").0, 403, "{path}");
        assert_eq!(berth.http(method, &path, "wrong", "{}").0, 403, "{path}");
        for body in bodies {
            let (status, answer) = berth.http(method, &path, &berth.token(), body);
            let answer: Value = serde_json::from_slice(&answer).unwrap();
            assert!(status == 200 || status == 400 && answer["detail"][0]["msg"].is_string(), "{path}: {answer}");
        }
    }
}

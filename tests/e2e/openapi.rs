//! The OpenAPI document, by tools that nobody here wrote.

use std::{fs, time::Duration};

use serde_json::json;

use crate::support::{Berth, Runtime::Host, gpus::with_gpus};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");
const PRELUDE: &str = r#"
PATH="$(dirname "$(openapi-python -c 'import sys; print(sys.executable)')"):$PATH"
field() { berth server status --json | python -c "import json, sys; print(json.load(sys.stdin)['$1'])"; }
url=$(field url) token=$(field token)
"#;

#[test]
fn a_generated_client_submits_a_run_and_follows_it() {
    let script = format!(
        r#"{PRELUDE}
        openapi-python-client generate --url "$url/api/v1/openapi.json" --meta none --output-path berth_client --fail-on-warning >&2
        BERTH_SERVER=$url BERTH_TOKEN=$token PYTHONPATH=. python -B {ROOT}/examples/api/follow.py sh -c 'echo one; echo two; exit 3'"#
    );
    let followed = Berth::new().script(&script).finish_within(Duration::from_secs(300)).exits(3).says("run-1 failed");
    assert_eq!(followed.text(), "one\ntwo\n");
}

/// What it makes up must neither run nor be dialled, so the coordinator has lost its host and has only a loopback of its own.
#[test]
fn schemathesis_finds_no_server_error_and_no_reply_off_its_schema() {
    let berth = with_gpus(2);
    berth.submit(
        Host,
        "done",
        "echo text; touch $BERTH_OUTPUT_DIR/a; exit 1",
        json!({"retry": {"max_attempts": 2}, "resources": {"gpu": 1}}),
    );
    berth.submit(Host, "array", "true", json!({"array": 2}));
    berth.serve("service", json!({}));
    berth.ok(&["stop", "-y", "-x", "service"]);
    berth.run(&["wait", "done", "array", "service"]);
    for command in [
        "volume create data",
        "secret set KEY value",
        "user create ann --role user",
        "fleet token empty",
        "server stop",
    ] {
        berth.ok(&command.split(' ').collect::<Vec<_>>());
    }
    fs::write(berth.home.join("server.yml"), "local_host: false").unwrap();
    // The phase that tries each boundary of each field takes minutes.
    let effort =
        std::env::var("BERTH_EXAMPLES").map_or("-n 10 --phases fuzzing,stateful".into(), |count| format!("-n {count}"));
    let script = format!(
        r#"ip link set lo up; trap 'berth server stop' EXIT; {PRELUDE}
        schemathesis --config-file {ROOT}/tests/schemathesis.toml run "$url/api/v1/openapi.json" -H "Authorization: Bearer $token" {effort}"#
    );
    fs::write(berth.out.join("fuzz"), script).unwrap();
    let report = berth.script("unshare --net bash -eu fuzz").finish_within(Duration::from_secs(3600)).exits(0).text();
    println!("{report}");
    assert!(
        report.contains(" passed")
            && !fs::read_to_string(berth.home.join("coordinator.log")).unwrap().contains("panicked")
    );
}

//! Who may do what: every route for every role, services, and what fleets allow.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::{
    HOLD,
    support::{Berth, Runtime::Host},
};

/// From the least to the most that someone can be, for the project `main`.
const CALLERS: [&str; 6] = ["nobody", "outsider", "viewer", "user", "manager", "admin"];

/// The least caller who gets into each route. A route that is not here must be for admins alone.
/// The run, the user and the token that the paths name are someone else's.
const OPEN_TO: [(&str, &str); 5] = [
    ("nobody", "GET /healthz, GET /login, POST /login, POST /sessions"),
    (
        "outsider",
        "GET /server, GET /hosts, GET /revision, GET /fleets, GET /policies, GET /gateways, GET /users, GET /projects, GET /usage, GET /events, \
         POST /tickets, DELETE /sessions, GET /cluster/hosts, GET /cluster/census, GET /cluster/history, GET /cluster/queue, GET /cluster/services, GET /cluster/runs",
    ),
    (
        "viewer",
        "POST P/offers, GET P/runs, GET R, GET R/wait, GET R/why, GET R/logs, GET R/feed, GET R/outputs, GET R/metrics, GET P/secrets, GET P/volumes",
    ),
    ("user", "POST P/plans, POST P/runs, POST R/rerun, POST P/blobs, POST P/blobs/missing, POST P/volumes"),
    (
        "manager",
        "POST R/stop, DELETE R, PUT P/secrets/{name}, DELETE P/secrets/{name}, DELETE P/volumes/{name}, PUT P/members/{name}, DELETE P/members/{name}",
    ),
];

fn tokens(berth: &Berth) -> [String; 6] {
    berth.ok(&["project", "create", "other"]);
    CALLERS.map(|caller| match caller {
        "nobody" => String::new(),
        "outsider" => berth.token_for(caller, &["--project", "other", "--role", "manager"]),
        role => berth.token_for(&format!("a-{role}"), &["--role", role]),
    })
}

#[test]
fn every_route_lets_in_those_that_it_is_for_and_nobody_else() {
    let berth = Berth::new();
    let tokens = tokens(&berth);
    let rank = |caller| CALLERS.iter().position(|other| *other == caller).unwrap();
    let mut least: BTreeMap<_, _> =
        OPEN_TO.iter().flat_map(|(caller, routes)| routes.split(", ").map(|route| (route, rank(*caller)))).collect();
    let document: Value = serde_json::from_slice(&berth.http("GET", "/api/v1/openapi.json", "", "").1).unwrap();
    for (template, operations) in document["paths"].as_object().unwrap() {
        let short = template.replace("/api/v1", "").replace("/projects/{project}", "P").replace("P/runs/{run}", "R");
        for method in operations.as_object().unwrap().keys().map(|method| method.to_uppercase()) {
            let least = least.remove(&*format!("{method} {short}")).unwrap_or(rank("admin"));
            for (rank, token) in tokens.iter().enumerate() {
                if berth.api("GET", "/runs/a", "").0 == 404 {
                    berth.ok(&["run", "-n", "a", "true"]);
                }
                let path = template
                    .replace("{project}", "main")
                    .replace("{run}", "a")
                    .replace("{name}", "x")
                    .replace("{token}", "x");
                // The body is not valid, so that little is changed by those who get in.
                let (status, body) = berth.http(&method, &path, token, "{");
                let body = String::from_utf8_lossy(&body);
                let is_refused = [401, 403].contains(&status) || status == 404 && body.contains("no project named");
                let is_answered = status != 0 && !body.contains("no_such_route") && !body.contains("wrong_method");
                assert!(
                    is_answered && is_refused == (rank < least),
                    "{method} {path} as {}: {status} {body}",
                    CALLERS[rank]
                );
            }
        }
    }
    assert_eq!(least, BTreeMap::new(), "these routes are not in the document");
}

/// So that the walk above reaches them all.
#[test]
fn every_route_of_the_source_is_in_the_document() {
    let berth = Berth::new();
    berth.ok(&["ps"]);
    let document: Value = serde_json::from_slice(&berth.http("GET", "/api/v1/openapi.json", "", "").1).unwrap();
    let routes = include_str!("../../coordinator/server/src/api.rs").split(".route(\"").skip(1);
    for route in routes.map(|rest| rest.lines().next().unwrap()).filter(|route| !route.contains("openapi.json")) {
        let path = route.split('"').next().unwrap().trim_end_matches('/');
        let paths = &document["paths"];
        let operations = paths.get(path).unwrap_or(&paths[format!("/api/v1/projects/{{project}}{path}")]);
        for method in ["get", "post", "put", "delete", "patch", "any"] {
            assert_eq!(route.contains(&format!("{method}(")), operations.get(method).is_some(), "{method} {path}");
        }
    }
}

#[test]
fn a_project_sees_nothing_of_another() {
    let berth = Berth::with_settings("cpu: 1");
    berth.allow_host_jobs();
    let [ann, bob] = [("ann", "vision"), ("bob", "hidden-project")].map(|(user, project)| {
        berth.ok(&["project", "create", project]);
        berth.colleague(user, &["--project", project, "--role", "manager"])
    });
    bob.ok(&["secret", "set", "hidden-secret", "value"]);
    bob.ok(&["volume", "create", "hidden-volume"]);
    bob.submit(Host, "hidden-run", HOLD, json!({}));
    bob.await_file("up");
    ann.submit(Host, "a", "true", json!({}));
    for command in
        ["ps -a", "why a", "get a", "fleet", "fleet policy", "secret", "volume", "user", "project", "usage", "event"]
    {
        let seen = ann.json(&command.split(' ').collect::<Vec<_>>()).to_string();
        assert!(!seen.contains("hidden") && !seen.contains("bob"), "{command}: {seen}");
    }
    let id = bob.get("hidden-run")["id"].take();
    ann.run(&["logs", id.as_str().unwrap()]).exits(2).says("there is no run");
    ann.run(&["ps", "--project", "hidden-project"]).exits(2).says("there is no project");
    ann.run(&["run", "-e", "A=${{ secrets.hidden-secret }}", "true"]).exits(2).says("is not set");

    berth.run(&["project", "delete", "-y", "hidden-project"]).exits(2).says("hidden-run has not finished");
    bob.touch("go");
    ann.ok(&["wait", "a"]);
    bob.ok(&["volume", "delete", "-y", "hidden-volume"]);
    berth.ok(&["project", "delete", "-y", "hidden-project"]);
    berth.ok(&["project", "create", "hidden-project"]);
    berth.ok(&["project", "grant", "hidden-project", "bob"]);
    assert_eq!([bob.json(&["ps", "-a"]), bob.json(&["secret"])], [json!([]), json!([])]);
    assert_eq!(bob.events(&[]), ["admin created hidden-project", "admin granted bob"]);
}

#[test]
fn a_fleet_allows_nothing_until_an_admin_does_as_the_refusal_says() {
    let berth = Berth::new();
    let ann = berth.colleague("ann", &["--role", "user"]);
    ann.run(&["run", "true"]).exits(2).says("`berth fleet allow local host-jobs --to project:main`");
    ann.run(&["run", "--image", "a", "-v", "/:/host", "true"]).exits(2).says("does not let ann use paths of the host");
    ann.run(&["volume", "create", "a", "--device", "/dev/null"]).exits(2).says("only an admin may");
    berth.ok(&["fleet", "allow", "local", "host-jobs", "--to", "project:main"]);
    berth.kill(crate::support::Daemon::Coordinator);
    berth.await_host(berth.json(&["fleet"])[0]["name"].as_str().unwrap(), "ready");
    assert_eq!(ann.ok(&["run", "echo", "hi"]), "hi\n");

    berth.ok(&["project", "create", "other"]);
    berth.ok(&["fleet", "share", "local", "other"]);
    ann.run(&["run", "true"]).exits(2).says("no fleet is shared with the project main");
    assert_eq!(ann.json(&["fleet"]), json!([]));
    berth.run(&["fleet", "share", "local", "typo"]).exits(2).says("no project named \"typo\"");
}

#[test]
fn a_revoked_token_or_role_ends_the_logs_and_the_shell_that_it_has_open() {
    let berth = Berth::new();
    berth.allow_host_jobs();
    let [ann, bob] = ["ann", "bob"].map(|name| berth.colleague(name, &["--role", "user"]));
    ann.submit(Host, "a", &format!("echo up; {HOLD}"), json!({}));
    let (shell, logs) = (ann.spawn(&["exec", "a", "sh", "-c", "echo up; sleep 600"]), bob.spawn(&["logs", "-f", "a"]));
    [&shell, &logs].iter().for_each(|command| command.await_output(b"up\n"));
    berth.ok(&["token", "revoke", "first", "--user", "ann"]);
    shell.finish().exits(125);
    berth.ok(&["project", "revoke", "main", "bob"]);
    assert!(!logs.finish().text().is_empty());
    assert_eq!(berth.get("a")["status"], "running");
}

#[test]
fn one_user_is_held_to_a_rate_and_the_port_to_its_connections() {
    let berth = Berth::with_settings("max_requests_per_second: 1\nmax_connections: 20");
    let [ann, bob] = ["ann", "bob"].map(|name| berth.token_for(name, &[]));
    let ask = |token: &str| berth.http("GET", "/api/v1/server", token, "");
    let refusal = (0..200).map(|_| ask(&ann)).find(|(status, _)| *status == 429).unwrap().1;
    assert!(String::from_utf8_lossy(&refusal).contains("ann may make 1 requests a second"));
    assert!(ask(&bob).0 == 200 && (0..50).all(|_| ask(&berth.token()).0 == 200));

    let idle = [(); 20].map(|()| std::net::TcpStream::connect(("127.0.0.1", berth.port())).unwrap());
    let (status, refusal) = ask(&berth.token());
    assert!(status == 503 && String::from_utf8_lossy(&refusal).contains("20 connections, which is the limit"));
    drop(idle);
    berth.ok(&["ps"]);
}

mod services {
    use super::*;
    use crate::support::{
        process::until,
        service::{DOMAIN, fetch},
    };

    #[test]
    fn a_service_lets_in_its_projects_members_by_every_way_in() {
        let berth = Berth::new();
        let tokens = tokens(&berth);
        let beside = berth.serve("app", json!({"auth": true, "model": "m"}));
        berth.apply_gateway(json!({})).exits(0);
        let through = berth.serve("far", json!({"auth": true, "model": "m"}));
        let ways = [
            beside,
            format!("http://app.localhost:{}/", berth.port()),
            format!("http://127.0.0.1:{}/proxy/models/main/models", berth.port()),
            through.replace(&format!("far.{DOMAIN}"), &format!("gateway.{DOMAIN}")) + "models",
            through,
        ];
        let status = |url: &str, token: &str, more: &[&str]| {
            fetch(url, &[&["-H", &format!("Authorization: Bearer {token}")], more].concat()).status
        };
        for url in &ways {
            until("the gateway has its routes", || status(url, &tokens[5], &[]) == 200);
            assert_eq!(tokens.each_ref().map(|token| status(url, token, &[])), [401, 403, 200, 200, 200, 200], "{url}");
            let websocket = ["-H", "Connection: upgrade", "-H", "Upgrade: websocket"];
            assert_eq!([0, 1].map(|caller| status(url, &tokens[caller], &websocket)), [401, 403], "{url}");
        }
        berth.ok(&["user", "delete", "-y", "a-viewer"]);
        let brief = berth.ok(&["token", "create", "brief", "--expires-in", "1s"]);
        for url in &ways {
            until("both tokens are refused", || {
                [&tokens[2], brief.trim()].iter().all(|token| status(url, token, &[]) == 401)
            });
        }
    }
}

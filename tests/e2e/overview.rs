//! The routes that look across projects, and the dashboard's sessions, with no browser.

use serde_json::{Value, json};

use crate::support::{Berth, Daemon, phantoms::Phantoms, postgres::Postgres, process::until};

fn submit(berth: &Berth, token: &str, project: &str, mut spec: Value) {
    spec["image"] = "none".into();
    let (status, body) =
        berth.http("POST", &format!("/api/v1/projects/{project}/runs"), token, json!({"spec": spec}).to_string());
    assert_eq!(status, 200, "{}", String::from_utf8_lossy(&body));
}

fn column(list: &Value, pointer: &str) -> Vec<String> {
    list.as_array().unwrap().iter().map(|item| item.pointer(pointer).unwrap().as_str().unwrap_or("-").into()).collect()
}

/// With more runs than count as few, so that each way of choosing an index is taken.
fn searches_agree_with_the_whole_list(settings: Value) {
    let berth = Berth::with_settings(
        &crate::support::market::merged(json!({"local_host": false, "max_requests_per_second": 100_000}), &settings)
            .to_string(),
    );
    let (_hosts, admin) = (Phantoms::join(&berth, "sim", 2), berth.token());
    berth.ok(&["project", "create", "other"]);
    let ann = berth.token_for("ann", &["--project", "other"]);
    std::thread::scope(|scope| {
        for lane in 0..8 {
            let (berth, ann, admin) = (&berth, &ann, &admin);
            scope.spawn(move || {
                for number in (lane..1200).step_by(8) {
                    let spec = json!({"name": format!("Job_{}", number * 7 % 1200), "env": {"EXIT": if number % 13 == 0 { "3" } else { "0" }}});
                    if number % 11 == 0 { submit(berth, ann, "other", spec) } else { submit(berth, admin, "main", spec) }
                }
            });
        }
    });
    submit(&berth, &admin, "main", json!({"name": "jobs", "array": {"count": 5}}));
    until("all have ended", || berth.cluster("runs?status=queued,starting,running", &admin)["runs"] == json!([]));
    let all = |query: &str, token: &str| {
        let mut page = berth.cluster(&format!("runs?limit=700&{query}"), token);
        let first = page["runs"].as_array().unwrap_or_else(|| panic!("{query}: {page}")).clone();
        let Some(next) = page["next"].as_str() else { return first };
        page = berth.cluster(&format!("runs?limit=700&{query}&after={next}"), token);
        let back =
            berth.cluster(&format!("runs?limit=700&{query}&before={}", page["previous"].as_str().unwrap()), token);
        assert!(back["runs"] == json!(first) && back["previous"].is_null() && page["next"].is_null(), "{query}");
        [first, page["runs"].as_array().unwrap().clone()].concat()
    };
    let (newest_first, text) = (all("", &admin), |run: &Value, key: &str| run[key].as_str().unwrap().to_owned());
    assert_eq!((newest_first.len(), &newest_first[0]["items"]["succeeded"]), (1201, &json!(5)));
    type Case<'a> = (&'a str, &'a dyn Fn(&Value) -> bool);
    let filters: [Case; 7] = [
        ("", &|_| true),
        ("status=failed", &|run| run["exit_code"] == 3),
        ("status=succeeded&user=admin&project=main", &|run| run["exit_code"] != 3 && run["user"] == "admin"),
        ("status=failed,succeeded&user=ann", &|run| run["user"] == "ann"),
        ("search=OB_", &|run| run["name"] != "jobs"),
        ("search=_11&project=main", &|run| text(run, "name").contains("_11") && run["project"] == "main"),
        ("search=%25", &|_| false),
    ];
    for (filter, passes) in filters {
        let expected: Vec<_> = newest_first.iter().filter(|run| passes(run)).cloned().collect();
        for sort in ["submitted", "cost", "status", "user"] {
            let mut sorted: Vec<_> = expected.iter().rev().cloned().collect();
            sorted.sort_by_key(|run| run[sort].as_str().map(String::from));
            assert!(all(&format!("{filter}&sort={sort}&ascending=true"), &admin) == sorted, "{filter} by {sort}");
        }
        assert_eq!(all(&format!("{filter}&sort=duration"), &admin).len(), expected.len());
    }
    assert_eq!(
        column(&berth.cluster("runs?search=_119&sort=name&limit=2", &admin)["runs"], "/name"),
        ["Job_1199", "Job_1198"]
    );
    assert!(all("", &ann) == all("project=other", &admin));
    assert_eq!(berth.cluster("runs?project=main", &ann)["code"], "no_such_project");
    for query in ["status=done", "after=x", "sort=cost&after=1.x"] {
        assert_eq!(berth.cluster(&format!("runs?{query}"), &admin)["code"], "bad_request");
    }
    let (status, csv) = berth.http("GET", "/runs.csv", &admin, "");
    assert_eq!((status, String::from_utf8(csv).unwrap().lines().count()), (200, 1202));
}

#[test]
fn searches_agree_with_the_whole_list_in_sqlite() {
    searches_agree_with_the_whole_list(json!({}));
}

mod postgres {
    #[test]
    fn searches_agree_with_the_whole_list() {
        let database = super::Postgres::start();
        super::searches_agree_with_the_whole_list(serde_json::json!({"database": database.url()}));
    }
}

#[test]
fn hosts_and_the_queue_are_in_order_and_show_nothing_of_another_project() {
    let berth = Berth::with_settings("local_host: false");
    let (_hosts, admin) = ([Phantoms::join(&berth, "open", 11), Phantoms::join(&berth, "shut", 1)], berth.token());
    berth.ok(&["project", "create", "other"]);
    berth.ok(&["fleet", "share", "shut", "main"]);
    let ann = berth.token_for("ann", &["--project", "other"]);
    let whole = |name: &str, priority: u32| json!({"name": name, "priority": priority, "env": {"HOLD": ""}, "resources": {"gpu": {"count": {"min": 8, "max": 8}}}});
    (0..12).for_each(|number| submit(&berth, &admin, "main", whole(&format!("secret-{number}"), 50)));
    submit(&berth, &admin, "main", json!({"name": "secret-later", "after": ["secret-0"]}));
    submit(&berth, &ann, "other", whole("low", 1));
    submit(&berth, &admin, "main", whole("secret-high", 9));

    let page = berth.cluster("hosts?offset=9&limit=2", &admin);
    assert_eq!(
        (column(&page["hosts"], "/host/name"), &page["total"]),
        (vec!["open-9".into(), "open-10".into()], &json!(12))
    );
    assert_eq!(column(&page["hosts"], "/host/attempts/0/user"), ["admin", "admin"]);
    assert_eq!(column(&berth.cluster("queue", &admin)["runs"], "/run/name"), ["secret-high", "low", "secret-later"]);
    assert_eq!(column(&berth.cluster("queue", &ann)["runs"], "/run/name"), ["low"]);
    assert_eq!([&admin, &ann].map(|token| berth.cluster("census", token)["use"]["gpus_held"].take()), [96.0, 88.0]);
    until("there is a history", || {
        berth.cluster("history", &ann).as_array().unwrap().last().is_some_and(|point| point["use"]["gpus_held"] == 88.0)
    });
    for path in [
        "/",
        "/runs",
        "/runs.csv",
        "/fleets",
        "/hosts/open-3",
        "/hosts/shut-0",
        "/events",
        "/runs/other/low",
        "/api/v1/cluster/hosts",
    ] {
        let (status, page) = berth.http("GET", path, &ann, "");
        let page = String::from_utf8(page).unwrap().replace("named &quot;shut-0", "");
        assert!(
            status == if path.contains("shut") { 404 } else { 200 }
                && !page.contains("secret-")
                && !page.contains("shut"),
            "{path}: {page}"
        );
    }
    berth.ok(&[&["stop", "-y", "secret-later", "secret-high"][..]].concat());
}

#[test]
fn a_session_opens_once_outlives_a_restart_is_no_token_and_ends_with_its_own() {
    let berth = Berth::new();
    let mut ann = Berth::new();
    ann.set("BERTH_TOKEN", berth.token_for("ann", &[]));
    ann.set("BERTH_SERVER", format!("http://127.0.0.1:{}", berth.port()));
    let link = ann.ok(&["dashboard", "--no-browser"]);
    let curl = |flags: &str| {
        berth
            .script(&format!("url=http://127.0.0.1:{}; link='{}'; curl -si {flags}", berth.port(), link.trim()))
            .finish()
            .exits(0)
            .text()
    };
    assert!(!curl("-H 'Sec-Fetch-Site: cross-site' $link").contains("set-cookie"));
    let welcome = curl("-c jar -H 'Sec-Fetch-Site: none' $link");
    assert!(
        welcome.contains("HttpOnly; SameSite=Lax")
            && curl("-H 'Sec-Fetch-Site: none' $link").contains("the link has been used")
    );
    let (cookie, key) = (
        berth.read("jar").split_whitespace().last().unwrap().to_owned(),
        welcome.split("data-key=\"").nth(1).unwrap().split('"').next().unwrap(),
    );

    berth.kill(Daemon::Coordinator);
    berth.ok(&["ps"]);
    assert!(curl("-b jar $url/runs").contains("Sign out <b>ann"));
    assert!(curl("-b jar $url/api/v1/server").starts_with("HTTP/1.1 401"));
    assert_eq!([&cookie, key].map(|secret| berth.http("GET", "/api/v1/server", secret, "").0), [401, 401]);
    let post = |origin: &str, key: &str| {
        curl(&format!("-b jar -H \"Origin: {origin}\" -d 'user=ann&name=new&key={key}' $url/tokens"))[9..12].to_owned()
    };
    assert_eq!([post("$url", &cookie), post("null", key), post("$url", key)], ["403", "403", "200"]);
    berth.ok(&["token", "revoke", "first", "--user", "ann"]);
    assert!(curl("-b jar $url/runs").contains("Sign in to Berth"));
}

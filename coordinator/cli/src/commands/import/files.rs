//! Reads dstack's configs, and writes Berth's files of what they and its server hold.

use std::collections::BTreeSet;

use serde_json::Value;

pub struct Project {
    pub name: String,
    /// Its server's URL, and a token.
    pub login: Option<(String, String)>,
}

pub fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

pub fn text<'a>(holder: &'a Value, key: &str) -> &'a str {
    holder[key].as_str().unwrap_or_default()
}

pub fn projects(user: &Value, server: &Value) -> Vec<Project> {
    let (all, mut seen) = (items(&user["projects"]).chain(items(&server["projects"])), BTreeSet::from([""]));
    let project = |it: &Value| Project {
        name: text(it, "name").into(),
        login: it["url"].as_str().zip(it["token"].as_str()).map(|(url, token)| (url.into(), token.into())),
    };
    all.filter(|it| seen.insert(text(it, "name"))).map(project).collect()
}

/// Those for `server.yml`, and the types of the rest. Berth's belong to no project, so two that differ need names.
pub fn backends(server: &Value) -> (Vec<Value>, BTreeSet<&str>) {
    let (mut seen, mut kept, mut others) = (Vec::<&Value>::new(), Vec::new(), BTreeSet::new());
    for project in items(&server["projects"]) {
        for backend in items(&project["backends"]) {
            let (kind, mut own) = (text(backend, "type"), backend.clone());
            if !berth_server::has_provider(kind) {
                others.insert(kind);
            } else if !seen.contains(&backend) {
                if seen.iter().any(|earlier| earlier["type"] == kind) {
                    own["name"] = format!("{kind}-{}", text(project, "name")).into();
                }
                seen.push(backend);
                kept.push(own);
            }
        }
    }
    (kept, others)
}

fn drop_keys(value: &mut Value) {
    if let Some(keys) = value.as_object_mut() {
        keys.remove("ssh_key");
        keys.values_mut().for_each(drop_keys);
    }
    value.as_array_mut().into_iter().flatten().for_each(drop_keys);
}

/// With no private key, and without dstack's default for `blocks`, which is not Berth's.
pub fn fleet_file(spec: &Value, name: &str) -> String {
    let keys_of = |part: &str| berth_config::pruned(spec[part].clone()).as_object().cloned().unwrap_or_default();
    let mut keys = keys_of("profile");
    keys.retain(|key, _| {
        [
            "backends",
            "regions",
            "availability_zones",
            "instance_types",
            "spot_policy",
            "max_price",
            "idle_duration",
            "reservation",
            "tags",
        ]
        .contains(&key.as_str())
    });
    keys.extend(keys_of("configuration"));
    keys.insert("name".into(), name.into());
    keys.retain(|key, value| key != "blocks" || *value != 1);
    if let Some(ssh) = keys.get_mut("ssh_config") {
        drop_keys(ssh);
        keys.remove("resources");
    }
    berth_config::yaml_of(keys)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_fleets_file_has_no_key_and_no_default() {
        let key = json!({"public": "p", "private": "secret"});
        let ssh = json!({"user": "u", "ssh_key": key, "hosts": ["a", {"hostname": "b", "port": null, "proxy_jump": {"hostname": "j", "ssh_key": key}}]});
        let spec = json!({"configuration": {"type": "fleet", "blocks": 1, "env": {}, "nodes": null, "ssh_config": ssh}, "profile": {"name": "default"}});
        let file = "type: fleet\nname: x\nssh_config:\n  hosts:\n    - a\n    - hostname: b\n      proxy_jump:\n        hostname: j\n  user: u\n";
        assert_eq!(fleet_file(&spec, "x"), file);
    }

    #[test]
    fn backends_that_differ_get_names_and_those_that_agree_are_one() {
        let of = |name, key| json!({"name": name, "backends": [{"type": "lambda", "creds": {"api_key": key}}, {"type": "gcp"}]});
        let server = json!({"projects": [of("a", "1"), of("b", "1"), of("c", "2")]});
        let (kept, others) = backends(&server);
        assert_eq!(kept.iter().map(|it| it["name"].as_str()).collect::<Vec<_>>(), [None, Some("lambda-c")]);
        assert_eq!(others, ["gcp"].into());
    }
}

//! Makes Berth's spec of a `run_spec`, by the reader of users' files.

use std::collections::BTreeMap;

use berth_protocol::{secret, spec::RunSpec, upload::IfExists};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    error::{Error, Result},
    ids::Uuid,
};

/// The client expects its own `run_spec` back, so that is kept in this annotation.
pub const ANNOTATION: &str = "dstack.run_spec";
/// Where dstack puts a repo that `repos` does not name.
const UNNAMED_REPO_PATH: &str = "/workflow";

/// What a `run_spec` says of its files.
#[derive(Deserialize)]
pub struct Sources {
    pub repo_id: Option<String>,
    pub repo_data: Option<RepoData>,
    pub repo_code_hash: Option<String>,
    repo_dir: Option<String>,
    #[serde(default)]
    pub file_archives: Vec<Archive>,
}

#[derive(Deserialize)]
#[serde(tag = "repo_type", rename_all = "lowercase")]
pub enum RepoData {
    Remote {
        repo_branch: Option<String>,
        repo_hash: Option<String>,
    },
    /// Files that a program has made up, if any.
    Virtual,
}

#[derive(Deserialize)]
pub struct Archive {
    pub id: Uuid,
    pub path: String,
}

pub struct Wish {
    /// With no uploads yet.
    pub spec: RunSpec,
    pub sources: Sources,
    pub repo_place: (String, IfExists),
    /// The `run_spec` as it is kept and shown.
    pub kept: Value,
}

/// `env` is the user's own, so only what is around it is looked into.
fn drop_nulls(value: &mut Value) {
    match value {
        Value::Object(keys) => {
            keys.retain(|_, value| !value.is_null());
            keys.iter_mut().filter(|(key, _)| *key != "env").for_each(|(_, value)| drop_nulls(value));
        }
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}

/// The client fills its defaults in. They are for choosing a machine to rent, and a job must not reserve them.
fn drop_defaults(holder: &mut Value) {
    let Some(resources) = holder.get_mut("resources").and_then(Value::as_object_mut) else { return };
    let defaults = json!({
        "cpu": {"count": {"min": 2}}, "memory": {"min": 8.0}, "disk": {"size": {"min": 100.0}}, "gpu": {"count": {"min": 0}},
    });
    resources.retain(|key, value| defaults[key] != *value);
    // As `dstack offer` asks for anything.
    let nothing = json!({"cpu": {"count": {"min": 0}}, "memory": {"min": 0.0}, "disk": {"size": {"min": 0.0}}});
    resources.retain(|key, value| nothing[key] != *value);
    if resources.is_empty() {
        holder.as_object_mut().map(|keys| keys.remove("resources"));
    }
}

/// The client has filled in what it could, and has turned `$${{` into `${{`.
fn keep_literal(holder: &mut Value) {
    for command in holder.get_mut("commands").and_then(Value::as_array_mut).into_iter().flatten() {
        *command = command.as_str().map_or(Value::Null, |text| berth_config::escaped(text).into());
    }
}

/// The file that the user could have written for it.
fn file_of(run_spec: &Value) -> Value {
    let (mut keys, mut profile) = (run_spec["configuration"].clone(), run_spec["profile"].clone());
    [&mut keys, &mut profile].into_iter().for_each(drop_nulls);
    for (key, value) in profile.as_object().into_iter().flatten() {
        if keys.get(key).is_none() && key != "name" && key != "default" {
            keys[key] = value.clone();
        }
    }
    if run_spec["run_name"].is_string() {
        keys["name"] = run_spec["run_name"].clone();
    }
    if let Some(name) = keys["gateway"].get("name").cloned() {
        keys["gateway"] = name;
    }
    for change in [drop_defaults, keep_literal] {
        change(&mut keys);
        keys.get_mut("groups").and_then(Value::as_array_mut).into_iter().flatten().for_each(change);
    }
    keys
}

/// A registry's, where it is given as it is and not by a secret's name.
pub fn password(spec: &RunSpec) -> Option<&str> {
    let text = &spec.registry_auth.as_ref()?.password.0;
    (!text.is_empty() && secret::names_in(text).is_empty()).then_some(text)
}

/// Without a registry's password, since any member of the project can read it.
fn to_keep(mut run_spec: Value, spec: &RunSpec) -> Value {
    if let Some(password) = password(spec) {
        let keys = &mut run_spec["configuration"];
        keys["registry_auth"]["password"] = "********".into();
        let values = keys.get_mut("env").and_then(Value::as_object_mut).into_iter().flat_map(|env| env.values_mut());
        values.filter(|value| **value == password).for_each(|value| *value = "********".into());
    }
    for part in ["configuration", "profile"] {
        if let Some(keys) = run_spec.get_mut(part).and_then(Value::as_object_mut) {
            keys.retain(|_, value| !value.is_null());
        }
    }
    run_spec
}

pub fn read(run_spec: &Value) -> Result<Wish> {
    let kind = run_spec["configuration"]["type"].as_str().unwrap_or_default();
    if !["task", "service", "dev-environment"].contains(&kind) {
        return Err(Error::new("`run_spec.configuration` must be a task, a service or a dev environment"));
    }
    if run_spec["ssh_key_pub"].is_string() {
        return Err(Error::new(
            "Berth takes no SSH key for a run, since dstack's client cannot attach to it\nhint: leave the key out and pass -d, or use `berth apply -f FILE`",
        ));
    }
    let file = file_of(run_spec).to_string();
    let document =
        berth_config::read_documents("", file.as_bytes()).map_err(|error| Error::new(error.unplaced()))?.remove(0);
    let refusals: Vec<_> =
        document.unmet.iter().filter(|unmet| !unmet.is_hint).map(|unmet| unmet.error.unplaced()).collect();
    if !refusals.is_empty() {
        return Err(Error::new(refusals.join("\n")));
    }
    let given = |(name, value): (String, Option<String>)| match value {
        Some(value) => Ok((name, value)),
        None => Err(Error::new(format!("`env` has no value for {name}; give it one"))),
    };
    let env = document.variables().into_iter().map(given).collect::<Result<BTreeMap<_, _>>>()?;
    let task = document.task(&env, &[]).map_err(Error::new)?;
    let sources =
        Sources::deserialize(run_spec).map_err(|error| Error::new(format!("`run_spec` is not valid: {error}")))?;
    let repo_place = task.repos.first().map_or_else(
        || (sources.repo_dir.clone().unwrap_or(UNNAMED_REPO_PATH.into()), IfExists::Skip),
        |repo| (repo.path.clone(), repo.if_exists),
    );
    let kept = to_keep(run_spec.clone(), &task.spec);
    let spec = RunSpec { annotations: [(ANNOTATION.into(), kept.to_string())].into(), ..task.spec };
    Ok(Wish { spec, sources, repo_place, kept })
}

#[cfg(test)]
mod tests {
    use berth_protocol::resources::{Range, Resources};

    use super::*;

    fn wish(mut keys: Value, profile: Value) -> Result<Wish> {
        keys["type"] = "task".into();
        keys["image"] = "i".into();
        read(&json!({"configuration": keys, "profile": profile}))
    }

    #[test]
    fn only_resources_that_were_chosen_are_reserved() {
        let resources = |gpu| {
            let given = json!({"cpu": {"arch": null, "count": {"min": 2, "max": null}}, "memory": {"min": 8.0, "max": null}, "gpu": gpu});
            wish(json!({"resources": given}), json!(null)).unwrap().spec.resources
        };
        assert_eq!(resources(json!({"name": null, "count": {"min": 0, "max": null}})), Resources::default());
        let gpu = resources(json!({"count": {"min": 2, "max": 2}, "compute_capability": [8, 6]})).gpu.unwrap();
        assert_eq!((gpu.count, gpu.compute_capability), (Range::exactly(2), Some((8, 6))));
    }

    #[test]
    fn a_profile_gives_what_the_configuration_does_not() {
        let profile = json!({"name": "default", "default": false, "max_duration": 5, "stop_duration": 6});
        let spec = wish(json!({"max_duration": 7, "stop_duration": null}), profile).unwrap().spec;
        assert_eq!((spec.name, spec.max_duration, spec.stop_duration), (None, Some(7), 6));
    }

    #[test]
    fn text_arrives_as_it_was_sent() {
        let texts = ["echo ${{ x }}", "null", "~", "é😀\u{7f}\u{85}\u{2028}\t\r\n \\ # \"", "1.10"];
        assert_eq!(wish(json!({"commands": texts}), json!(null)).unwrap().spec.commands, texts);
    }

    #[test]
    fn a_key_that_is_not_carried_out_is_refused_by_name() {
        for (keys, name) in [(json!({"dstack": true}), "`dstack`"), (json!({"newer": 1}), "`newer`")] {
            assert!(wish(keys, json!(null)).err().unwrap().message.contains(name));
        }
    }

    #[test]
    fn a_password_is_not_kept() {
        for password in ["hunter2", "${{ env.P }}"] {
            let keys = json!({"registry_auth": {"username": "u", "password": password}, "env": {"P": "hunter2"}});
            assert!(!wish(keys, json!(null)).unwrap().spec.annotations[ANNOTATION].contains("hunter2"));
        }
    }
}

//! Turns a spec back into a file, with the keys that are not at their defaults.

use berth_protocol::{
    resources::Resources,
    spec::{Dialect, GatewayChoice, MAX_SECONDS, ReplicaGroup, RunSpec, RunType, Service},
    units::show_duration,
};
use serde::Serialize;
use serde_json::{Map, Value, json};

/// The keys that come first, in this order.
const LEADING: [&str; 8] = ["type", "name", "runtime", "image", "env", "entrypoint", "init", "commands"];

fn changed<T: Serialize + Default>(value: &T) -> Map<String, Value> {
    let (Value::Object(mut keys), default) = (json!(value), json!(T::default())) else { return Map::new() };
    keys.retain(|key, value| default[key] != *value);
    keys
}

/// Without nulls and empty lists, at any depth.
pub fn pruned(value: Value) -> Value {
    match value {
        Value::Array(items) => items.into_iter().map(pruned).collect(),
        Value::Object(keys) => {
            let kept = keys.into_iter().map(|(key, value)| (key, pruned(value)));
            Value::Object(kept.filter(|(_, value)| ![json!(null), json!([]), json!({})].contains(value)).collect())
        }
        other => other,
    }
}

fn range(range: &Value, unit: &str) -> Value {
    let bound = |end: &str| range[end].as_f64().map(|number| format!("{number}{unit}")).unwrap_or_default();
    match (bound("min"), bound("max")) {
        (min, max) if min.is_empty() && max.is_empty() => Value::Null,
        (min, max) if min == max => min.parse::<u64>().map_or(min.into(), Value::from),
        (min, max) => format!("{min}..{max}").into(),
    }
}

fn resources(resources: &Resources) -> Value {
    let given = json!(resources);
    let (cpu, gpu) = (&given["cpu"], &given["gpu"]);
    let capability = resources.gpu.as_ref().and_then(|gpu| gpu.compute_capability);
    json!({
        "cpu": if cpu["arch"].is_null() { range(&cpu["count"], "") } else { json!({"arch": cpu["arch"], "count": range(&cpu["count"], "")}) },
        "memory": range(&given["memory"], "GB"),
        "shm_size": resources.shm_size.map(|gb| format!("{gb}GB")),
        "disk": range(&given["disk"]["size"], "GB"),
        "terms": given["terms"],
        "gpu": {
            "vendor": gpu["vendor"],
            "name": gpu["name"],
            "count": gpu.get("share").cloned().unwrap_or_else(|| range(&gpu["count"], "")),
            "memory": range(&gpu["memory"], "GB"),
            "total_memory": range(&gpu["total_memory"], "GB"),
            "compute_capability": capability.map(|(major, minor)| format!("{major}.{minor}")),
        },
    })
}

fn replica_group(group: &ReplicaGroup) -> Value {
    let mut keys = json!(group);
    keys["replicas"] = range(&keys["replicas"], "");
    keys["resources"] = group.resources.as_ref().map(resources).into();
    keys
}

fn service_keys(service: &Service) -> Map<String, Value> {
    let mut keys = changed(service);
    keys.retain(|key, _| key.ends_with("_timeout"));
    keys.extend(changed(&service.access));
    let probe = |probe| Value::Object(changed(probe).into_iter().chain([("type".into(), "http".into())]).collect());
    let limit = |limit: &berth_protocol::spec::RateLimit| {
        let key = limit.header.as_ref().map(|header| json!({"type": "header", "header": header}));
        json!({"prefix": limit.prefix, "rps": limit.rps, "burst": limit.burst, "key": key})
    };
    let mut more = match &service.groups[..] {
        [only]
            if *only
                == (ReplicaGroup { replicas: only.replicas, scaling: only.scaling, ..ReplicaGroup::default() }) =>
        {
            replica_group(only)
        }
        groups => json!({"groups": groups.iter().map(replica_group).collect::<Value>()}),
    };
    more["port"] = service.port.map_or("auto".into(), Value::from);
    more["probes"] = service.probes.iter().map(probe).collect();
    more["rate_limits"] = service.access.rate_limits.iter().map(limit).collect();
    more["model"] = service
        .access
        .model
        .as_ref()
        .map(|it| json!({"name": it.name, "format": "openai", "prefix": it.prefix}))
        .into();
    more["gateway"] = match &service.gateway {
        GatewayChoice::Auto => Value::Null,
        GatewayChoice::Named(name) => name.as_str().into(),
        choice => (*choice == GatewayChoice::Required).into(),
    };
    keys.extend(pruned(more).as_object().cloned().unwrap_or_default());
    keys
}

/// What is left of `${{ … }}` in a spec is either filled in later, or was written as `$${{`.
pub fn escaped(text: &str) -> String {
    let is_reference = |rest: &str| {
        ["secrets.", "dstack.", "groups", "gateway."].iter().any(|name| rest.trim_start().starts_with(name))
    };
    let mut parts = text.split("${{");
    let first = parts.next().unwrap_or_default().to_owned();
    parts.fold(first, |text, rest| format!("{text}{}${{{{{rest}", if is_reference(rest) { "" } else { "$" }))
}

/// As a shell would split it again.
pub fn command_line(words: &[String]) -> Option<String> {
    shlex::try_join(words.iter().map(String::as_str)).ok().filter(|line| !line.is_empty())
}

/// In the forms that dstack takes too. Uploads and arguments have no key.
fn keys_of(spec: &RunSpec) -> Map<String, Value> {
    let mut keys = changed(spec);
    for key in ["terms", "service", "exec", "args", "uploads", "caller", "named_volumes", "commands", "annotations"] {
        keys.remove(key);
    }
    // The coordinator has chosen the image by these.
    let redundant: &[_] = if spec.docker {
        &["image"]
    } else if spec.image.is_some() {
        &["python", "nvcc"]
    } else {
        &[]
    };
    keys.retain(|key, _| !redundant.contains(&key.as_str()));

    let text = |text: &String| if spec.dialect == Dialect::Skypilot { text.clone() } else { escaped(text) };
    let named = spec
        .named_volumes
        .iter()
        .map(|it| json!({"name": it.names, "path": it.path, "read_only": it.read_only.then_some(true)}));
    let group = |group: &berth_protocol::spec::Group| json!({"name": group.name, "nodes": group.nodes, "resources": resources(&group.resources), "commands": group.commands, "ports": group.ports});
    let rewritten = json!({
        "type": spec.kind,
        if spec.kind == RunType::DevEnvironment { "init" } else { "commands" }: spec.commands.iter().map(text).collect::<Value>(),
        "entrypoint": command_line(&spec.exec).as_ref().map(text),
        "env": spec.env.iter().map(|(name, value)| (name.clone(), text(value).into())).collect::<Map<_, _>>(),
        "resources": resources(&spec.resources),
        "alternatives": spec.alternatives.iter().map(resources).collect::<Value>(),
        "groups": spec.groups.iter().map(group).collect::<Value>(),
        "volumes": spec.volumes.iter().map(|path| json!(path)).chain(named).collect::<Value>(),
        "schedule": {"cron": spec.schedule},
        "retry": spec.retry.as_ref().map(|retry| if changed(retry).is_empty() { json!(true) } else { json!(retry) }),
    });
    keys.extend(rewritten.as_object().cloned().unwrap_or_default());
    keys.extend(changed(&spec.terms));
    keys.extend(spec.service.iter().flat_map(service_keys));
    let is_duration = |key: &str| key.ends_with("_duration") || key.ends_with("timeout") || key == "lost_after";
    for (_, value) in keys.iter_mut().filter(|(key, _)| is_duration(key)) {
        *value = value.as_u64().map_or(Value::Null, duration);
    }
    pruned(keys.into()).as_object().cloned().unwrap_or_default()
}

/// With a unit, where one alone says it exactly.
fn duration(seconds: u64) -> Value {
    let short = show_duration(std::time::Duration::from_secs(seconds));
    match short.matches(char::is_alphabetic).count() {
        _ if seconds == MAX_SECONDS => "off".into(),
        1 if crate::shorthand::duration(&short) == Ok(seconds) => short.into(),
        _ => seconds.into(),
    }
}

/// Unquoted where every YAML reader would take it for that text. JSON's quoting is YAML's too.
fn scalar(value: &Value) -> String {
    let is_plain = |text: &&str| {
        text.starts_with(|c: char| c.is_alphanumeric() || "/$_".contains(c))
            && !text.ends_with([' ', ':'])
            && !text.contains(|c: char| c.is_control() || c.is_whitespace() && c != ' ')
            && ![": ", " #"].iter().any(|mark| text.contains(mark))
            && text.parse::<f64>().is_err()
            && !text.eq_ignore_ascii_case("null")
            && crate::dstack::forms::switch(text).is_none()
    };
    value.as_str().filter(is_plain).map_or_else(|| value.to_string(), Into::into)
}

/// What follows a key's colon or an item's dash, whose own line is indented by `indent`.
fn after_mark(value: &Value, indent: &str, is_item: bool) -> String {
    let inner = format!("{indent}  ");
    match value {
        Value::Array(items) => {
            items.iter().map(|item| format!("\n{inner}-{}", after_mark(item, &inner, true))).collect()
        }
        Value::Object(keys) if !keys.is_empty() => {
            let line = |(key, value): (&String, _)| {
                format!("\n{inner}{}:{}", scalar(&key.as_str().into()), after_mark(value, &inner, false))
            };
            let lines: String = keys.iter().map(line).collect();
            if is_item { format!(" {}", lines.trim_start()) } else { lines }
        }
        Value::String(text)
            if text.trim_end().contains('\n')
                && !text.starts_with(char::is_whitespace)
                && !text.ends_with("\n\n")
                && !text.contains(|c: char| c.is_control() && !"\n\t".contains(c)) =>
        {
            let lines: String = text.lines().map(|line| format!("\n{inner}{line}")).collect();
            format!(" {}{lines}", if text.ends_with('\n') { "|" } else { "|-" })
        }
        other => format!(" {}", scalar(other)),
    }
}

pub fn yaml_of(keys: Map<String, Value>) -> String {
    let mut keys: Vec<_> = keys.into_iter().collect();
    keys.sort_by_key(|(key, _)| LEADING.iter().position(|first| first == key).unwrap_or(LEADING.len()));
    keys.iter()
        .map(|(key, value)| format!("{}:{}\n", scalar(&key.as_str().into()), after_mark(value, "", false)))
        .collect()
}

/// What has no key is noted in comments.
pub fn file_of(spec: &RunSpec) -> String {
    let uploads = spec.uploads.iter().map(|upload| format!("# Files were uploaded to {:?}.\n", upload.path));
    let args = (!spec.args.is_empty()).then(|| format!("# Its arguments were {:?}.\n", spec.args));
    std::iter::once(yaml_of(keys_of(spec))).chain(uploads).chain(args).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(file: &str) -> RunSpec {
        let document =
            crate::read_documents("file", file.as_bytes()).unwrap_or_else(|error| panic!("{error}\n{file}")).remove(0);
        let env = document.variables().into_iter().map(|(name, value)| (name, value.unwrap())).collect();
        document.task(&env, &[]).unwrap().spec
    }

    #[test]
    fn a_spec_is_read_back_as_it_was() {
        let files = [
            r#"{name: a, image: i, entrypoint: "python -c 'x: y'", env: {A: "1", B: "", C: "${{ secrets.C }}", D: "no"},
                resources: {cpu: "arm:2..", memory: 512MB..1GB, shm_size: 1GB, disk: 1TB.., gpu: {name: [H100, A100], count: 1..4, compute_capability: 8.0}},
                alternatives: [{gpu: 0.5}], retry: true, max_duration: 90m, stop_duration: off, regions: [r], max_price: 1.5,
                volumes: ["/a:/b:ro", "data:/data"], ports: ["*:80"], array: {matrix: {LR: [0.1, x]}, max_parallel: 2}, after: b}"#,
            r#"{groups: [{nodes: 2, resources: {gpu: 2}, commands: [a]}], retry: {on_events: [error], duration: 1h}, tty: false}"#,
            r#"{runtime: host, commands: ["if a; then\n  b # c\n\nfi\n", "x\ny", " z\n\u001b", "echo $${{ a }}"], schedule: {cron: "0 * * * *"}}"#,
            r#"{type: dev-environment, ide: zed, init: [a], inactivity_duration: 2h}"#,
            r#"{type: service, commands: [a], port: 80, model: m, replicas: 0..3, scaling: {metric: rps, target: 2}, auth: false,
                gateway: false, drain_timeout: 5s, rate_limits: [{rps: 1, key: {type: header, header: X}}]}"#,
            r#"{type: service, port: auto, groups: [{name: g, replicas: 2, commands: [a], resources: {gpu: 1}}]}"#,
        ];
        for spec in files.map(read) {
            assert_eq!(read(&file_of(&spec)), spec, "{}", file_of(&spec));
        }
    }

    #[test]
    fn only_what_was_chosen_is_written() {
        let file =
            "type: task\nname: a\ncommands:\n  - python train.py\nmax_duration: 2h\nresources:\n  memory: 8GB..\n";
        assert_eq!(file_of(&read(file)), file);
    }
}

//! Writes docs/api-reference.md of the OpenAPI document, and checks that it is current.

use std::{collections::BTreeMap, fs};

use serde_json::Value;

use crate::support::Berth;

const HEAD: &str = "# API reference

Written from `GET /api/v1/openapi.json`. [The API](api.md) has the conventions. A field with `?` can be left out, and each route can answer with a
[Problem](#problem).
";

fn entries(map: &Value) -> impl Iterator<Item = (&String, &Value)> {
    map.as_object().into_iter().flatten()
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn words(holder: &Value) -> String {
    let own =
        holder["description"].as_str().or_else(|| items(&holder["oneOf"]).find_map(|it| it["description"].as_str()));
    own.unwrap_or_default().replace('\n', " ").replace('|', "\\|")
}

fn fields(schema: &Value) -> impl Iterator<Item = (String, &Value)> {
    let is_required = |name: &str| items(&schema["required"]).any(|it| it == name);
    entries(&schema["properties"])
        .map(move |(name, field)| (format!("`{name}`{}", if is_required(name) { "" } else { "?" }), field))
}

fn kind(schema: &Value) -> String {
    let joined = |key: &str, show: fn(&Value) -> String, word: &str| {
        items(&schema[key]).map(show).collect::<Vec<_>>().join(word)
    };
    let simple = |name: &Value| match name.as_str().unwrap_or("any") {
        "array" if schema.get("prefixItems").is_some() => format!("pair of {}", joined("prefixItems", kind, " and ")),
        "array" => format!("list of {}", kind(&schema["items"])),
        "object" if schema["additionalProperties"].is_object() => {
            format!("map to {}", kind(&schema["additionalProperties"]))
        }
        "object" => format!(
            "{{{}}}",
            fields(schema).map(|(name, it)| format!("{name}: {}", kind(it))).collect::<Vec<_>>().join(", ")
        ),
        "string" if schema["format"] == "binary" => "bytes".into(),
        other => other.into(),
    };
    match schema["$ref"].as_str().and_then(|path| path.rsplit('/').next()) {
        Some(name) => format!("[{name}](#{})", name.to_lowercase()),
        None if schema.get("enum").is_some() => joined("enum", |it| format!("`{}`", it.as_str().unwrap()), ", "),
        None if schema.get("oneOf").is_some() => joined("oneOf", kind, " or "),
        None if schema.get("allOf").is_some() => joined("allOf", kind, " with "),
        None if schema["type"].is_array() => items(&schema["type"]).map(simple).collect::<Vec<_>>().join(" or "),
        None => simple(&schema["type"]),
    }
}

fn table(title: &str, rows: impl Iterator<Item = [String; 3]>) -> String {
    let rows: String = rows.map(|cells| format!("| {} |\n", cells.join(" | "))).collect();
    if rows.is_empty() { rows } else { format!("\n| {title} | Type | Meaning |\n| --- | --- | --- |\n{rows}") }
}

fn route(method: &str, path: &str, operation: &Value) -> String {
    let body = |holder: &Value| entries(&holder["content"]).next().map(|(_, it)| kind(&it["schema"]));
    let takes = body(&operation["requestBody"]).map(|it| format!("Takes {it}. ")).unwrap_or_default();
    let gives = entries(&operation["responses"]).find(|(status, _)| *status != "default").and_then(|(_, it)| body(it));
    let query = items(&operation["parameters"]).filter(|it| it["in"] == "query");
    let query = query.map(|it| [format!("`{}`", it["name"].as_str().unwrap()), kind(&it["schema"]), words(it)]);
    let text = format!(
        "{}. {takes}Gives {}. {}",
        operation["summary"].as_str().unwrap(),
        gives.unwrap_or("nothing".into()),
        words(operation)
    );
    format!("\n### `{} {path}`\n\n{}\n{}", method.to_uppercase(), text.trim_end(), table("Query", query))
}

fn definition((name, schema): (&String, &Value)) -> String {
    let parts: Vec<_> = std::iter::once(schema).chain(items(&schema["allOf"])).collect();
    let rows = table(
        "Field",
        parts.iter().flat_map(|part| fields(part)).map(|(name, field)| [name, kind(field), words(field)]),
    );
    let bases = parts
        .iter()
        .filter(|part| part.get("$ref").is_some())
        .map(|part| format!("It has the fields of {}.", kind(part)));
    let own = [schema["description"].as_str().unwrap_or_default().replace('\n', " ")].into_iter().chain(bases);
    let text = own.chain(rows.is_empty().then(|| format!("Type: {}.", kind(schema)))).collect::<Vec<_>>().join(" ");
    format!(
        "\n### {name}\n{}{rows}",
        if text.trim().is_empty() { String::new() } else { format!("\n{}\n", text.trim()) }
    )
}

fn page(document: &Value) -> String {
    let mut sections = BTreeMap::<_, String>::new();
    for (path, methods) in entries(&document["paths"]) {
        for (method, operation) in entries(methods) {
            *sections.entry(operation["tags"][0].as_str().unwrap()).or_default() += &route(method, path, operation);
        }
    }
    let routes: String = sections.iter().map(|(tag, routes)| format!("\n## Routes: {tag}\n{routes}")).collect();
    format!(
        "{HEAD}{routes}\n## Types\n{}",
        entries(&document["components"]["schemas"]).map(definition).collect::<String>()
    )
}

#[test]
fn the_reference_page_is_current() {
    let berth = Berth::with_settings("local_host: false");
    berth.ok(&["ps"]);
    let page = page(&serde_json::from_slice(&berth.http("GET", "/api/v1/openapi.json", "", "").1).unwrap());
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/api-reference.md");
    if std::env::var_os("BERTH_REWRITE").is_some() {
        fs::write(path, &page).unwrap();
    }
    assert!(fs::read_to_string(path).unwrap() == page, "run `BERTH_REWRITE=1 cargo test --test e2e reference::`");
}

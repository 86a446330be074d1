//! Reads users' YAML files, in Berth's, dstack's and SkyPilot's dialects. It touches no other file
//! and no environment.
//!
//! Tables of [`shape::Key`]s say what each dialect has. One reader turns a file into normal JSON by
//! them, in dstack's shapes, and the JSON Schema and the key reference come from the same tables.
//! Values are read as they were typed: YAML's own guesses, which make `22:22` a number, are never used.

mod backends;
mod describe;
mod document;
mod dstack;
mod error;
mod fields;
mod fleet;
pub mod git;
mod order;
mod references;
mod resources;
mod service;
mod settings;
mod shape;
pub mod shorthand;
mod skypilot;
mod task;
mod volume;
mod write;
mod yaml;

pub use describe::{reference, schema};
pub use document::{Document, Unmet};
pub use error::Error;
pub use fleet::{Fleet, SshHost};
pub use settings::Settings;
pub use task::{Repo, Task, Variables};
pub use write::{command_line, escaped, file_of, pruned, yaml_of};
pub use yaml::MAX_FILE_BYTES;

use crate::{document::Draft, error::Fault};

/// Each document of the file, after those that it waits for. `name` is what errors call the file.
pub fn read_documents(name: &str, bytes: &[u8]) -> Result<Vec<Document>, Error> {
    read(name, bytes, |nodes, text| {
        if nodes.is_empty() {
            return Err(
                Fault::at(Default::default(), "the file is empty").hint("start with `type: task` and `commands`")
            );
        }
        let drafts = if nodes.iter().any(skypilot::recognises) {
            skypilot::read_all(nodes)?
        } else {
            nodes.iter().map(dstack::read).collect::<Result<_, _>>()?
        };
        order::by_dependency(drafts)?.into_iter().map(|draft: Draft| draft.finish(name, text)).collect()
    })
}

/// The profile of that name in a `profiles.yml`, or with no name its default one.
pub fn read_profile(name: &str, bytes: &[u8], wanted: Option<&str>) -> Result<Option<Document>, Error> {
    read(name, bytes, |nodes, text| {
        Ok(nodes
            .first()
            .map(|node| dstack::read_profile(node, wanted))
            .transpose()?
            .flatten()
            .map(|draft| draft.located(name, text)))
    })
}

pub fn read_settings(name: &str, bytes: &[u8]) -> Result<Settings, Error> {
    read(name, bytes, |nodes, _| settings::read(nodes)).map_err(Error::without_excerpt)
}

/// Any YAML file, with each plain value as text. No error shows a line of it.
pub fn read_any(name: &str, bytes: &[u8]) -> Result<serde_json::Value, Error> {
    let first = |nodes: &[yaml::Node], _: &str| {
        nodes.first().map_or(Ok(serde_json::Value::Null), |node| {
            shape::Shape::Any.read(&fields::Field::root(node), &mut Vec::new())
        })
    };
    read(name, bytes, first).map_err(Error::without_excerpt)
}

fn read<T>(
    name: &str,
    bytes: &[u8],
    interpret: impl FnOnce(&[yaml::Node], &str) -> error::Result<T>,
) -> Result<T, Error> {
    let text = yaml::decode(bytes).map_err(|fault| fault.in_file(name, ""))?;
    yaml::parse(&text).and_then(|nodes| interpret(&nodes, &text)).map_err(|fault| fault.in_file(name, &text))
}

#[cfg(test)]
mod tests;

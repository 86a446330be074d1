//! `berth check`, and the reading of files for the other commands.

use std::{
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
};

use berth_config::{Document, MAX_FILE_BYTES};
use serde_json::Value;

use crate::{
    failure::{Failure, Result},
    terminal,
};

const DEFAULT_FILES: [&str; 2] = [".dstack.yml", ".dstack.yaml"];

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    source: Source,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct Source {
    /// The file, or - for stdin [default: .dstack.yml]
    #[arg(short, long)]
    file: Option<PathBuf>,
    /// The same, as SkyPilot takes it
    #[arg(value_name = "FILE", conflicts_with = "file")]
    bare_file: Option<PathBuf>,
}

impl Source {
    pub fn path(&self) -> PathBuf {
        let default =
            || DEFAULT_FILES.into_iter().find(|name| Path::new(name).exists()).unwrap_or(DEFAULT_FILES[0]).into();
        self.file.clone().or_else(|| self.bare_file.clone()).unwrap_or_else(default)
    }
}

pub fn read_bytes(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let source: io::Result<Box<dyn Read>> =
        if path == "-" { Ok(Box::new(io::stdin())) } else { File::open(path).map(|file| Box::new(file) as _) };
    let read = source.and_then(|source| source.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes));
    read.map(|_| bytes).map_err(|error| {
        Failure::usage(format!("cannot read {}: {error}", path.display()))
            .advise("name the file with -f, and check its path")
    })
}

pub fn read(path: &Path) -> Result<Vec<Document>> {
    Ok(berth_config::read_documents(
        &if path == "-" { "<stdin>".into() } else { path.to_string_lossy() },
        &read_bytes(path)?,
    )?)
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let documents = read(&arguments.source.path())?;
    documents.iter().flat_map(|document| &document.unmet).for_each(|unmet| terminal::warn(unmet.error.brief()));
    let documents: Vec<Value> = documents.into_iter().map(|document| document.shown(!arguments.json)).collect();
    match &documents[..] {
        [document] if arguments.json => terminal::print_json(document),
        _ if arguments.json => terminal::print_json(&documents),
        _ => terminal::print(documents.iter().map(as_yaml).collect::<Vec<_>>().join("\n---\n")),
    }
}

/// One key a line, with each value in JSON, which is YAML too. It can be applied as it is.
fn as_yaml(document: &Value) -> String {
    let is_empty = |value: &Value| value.as_array().is_some_and(Vec::is_empty);
    let keys = document.as_object().into_iter().flatten().filter(|(_, value)| !is_empty(value));
    let mut lines: Vec<_> = keys.map(|(key, value)| format!("{key}: {value}")).collect();
    lines.sort_by_key(|line| (!line.starts_with("type:"), !line.starts_with("name:")));
    lines.join("\n")
}

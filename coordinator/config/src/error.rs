//! What is wrong with a file, and where.

use std::fmt;

/// How much of a long line is shown, in characters.
const EXCERPT: usize = 100;

/// Both from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Position {
    pub line: usize,
    pub column: usize,
}

impl Default for Position {
    fn default() -> Self {
        Self { line: 1, column: 1 }
    }
}

/// An error that does not know its file yet.
#[derive(Debug)]
pub struct Fault {
    at: Position,
    message: String,
    hint: Option<String>,
}

pub type Result<T> = std::result::Result<T, Fault>;

impl Fault {
    pub fn at(at: Position, message: impl Into<String>) -> Self {
        Self { at, message: message.into(), hint: None }
    }

    pub fn hint(self, hint: impl Into<String>) -> Self {
        Self { hint: Some(hint.into()), ..self }
    }

    pub fn in_file(self, file: &str, text: &str) -> Error {
        let line = text.lines().nth(self.at.line.saturating_sub(1)).unwrap_or_default();
        let skipped = self.at.column.saturating_sub(EXCERPT * 3 / 4);
        let excerpt = printable(line.chars().skip(skipped).take(EXCERPT));
        let caret = self.at.column - skipped;
        Error {
            file: file.into(),
            at: self.at,
            message: printable(self.message.chars().take(500)),
            excerpt,
            caret,
            hint: self.hint,
        }
    }
}

/// A file's text must not drive the terminal.
fn printable(text: impl Iterator<Item = char>) -> String {
    text.map(|c| if c.is_control() { ' ' } else { c }).collect()
}

#[derive(Clone, Debug)]
pub struct Error {
    file: String,
    at: Position,
    message: String,
    excerpt: String,
    caret: usize,
    pub hint: Option<String>,
}

impl Error {
    /// For a file whose lines can hold credentials.
    pub(crate) fn without_excerpt(self) -> Self {
        Self { excerpt: String::new(), ..self }
    }

    /// For a file that was made up, and that the user has not seen.
    pub fn unplaced(&self) -> String {
        self.hint.iter().fold(self.message.clone(), |message, hint| format!("{message}\nhint: {hint}"))
    }

    /// Without the line of the file.
    pub fn brief(&self) -> String {
        format!("{}:{}:{}: {}", self.file, self.at.line, self.at.column, self.message)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { at: Position { line, .. }, excerpt, caret, .. } = self;
        f.write_str(&self.brief())?;
        if !excerpt.trim().is_empty() {
            write!(f, "\n  {line} | {excerpt}\n  {} | {:>caret$}", " ".repeat(line.to_string().len()), "^")?;
        }
        Ok(())
    }
}

//! Translates between dstack's JSON and Berth's types.

pub mod gpus;
pub mod machines;
pub mod run;
pub mod spec_in;
pub mod spec_out;

/// The client that these shapes are from, and that the tests use.
pub const CLIENT_VERSION: &str = "0.22.5";

/// The client's tables take `[word]` for markup, and fail on some.
fn escaped(text: &str) -> String {
    text.chars()
        .map(|c| match c {
            '[' => '(',
            ']' => ')',
            '\\' => '/',
            c if c.is_control() => ' ',
            c => c,
        })
        .collect()
}

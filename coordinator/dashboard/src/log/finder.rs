//! Finds the lines of a log that have some text, as a terminal would show them.

use memchr::memmem;

/// A longer line is searched in parts.
const MAX_LINE_BYTES: usize = 64 << 10;
const CONTEXT_BYTES: usize = 200;

#[derive(Debug, PartialEq, Eq)]
pub struct Match {
    pub attempt: u32,
    /// Of its line.
    pub offset: u64,
    /// Before it, itself, and after it.
    pub text: [String; 3],
}

pub struct Finder {
    wanted: memmem::Finder<'static>,
    line: Vec<u8>,
    lower: Vec<u8>,
    /// An attempt, and an offset in it.
    pub line_start: (u32, u64),
    pub matches: Vec<Match>,
}

impl Finder {
    pub fn new(wanted: &str) -> Self {
        let wanted = memmem::Finder::new(&wanted.to_ascii_lowercase()).into_owned();
        Self { wanted, line: Vec::new(), lower: Vec::new(), line_start: (0, 0), matches: Vec::new() }
    }

    pub fn feed(&mut self, attempt: u32, offset: u64, bytes: &[u8]) {
        if (self.line_start.0, self.line_start.1 + self.line.len() as u64) != (attempt, offset)
            || self.line.len() > MAX_LINE_BYTES
        {
            self.end_line();
            self.line_start = (attempt, offset);
        }
        let mut start = 0;
        for end in memchr::memchr2_iter(b'\n', b'\r', bytes) {
            self.line.extend_from_slice(&bytes[start..end]);
            self.end_line();
            start = end + 1;
            self.line_start.1 = offset + start as u64;
        }
        self.line.extend_from_slice(&bytes[start..]);
    }

    pub fn end_line(&mut self) {
        if memchr::memchr(0x1b, &self.line).is_some() {
            self.line = anstream::adapter::strip_bytes(&self.line).into_vec();
        }
        self.lower.clone_from(&self.line);
        self.lower.make_ascii_lowercase();
        if let Some(start) = self.wanted.find(&self.lower) {
            let end = start + self.wanted.needle().len();
            let parts =
                [start.saturating_sub(CONTEXT_BYTES)..start, start..end, end..self.line.len().min(end + CONTEXT_BYTES)];
            let (attempt, offset) = self.line_start;
            self.matches.push(Match {
                attempt,
                offset,
                text: parts.map(|part| String::from_utf8_lossy(&self.line[part]).into()),
            });
        }
        self.line.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_match_is_found_across_colours_and_pieces_and_not_across_attempts() {
        let (mut finder, log) = (Finder::new("Loss nan"), b"ok\n10%\rthe \x1b[31mloss\x1b[0m NaN!\nloss");
        (0..).zip(log).for_each(|(offset, byte)| finder.feed(1, offset, &[*byte]));
        finder.feed(2, 0, b" nan");
        finder.end_line();
        assert_eq!(finder.matches, [Match { attempt: 1, offset: 7, text: ["the ", "loss NaN", "!"].map(Into::into) }]);
    }
}

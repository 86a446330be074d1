//! Writing to stdout and stderr, with colour and questions only where there is a terminal.

use std::{
    fmt::Display,
    io::{self, BufRead, IsTerminal, Write},
    os::fd::AsFd,
    sync::{
        Mutex, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use berth_protocol::{api::Status, units::show_bytes};
use nix::{
    errno::Errno,
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::termios::{self, LocalFlags, SetArg, SpecialCharacterIndices},
};
use serde::Serialize;

use crate::failure::{Failure, Kind, Result};

/// Stdout's last line is unfinished, so a message on the same terminal must start a new one.
static IS_MID_LINE: AtomicBool = AtomicBool::new(false);

#[derive(Clone, Copy)]
pub enum Colour {
    Bold = 1,
    Red = 31,
    Green = 32,
    Yellow = 33,
    Cyan = 36,
}

impl Colour {
    pub fn of(status: Status) -> Self {
        match status {
            Status::Running | Status::Succeeded => Self::Green,
            Status::Queued | Status::Starting => Self::Cyan,
            Status::Unreachable | Status::Stopping | Status::Stopped => Self::Yellow,
            Status::Failed => Self::Red,
        }
    }

    pub fn paint(self, text: &str, on: &impl IsTerminal) -> String {
        let is_refused = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty())
            || std::env::var_os("TERM").is_some_and(|term| term == "dumb");
        if on.is_terminal() && !is_refused { format!("\x1b[{}m{text}\x1b[0m", self as u8) } else { text.into() }
    }
}

/// Unbuffered, so that a progress bar with no newline shows at once.
pub fn write_out(bytes: &[u8]) -> Result<()> {
    bytes.last().inspect(|last| IS_MID_LINE.store(**last != b'\n', Ordering::Relaxed));
    write_to(io::stdout(), bytes)
}

pub fn write_to(stdout: impl AsFd, mut bytes: &[u8]) -> Result<()> {
    while !bytes.is_empty() {
        match nix::unistd::write(&stdout, bytes) {
            Ok(written) => bytes = &bytes[written..],
            Err(Errno::EPIPE) => return Err(Failure::new(Kind::ClosedPipe, "stdout was closed")),
            // Some parents hand over a pipe that does not block.
            Err(Errno::EAGAIN | Errno::EINTR) => {
                let _ = poll(&mut [PollFd::new(stdout.as_fd(), PollFlags::POLLOUT)], PollTimeout::NONE);
            }
            Err(error) => return Err(Failure::own(format!("cannot write to stdout: {}", error.desc()))),
        }
    }
    Ok(())
}

pub fn print(text: impl Display) -> Result<()> {
    write_out(format!("{text}\n").as_bytes())
}

pub fn print_json(value: &impl Serialize) -> Result<()> {
    print(serde_json::to_string_pretty(value).map_err(Failure::own)?)
}

/// Holds other messages back while a question waits, since one would look like its answer.
struct Asking;

static HELD_BACK: Mutex<Option<String>> = Mutex::new(None);

impl Asking {
    fn now(question: &str) -> Self {
        write_err(question);
        *HELD_BACK.lock().unwrap_or_else(PoisonError::into_inner) = Some(String::new());
        Self
    }
}

impl Drop for Asking {
    fn drop(&mut self) {
        let held = HELD_BACK.lock().unwrap_or_else(PoisonError::into_inner).take();
        write_err(&held.unwrap_or_default());
    }
}

fn write_err(text: &str) {
    if let Some(held) = &mut *HELD_BACK.lock().unwrap_or_else(PoisonError::into_inner) {
        return held.push_str(text);
    }
    let needs_break =
        IS_MID_LINE.swap(false, Ordering::Relaxed) && io::stdout().is_terminal() && io::stderr().is_terminal();
    let _ = io::stderr().write_all(format!("{}{text}", if needs_break { "\n" } else { "" }).as_bytes());
}

pub fn say(text: impl Display) {
    write_err(&format!("{text}\n"));
}

pub fn label(label: &str, colour: Colour, text: impl Display) {
    say(format_args!("{} {text}", colour.paint(&format!("{label}:"), &io::stderr())));
}

pub fn warn(text: impl Display) {
    label("warning", Colour::Yellow, text);
}

pub fn hint(text: impl Display) {
    label("hint", Colour::Cyan, text);
}

/// A line of another program's, which must not drive the terminal.
pub fn quoted(line: &str) -> String {
    format!("  | {}", line.rsplit('\r').next().unwrap_or(line).replace(char::is_control, " "))
}

pub fn quote(lines: &[String]) {
    lines.iter().for_each(|line| say(quoted(line)));
}

/// A count of bytes that is redrawn in place on a terminal, and elsewhere printed now and then.
pub struct Meter {
    title: String,
    bytes: u64,
    shown_at: Instant,
    is_on_screen: bool,
}

impl Meter {
    pub fn new(title: impl Into<String>) -> Self {
        Self { title: title.into(), bytes: 0, shown_at: Instant::now(), is_on_screen: false }
    }

    pub fn add(&mut self, bytes: usize) {
        self.bytes += bytes as u64;
        let since = self.shown_at.elapsed();
        if since >= Duration::from_millis(200) && io::stderr().is_terminal() {
            write_err(&format!("\r{}: {}\x1b[K", self.title, show_bytes(self.bytes)));
            (self.shown_at, self.is_on_screen) = (Instant::now(), true);
        } else if since >= Duration::from_secs(5) {
            say(format_args!("{}: {}", self.title, show_bytes(self.bytes)));
            self.shown_at = Instant::now();
        }
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        if self.is_on_screen {
            write_err("\r\x1b[K");
        }
    }
}

pub fn can_ask() -> bool {
    io::stdin().is_terminal() && io::stderr().is_terminal()
}

/// In lower case. `None` at the end of input.
pub async fn ask(question: &str) -> Option<String> {
    let _asking = Asking::now(question);
    let read = || {
        let mut line = String::new();
        io::stdin().read_line(&mut line).ok().filter(|length| *length > 0).map(|_| line.trim().to_lowercase())
    };
    tokio::task::spawn_blocking(read).await.ok()?
}

/// Reads one line from the terminal without showing it. It blocks.
pub fn ask_hidden(question: &str) -> io::Result<String> {
    let (stdin, mut line) = (io::stdin(), Vec::new());
    let shown = termios::tcgetattr(&stdin)?;
    let (mut hidden, interrupt) = (shown.clone(), shown.control_chars[SpecialCharacterIndices::VINTR as usize]);
    // Ctrl-C ends the line in place of the program, so that the echo is back before it takes effect.
    hidden.local_flags -= LocalFlags::ECHO | LocalFlags::ISIG;
    hidden.control_chars[SpecialCharacterIndices::VEOL as usize] = interrupt;
    termios::tcsetattr(&stdin, SetArg::TCSAFLUSH, &hidden)?;
    let asking = Asking::now(question);
    let read = stdin.lock().fill_buf().map(|typed| line.extend_from_slice(typed));
    stdin.lock().consume(line.len());
    termios::tcsetattr(&stdin, SetArg::TCSANOW, &shown)?;
    let _ = io::stderr().write_all(b"\n");
    drop(asking);
    if line.last() == Some(&interrupt) {
        nix::sys::signal::raise(nix::sys::signal::SIGINT)?;
        return Err(io::ErrorKind::Interrupted.into());
    }
    read.map(|()| String::from_utf8_lossy(&line).into_owned())
}

/// `yes` is the `-y` flag.
pub async fn confirm(question: &str, yes: bool) -> Result<()> {
    if yes {
        return Ok(());
    }
    if !can_ask() {
        return Err(
            Failure::usage(format!("there is no terminal to ask \"{question}\"")).advise("pass -y to answer yes")
        );
    }
    match ask(&format!("{question} [y/N] ")).await.as_deref() {
        Some("y" | "yes") => Ok(()),
        _ => Err(Failure::usage("cancelled; nothing was changed")),
    }
}

/// With the program in `BROWSER`, or else the desktop's. False if that could not be started.
pub fn open_browser(url: &str) -> bool {
    use std::process::{Command, Stdio};
    let usual = if cfg!(target_os = "macos") { "open" } else { "xdg-open" };
    let mut opener = Command::new(crate::session::variable("BROWSER").unwrap_or(usual.into()));
    opener.arg(url).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().is_ok()
}

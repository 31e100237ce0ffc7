//! Errors, sorted by what the user should do about them.

use std::fmt::{self, Display};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// The command line, job or configuration is wrong: fix it.
    Usage,
    /// The data is invalid, or a guard or verification failed: look at the data.
    Data,
    /// Something is unreachable, or the outcome is not yet known: run it again.
    Unavailable,
    /// Another run holds the chunk: wait.
    Busy,
    /// A fault in segmill: report it.
    Bug,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Error {
    pub kind: Kind,
    pub message: String,
}

impl Error {
    pub fn new(kind: Kind, message: impl Display) -> Self {
        Self { kind, message: message.to_string() }
    }

    pub fn usage(message: impl Display) -> Self {
        Self::new(Kind::Usage, message)
    }

    pub fn data(message: impl Display) -> Self {
        Self::new(Kind::Data, message)
    }

    pub fn unavailable(message: impl Display) -> Self {
        Self::new(Kind::Unavailable, message)
    }

    pub fn busy(message: impl Display) -> Self {
        Self::new(Kind::Busy, message)
    }

    pub fn bug(message: impl Display) -> Self {
        Self::new(Kind::Bug, message)
    }

    /// Whether the same call may work a moment later.
    pub fn is_passing(&self) -> bool {
        self.kind == Kind::Unavailable
    }

    /// Puts what was being done in front of the message.
    pub fn context(self, context: impl Display) -> Self {
        Self::new(self.kind, format!("{context}: {}", self.message))
    }

    /// Adds a line that says what happened next, or what to do.
    pub fn note(self, note: impl Display) -> Self {
        Self::new(self.kind, format!("{}\n{note}", self.message))
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

impl From<polars_core::error::PolarsError> for Error {
    fn from(error: polars_core::error::PolarsError) -> Self {
        Self::bug(error)
    }
}

impl From<tokio::task::JoinError> for Error {
    fn from(error: tokio::task::JoinError) -> Self {
        Self::bug(error)
    }
}

/// An error with its causes, which is where network libraries keep the useful part.
pub fn with_causes(error: &dyn std::error::Error) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |cause| cause.source()).map(ToString::to_string) {
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}

/// The known name that `typed` most resembles.
pub fn nearest<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let typed = typed.to_lowercase();
    let likeness = |name: &str| strsim::jaro_winkler(&typed, &name.to_lowercase());
    known.into_iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)))
}

/// Cuts text from outside to a length that fits a message.
pub fn excerpt(text: &str, characters: usize) -> String {
    match text.char_indices().nth(characters) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}

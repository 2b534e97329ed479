//! The one error type: where, why, and how to fix it.

use std::fmt;

/// Bad input or usage. It names the place, the cause and, where there is one, the fix.
///
/// A plan that does not fit is not an error: see [`Verdict`](crate::Verdict).
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Error(Box<Parts>);

#[derive(Debug, Clone, PartialEq, Eq)]
struct Parts {
    kind: ErrorKind,
    place: String,
    cause: String,
    help: Option<String>,
}

/// What sort of [`Error`] it is, for callers that treat some apart.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A file or a value cannot be used, for a reason that has no kind of its own.
    Input,
    /// A request has a command or a flag that does not exist, or lacks one that it needs.
    Usage,
    /// A file that is named does not exist.
    NotFound,
    /// A table has no row of column names.
    NoHeader,
    /// The request was [cancelled](crate::api::Monitor::cancel).
    Cancelled,
}

/// A result whose error is dryfit's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    pub(crate) fn new(cause: impl fmt::Display) -> Self {
        Self(Box::new(Parts {
            kind: ErrorKind::Input,
            place: String::new(),
            cause: cause.to_string(),
            help: None,
        }))
    }

    /// Adds an enclosing place: first the node, later its file.
    pub(crate) fn at(mut self, place: impl fmt::Display) -> Self {
        let inner = &self.0.place;
        self.0.place = if inner.is_empty() {
            place.to_string()
        } else {
            format!("{place}, {inner}")
        };
        self
    }

    pub(crate) fn with_kind(mut self, kind: ErrorKind) -> Self {
        self.0.kind = kind;
        self
    }

    pub(crate) fn with_help(mut self, help: impl fmt::Display) -> Self {
        self.0.help = Some(help.to_string());
        self
    }

    /// Gives a general fix, unless a more specific one is already there.
    pub(crate) fn or_help(self, help: impl fmt::Display) -> Self {
        if self.0.help.is_some() {
            self
        } else {
            self.with_help(help)
        }
    }

    /// What sort of error it is. Its words may change between releases.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The file, node or flag at fault, outermost first. Empty when no single place is.
    pub fn place(&self) -> &str {
        &self.0.place
    }

    /// What is wrong.
    pub fn cause(&self) -> &str {
        &self.0.cause
    }

    /// What to do about it.
    pub fn help(&self) -> Option<&str> {
        self.0.help.as_deref()
    }

    /// For a warning or a cell of a table.
    pub(crate) fn one_line(&self) -> String {
        let Parts { place, cause, help, .. } = &*self.0;
        let colon = if place.is_empty() { "" } else { ": " };
        let help = help.as_ref().map(|help| format!("; {help}"));
        format!("{place}{colon}{cause}{}", help.unwrap_or_default())
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.place().is_empty() {
            write!(f, "{}: ", self.place())?;
        }
        f.write_str(self.cause())?;
        self.help().map_or(Ok(()), |help| write!(f, "\n  help: {help}"))
    }
}

impl std::error::Error for Error {}

/// Adds a place to the error of a result. The place is only formatted on failure.
pub trait Located<T> {
    fn at<P: fmt::Display>(self, place: impl FnOnce() -> P) -> Result<T>;
}

impl<T> Located<T> for Result<T> {
    fn at<P: fmt::Display>(self, place: impl FnOnce() -> P) -> Result<T> {
        self.map_err(|error| error.at(place()))
    }
}

/// `error!("cause {}", x)`, or `error!("cause {}", x, help("fix {}", y))`. The help looks like a call so that rustfmt
/// can lay it out.
macro_rules! error {
    (@ $cause:literal [$($arg:expr,)*]) => { $crate::error::Error::new(format!($cause $(, $arg)*)) };
    (@ $cause:literal [$($arg:expr,)*] help($($help:tt)+) $(,)?) => {
        $crate::error::error!(@ $cause [$($arg,)*]).with_help(format!($($help)+))
    };
    (@ $cause:literal [$($arg:expr,)*] $next:expr $(, $($rest:tt)*)?) => {
        $crate::error::error!(@ $cause [$($arg,)* $next,] $($($rest)*)?)
    };
    ($cause:literal $(, $($rest:tt)*)?) => { $crate::error::error!(@ $cause [] $($($rest)*)?) };
}

macro_rules! bail {
    ($($message:tt)+) => { return Err($crate::error::error!($($message)+)) };
}

macro_rules! ensure {
    ($holds:expr, $($message:tt)+) => {
        match $holds {
            true => {}
            false => $crate::error::bail!($($message)+),
        }
    };
}

pub(crate) use {bail, ensure, error};

//! The one error type.

use crate::Shape;
use crate::shape::display;
use std::sync::Arc;

/// Why an operation failed. Each message names the op and the cause.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A bad shape, axis, dtype or value.
    #[error("{0}")]
    Invalid(String),
    /// An index outside its axis.
    #[error("{0}")]
    Index(String),
    /// Memory was refused. Nothing is lost: the same work can be tried again.
    #[error("{0}")]
    OutOfMemory(String),
    /// A wait was ended by a signal.
    #[error("interrupted")]
    Interrupted,
    /// A device or one of its libraries is missing or has failed.
    #[error("{0}")]
    Device(String),
    /// A file could not be read or written.
    #[error("{message}")]
    Io {
        /// The system's error number, where there is one.
        code: Option<i32>,
        message: String,
    },
    /// A matrix is singular, indefinite or otherwise unfit for the factorization that was asked for.
    #[error("{0}")]
    Numerical(String),
    /// Something that weir does not offer.
    #[error("{0}")]
    Unsupported(String),
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// The same error, with more text at the end of its message.
    pub fn followed_by(mut self, text: &str) -> Error {
        use Error::*;
        match &mut self {
            Invalid(message) | Index(message) | OutOfMemory(message) | Device(message) => message,
            Io { message, .. } | Numerical(message) | Unsupported(message) => message,
            Interrupted => return self,
        }
        .push_str(text);
        self
    }
}

/// What a checked use of indices stands for.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Lookup {
    /// One that the program wrote, on an array of this shape.
    Indexing { op: &'static str, shape: Shape },
    /// A condition on an op's values. The index is out of range if that does not hold.
    /// `is_optional` if the switch for index errors turns it off too.
    Condition { message: &'static str, is_optional: bool },
}

/// What a kernel means by a number other than 0 in one of its fault slots.
#[derive(Clone, Debug)]
pub enum Fault {
    /// The number is an index outside an axis. `is_optional` if the program can switch this off.
    Index { length: usize, lookup: Arc<Lookup>, is_optional: bool },
    /// It is the row, counted from 1, at which Cholesky's factorization met no positive pivot.
    Indefinite,
    /// It is the row, counted from 1, whose pivot is 0.
    Singular { name: &'static str },
    /// It is one of the constants below, from an iteration for eigenvalues or singular values.
    Iteration { name: &'static str },
}

impl Fault {
    pub const NOT_FINITE: i64 = 1;
    pub const STALLED: i64 = 2;
    pub const NO_THREAD: i64 = 3;

    /// `line` is where the op was recorded, if that is known.
    pub fn error(&self, number: i64, line: Option<&str>) -> Error {
        let error = self.cause(number);
        let error =
            error.followed_by(&line.map(|at| format!(" It is at {at}.")).unwrap_or_default());
        match (self, &error) {
            (Fault::Index { is_optional: true, .. }, Error::Index(_)) => error.followed_by(
                " If such results are masked afterwards, mx.set_index_errors(False) makes these \
                 indices read zeros and write nothing.",
            ),
            _ => error,
        }
    }

    fn cause(&self, number: i64) -> Error {
        let row = number.wrapping_sub(1);
        match self {
            Fault::Index { length, lookup, .. } => match &**lookup {
                Lookup::Indexing { op, shape } => Error::Index(format!(
                    "[{op}] Index {number} is out of range for an axis of length {length}, in an \
                     array of shape {}.",
                    display(shape),
                )),
                Lookup::Condition { message, .. } => Error::Numerical((*message).into()),
            },
            Fault::Indefinite => Error::Numerical(format!(
                "[cholesky] The matrix is not positive definite: row {row} has no positive pivot."
            )),
            Fault::Iteration { name } => Error::Numerical(match number {
                Fault::NOT_FINITE => format!("[{name}] The matrix holds NaN or infinity."),
                Fault::NO_THREAD => format!("[{name}] The system refused to start a thread."),
                _ => format!("[{name}] The iteration did not converge."),
            }),
            Fault::Singular { name } => {
                Error::Numerical(format!("[{name}] The matrix is singular: pivot {row} is 0."))
            }
        }
    }
}

/// Builds an [`Error::Invalid`] from a format string.
#[macro_export]
macro_rules! invalid {
    ($($format:tt)*) => { $crate::Error::Invalid(format!($($format)*)) };
}

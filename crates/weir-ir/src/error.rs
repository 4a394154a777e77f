//! The one error type.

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

/// What a kernel means by a number other than 0 in one of its fault slots.
#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// The number is an index outside an axis.
    Index { length: usize },
    /// It is the row, counted from 1, at which Cholesky's factorization met no positive pivot.
    Indefinite,
    /// It is the row, counted from 1, whose pivot is 0.
    Singular { name: &'static str },
}

impl Fault {
    pub fn error(self, number: i64) -> Error {
        let row = number.wrapping_sub(1);
        match self {
            Fault::Index { length } => Error::Index(format!(
                "Index {number} is out of range for an axis of length {length}."
            )),
            Fault::Indefinite => Error::Numerical(format!(
                "[cholesky] The matrix is not positive definite: row {row} has no positive pivot."
            )),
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

//! What `weir.core.distributed` is made of.

use crate::args::{DTypeArg, Error, Result, ShapeArg, StreamArg, on};
use crate::array::{ArrayArg, PyArray, wrap};
use pyo3::prelude::*;
use weir::distributed::{self, Backend};

pub fn register(core: &Bound<'_, PyModule>) -> PyResult<()> {
    core.add_class::<Communicator>()
}

fn backend_named(name: &str) -> Result<Backend> {
    match name {
        "mpi" => Ok(Backend::Mpi),
        "nccl" => Ok(Backend::Nccl),
        _ => Err(Error::value(format!("[distributed] weir has no backend {name:?}."))),
    }
}

fn peer(op: &str, rank: isize) -> Result<usize> {
    rank.try_into().map_err(|_| Error::value(format!("[{op}] There is no rank {rank}.")))
}

/// A group and its collectives. A new one is this process alone.
#[pyclass(frozen, name = "_Communicator", module = "weir.core")]
struct Communicator(distributed::Group);

#[pymethods]
impl Communicator {
    #[new]
    fn alone() -> Self {
        Communicator(Default::default())
    }

    #[staticmethod]
    fn world(backend: Option<&str>) -> Result<Self> {
        Ok(Communicator(distributed::init(backend.map(backend_named).transpose()?)?))
    }

    #[staticmethod]
    fn is_available(backend: &str) -> bool {
        backend_named(backend).is_ok_and(distributed::is_available)
    }

    #[staticmethod]
    fn meeting_address() -> Option<String> {
        distributed::meeting_address()
    }

    fn backend(&self) -> Option<String> {
        self.0.backend().map(|backend| format!("{backend:?}").to_lowercase())
    }

    fn rank(&self) -> usize {
        self.0.rank()
    }

    fn size(&self) -> usize {
        self.0.size()
    }

    fn split(&self, color: i64, key: i64) -> Result<Self> {
        Ok(Communicator(self.0.split(color, (key >= 0).then_some(key))?))
    }

    fn all_sum(&self, x: ArrayArg, stream: Option<StreamArg>) -> Result<PyArray> {
        let _scope = on(stream)?;
        wrap(distributed::all_sum(&x, &self.0))
    }

    fn all_max(&self, x: ArrayArg, stream: Option<StreamArg>) -> Result<PyArray> {
        let _scope = on(stream)?;
        wrap(distributed::all_max(&x, &self.0))
    }

    fn all_min(&self, x: ArrayArg, stream: Option<StreamArg>) -> Result<PyArray> {
        let _scope = on(stream)?;
        wrap(distributed::all_min(&x, &self.0))
    }

    fn all_gather(&self, x: ArrayArg, stream: Option<StreamArg>) -> Result<PyArray> {
        let _scope = on(stream)?;
        wrap(distributed::all_gather(&x, &self.0))
    }

    fn sum_scatter(&self, x: ArrayArg, stream: Option<StreamArg>) -> Result<PyArray> {
        let _scope = on(stream)?;
        wrap(distributed::sum_scatter(&x, &self.0))
    }

    fn send(&self, x: ArrayArg, to: isize, stream: Option<StreamArg>) -> Result<PyArray> {
        let _scope = on(stream)?;
        wrap(distributed::send(&x, peer("send", to)?, &self.0))
    }

    fn recv(
        &self,
        shape: ShapeArg,
        dtype: DTypeArg,
        from: isize,
        stream: Option<StreamArg>,
    ) -> Result<PyArray> {
        let _scope = on(stream)?;
        wrap(distributed::recv(&shape, dtype.0, peer("recv", from)?, &self.0))
    }
}

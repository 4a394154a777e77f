//! Saving and loading, by path or through a Python file object.

use crate::add_functions;
use crate::args::{Error, Result, StreamArg, on};
use crate::array::PyArray;
use crate::array::construct::Items;
use crate::tree::Limits;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyString, PyTuple};
use std::io::{self, BufReader, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use weir::Array;
use weir::files::{self, Contents, Format, Metadata};

pub fn register(core: &Bound<'_, PyModule>) -> PyResult<()> {
    add_functions!(core, load, save, savez, savez_compressed, save_safetensors, save_gguf);
    add_functions!(core, export_to_dot);
    Ok(())
}

/// A binary file object. Its exceptions pass through weir as they are.
struct FileObject<'a, 'py>(&'a Bound<'py, PyAny>);

/// The most bytes that cross as one `bytes` object.
const CHUNK: usize = 1 << 22;

fn carried(exception: PyErr) -> io::Error {
    io::Error::other(Error::from(exception).stash())
}

impl<'a, 'py> FileObject<'a, 'py> {
    fn new(op: &str, file: &'a Bound<'py, PyAny>, method: &str) -> Result<Self> {
        let is_text = file.is_instance(&file.py().import("io")?.getattr("TextIOBase")?)?;
        if is_text || !file.hasattr(method)? {
            return Err(Error::value(format!(
                "[{op}] The file must be a path, or an object opened in binary mode."
            )));
        }
        Ok(FileObject(file))
    }

    fn name(&self) -> String {
        let path = self.0.getattr("name").and_then(|name| name.extract::<PathBuf>());
        path.map_or_else(|_| "the file object".into(), |path| path.display().to_string())
    }
}

impl Read for FileObject<'_, '_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let bytes = self.0.call_method1("read", (buffer.len().min(CHUNK),)).map_err(carried)?;
        bytes.extract::<&[u8]>().map_err(|error| carried(error.into()))?.read(buffer)
    }
}

impl Seek for FileObject<'_, '_> {
    fn seek(&mut self, target: SeekFrom) -> io::Result<u64> {
        let (offset, whence) = match target {
            SeekFrom::Start(offset) => (i64::try_from(offset).map_err(io::Error::other)?, 0),
            SeekFrom::Current(offset) => (offset, 1),
            SeekFrom::End(offset) => (offset, 2),
        };
        let moved = self.0.call_method1("seek", (offset, whence));
        moved.and_then(|_| self.0.call_method0("tell")?.extract()).map_err(carried)
    }
}

impl Write for FileObject<'_, '_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let chunk = &bytes[..bytes.len().min(CHUNK)];
        let count = self.0.call_method1("write", (PyBytes::new(self.0.py(), chunk),));
        Ok(count.map_err(carried)?.extract().unwrap_or(usize::MAX).min(chunk.len()))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn choose_format(format: Option<&str>, path: &Path) -> Result<Format> {
    let extension = format.or_else(|| path.extension()?.to_str());
    extension.and_then(Format::from_extension).ok_or_else(|| {
        Error::value(format!(
            "[load] Unknown file format '{}' for {}. Give format as npy, npz, safetensors or gguf.",
            extension.unwrap_or_default(),
            path.display()
        ))
    })
}

/// Loads the array of an npy file, or a dict of those of an npz, safetensors or GGUF file.
///
/// `format` is by default the file's extension. With `return_metadata`, the result is a pair of
/// the arrays and a dict of metadata. Given a path, large files are read as their arrays are
/// needed, and the first shard of a split GGUF file gives the whole. Nothing is ever unpickled.
#[pyfunction]
#[pyo3(signature = (file, /, format = None, return_metadata = false, *, stream = None))]
fn load<'py>(
    file: &Bound<'py, PyAny>,
    format: Option<&str>,
    return_metadata: bool,
    stream: Option<StreamArg>,
) -> Result<Bound<'py, PyAny>> {
    let py = file.py();
    let _scope = on(stream)?;
    let (format, contents) = if let Ok(path) = file.extract::<PathBuf>() {
        let format = choose_format(format, &path)?;
        (format, py.detach(|| files::load(path, format))?)
    } else {
        let object = FileObject::new("load", file, "read")?;
        let name = object.name();
        let format = choose_format(format, name.as_ref())?;
        let mut reader = BufReader::new(object);
        let contents = files::read(&mut reader, &name, format)?;
        // This gives back what was read ahead, so that another array can follow in the file.
        let position = reader.stream_position().map_err(PyErr::from)?;
        file.call_method1("seek", (position,))?;
        (format, contents)
    };
    if return_metadata && matches!(format, Format::Npy | Format::Npz) {
        return Err(Error::value(format!(
            "[load] The {} format has no metadata.",
            format.extension()
        )));
    }
    let arrays = PyDict::new(py);
    for (name, array) in contents.arrays {
        if format == Format::Npy {
            return Ok(PyArray::from(array).into_bound_py_any(py)?);
        }
        arrays.set_item(name, PyArray::from(array))?;
    }
    if !return_metadata {
        return Ok(arrays.into_any());
    }
    let metadata = PyDict::new(py);
    for (key, value) in contents.metadata {
        metadata.set_item(key, metadata_object(py, value)?)?;
    }
    Ok((arrays, metadata).into_bound_py_any(py)?)
}

fn metadata_object(py: Python<'_>, value: Metadata) -> PyResult<Bound<'_, PyAny>> {
    match value {
        Metadata::Text(text) => text.into_bound_py_any(py),
        Metadata::Texts(texts) => texts.into_bound_py_any(py),
        Metadata::Numbers(array) => PyArray::from(array).into_bound_py_any(py),
        Metadata::Nested(lists) => {
            let lists = lists.into_iter().map(|list| metadata_object(py, list));
            lists.collect::<PyResult<Vec<_>>>()?.into_bound_py_any(py)
        }
    }
}

fn unfit() -> Error {
    Error::value(
        "[save] Metadata must be a dict from strings to strings, or in GGUF also to arrays, lists \
         of strings, and lists of those.",
    )
}

fn metadata_of(value: &Bound<'_, PyAny>, limits: &mut Limits, depth: usize) -> Result<Metadata> {
    Ok(if let Ok(array) = value.cast::<PyArray>() {
        Metadata::Numbers(array.get().get())
    } else if value.is_instance_of::<PyString>() {
        Metadata::Text(value.extract()?)
    } else if let Ok(texts) = value.extract() {
        Metadata::Texts(texts)
    } else {
        let (items, depth) = (Items::of(value).ok_or_else(unfit)?, limits.enter(depth)?);
        Metadata::Nested(
            items.map(|item| metadata_of(&item, limits, depth)).collect::<Result<_>>()?,
        )
    })
}

/// Saves to a file object, or to a path, which gets the format's extension if it lacks it.
fn save_as(file: &Bound<'_, PyAny>, format: Format, contents: &Contents) -> Result<()> {
    let Ok(mut path) = file.extract::<PathBuf>() else {
        let object = FileObject::new("save", file, "write")?;
        let name = object.name();
        return Ok(files::write(object, &name, format, contents)?);
    };
    let suffix = format!(".{}", format.extension());
    if !path.as_os_str().as_encoded_bytes().ends_with(suffix.as_bytes()) {
        path.as_mut_os_string().push(suffix);
    }
    Ok(file.py().detach(|| files::save(path, format, contents))?)
}

fn array_of(value: &Bound<'_, PyAny>) -> Result<Array> {
    Ok(value.cast::<PyArray>().map_err(|_| Error::expected("an array to save", value))?.get().get())
}

fn named_arrays(arrays: Option<&Bound<'_, PyDict>>) -> Result<Vec<(String, Array)>> {
    arrays
        .into_iter()
        .flatten()
        .map(|(name, value)| Ok((name.extract()?, array_of(&value)?)))
        .collect()
}

fn with_metadata(
    arrays: &Bound<'_, PyDict>,
    metadata: Option<&Bound<'_, PyAny>>,
) -> Result<Contents> {
    let mut contents = Contents { arrays: named_arrays(Some(arrays))?, metadata: Vec::new() };
    let metadata =
        metadata.map(|metadata| metadata.cast::<PyDict>().map_err(|_| unfit())).transpose()?;
    for (key, value) in metadata.map(crate::tree::entries).unwrap_or_default() {
        let value = metadata_of(&value, &mut Limits::default(), 0)?;
        contents.metadata.push((key.extract().map_err(|_| unfit())?, value));
    }
    Ok(contents)
}

fn numbered_and_named(
    args: &Bound<'_, PyTuple>,
    kwargs: Option<&Bound<'_, PyDict>>,
) -> Result<Contents> {
    let numbered =
        args.iter().enumerate().map(|(i, value)| Ok((format!("arr_{i}"), array_of(&value)?)));
    let mut arrays = numbered.collect::<Result<Vec<_>>>()?;
    arrays.extend(named_arrays(kwargs)?);
    Ok(Contents { arrays, metadata: Vec::new() })
}

/// Saves one array in the npy format. Like every save to a path, it is atomic.
#[pyfunction]
fn save(file: &Bound<'_, PyAny>, arr: &Bound<'_, PyAny>) -> Result<()> {
    let arrays = vec![(String::new(), array_of(arr)?)];
    save_as(file, Format::Npy, &Contents { arrays, metadata: Vec::new() })
}

/// Saves arrays in the npz format. Those without a keyword are named `arr_0`, `arr_1` and so on.
#[pyfunction]
#[pyo3(signature = (file, *args, **kwargs))]
fn savez(
    file: &Bound<'_, PyAny>,
    args: &Bound<'_, PyTuple>,
    kwargs: Option<&Bound<'_, PyDict>>,
) -> Result<()> {
    save_as(file, Format::Npz, &numbered_and_named(args, kwargs)?)
}

/// Like `savez`, with compression.
#[pyfunction]
#[pyo3(signature = (file, *args, **kwargs))]
fn savez_compressed(
    file: &Bound<'_, PyAny>,
    args: &Bound<'_, PyTuple>,
    kwargs: Option<&Bound<'_, PyDict>>,
) -> Result<()> {
    save_as(file, Format::CompressedNpz, &numbered_and_named(args, kwargs)?)
}

/// Saves a dict of arrays in the safetensors format, with a dict of strings as metadata.
#[pyfunction]
#[pyo3(signature = (file, arrays, metadata = None))]
fn save_safetensors(
    file: &Bound<'_, PyAny>,
    arrays: &Bound<'_, PyDict>,
    metadata: Option<&Bound<'_, PyAny>>,
) -> Result<()> {
    save_as(file, Format::Safetensors, &with_metadata(arrays, metadata)?)
}

/// Saves a dict of arrays in the GGUF format. Each value of `metadata` is a string, a list of
/// strings, an array with at most one axis, or a list of such lists and vectors.
#[pyfunction]
#[pyo3(signature = (file, arrays, metadata = None))]
fn save_gguf(
    file: &Bound<'_, PyAny>,
    arrays: &Bound<'_, PyDict>,
    metadata: Option<&Bound<'_, PyAny>>,
) -> Result<()> {
    save_as(file, Format::Gguf, &with_metadata(arrays, metadata)?)
}

/// Draws the pending work that arrays need, in Graphviz's language, to a path or a text file.
/// Keyword arguments are drawn with their names.
#[pyfunction]
#[pyo3(signature = (file, *args, **kwargs))]
fn export_to_dot(
    file: &Bound<'_, PyAny>,
    args: &Bound<'_, PyTuple>,
    kwargs: Option<&Bound<'_, PyDict>>,
) -> Result<()> {
    let mut arrays = named_arrays(kwargs)?;
    arrays.extend(crate::tree::arrays_in(args)?.into_iter().map(|array| (String::new(), array)));
    let text = files::to_dot(&arrays);
    match file.extract::<PathBuf>() {
        Ok(path) => std::fs::write(path, text).map_err(PyErr::from)?,
        Err(_) => drop(file.call_method1("write", (text,))?),
    }
    Ok(())
}

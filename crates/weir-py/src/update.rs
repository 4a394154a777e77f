//! Makes the changes that one step makes to a tree into one update, which a failure undoes.

use crate::add_functions;
use crate::array::PyArray;
use crate::array::construct::Items;
use crate::error::Result;
use crate::tree::{self, Limits, Node};
use foldhash::{HashMap, HashSet};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple};
use std::cell::RefCell;
use weir::internal::{Stretch, update};
use weir::{Array, DType, ops};

pub fn register(core: &Bound<'_, PyModule>) -> PyResult<()> {
    core.add_class::<Snapshot>()?;
    core.add_class::<Reshaping>()?;
    core.add_class::<crate::composite::Composite>()?;
    add_functions!(core, _uncut, set_index_errors);
    Ok(())
}

/// A tree as it was, with the objects that it was made of.
pub enum Saved {
    Array(Py<PyArray>, Array),
    Dict(Py<PyDict>, Vec<DictEntry>),
    Items(Py<PyAny>, Vec<Saved>),
    Other(Py<PyAny>),
}

pub struct DictEntry {
    key: Py<PyAny>,
    value: Saved,
    /// Whether the step itself made it.
    is_initial: bool,
}

#[derive(Default)]
struct Saving {
    ignored: HashSet<usize>,
    ignores_all: bool,
    /// Whether the step has made them. Those that depend on its work are ignored too.
    is_new: bool,
    limits: Limits,
}

fn address(object: &PyArray) -> usize {
    std::ptr::from_ref(object).addr()
}

impl Saving {
    fn save(&mut self, tree: &Bound<'_, PyAny>, depth: usize) -> Result<Saved> {
        Ok(match Node::of(tree) {
            Node::Array(object) => {
                let array = object.get();
                if self.ignores_all
                    || self.is_new && update::may_fail(&array)
                    || self.ignored.contains(&address(object))
                {
                    return Ok(Saved::Other(tree.clone().unbind()));
                }
                Saved::Array(tree.cast::<PyArray>()?.clone().unbind(), array)
            }
            Node::Dict(dict) => {
                let mut saved = Saved::Dict(dict.clone().unbind(), Vec::with_capacity(dict.len()));
                self.extend(&mut saved, tree, depth)?;
                saved
            }
            Node::List(_) | Node::Tuple(_) => {
                let mut saved = Saved::Items(tree.clone().unbind(), Vec::new());
                self.extend(&mut saved, tree, depth)?;
                saved
            }
            Node::Leaf => Saved::Other(tree.clone().unbind()),
        })
    }

    /// Adds what the tree has and `saved` lacks.
    fn extend(&mut self, saved: &mut Saved, tree: &Bound<'_, PyAny>, depth: usize) -> Result<()> {
        match (saved, Node::of(tree)) {
            (Saved::Dict(_, entries), Node::Dict(dict)) => {
                let (depth, known, mut next) = (self.limits.enter(depth)?, entries.len(), 0);
                for (key, value) in tree::entries(dict) {
                    match find(&mut entries[..known], &mut next, &key)? {
                        Some(entry) => self.extend(&mut entry.value, &value, depth)?,
                        None => {
                            let (value, is_initial) = (self.save(&value, depth)?, self.is_new);
                            entries.push(DictEntry { key: key.unbind(), value, is_initial });
                        }
                    }
                }
            }
            (Saved::Items(_, items), Node::List(_) | Node::Tuple(_)) => {
                let depth = self.limits.enter(depth)?;
                for (position, item) in Items::of(tree).into_iter().flatten().enumerate() {
                    match items.get_mut(position) {
                        Some(saved) => self.extend(saved, &item, depth)?,
                        None => items.push(self.save(&item, depth)?),
                    }
                }
            }
            _ => {}
        }
        Ok(())
    }
}

/// The entry for a key. The search begins at `next`, since keys tend to keep their order.
fn find<'a>(
    entries: &'a mut [DictEntry],
    next: &mut usize,
    key: &Bound<'_, PyAny>,
) -> PyResult<Option<&'a mut DictEntry>> {
    for position in (*next..entries.len()).chain(0..*next) {
        if key.is(&entries[position].key) || key.eq(&entries[position].key)? {
            *next = position + 1;
            return Ok(Some(&mut entries[position]));
        }
    }
    Ok(None)
}

impl Saved {
    pub fn of(tree: &Bound<'_, PyAny>) -> Result<Saved> {
        Saving::default().save(tree, 0)
    }

    /// Puts everything back in its objects, and returns the outermost.
    pub fn restore<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        Ok(match self {
            Saved::Array(object, array) => {
                object.get().set(array.clone());
                object.bind(py).clone().into_any()
            }
            Saved::Dict(dict, entries) => {
                let (dict, old) = (dict.bind(py), PyDict::new(py));
                for entry in entries.iter().filter(|entry| !entry.is_initial) {
                    old.set_item(&entry.key, entry.value.restore(py)?)?;
                }
                dict.clear();
                dict.update(old.as_mapping())?;
                dict.clone().into_any()
            }
            Saved::Items(object, items) => {
                let items = items.iter().map(|item| item.restore(py));
                let items = PyList::new(py, items.collect::<PyResult<Vec<_>>>()?)?;
                if let Ok(list) = object.bind(py).cast::<PyList>() {
                    list.set_slice(0, list.len(), &items)?;
                }
                object.bind(py).clone()
            }
            Saved::Other(object) => object.bind(py).clone(),
        })
    }
}

/// An array that a step has changed.
struct Change<'py> {
    object: Bound<'py, PyArray>,
    /// The container and the key, where the object is also somebody else's and must stay as it is.
    slot: Option<(Bound<'py, PyAny>, Bound<'py, PyAny>)>,
    old: Array,
    is_initial: bool,
}

/// An entry of a dict, and what it held.
type Former = (Py<PyDict>, Py<PyAny>, Option<Saved>);

#[derive(Default)]
struct Comparison<'py> {
    changes: Vec<Change<'py>>,
    /// Whether an array without an old value gets zeros for one.
    fills: bool,
    /// The entries that have changed their structure or their shapes.
    reshaped: Vec<Former>,
    initial: Vec<Former>,
    limits: Limits,
}

impl<'py> Comparison<'py> {
    /// Returns false if an update of its arrays cannot make the tree what it was.
    fn compare(
        &mut self,
        (tree, slot): (&Bound<'py, PyAny>, Option<[&Bound<'py, PyAny>; 2]>),
        saved: Option<&mut Saved>,
        (depth, is_initial): (usize, bool),
    ) -> Result<bool> {
        let py = tree.py();
        match Node::of(tree) {
            Node::Array(array) => {
                let (new, object) = (array.get(), tree.cast::<PyArray>()?.clone());
                let (old, is_same_object, has_old) = match saved {
                    Some(Saved::Array(_, old)) if old.is_same(&new) => return Ok(true),
                    Some(Saved::Array(before, old)) if update::can_replace(old, &new) => {
                        (old.clone(), before.is(tree), true)
                    }
                    _ if self.fills => (ops::zeros_like(&new)?, false, false),
                    _ => return Ok(true),
                };
                let slot = slot.filter(|_| !is_same_object);
                let slot = slot.map(|[container, key]| (container.clone(), key.clone()));
                self.changes.push(Change { object, slot, old, is_initial });
                Ok(has_old)
            }
            Node::Dict(dict) => {
                let depth = self.limits.enter(depth)?;
                let (is_dict, mut next) = (matches!(saved, Some(Saved::Dict(..))), 0);
                let entries = if let Some(Saved::Dict(_, all)) = saved { all } else { &mut vec![] };
                for (key, value) in tree::entries(dict) {
                    let mut entry = find(entries, &mut next, &key)?;
                    let is_new = entry.as_ref().is_some_and(|entry| entry.is_initial);
                    let (saved, place) =
                        (entry.as_mut().map(|it| &mut it.value), Some([tree, &key]));
                    let is_alike =
                        self.compare((&value, place), saved, (depth, is_initial || is_new))?;
                    let former = |saved| (dict.clone().unbind(), key.clone().unbind(), saved);
                    if !is_alike && is_dict {
                        let placeholder = || Saved::Other(py.None());
                        let old = entry.filter(|_| !is_new);
                        let old = old.map(|it| std::mem::replace(&mut it.value, placeholder()));
                        self.reshaped.push(former(old));
                    } else if is_new {
                        self.initial.push(former(None));
                    }
                }
                Ok(is_dict || !self.fills)
            }
            Node::List(_) | Node::Tuple(_) => {
                let depth = self.limits.enter(depth)?;
                let items = if let Some(Saved::Items(_, all)) = saved { all } else { &mut vec![] };
                let (mut is_alike, is_list) = (true, tree.is_instance_of::<PyList>());
                for (position, item) in Items::of(tree).into_iter().flatten().enumerate() {
                    let key = position.into_pyobject(py)?.into_any();
                    let place = (&item, is_list.then_some([tree, &key]));
                    is_alike &=
                        self.compare(place, items.get_mut(position), (depth, is_initial))?;
                }
                Ok(is_alike)
            }
            Node::Leaf => Ok(true),
        }
    }
}

/// A tree of arrays and an optimizer's state, before a step. Arrays in `ignored` are no part of it.
#[pyclass(name = "_Snapshot", module = "weir.core")]
struct Snapshot(Option<[Saved; 2]>);

#[pymethods]
impl Snapshot {
    #[new]
    fn new(
        tree: &Bound<'_, PyAny>,
        state: &Bound<'_, PyAny>,
        ignored: &Bound<'_, PyAny>,
    ) -> Result<Snapshot> {
        let mut saving = Saving::default();
        tree::for_each_array(ignored, &mut |array| _ = saving.ignored.insert(address(array)))?;
        Ok(Snapshot(Some([saving.save(tree, 0)?, saving.save(state, 0)?])))
    }

    /// Adds the entries that the state has gained. Those that `are_initial` values can be gone back to.
    fn extend(&mut self, state: &Bound<'_, PyAny>, are_initial: bool) -> Result<()> {
        let mut saving = Saving { is_new: true, ignores_all: !are_initial, ..Saving::default() };
        self.0.as_mut().map_or(Ok(()), |[_, saved]| saving.extend(saved, state, 0))
    }

    /// Makes both what they were, and forgets them.
    fn restore(&mut self, py: Python<'_>) -> PyResult<()> {
        self.0.take().iter().flatten().try_for_each(|saved| saved.restore(py).map(drop))
    }

    /// Makes the arrays that have changed one update, which is undone if any of them fails, or any in
    /// `depends_on`. State without an old value is then zeros, until the result is settled.
    fn commit(
        &mut self,
        tree: &Bound<'_, PyAny>,
        state: &Bound<'_, PyAny>,
        depends_on: &Bound<'_, PyAny>,
    ) -> Result<Option<Reshaping>> {
        let Some([mut old_tree, mut old_state]) = self.0.take() else { return Ok(None) };
        let mut found = Comparison::default();
        found.compare((tree, None), Some(&mut old_tree), (0, false))?;
        found.fills = true;
        found.compare((state, None), Some(&mut old_state), (0, false))?;
        let Comparison { changes, mut reshaped, initial, .. } = found;
        let mut pairs: Vec<_> =
            changes.iter().map(|it| (it.old.clone(), it.object.get().get())).collect();
        if pairs.is_empty() || !update::is_undoable(pairs.iter().map(|(_, new)| new)) {
            let initial = changes.iter().zip(pairs).filter(|(change, _)| change.is_initial);
            initial.for_each(|(_, (old, new))| note_initial_value(&new, old));
            return Ok(None);
        }
        if !reshaped.is_empty() {
            pairs.push((Array::scalar(false, DType::Bool), Array::scalar(true, DType::Bool)));
        }
        let mut updated = update::together(pairs, &tree::arrays_in(depends_on)?)?.into_iter();
        for (Change { object, slot, .. }, array) in changes.into_iter().zip(&mut updated) {
            match slot {
                // As for a module, whose own methods are no concern of this.
                Some((dict, key)) if dict.is_instance_of::<PyDict>() => {
                    dict.cast::<PyDict>()?.set_item(key, PyArray::from(array))?;
                }
                Some((list, position)) => list.set_item(position, PyArray::from(array))?,
                None => object.get().set(array),
            }
        }
        reshaped.extend(initial);
        Ok(updated.next().map(|has_happened| Reshaping { has_happened, entries: reshaped }))
    }
}

/// The entries that a step has added or has given other shapes. Only the host can take that back.
#[pyclass(frozen, name = "_Reshaping", module = "weir.core")]
struct Reshaping {
    has_happened: Array,
    entries: Vec<Former>,
}

#[pymethods]
impl Reshaping {
    /// Waits for the step. If it was undone, this takes the entries back too, and returns true.
    fn settle(&self, py: Python<'_>) -> Result<bool> {
        if update::has_happened(&self.has_happened)? {
            return Ok(false);
        }
        for (dict, key, saved) in &self.entries {
            match saved {
                Some(saved) => dict.bind(py).set_item(key, saved.restore(py)?)?,
                None if dict.bind(py).contains(key)? => dict.bind(py).del_item(key)?,
                None => {}
            }
        }
        Ok(true)
    }
}

/// Calls `fun`, and starts none of its work unasked: that would store new values beside the old.
#[pyfunction]
#[pyo3(signature = (fun, *args))]
fn _uncut<'py>(fun: &Bound<'py, PyAny>, args: &Bound<'py, PyTuple>) -> Result<Bound<'py, PyAny>> {
    let _stretch = Stretch::uncut()?;
    Ok(fun.call1(args)?)
}

/// Switches whether an index outside its axis raises `IndexError`, and returns the old setting.
///
/// Where it does not, it reads zeros and writes nothing. That suits a program that masks such
/// results afterwards, as with labels of -100. It applies to the ops that are called from now on.
#[pyfunction]
fn set_index_errors(enabled: bool) -> bool {
    ops::set_index_errors(enabled)
}

thread_local! {
    /// For state that an optimizer made while it was traced: its value before that first step, by the
    /// id that it has afterwards.
    static INITIAL_VALUES: RefCell<HashMap<u64, Array>> = RefCell::default();
}

fn note_initial_value(new: &Array, initial: Array) {
    if update::is_traced() && !initial.is_abstract() {
        INITIAL_VALUES.with_borrow_mut(|values| values.insert(new.id(), initial));
    }
}

/// What a compiled call writes to its state in place of the `old` arrays: the `new` ones, or the old
/// ones again if any of them fails, or any of its `results`. State that is just made has its traced
/// value for an old one.
pub fn of_compiled_state(
    old: Vec<Array>,
    mut new: Vec<Array>,
    results: &[Array],
) -> Result<Vec<Array>> {
    let mut initial = INITIAL_VALUES.take();
    if old.len() != new.len() || !update::is_undoable(&new) {
        return Ok(new);
    }
    let (mut positions, mut pairs) = (Vec::new(), Vec::new());
    for (position, (old, new)) in old.into_iter().zip(&new).enumerate() {
        let old = match initial.remove(&old.id()) {
            Some(initial) => initial,
            None if old.is_abstract() => ops::zeros_like(new)?,
            None => old,
        };
        if !old.is_same(new) && update::can_replace(&old, new) {
            positions.push(position);
            pairs.push((old, new.clone()));
        }
    }
    for (position, updated) in positions.into_iter().zip(update::together(pairs, results)?) {
        new[position] = updated;
    }
    Ok(new)
}

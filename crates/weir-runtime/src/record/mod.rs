//! The record stage: adds nodes to the graph, and to the window.

mod capture;
mod composite;
mod tuple;
mod update;

pub use composite::Composite;
pub use tuple::Subgraph;

use crate::device::Device;
use crate::engine::{self, eval};
use crate::graph::{Action, Loader, Node, NodeKind, NodeState, Owner, Value, Work};
use crate::launch::{StorageView, bug};
use crate::window;
use foldhash::HashSet;
use smallvec::{SmallVec, smallvec};
use std::sync::Arc;
use weir_ir::shape::{is_contiguous, memory_order};
use weir_ir::{DType, Prim, Result, Shape};

/// The most nodes in a graph that stays lazy. It is room for any initializer, and to quantize that.
const MAX_LAZY_SIZE: usize = u8::MAX as usize;

/// How many distinct nodes these are made of, themselves included, if that leaves room for another.
fn count_nodes(nodes: &[Arc<Node>]) -> Option<usize> {
    let (mut waiting, mut seen) = (nodes.to_vec(), HashSet::default());
    while let Some(node) = waiting.pop() {
        if seen.len() >= MAX_LAZY_SIZE {
            return None;
        } else if seen.insert(node.id)
            && let NodeState::Pending(work) = &*node.state.lock()
        {
            waiting.extend(work.inputs.iter().cloned());
        }
    }
    Some(seen.len())
}

impl Value {
    #[inline(always)]
    fn pending(
        action: Action,
        inputs: SmallVec<[Arc<Node>; 2]>,
        shape: Shape,
        dtype: DType,
        device: Device,
        owner: Option<Owner>,
    ) -> Value {
        let lazy_size = inputs.iter().try_fold(1, |size, input| match input.kind {
            NodeKind::Source => input.is_pending().then_some(size + 1),
            NodeKind::Lazy(more) => input.is_pending().then_some(size + usize::from(more)),
            _ => None,
        });
        // The sum counts a shared node once for each of its uses.
        let lazy_size = lazy_size.and_then(|sum| match sum {
            ..=MAX_LAZY_SIZE => Some(sum),
            _ => count_nodes(&inputs).map(|count| count + 1),
        });
        let is_cheap = |prim: &Prim| {
            prim.is_elementwise() || prim.is_view() || matches!(prim, Prim::Reduce { .. })
        };
        let kind = match (&action, lazy_size) {
            _ if inputs.is_empty() => NodeKind::Source,
            (Action::Prim(prim, _), Some(size @ ..=MAX_LAZY_SIZE)) if is_cheap(prim) => {
                NodeKind::Lazy(size as u8)
            }
            _ => NodeKind::Ordinary,
        };
        let ends_fusion = matches!(&action, Action::Prim(prim, _) if prim.is_matmul())
            && !window::widens_many_rows(&inputs[0].shape, &shape);
        let signature = match &action {
            Action::Prim(prim, _) if kind == NodeKind::Ordinary => {
                window::signature(prim, shape.len())
            }
            _ => 0,
        };
        let is_update = owner.is_some();
        let node = Arc::new(Node::new(
            shape,
            dtype,
            kind,
            NodeState::Pending(Work { action, inputs, device, owner }),
        ));
        window::add(&node, signature, ends_fusion && device == Device::Gpu, is_update);
        Value(node)
    }

    fn placeholder_of_op((shape, dtype): (Shape, DType), may_fail: bool) -> Value {
        let placeholder = Value::placeholder(shape, dtype);
        placeholder.0.set_may_fail(may_fail);
        placeholder
    }

    /// Whether the ops on it must be recorded one by one: it is a placeholder, is exported and so
    /// must be read at once, is a file that is better loaded a part at a time, or has
    /// [`Value::viewed_bytes`], which an op may read in its place.
    #[inline]
    fn needs_each_op(&self) -> bool {
        let Value(node) = self;
        node.kind == NodeKind::Abstract
            || node.is_exported()
            || node.is_unloaded_file()
            || node.viewed_bytes.get().is_some()
    }

    /// Records a node without flushing, or a look at exports.
    pub(crate) fn derive(&self, prim: Prim, shape: Shape, device: Device) -> Value {
        let action = Action::Prim(prim, SmallVec::new());
        Value::pending(action, smallvec![self.0.clone()], shape, self.dtype(), device, None)
    }

    /// A row-major copy, made on `device`.
    pub(crate) fn copy_on(&self, device: Device) -> Value {
        self.derive(Prim::Cast, self.0.shape.clone(), device)
    }

    /// One element, given by its bits.
    pub fn scalar(bits: u64, dtype: DType, device: Device) -> Value {
        let action = Action::Prim(Prim::Full, smallvec![bits]);
        Value::pending(action, SmallVec::new(), Shape::new(), dtype, device, None)
    }

    /// Records a checked node. If the window is full, that runs first.
    #[inline]
    pub fn record<'a>(
        prim: Prim,
        scalars: &[u64],
        inputs: impl IntoIterator<Item = &'a Value>,
        shape: Shape,
        dtype: DType,
        device: Device,
    ) -> Result<Value> {
        if capture::is_active() {
            let inputs: SmallVec<[&Value; 4]> = inputs.into_iter().collect();
            return Ok(capture::add(prim, scalars, &inputs, (shape, dtype), device));
        }
        let (mut nodes, mut exported) = (SmallVec::<[_; 2]>::new(), Vec::new());
        let mut is_abstract = false;
        for Value(input) in inputs {
            is_abstract |= input.kind == NodeKind::Abstract;
            if input.is_exported() {
                engine::wait_for_borrowers(input)?;
                exported.push(input.clone());
            }
            nodes.push(input.clone());
        }
        if is_abstract {
            let may_fail = prim.reports_faults(nodes.len()) || nodes.iter().any(|it| it.may_fail());
            return Ok(Value::placeholder_of_op((shape, dtype), may_fail));
        }
        engine::flush_if_due()?;
        let scalars =
            if scalars.is_empty() { SmallVec::new() } else { SmallVec::from_slice(scalars) };
        let value = Value::pending(Action::Prim(prim, scalars), nodes, shape, dtype, device, None);
        if exported.is_empty() { Ok(value) } else { value.detached_from(&exported) }
    }

    /// A value that `loader` fills when it is first needed.
    pub fn loaded_by(loader: Arc<dyn Loader>, shape: Shape, dtype: DType) -> Value {
        Value::pending(Action::Load(loader), SmallVec::new(), shape, dtype, Device::Cpu, None)
    }

    /// Starts the work that this needs. It is no read: the rest of the window stays as it is.
    pub fn start_alone(&self) -> Result<()> {
        engine::start_unasked(&[Arc::downgrade(&self.0)])
    }

    pub(crate) fn finished_view(&self) -> Result<StorageView> {
        engine::wait_for_borrowers(&self.0)?;
        eval(&[self])?;
        self.0.view().ok_or_else(bug)
    }

    /// A dense copy. Its axes keep their order in memory, on which the bits of a product may depend.
    pub(crate) fn copy_in_memory_order(&self, view: &StorageView) -> Value {
        let device = view.storage.location();
        let mut axes = memory_order(&view.strides);
        let is_broadcast = |&axis: &usize| self.shape()[axis] > 1 && view.strides[axis] == 0;
        if is_contiguous(self.shape(), &view.strides) || axes.iter().any(is_broadcast) {
            axes.sort_unstable();
        }
        let shape = axes.iter().map(|&axis| self.shape()[axis]).collect();
        let mut back: Shape = (0..axes.len()).collect();
        back.sort_by_key(|&position| axes[position]);
        let copy = self.derive(Prim::Transpose { axes }, shape, device).copy_on(device);
        copy.derive(Prim::Transpose { axes: back }, self.0.shape.clone(), device)
    }

    /// Computes a new node at once, so that later writes through exports of its inputs miss it.
    fn detached_from(self, exported: &[Arc<Node>]) -> Result<Value> {
        let view = self.finished_view()?;
        let shares = |input: &Arc<Node>| {
            input.view().is_some_and(|own| Arc::ptr_eq(&own.storage, &view.storage))
        };
        if !exported.iter().any(shares) {
            return Ok(self);
        }
        let copy = self.copy_in_memory_order(&view);
        eval(&[&copy]).map(|()| copy)
    }
}

//! The handle that recording takes and gives.

use super::{Action, Node, NodeKind, NodeState, Work, census};
use crate::device::Device;
use crate::launch::StorageView;
use crate::memory::{Storage, UserRef};
use crate::profile::sites::Site;
use foldhash::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use weir_ir::{DType, Prim, Shape};

/// A handle on a node. What no handle can reach is never computed.
pub struct Value(pub(crate) Arc<Node>);

impl Value {
    pub(crate) fn ready(view: StorageView, shape: Shape, dtype: DType) -> Node {
        let user_ref = UserRef::new(&view.storage);
        Node::new(shape, dtype, NodeKind::Ordinary, NodeState::Ready(view, Some(user_ref), None))
    }

    /// The first handle on a node that is computed from the start.
    pub(crate) fn of_ready(node: Node) -> Value {
        let node = Arc::new(node);
        census::register(&node);
        census::sample();
        Value(node)
    }

    #[inline]
    pub(crate) fn another_of(node: Arc<Node>) -> Value {
        node.handles.fetch_add(1, Ordering::Relaxed);
        Value(node)
    }

    /// Something with a shape and a dtype, and never a value.
    pub fn placeholder(shape: Shape, dtype: DType) -> Value {
        Value(Arc::new(Node::new(shape, dtype, NodeKind::Abstract, NodeState::Abstract)))
    }

    /// Shared by this value's clones, and by no other value.
    #[inline]
    pub fn id(&self) -> u64 {
        self.0.id
    }

    #[inline]
    pub fn shape(&self) -> &[usize] {
        &self.0.shape
    }

    #[inline]
    pub fn dtype(&self) -> DType {
        self.0.dtype
    }

    /// The line that recorded it, if lines were being noted.
    #[inline]
    pub fn site(&self) -> Option<Site> {
        self.0.site
    }

    #[inline]
    pub fn is_abstract(&self) -> bool {
        self.0.kind == NodeKind::Abstract
    }

    /// Says that one handle has become a tape's, or is about to stop being one.
    #[inline]
    pub fn set_saved(&self, is_saved: bool) {
        self.0.set_saved(is_saved);
    }

    /// About how much memory would be freed if these handles were dropped.
    pub fn bytes_held_only_by<'a>(values: impl IntoIterator<Item = &'a Value>) -> usize {
        let mut nodes: HashMap<_, (&Arc<Node>, u32)> = HashMap::default();
        for value in values {
            nodes.entry(Arc::as_ptr(&value.0)).or_insert((&value.0, 0)).1 += 1;
        }
        let is_private =
            |(node, count): &(&Arc<Node>, u32)| node.handles.load(Ordering::Acquire) <= *count;
        let mut waiting: Vec<_> =
            nodes.into_values().filter(is_private).map(|(node, _)| node.clone()).collect();
        let mut seen: HashSet<_> = waiting.iter().map(Arc::as_ptr).collect();
        let mut storages: HashMap<_, (Arc<Storage>, u32)> = HashMap::default();
        let mut to_be_computed = 0;
        while let Some(node) = waiting.pop() {
            match &*node.state.lock() {
                NodeState::Ready(StorageView { storage, .. }, user_ref, _) => {
                    let entry =
                        storages.entry(Arc::as_ptr(storage)).or_insert((storage.clone(), 0));
                    entry.1 += u32::from(user_ref.is_some());
                }
                NodeState::Pending(work) => {
                    let is_free = matches!(&work.action, Action::Prim(prim, _) if prim.is_view() || prim.is_generator());
                    to_be_computed +=
                        if node.is_user_referenced() && !is_free { node.bytes() } else { 0 };
                    let intermediates =
                        work.inputs.iter().filter(|input| !input.is_user_referenced());
                    waiting.extend(
                        intermediates.filter(|input| seen.insert(Arc::as_ptr(input))).cloned(),
                    );
                }
                NodeState::Abstract => {}
            }
        }
        let private = storages.into_values().filter(|(storage, own)| storage.user_refs() <= *own);
        to_be_computed + private.map(|(storage, _)| storage.bytes).sum::<usize>()
    }

    /// For bools that are a view of other data, the bytes of that data. A stored bool is always 0
    /// or 1, so a view back to another dtype reads these instead.
    pub fn viewed_bytes(&self) -> &std::sync::OnceLock<Value> {
        &self.0.viewed_bytes
    }

    /// The array of which this is the first part along `axis`, while that slice is still pending.
    pub fn whole_of_prefix(&self, axis: usize) -> Option<Value> {
        let whole = match &*self.0.state.lock() {
            NodeState::Pending(Work {
                action: Action::Prim(Prim::Slice { steps }, starts),
                inputs,
                ..
            }) if steps.iter().all(|&step| step == 1)
                && starts.iter().all(|&at| at == 0)
                && !self.0.was_walked() =>
            {
                inputs[0].clone()
            }
            _ => return None,
        };
        let mut lengths = self.shape().iter().zip(&whole.shape).enumerate();
        let is_prefix = lengths.all(|(index, (part, all))| index == axis || part == all);
        is_prefix.then(|| Value::another_of(whole))
    }

    /// The array that `axes` transpose to this one, if that is how it was just recorded.
    pub fn before_transpose(&self, axes: &[usize]) -> Option<Value> {
        match &*self.0.state.lock() {
            NodeState::Pending(Work {
                action: Action::Prim(Prim::Transpose { axes: own }, _),
                inputs,
                ..
            }) if own[..] == *axes && inputs[0].is_pending() && !self.0.was_walked() => {
                Some(Value::another_of(inputs[0].clone()))
            }
            _ => None,
        }
    }

    /// Whether it depends on an op that can fail, and has not been read since.
    #[inline]
    pub fn may_fail(&self) -> bool {
        self.0.may_fail()
    }

    /// The device that has the elements, or will compute them.
    pub fn location(&self) -> Device {
        match &*self.0.state.lock() {
            NodeState::Pending(work) => work.device,
            NodeState::Ready(view, ..) => view.storage.location(),
            NodeState::Abstract => Device::Cpu,
        }
    }
}

impl Clone for Value {
    #[inline]
    fn clone(&self) -> Value {
        Value::another_of(self.0.clone())
    }
}

impl Drop for Value {
    #[inline]
    fn drop(&mut self) {
        self.0.drop_handle();
    }
}

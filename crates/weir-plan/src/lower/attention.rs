//! Lays out the operands and the results of attention.

use crate::fuse::Builder;
use crate::layout::View;
use crate::plan::ArgSource;
use weir_ir::DType;
use weir_ir::attention::{Attention, Backward, Lengths, Scoring};
use weir_ir::kernel::{Access, Kernel};

impl Builder {
    /// Lowers `Prim::Attention`, or `Prim::AttentionGradients` if there are inputs for that.
    pub fn attention(&mut self, scoring: Scoring, inputs: &[&View], scalar: u32) -> Vec<View> {
        let lengths = Lengths::of(&inputs[0].shape, &inputs[1].shape, &inputs[2].shape);
        let Lengths { batch, heads, queries, keys, .. } = lengths;
        let (mut rest, mut reads) = (inputs[3..].iter(), Vec::new());
        let [q, k, v] = [0, 1, 2].map(|index| self.feature_rows(inputs[index], &mut reads));
        let [mask, sinks] = [scoring.has_mask, scoring.has_sinks].map(|is_given| {
            let view = is_given.then(|| rest.next())??.broadcast(&[batch, heads, queries, keys]);
            reads.push(view.clone());
            Some(self.access(&view))
        });
        let (results, out, backward) = if let [out, cotangent] = rest.as_slice() {
            let [out, cotangent] = [out, cotangent].map(|view| self.feature_rows(view, &mut reads));
            let results = lengths.gradients().map(|shape| self.output_by_position(shape, q.dtype));
            let gradients = results.each_ref().map(|result| self.access(result));
            let mut results = results.to_vec();
            let mask_gradient = scoring.has_mask_gradient.then(|| {
                results.insert(3, self.output(&lengths.scores_shape(), q.dtype).0);
                self.access(&results[3])
            });
            (results, out, Some(Backward { cotangent, gradients, mask_gradient }))
        } else {
            let result = self.output_by_position(lengths.result_shape(), q.dtype);
            (vec![result.clone()], self.access(&result), None)
        };
        let used_keys = self.add_arg(ArgSource::Scalar(scalar));
        let kernel = Attention { scoring, lengths, used_keys, q, k, v, mask, sinks, out, backward };
        self.add_tuple_step(Kernel::Attention(Box::new(kernel)), &reads, &results);
        results
    }

    /// The view with its last axis contiguous, by way of a copy if need be.
    fn feature_rows(&mut self, view: &View, reads: &mut Vec<View>) -> Access {
        let in_place = view.shape[3] == 1 || view.strides[3] == 1;
        let view = if in_place { view.clone() } else { self.copy(view) };
        let mut view = view.broadcast(&view.shape);
        view.strides[3] = 1;
        let access = self.access(&view);
        reads.push(view);
        access
    }

    /// A result that is laid out as `[batch, positions, heads, head_dim]`. The reshape that merges
    /// the heads after attention is then free.
    fn output_by_position(
        &mut self,
        [batch, heads, positions, head_dim]: [usize; 4],
        dtype: DType,
    ) -> View {
        self.output(&[batch, positions, heads, head_dim], dtype).0.transposed(&[0, 2, 1, 3])
    }
}

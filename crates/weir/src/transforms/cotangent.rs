//! Sums the cotangents of one array.

use crate::primitives::view::Region;
use crate::{Array, Result, ops};
use weir_ir::Shape;

/// The cotangents of slices wait until they are as large as the array. So taking an array apart
/// costs its gradient one pass, and not one for each slice.
#[derive(Clone, Default)]
pub(super) struct Sum {
    total: Option<Array>,
    shape: Shape,
    pieces: Vec<(Region, Array)>,
    waiting_elements: usize,
}

impl Sum {
    pub fn add(&mut self, part: Array) -> Result<()> {
        self.total = Some(match self.total.take() {
            Some(earlier) => ops::add(&earlier, &part)?,
            None => part,
        });
        Ok(())
    }

    /// Adds the cotangent of a region of `whole`.
    pub fn add_piece(&mut self, whole: &Array, region: &Region, piece: &Array) -> Result<()> {
        if piece.size() == 0 {
            return Ok(());
        }
        self.shape = whole.shape().into();
        self.pieces.push((region.clone(), piece.clone()));
        self.waiting_elements += piece.size();
        if self.waiting_elements >= whole.size() { self.place_pieces() } else { Ok(()) }
    }

    /// The parts that have been added up, leaving out any slices that still wait.
    pub fn total(&mut self) -> &mut Option<Array> {
        &mut self.total
    }

    /// Gives the sum, where `None` is zero, and lets go of it.
    pub fn take(&mut self) -> Result<Option<Array>> {
        self.place_pieces()?;
        Ok(self.total.take())
    }

    fn place_pieces(&mut self) -> Result<()> {
        let mut pieces = std::mem::take(&mut self.pieces);
        self.waiting_elements = 0;
        pieces.sort_by(|(a, _), (b, _)| a.starts.cmp(&b.starts));
        if let Some(axis) = tiled_axis(&pieces, &self.shape) {
            let pieces: Vec<_> = pieces.into_iter().map(|(_, piece)| piece).collect();
            return self.add(ops::concatenate(&pieces, Some(axis as isize))?);
        }
        for (region, piece) in pieces {
            let (total, piece) = match self.total.take() {
                Some(total) => (total.clone(), (region.clone().read(&total)? + piece)?),
                None => (ops::zeros(&self.shape, piece.dtype())?, piece),
            };
            self.total = Some(region.write(&total, &piece)?);
        }
        Ok(())
    }
}

/// The axis along which the pieces, in order, make up the whole.
fn tiled_axis(pieces: &[(Region, Array)], shape: &[usize]) -> Option<usize> {
    let axis = pieces.first()?.0.shape.iter().zip(shape).position(|(part, all)| part != all)?;
    let end = pieces.iter().try_fold(0, |start, (region, _)| {
        let mut next = Region::whole(shape);
        next.set(axis, start, 1, region.shape[axis]);
        (*region == next).then_some(start + region.shape[axis])
    })?;
    (end == shape[axis]).then_some(axis)
}

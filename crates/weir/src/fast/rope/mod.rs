//! Rotary position embeddings (RoPE; Su et al., "RoFormer", 2021).

mod angles;

use crate::composite::composite;
use crate::primitive::bind;
use crate::primitives::rotate::Rotate;
use crate::{Array, DType, Device, Result, device, ops};
use smallvec::{SmallVec, smallvec};
use std::cell::Cell;
use weir_ir::shape::{display, element_count};
use weir_ir::{Shape, invalid};

/// For each pair of features, how many positions rotate it by one radian.
#[derive(Clone, Debug)]
pub enum Periods {
    /// `base ** (2 * i / dims)` for pair `i`.
    Base(f64),
    /// A vector with one for each pair.
    Given(Array),
}

/// The position of the first element.
#[derive(Clone, Debug)]
pub enum Offset {
    Fixed(i32),
    /// One integer, or one for each of the batch.
    Array(Array),
}

/// How [`rope`] rotates features.
#[derive(Clone, Debug)]
pub struct Rope {
    /// How many leading features rotate. It is even.
    pub dims: usize,
    /// Whether neighbours make a pair. If not, the first half pairs with the second.
    pub traditional: bool,
    pub periods: Periods,
    /// Multiplies the positions.
    pub scale: f64,
}

/// All that small tables depend on.
#[derive(PartialEq)]
struct TablesKey {
    settings: (usize, bool, f64, f64),
    positions: (i32, usize),
    device: Device,
}

/// The most angles whose tables are cached.
const MAX_CACHED_ANGLES: usize = 1024;
/// Up to this many elements, a GPU finds each one's angle sooner than it launches a kernel for tables.
const MAX_UNTABLED: usize = 1 << 18;

thread_local! {
    /// While a model decodes, the queries and keys of all its layers rotate by the same angles.
    static LAST_TABLES: Cell<Option<(TablesKey, [Array; 2])>> = const { Cell::new(None) };
}

impl Rope {
    fn shared_tables(&self, shape: &[usize], base: f64, offset: i32) -> Result<[Array; 2]> {
        let key = TablesKey {
            settings: (self.dims, self.traditional, base, self.scale),
            positions: (offset, shape[shape.len() - 2]),
            device: device::current(),
        };
        let tables = match LAST_TABLES.take() {
            Some((last, tables)) if last == key => tables,
            _ => {
                let [whole, rest] = angles::frequencies_of_base(self.dims / 2, base, self.scale)?;
                let offset = Array::scalar(offset, DType::I32);
                self.tables(&shape[shape.len() - 2..], DType::F32, &offset, &[&whole, &rest])?
            }
        };
        LAST_TABLES.set(Some((key, tables.clone())));
        Ok(tables)
    }

    /// The two axes that the rotated features become, and which of them holds each pair.
    fn pair_axes(&self) -> ([usize; 2], isize) {
        if self.traditional { ([self.dims / 2, 2], -1) } else { ([2, self.dims / 2], -2) }
    }

    /// Rotates the first input by the two tables that follow it.
    fn rotate(&self, inputs: &[&Array]) -> Result<Array> {
        let (a, dims, last) = (inputs[0], self.dims, inputs[0].ndim() - 1);
        let (lengths, pair_axis) = self.pair_axes();
        let pairs = ops::splice(&ops::narrow(a, last, 0..dims)?, last..last + 1, &lengths)?;
        let rotated = bind(Rotate { pair_axis }, &[&pairs, inputs[1], inputs[2]])?;
        let rotated = ops::splice(&rotated, last..last + 2, &[dims])?;
        if dims == a.shape()[last] {
            return Ok(rotated);
        }
        ops::concatenate(&[rotated, ops::narrow(a, last, dims..a.shape()[last])?], Some(-1))
    }

    /// The cosines and the signed sines, to broadcast against the pairs of an array of `shape`.
    /// `rates` are the periods, or the two parts of frequencies in fixed point.
    fn tables(
        &self,
        shape: &[usize],
        dtype: DType,
        offset: &Array,
        rates: &[&Array],
    ) -> Result<[Array; 2]> {
        let offset = match *offset.shape() {
            _ if !offset.dtype().is_integer() => {
                return Err(invalid!("[rope] Offsets are integers, not {}.", offset.dtype()));
            }
            [] => offset.clone(),
            [count] if count == 1 || count == shape[0] => ops::insert_axes(offset, 1, shape.len())?,
            _ => return Err(invalid!("[rope] {offset:?} are no offsets for {}.", display(shape))),
        };
        let rows = &shape[..shape.len() - 1];
        let steps = ops::iota(&[rows[rows.len() - 1], 1, 1], DType::I32)?;
        // Ops on one shape fuse. So on a GPU the tables take one kernel, or join the rotation's.
        let is_host = device::target_has(|target| target.is_host);
        let mut common = match element_count(shape) <= MAX_UNTABLED {
            true => Shape::from(rows),
            false => Shape::from(&rows[rows.len() - 1..]),
        };
        common.extend(self.pair_axes().0);
        let common = ops::broadcast_shapes([&common[..], offset.shape()])?;
        let spread =
            |a: &Array| if is_host { Ok(a.clone()) } else { ops::broadcast_to(a, &common) };
        let by_pair = |a: &Array| spread(&ops::insert_axes(a, 1, self.traditional.into())?);

        let (positions, first) = ([&spread(&steps)?, &spread(&offset)?], by_pair(rates[0])?);
        let angles = match rates.get(1) {
            Some(rest) => angles::in_fixed_point(positions, [&first, &by_pair(rest)?])?,
            None if device::target_has(|target| target.float64) => {
                angles::in_float64(positions, (&first, self.scale), dtype)?
            }
            None => {
                let frequencies = angles::frequencies_of_periods(&first, self.scale)?;
                angles::in_fixed_point(positions, frequencies.each_ref())?
            }
        };
        let is_second = ops::iota(if self.traditional { &[2] } else { &[2, 1] }, DType::I32)?;
        let sines = ops::sin(&angles)?;
        Ok([ops::cos(&angles)?, ops::select(&spread(&is_second)?, &sines, &(-&sines)?)?])
    }
}

/// Rotates pairs of features of `[batch, ..., positions, features]` by angles that grow with the
/// position.
pub fn rope(a: &Array, options: &Rope, offset: &Offset) -> Result<Array> {
    ops::check_float("rope", a.dtype())?;
    let (shape, dims) = (a.shape(), options.dims);
    let &[_, .., _, features] = shape else {
        return Err(invalid!("[rope] Needs at least three dimensions, not {}.", display(shape)));
    };
    if dims == 0 || dims % 2 == 1 || dims > features {
        return Err(invalid!("[rope] dims must be even, from 2 to {features}, but is {dims}."));
    }
    let base = if let Periods::Base(base) = options.periods { Some(base) } else { None };
    let (pairs, dtype) = (dims / 2, a.dtype().accumulator());
    let settings = [dims as u64, options.traditional.into()];
    if let (Some(base), &Offset::Fixed(offset)) = (base, offset)
        && dtype == DType::F32
        && shape[shape.len() - 2] * pairs <= MAX_CACHED_ANGLES
    {
        let [cosines, sines] = options.shared_tables(shape, base, offset)?;
        return composite("rotate", &settings, &[a, &cosines, &sines], |inputs| {
            options.rotate(inputs)
        });
    }
    let offset = match offset {
        Offset::Fixed(offset) => &Array::scalar(*offset, DType::I32),
        Offset::Array(offset) => offset,
    };
    let rates: SmallVec<[Array; 2]> = match &options.periods {
        &Periods::Base(base) if dtype == DType::F64 => {
            let period = |pair| libm::pow(base, pair as f64 / pairs as f64);
            smallvec![Array::from_slice(&(0..pairs).map(period).collect::<Vec<_>>(), &[pairs])?]
        }
        &Periods::Base(base) => angles::frequencies_of_base(pairs, base, options.scale)?.into(),
        Periods::Given(given) if given.shape() == [pairs] => smallvec![given.clone()],
        Periods::Given(given) => {
            return Err(invalid!("[rope] Needs {pairs} freqs, not {given:?}."));
        }
    };
    let inputs: SmallVec<[&Array; 4]> = [a, offset].into_iter().chain(&rates).collect();
    let settings = [settings[0], settings[1], options.scale.to_bits()];
    composite("rope", &settings, &inputs, |inputs| {
        let [cosines, sines] = options.tables(inputs[0].shape(), dtype, inputs[1], &inputs[2..])?;
        options.rotate(&[inputs[0], &cosines, &sines])
    })
}

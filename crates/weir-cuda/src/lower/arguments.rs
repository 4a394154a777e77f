//! The arguments of a launch: fixed numbers, and arguments that each launch supplies.

use super::AlignedArray;
use super::tensor_map::TensorMap;
use smallvec::SmallVec;
use weir_ir::backend::Address;
use weir_ir::kernel::Arg;

// Arguments from these up are not in the table: they stand for constants and places in the workspace.
const FIRST_CONSTANT_ARG: Arg = 1 << 30;
const FIRST_WORKSPACE_ARG: Arg = 1 << 31;
pub const WORKSPACE_ALIGNMENT: usize = 256;

/// The argument for an aligned offset into the workspace. An offset too large to name is in a
/// workspace of over 512 GiB, which is refused before any launch.
pub fn workspace_arg(offset: usize) -> Arg {
    FIRST_WORKSPACE_ARG | (offset / WORKSPACE_ALIGNMENT) as Arg
}

/// The argument for an entry of the list that [`Arguments::fix_constants`] is given.
pub fn constant_arg(index: usize) -> Arg {
    FIRST_CONSTANT_ARG + index as Arg
}

/// What one launch supplies.
#[derive(Clone, Copy)]
pub struct Table<'a> {
    pub args: &'a [u64],
    pub workspace: Address,
    /// Where aligned copies go: after the workspace.
    pub staging: Address,
}

impl Table<'_> {
    pub fn get(self, arg: Arg) -> u64 {
        match arg.checked_sub(FIRST_WORKSPACE_ARG) {
            Some(units) => self.workspace + u64::from(units) * WORKSPACE_ALIGNMENT as u64,
            None => self.args[arg as usize],
        }
    }
}

/// A tensor map, and the addresses that it was last encoded for.
#[derive(Clone)]
pub struct BoundMap {
    pub map: TensorMap,
    pub array: AlignedArray,
    pub address: Address,
    /// The array's address, or that of its aligned copy.
    pub mapped: Address,
}

impl BoundMap {
    pub fn is_copied(&self) -> bool {
        self.mapped != self.address
    }
}

/// A list of 64-bit arguments, which a kernel reads in the same order.
#[derive(Clone, Default)]
pub struct Arguments {
    values: Vec<u64>,
    supplied: SmallVec<[(u32, Arg); 6]>,
    maps: Vec<BoundMap>,
}

impl Arguments {
    pub fn values(&self) -> &[u64] {
        &self.values
    }

    pub fn size(&mut self, size: usize) -> &mut Self {
        self.values.push(size as u64);
        self
    }

    pub fn stride(&mut self, stride: isize) -> &mut Self {
        self.size(stride as usize)
    }

    pub fn flag(&mut self, flag: bool) -> &mut Self {
        self.size(flag.into())
    }

    /// Sets bits of the last argument.
    pub fn raise(&mut self, flags: u64) {
        self.values.last_mut().into_iter().for_each(|last| *last |= flags);
    }

    pub fn arg(&mut self, arg: Arg) -> &mut Self {
        self.supplied.push((self.values.len() as u32, arg));
        self.size(0)
    }

    /// Adds a list that has no tensor maps.
    pub fn append(&mut self, rest: &Arguments) -> &mut Self {
        let first = self.values.len() as u32;
        self.supplied.extend(rest.supplied.iter().map(|&(place, arg)| (first + place, arg)));
        self.values.extend(&rest.values);
        self
    }

    /// These come before all other arguments, where they are aligned.
    pub fn tensor_map(&mut self, map: TensorMap) -> &mut Self {
        debug_assert_eq!(self.values.len(), self.maps.len() * TensorMap::WORDS);
        self.values.extend([0; TensorMap::WORDS]);
        self.maps.push(BoundMap { array: map.array(), map, address: 0, mapped: 0 });
        self
    }

    /// Returns the alignment that they need. With one more, they then fill a multiple of it.
    pub fn pad(&mut self) -> usize {
        let words = if self.maps.is_empty() { 1 } else { 8 };
        self.values.resize((self.values.len() + 1).next_multiple_of(words) - 1, 0);
        8 * words
    }

    pub fn maps(&self) -> &[BoundMap] {
        &self.maps
    }

    /// Each map, and its words.
    pub fn maps_mut(&mut self) -> impl Iterator<Item = (&mut BoundMap, &mut [u64])> {
        self.maps.iter_mut().zip(self.values.chunks_exact_mut(TensorMap::WORDS))
    }

    /// The arrays of the maps whose addresses come from a launch's table.
    pub fn maps_in_table(&self) -> impl Iterator<Item = (Arg, AlignedArray)> {
        let arrays = self.maps.iter().map(|bound| (bound.map.address, bound.array));
        arrays.filter(|&(arg, _)| arg < FIRST_CONSTANT_ARG)
    }

    /// A divisor, then the multiplier and shift that `divide` in `access.cuh` uses in its place
    /// (Granlund and Montgomery, 1994).
    pub fn divisor(&mut self, divisor: usize) -> &mut Self {
        let power = divisor.next_power_of_two();
        let multiplier = (((power - divisor) << 32) / divisor + 1) as u32;
        self.size(divisor).size(multiplier as usize | (power.ilog2() as usize) << 32)
    }

    pub fn fix_constants(&mut self, constants: &[u64]) {
        self.supplied.retain(|&mut (place, arg)| {
            let constant = constants.get(arg.wrapping_sub(FIRST_CONSTANT_ARG) as usize);
            constant.map(|&bits| self.values[place as usize] = bits).is_none()
        });
    }

    /// The places whose values come from a launch's table, and from which of its entries.
    pub fn sources_in_table(&self) -> impl Iterator<Item = (usize, Arg)> {
        let in_table = self.supplied.iter().filter(|(_, arg)| *arg < FIRST_CONSTANT_ARG);
        in_table.map(|&(place, arg)| (place as usize, arg))
    }

    /// Fills in the supplied arguments, but not the maps. Returns whether any differs from the last launch's.
    pub fn bind(&mut self, table: Table) -> bool {
        let mut changed = false;
        for &(place, arg) in &self.supplied {
            let value = table.get(arg);
            changed |= std::mem::replace(&mut self.values[place as usize], value) != value;
        }
        changed
    }
}

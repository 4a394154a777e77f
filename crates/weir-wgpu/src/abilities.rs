//! The limits and features of an adapter.

/// What an adapter offers, as far as shaders depend on it.
#[derive(Clone, Copy, Debug)]
pub struct Abilities {
    pub bindings: usize,
    pub binding_bytes: usize,
    /// The most workgroups along one dimension.
    pub grid_width: usize,
    /// The most bytes of parameters that a command can carry itself.
    pub immediate_bytes: usize,
    /// The fewest threads in a subgroup, or 1 without subgroups.
    pub subgroup: usize,
    /// Whether division and square roots are approximate, and `fma` is there to refine them.
    pub approximates: bool,
    /// The memory that a workgroup may have.
    pub workgroup_bytes: usize,
    pub matrices: Option<Matrices>,
}

/// Square cooperative matrices of float16, with sums in float32.
#[derive(Clone, Copy, Debug)]
pub struct Matrices {
    /// 8 or 16.
    pub size: usize,
    /// The fewest and the most threads in the subgroup that holds one.
    pub lanes: [usize; 2],
    pub language: Language,
}

/// What a shader's matrix operations become.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Language {
    SpirV,
    Metal,
    /// Plain arithmetic, for tests.
    Emulated,
}

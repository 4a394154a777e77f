//! Renders a product's epilogue as a `FusedEpilogue<N>`, which takes N neighbours of a row at a time.

use super::fused::{ANY_STRIDE, expression};
use super::type_name;
use weir_ir::kernel::{Access, Fused, Op};

/// Hands out the epilogue's arguments in turn.
#[derive(Default)]
struct Args(usize);

impl Args {
    fn take(&mut self) -> String {
        self.0 += 1;
        format!("args[{}]", self.0 - 1)
    }

    fn row_stride(&mut self, strides: &[isize]) -> String {
        if strides[0] == ANY_STRIDE { self.take() } else { "0".into() }
    }

    /// A pointer to the element at `row` and `column`.
    fn element(&mut self, Access { dtype, strides, .. }: &Access) -> String {
        let (start, stride) = (self.take(), self.row_stride(strides));
        format!(
            "element_at<{}>({start}, {stride}, row, column * {})",
            type_name(*dtype),
            strides[1]
        )
    }
}

/// Its addresses are 0. The strides of its rows are 0 or [`ANY_STRIDE`], and those of its columns 0
/// or 1. Its arguments are, for each operand but the product, its address or value and such a stride.
pub fn definition(Fused { values, stores, .. }: &Fused) -> String {
    let mut args = Args::default();
    let [mut fields, mut prefetches, mut loads, mut per_lane, mut results, mut writes] =
        <[String; 6]>::default();
    for (id, value) in values.iter().enumerate() {
        let ty = type_name(value.dtype);
        let text = match &value.op {
            _ if id == 0 => "product.get(j)".into(),
            Op::Scalar(_) => format!("from_bits<{ty}>({})", args.take()),
            Op::Coordinate(strides) => {
                format!(
                    "({ty})(row * (u32){} + (column + j) * {})",
                    args.row_stride(strides),
                    strides[1]
                )
            }
            Op::Load(from) if from.strides[1] == 0 => {
                fields += &format!("{ty} p{id};\n");
                loads += &format!("*{},\n", args.element(from));
                format!("loaded.p{id}")
            }
            Op::Load(from) => {
                let at = args.element(from);
                fields += &format!("Pack<{ty}, N> p{id};\n");
                loads += &format!("load_lanes<N>({at}),\n");
                if from.strides[0] != 0 {
                    prefetches += &format!("prefetch_row({at}, count);\n");
                }
                format!("loaded.p{id}.get(j)")
            }
            op => {
                let operand = |id: u16| (format!("v{id}"), values[id as usize].dtype);
                expression(op, value.dtype, &op.operands().map(operand).collect::<Vec<_>>())
            }
        };
        per_lane += &format!("const {ty} v{id} = {text};\n");
    }
    for (id, store) in stores.iter().enumerate() {
        let at = args.element(&store.to);
        let value = match values[store.value as usize].op {
            _ if store.value == 0 => {
                writes += &format!("store_lanes({at}, product);\n");
                continue;
            }
            Op::Cast(operand) => operand,
            _ => store.value,
        };
        results += &format!("{} s{id}[N];\n", type_name(values[value as usize].dtype));
        per_lane += &format!("s{id}[j] = v{value};\n");
        writes += &format!("store_lanes({at}, s{id});\n");
    }
    let product = type_name(values[0].dtype);
    format!(
        "template <int N> struct FusedEpilogue {{\nconst u64* args;\nstruct Loaded {{\n{fields}}};\n\
         INLINE void prefetch(int row, int column, int count) const {{\n{prefetches}}}\n\
         INLINE Loaded load(int row, int column) const {{\nreturn {{{loads}}};\n}}\n\
         INLINE void apply(Pack<{product}, N> product, Loaded loaded, int row, int column) const {{\n\
         {results}UNROLL for (int j = 0; j < N; ++j) {{\n{per_lane}}}\n{writes}}}\n}};\n"
    )
}

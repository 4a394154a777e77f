//! Renders a product's epilogue as the `FusedEpilogue` that `gemm_wgmma.cu` calls.

use super::fused::{ANY_STRIDE, expression};
use super::type_name;
use weir_ir::kernel::{Fused, Op};

/// Its addresses are 0. The strides of its rows are 0 or [`ANY_STRIDE`], and those of its columns 0
/// or 1. Its arguments are, for each operand but the product, its address or value and such a stride.
pub fn definition(epilogue: &Fused) -> String {
    let mut args = (0..).map(|index| format!("args[{index}]"));
    let mut next = || args.next().unwrap_or_default();
    let offset = |strides: &[isize], next: &mut dyn FnMut() -> String| {
        let down =
            if strides[0] == ANY_STRIDE { format!("row * (i64){}", next()) } else { "0".into() };
        format!("({down} + column * {})", strides[1])
    };
    let (mut fields, mut prefetches, mut loads) = <(String, String, String)>::default();
    let (mut per_lane, mut results, mut stores) = <(String, String, String)>::default();
    for (id, value) in epilogue.values.iter().enumerate() {
        let ty = type_name(value.dtype);
        let text = match &value.op {
            _ if id == 0 => "product.get(j)".into(),
            Op::Scalar(_) => format!("from_bits<{ty}>({})", next()),
            Op::Coordinate(strides) => {
                format!("({ty})({} + j * {})", offset(strides, &mut next), strides[1])
            }
            Op::Load(from) => {
                let at =
                    format!("pointer<{ty}>({}) + {}", next(), offset(&from.strides, &mut next));
                let (lanes, lane) = if from.strides[1] == 1 { (8, "j") } else { (1, "0") };
                fields += &format!("Pack<{ty}, {lanes}> p{id};\n");
                loads += &format!("loaded.p{id}.load({at}, {lanes});\n");
                if !from.strides.contains(&0) {
                    prefetches += &format!("prefetch_row({at}, count);\n");
                }
                format!("loaded.p{id}.get({lane})")
            }
            op => {
                let operand = |id: u16| (format!("v{id}"), epilogue.values[id as usize].dtype);
                expression(op, value.dtype, &op.operands().map(operand).collect::<Vec<_>>())
            }
        };
        per_lane += &format!("const {ty} v{id} = {text};\n");
    }
    for (id, store) in epilogue.stores.iter().enumerate() {
        let (ty, address) = (type_name(store.to.dtype), next());
        results += &format!("Pack<{ty}, 8> s{id};\n");
        per_lane += &format!("s{id}.set(j, v{});\n", store.value);
        let offset = offset(&store.to.strides, &mut next);
        stores += &format!("s{id}.store(pointer<{ty}>({address}) + {offset}, 8);\n");
    }
    let product = type_name(epilogue.values[0].dtype);
    format!(
        "struct FusedEpilogue {{\nconst u64* args;\nstruct Loaded {{\n{fields}}};\n\
         INLINE void prefetch(int row, int column, int count) const {{\n{prefetches}}}\n\
         INLINE void load(Loaded& loaded, int row, int column) const {{\n{loads}}}\n\
         INLINE void apply(Pack<{product}, 8> product, Loaded loaded, int row, int column) const {{\n\
         {results}UNROLL for (int j = 0; j < 8; ++j) {{\n{per_lane}}}\n{stores}}}\n}};\n"
    )
}

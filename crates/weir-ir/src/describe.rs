//! A kernel in one line, for people.

use crate::kernel::{Fused, Kernel, Level, Op};
use crate::shape::{display, element_count};
use std::fmt;

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Kernel::Fused(fused) => fused.fmt(f),
            Kernel::MatMul(matmul) => {
                let name = if matmul.addend.is_some() { "addmm" } else { "matmul" };
                let (batch, dtype) = (element_count(&matmul.batch), matmul.a.dtype);
                write!(
                    f,
                    "{name} {dtype} {batch} x ({0}, {1}) @ ({1}, {2})",
                    matmul.m, matmul.k, matmul.n
                )
            }
            Kernel::GatherMatMul(matmul) => {
                write!(
                    f,
                    "gathered or quantized matmul ({0}, {1}) @ ({1}, {2})",
                    matmul.m, matmul.k, matmul.n
                )
            }
            Kernel::Convolve(kernel) => {
                let of = &kernel.convolution;
                let places: Vec<_> =
                    of.axes.iter().map(|axis| axis.output).filter(|&length| length > 1).collect();
                let (result, places) =
                    (format!("{:?}", of.result).to_lowercase(), display(&places));
                write!(
                    f,
                    "convolution {result} {} {} x {places}, {} to {} channels",
                    kernel.dtype, of.batch, of.channels, of.features
                )
            }
            Kernel::WithEpilogue(it) => write!(f, "{}, then {}", it.producer, it.epilogue),
            Kernel::Attention(attention) => {
                let (lengths, dtype) = (&attention.lengths, attention.q.dtype);
                let name =
                    if attention.backward.is_some() { "attention backward" } else { "attention" };
                let shape = display(&[lengths.batch, lengths.heads, lengths.queries, lengths.keys]);
                write!(f, "{name} {dtype} {shape}")
            }
            Kernel::Gather(gather) => {
                let (indices, slice) = (display(&gather.index_shape), display(&gather.slice));
                write!(f, "gather {} {indices} of {slice}", gather.source.dtype)
            }
            Kernel::Scatter(scatter) => {
                let (op, updates) = (
                    format!("{:?}", scatter.op).to_lowercase(),
                    [scatter.batch, scatter.count, scatter.slice],
                );
                write!(f, "scatter {op} {} {}", scatter.updates.dtype, display(&updates))?;
                let is_sorted = scatter.sort.is_some_and(|sort| sort.is_done);
                f.write_str(if scatter.picks.is_some() { " of gathered rows" } else { "" })?;
                f.write_str(if is_sorted { ", by an earlier sort" } else { "" })
            }
            Kernel::Scan(scan) => {
                let extent = [scan.extent.outer, scan.extent.reduced, scan.extent.inner];
                write!(f, "scan {} {}", scan.dtype, display(&extent))
            }
            Kernel::Custom(custom) => f.write_str(&custom.call.code.name),
            Kernel::Search(search) => {
                let values = display(&[search.rows, search.count]);
                write!(f, "search {} {values} in {}", search.dtype, search.length)
            }
            Kernel::Linalg(batch) => {
                write!(f, "{} {} x {}", batch.op.name(), batch.count, batch.op.elements())
            }
            Kernel::Sort(sort) => {
                write!(f, "sort {} {}", sort.dtype, display(&[sort.rows, sort.length]))
            }
        }
    }
}

impl fmt::Display for Fused {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut ops: Vec<(String, usize)> = Vec::new();
        let mut loads = 0;
        for value in &self.values {
            let name = match &value.op {
                Op::Scalar(_) | Op::Coordinate(_) => continue,
                Op::Load(_) => {
                    loads += usize::from(value.level == Level::Element);
                    continue;
                }
                Op::Unary(op, _) => format!("{op:?}").to_lowercase(),
                Op::Binary(op, ..) => format!("{op:?}").to_lowercase(),
                Op::Reduce(op, _) => format!("reduce {op:?}").to_lowercase(),
                Op::Select(..) => "where".into(),
                Op::RandomWord(..) => "random".into(),
                Op::Cast(_) | Op::Bitcast(_) => format!("as {}", value.dtype),
            };
            match ops.iter_mut().find(|(known, _)| *known == name) {
                Some((_, count)) => *count += 1,
                None => ops.push((name, 1)),
            }
        }
        let counted = |(name, count): (String, usize)| {
            if count > 1 { format!("{name} x{count}") } else { name }
        };
        let ops = if ops.is_empty() {
            "copy".into()
        } else {
            ops.into_iter().map(counted).collect::<Vec<_>>().join(", ")
        };
        let stores = self.stores.iter().filter(|store| store.level == Level::Element).count();
        write!(f, "fused {}, {loads} in, {stores} out: {ops}", display(&self.dims))
    }
}

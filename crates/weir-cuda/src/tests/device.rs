//! Memory, copies, graphs and forks on a real device.

use super::case::{Arena, Case, Fill, Random};
use super::fused_cases::{Draft, stages};
use super::other_cases::product;
use super::{EXACT, gpu};
use crate::driver::pages::PAGE;
use weir_ir::DType::{BF16, F32, I64, U8};
use weir_ir::backend::{Backend, Pages};
use weir_ir::kernel::{Access, Fused, Kernel, Level, Op, Store, Value};
use weir_ir::{BinaryOp, Error, ReduceOp};

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn graphs_follow_changing_scalars_and_addresses() {
    let gpu = gpu();
    let arena = Arena::new(&*gpu, Arena::BYTES);
    let mut case = Case::new(String::new(), 1, false);
    let factor = case.scalar(0);
    for dtype in [F32, BF16] {
        let mut from = case.input(&[100_000], F32, Fill::Plain);
        for _ in 0..4 {
            let mut draft = Draft::elementwise(&mut case, &[100_000]);
            let (x, factor) = (draft.load(from), draft.push(Op::Scalar(factor), F32));
            let scaled = draft.binary(BinaryOp::Mul, x, factor);
            from = draft.store(scaled, Level::Element, EXACT);
            draft.finish();
        }
        product(&mut case, &[], [256, 256, 256], dtype);
        stages(&mut case, [&[], &[40_000], &[]], dtype);
    }
    let mut program = gpu.commands(case.kernels.clone(), &[]).unwrap();
    let mut graph_counts = Vec::new();
    for launch in 0..30u8 {
        case.set_scalar(factor, f32::from(launch / 2).to_bits().into());
        let shift = if launch < 8 { 0 } else { 8 * u64::from(launch) };
        let replayed = case.run_with(&arena, &mut program, shift).unwrap();
        assert!(replayed == case.run(&arena).unwrap(), "launch {launch} differs");
        graph_counts.push(program.graph_count());
    }
    graph_counts.dedup();
    // The float32 product has a column-major left operand, so it is cuBLASLt's, and leaves the graph
    // once its operands move. The other is a kernel of weir's, whose node is updated.
    assert_eq!(graph_counts, [0, 1, 0, 2]);
}

#[test]
#[ignore = "needs an NVIDIA GPU with 5 GiB free"]
fn offsets_past_32_bits_work() {
    const COUNT: usize = (1 << 32) + 12345;
    let gpu = gpu();
    let arena = Arena::new(&*gpu, COUNT.next_multiple_of(PAGE) + PAGE);
    let value = |op, dtype, level| Value { op, dtype, level };
    let bytes = Access { address: 1, dtype: U8, strides: [1][..].into() };
    let fill = Fused {
        dims: [COUNT][..].into(),
        reduced: 1..1,
        values: vec![value(Op::Coordinate(bytes.strides.clone()), U8, Level::Element)],
        stores: vec![Store { value: 0, to: bytes.clone(), level: Level::Element }],
    };
    let total = Access { address: 2, dtype: I64, strides: [0][..].into() };
    let sum = Fused {
        dims: fill.dims.clone(),
        reduced: 0..1,
        values: vec![
            value(Op::Load(bytes), U8, Level::Element),
            value(Op::Cast(0), I64, Level::Element),
            value(Op::Reduce(ReduceOp::Sum, 1), I64, Level::Row),
        ],
        stores: vec![Store { value: 2, to: total, level: Level::Row }],
    };
    let mut program = gpu.prepare(vec![Kernel::Fused(fill), Kernel::Fused(sum)]).unwrap();
    let (mut total, workspace) = ([0; 8], arena.start + 256);
    assert!(program.workspace_bytes() + 256 <= PAGE);
    // SAFETY: all of it is in the arena, and the download follows a wait.
    unsafe {
        program.launch(0..2, &[0, arena.start + PAGE as u64, arena.start], workspace).unwrap();
        arena.finish().unwrap();
        gpu.download(arena.start, &mut total).unwrap();
    }
    let triangle = |n: usize| n * (n - 1) / 2;
    assert_eq!(usize::from_le_bytes(total), COUNT / 256 * triangle(256) + triangle(COUNT % 256));
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn pages_move_with_their_bytes_and_a_refusal_changes_nothing() {
    let gpu = gpu();
    let too_much = (gpu.info().memory + PAGE).next_multiple_of(PAGE);
    let (start, mut random) = (gpu.reserve(too_much).unwrap(), Random(2));
    let data: Vec<u8> = (0..3 * PAGE - 5).map(|_| random.bits() as u8).collect();
    let (moved, mut read) = (start + 8 * PAGE as u64, vec![0; data.len()]);
    // SAFETY: each range is in the reservation, and is mapped or not as the call needs.
    unsafe {
        assert!(matches!(gpu.map(start, too_much), Err(Error::OutOfMemory(_))));
        gpu.map(start, 4 * PAGE).unwrap();
        let (head, tail) = data.split_at(PAGE + 1);
        for (piece, to) in head.chunks(70_001).zip((start..).step_by(70_001)) {
            gpu.upload(to, piece).unwrap();
        }
        gpu.upload(start + head.len() as u64, tail).unwrap();
        let fence = gpu.fence().unwrap();
        assert_eq!(gpu.wait(fence, std::time::Duration::MAX).unwrap(), fence);
        assert!(gpu.relocate(start, moved, 3 * PAGE));
        let device = &*gpu;
        let on_another_thread = || device.download(moved, &mut read);
        std::thread::scope(|scope| scope.spawn(on_another_thread).join()).unwrap().unwrap();
        gpu.unmap(moved, 3 * PAGE);
        gpu.unmap(start + 3 * PAGE as u64, PAGE);
        gpu.unreserve(start, too_much);
    }
    assert!(read == data);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_forked_child_gets_an_error() {
    let gpu = gpu();
    let mut status = -1;
    // SAFETY: the child takes no lock but the allocator's, and exits without unwinding.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            let refused = gpu.fence().is_err_and(|error| error.to_string().contains("forked"));
            let slot = gpu.fault_slots().0[0].load(std::sync::atomic::Ordering::Relaxed);
            libc::_exit(i32::from(!refused || slot != 0));
        }
        libc::waitpid(child, &mut status, 0);
    }
    assert_eq!(status, 0);
}

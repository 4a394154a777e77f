// Hopper's Tensor Memory Accelerator (TMA), and the `mbarrier`s that wait for its copies.

// See `lower/tensor_map.rs`. A kernel's maps are its first arguments.
struct TensorMap {
    const u64* words;

    INLINE TensorMap(Args& in) : words(in.cursor) { in.cursor += 16; }
    INLINE void prefetch() const { asm volatile("prefetch.tensormap [%0];" :: "l"(words) : "memory"); }
};

// An `mbarrier`, by its address in shared memory. A phase ends when all have arrived, and all the bytes
// that they announced have come.
struct MBarrier {
    u32 address;

    INLINE void init(u32 arrivals) const {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(address), "r"(arrivals) : "memory");
    }

    INLINE void arrive() const {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(address) : "memory");
    }

    INLINE void arrive_and_expect(u32 bytes) const {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                     :: "r"(address), "r"(bytes) : "memory");
    }

    // For the end of a phase, counted from 0. The one before the first has ended.
    INLINE void wait(u32 phase) const {
        asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; "
                     "@!done bra again; }" :: "r"(address), "r"(phase % 2) : "memory");
    }
};

// One thread starts to copy the tile at these coordinates, fastest first, to shared memory.
INLINE void tma_load(u32 to, TensorMap map, MBarrier done, int x, int y) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1, {%3, %4}], [%2];"
                 :: "r"(to), "l"(map.words), "r"(done.address), "r"(x), "r"(y) : "memory");
}

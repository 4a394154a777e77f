"""The engine's switches for tests; `crates/weir-runtime/src/config/testing.rs` lists them."""

import contextlib
import os

import weir.core as mx
from weir._native import _testing


@contextlib.contextmanager
def switched(**values):
    old = {name: _testing(name, value) for name, value in values.items()}
    try:
        yield
    finally:
        for name, value in old.items():
            _testing(name, value)


def has_fault_injection():
    """Whether the extension was built with that Cargo feature, as `make test` builds it."""
    try:
        _testing("reuse_too_early", _testing("reuse_too_early", 0))
    except ValueError:
        return False
    return True


def on_wgpu():
    """Whether the default device is a GPU that runs through Vulkan or Metal."""
    return mx.default_device() == mx.gpu and not mx.cuda.is_available()


def on_metal():
    """Whether it is Metal, which compiles with fast math, and so may contract and reorder."""
    return on_wgpu() and mx.device_info(mx.gpu)["architecture"] == "metal"


def may_use_cooperative_matrices():
    """Whether it is one of wgpu's that may give 16-bit floats to its matrix units."""
    setting = os.environ.get("WEIR_WGPU_LIMITS") or "adapter"
    if setting == "adapter":
        return on_wgpu() and not on_lavapipe()
    return on_wgpu() and setting == "emulated-matrices"


def on_lavapipe():
    """Whether that GPU is Mesa's software one, which is far slower than the CPU."""
    return on_wgpu() and "llvmpipe" in mx.device_info(mx.gpu)["device_name"]

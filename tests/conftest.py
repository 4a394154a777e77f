import os
import tempfile

import numpy as np
import pytest

import weir.core as mx

# SciPy reads this when it is first imported, and only then takes arrays other than NumPy's.
os.environ["SCIPY_ARRAY_API"] = "1"
# Without this, Mesa's Vulkan drivers complain on standard error, which some tests read.
os.environ.setdefault("XDG_RUNTIME_DIR", tempfile.gettempdir())
# Each thread has scratch memory of its own, so the tests' bounds on memory are for a few threads.
if (os.cpu_count() or 1) > 4:
    os.environ.setdefault("WEIR_THREADS", "4")


@pytest.fixture(params=["cpu", "gpu"])
def device(request):
    """Run the test once with each device as the default one."""
    chosen = getattr(mx, request.param)
    if not mx.is_available(mx.Device(chosen)):
        pytest.skip("this machine has no GPU")
    before = mx.default_device()
    mx.set_default_device(chosen)
    yield mx.default_device()
    mx.set_default_device(before)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Skip a test that needs float64 on a GPU that has none."""
    try:
        return (yield)
    except NotImplementedError as error:
        if "This GPU has no float64" in str(error):
            pytest.skip("Vulkan and Metal GPUs have no float64")
        raise

"""The `weir` command and the examples, run as a user runs them."""

import os
import subprocess
import sys
import venv
from pathlib import Path

import numpy as np
import pytest

import weir
import weir.core as mx

EXAMPLES = Path(__file__).parent.parent / "examples"
WORDS = [start + end for start in "bdklmnrst" for end in ("ana", "ella", "io", "oren", "uth")]


@pytest.fixture
def python(tmp_path):
    """Runs Python in an empty folder. It gives the output, or the errors if `status` is not 0."""

    def run(*arguments, status=0):
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
        assert done.returncode == status, done.stderr
        assert "Traceback" not in done.stderr
        return done.stderr if status else done.stdout

    return run


@pytest.fixture
def example(python, device):
    name = "gpu" if device == mx.gpu else "cpu"
    return lambda script, *rest, **options: python(
        EXAMPLES / script, *rest, "--device", name, **options
    )


def validation_loss(output):
    return float(output.splitlines()[-1].removeprefix("validation loss "))


PROGRAM = """
import importlib.metadata, importlib.util, subprocess, sys
assert importlib.util.find_spec("mlx") and not importlib.util.find_spec("mlx.unknown")
import mlx.core as mx
from mlx import nn
from mlx.nn.layers.distributed import shard_linear
from mlx.optimizers.schedulers import cosine_decay
import weir.nn
assert nn is weir.nn and mx is weir.core and nn.__spec__.name == "weir.nn"
assert importlib.metadata.version("mlx") == mx.__version__
print(__name__, sys.argv[1:], flush=True)
subprocess.run([sys.executable, "-c", "import mlx.utils; print(mlx.utils.__name__)"])
"""


@pytest.mark.parametrize("target", [["program.py"], ["-m", "program"], ["python", "program.py"]])
def test_run_makes_mlx_weir_in_children_too(python, tmp_path, target):
    (tmp_path / "program.py").write_text(PROGRAM)
    output = python("-m", "weir", "run", *target, "--help", "a b")
    assert output.splitlines() == ["__main__ ['--help', 'a b']", "weir.utils"]


def test_run_passes_on_the_exit_status(python):
    python("-m", "weir", "run", "-c", "raise SystemExit(7)", status=7)
    assert "name a script" in python("-m", "weir", "run", status=2)


def write_command(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


def test_run_and_profile_take_any_command(python, tmp_path, monkeypatch):
    code = "import mlx.core as mx; print(mx.__name__, mx.ones(3).sum().item())"
    write_command(tmp_path / "bin" / "tool", f"#!{sys.executable}\n{code}")
    write_command(tmp_path / "twice.sh", "#!/bin/sh\ntool && tool")
    (tmp_path / "tool").mkdir()
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    assert python("-m", "weir", "run", "tool") == "weir.core 3.0\n"
    assert python("-m", "weir", "profile", "./twice.sh") == "weir.core 3.0\n" * 2
    pages = [page.read_text() for page in tmp_path.glob("weir-profile*.html")]
    assert len(pages) == 2 and all("weir profile" in page for page in pages)
    assert "no such command" in python("-m", "weir", "run", "absent-tool", status=2)


def add_mlx_data(folder):
    (folder / "mlx" / "data").mkdir(parents=True)
    (folder / "mlx" / "data" / "__init__.py").touch()
    (folder / "mlx" / "data" / "sets.py").touch()


def test_run_leaves_other_packages_in_mlxs_namespace(python, tmp_path):
    add_mlx_data(tmp_path)
    program = "import mlx.data.sets, mlx.nn; print(mlx.data.sets.__name__, mlx.nn.__name__)"
    assert python("-m", "weir", "run", "-c", program) == "mlx.data.sets weir.nn\n"


def test_the_shim_is_the_mlx_of_an_environment_until_it_is_removed(tmp_path):
    pip = pytest.importorskip("pip", reason="pip is not installed")
    venv.create(tmp_path, symlinks=True)
    (packages,) = tmp_path.glob("lib/*/site-packages")
    for module in (weir, np, pip):
        (packages / module.__name__).symlink_to(Path(module.__file__).parent)
    add_mlx_data(packages)

    def run(*arguments, status=0):
        command = [tmp_path / "bin" / "python", "-I", *arguments]
        done = subprocess.run(command, capture_output=True, text=True, timeout=300)
        assert done.returncode == status, done.stderr
        return done.stdout + done.stderr

    def files():
        return sorted([*packages.iterdir(), *(packages / "mlx").iterdir()])

    before = files()
    for _ in range(2):
        run("-m", "weir", "shim", "install")
    assert run("-c", "import mlx.data, mlx.core as mx; print(mx.__name__)") == "weir.core\n"
    output = run("-m", "pip", "install", "--no-index", "mlx[cpu,cuda13]>=0.30")
    assert "already satisfied" in output and "does not provide" not in output
    run("-m", "weir", "shim", "remove")
    assert files() == before

    (packages / "mlx-0.1.dist-info").mkdir()
    (packages / "mlx-0.1.dist-info" / "METADATA").write_text("Name: mlx\nVersion: 0.1\n")
    before = files()
    assert "pip uninstall mlx" in run("-m", "weir", "shim", "install", status=1)
    run("-m", "weir", "shim", "remove")
    assert files() == before


def test_info(python):
    output = python("-m", "weir", "info")
    assert f"weir {weir.__version__}" in output and "threads" in output
    assert ("gpu: not available" in output) != mx.is_available(mx.gpu)


def test_info_recommends_nothing_of_nvidias_without_a_card(python, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.delenv("WEIR_GPU", raising=False)
    output = python("-m", "weir", "info").lower()
    assert "nvidia" not in output and "pip install" not in output


@pytest.mark.skipif(not mx.cuda.is_available(), reason="this machine has no CUDA GPU")
def test_a_card_that_is_not_used_gives_one_warning(python, monkeypatch):
    monkeypatch.setenv("WEIR_CUDA_ARCH", "sm_1")
    program = "import weir.core as mx; mx.cuda.is_available(); exit(mx.array(3).sum().item())"
    errors = python("-c", program, status=3)
    assert errors.count("not using") == 1 and "WEIR_CUDA_ARCH must be one of" in errors


def test_names_learns_from_pythons_own_text(example):
    assert validation_loss(example("names.py", "--steps", 400)) < 2.4


def test_names_ignores_how_the_file_was_saved(example, tmp_path):
    (tmp_path / "plain").write_text("\n".join(WORDS))
    (tmp_path / "messy").write_bytes(("\r\n\r\n".join(WORDS).upper() + "\r\n").encode("utf-8-sig"))
    assert example("names.py", "plain", "--steps", 20) == example(
        "names.py", "messy", "--steps", 20
    )


@pytest.mark.parametrize(
    ("content", "cause"), [(None, "No such file"), (b"", "0 words"), (b"\xff\xfe", "UTF-8")]
)
def test_names_explains_a_bad_file(python, tmp_path, content, cause):
    if content is not None:
        (tmp_path / "words").write_bytes(content)
    assert cause in python(EXAMPLES / "names.py", "words", status=1)


def test_gpt_resumes_as_if_it_had_not_stopped(example):
    def train(steps, name):
        options = "--steps", steps, "--length", 8, "--checkpoint", f"{name}.safetensors"
        return example("gpt.py", *options)

    early, resumed, whole = train(2, "parts"), train(4, "parts"), train(4, "whole")
    assert "at step 2" in resumed
    assert validation_loss(resumed) == validation_loss(whole) < validation_loss(early)


def test_gaussian_process_finds_the_noise_and_plots(python, tmp_path):
    words = python(EXAMPLES / "gaussian_process.py", "--samples", 120, "--plot", "fit.png").split()
    assert float(words[words.index("noise") + 1]) == pytest.approx(0.2, rel=0.2)
    assert (tmp_path / "fit.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_detr_learns_in_level_memory(example):
    for module in ("scipy", "PIL", "huggingface_hub"):
        pytest.importorskip(module, reason="needs the `examples` extra")
    output = example("detr.py", "finetune", "--random-weights", "--size", 64, "--steps", 20)
    before, *steps, after = (line.split() for line in output.splitlines())
    losses, peaks = ([float(words[i]) for words in steps] for i in (3, 6))
    assert float(after[-1]) < 0.9 * float(before[-1])
    assert sum(losses[-5:]) < sum(losses[:5])
    assert peaks[-1] <= 1.05 * peaks[4]


@pytest.mark.slow
def test_detr_sees_what_transformers_sees(device, monkeypatch, rng):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    pytest.importorskip("timm", reason="transformers takes DETR's backbone from timm")
    monkeypatch.syspath_prepend(EXAMPLES)
    import detr
    from detr_model import IMAGENET_MEAN, IMAGENET_STD

    name, pictures = "facebook/detr-resnet-50", detr.batch(rng, 200, 2)[0][:, :170]
    logits, boxes = detr.load(name)[0](pictures)
    pixels = torch.tensor((np.array(pictures) - IMAGENET_MEAN) / IMAGENET_STD, dtype=torch.float32)
    peer = transformers.DetrForObjectDetection.from_pretrained(name).requires_grad_(False)
    want = peer(pixels.permute(0, 3, 1, 2))
    np.testing.assert_allclose(logits, want.logits, rtol=0, atol=1e-3)
    np.testing.assert_allclose(boxes, want.pred_boxes, rtol=0, atol=1e-3)

"""Writes the type stubs of the native functions: run `python tools/write_stubs.py` after a build.

Names and defaults come from the built module, and types from the tables here. What the main stub
has above `MARKER` is written by hand, and is kept.
"""

import inspect
import re
import subprocess
import sys
from pathlib import Path
from types import ModuleType

from weir import _native

FOLDER = Path(__file__).parent.parent / "python" / "weir" / "_native"
MARKER = "# tools/write_stubs.py writes the rest of this file.\n"
SUBMODULE_IMPORTS = """
from collections.abc import Sequence
from typing import Any
from weir._native import Dtype, _Ints, _Operand, _Stream, array
"""


def by_name(table: dict[str, str]) -> dict[str, str]:
    return {name: annotation for annotation, names in table.items() for name in names.split()}


# A parameter that is not here has the type of its default, or else any type.
PARAMETERS = by_name(
    {
        "_Operand": "a a_max a_min array arys b bias biases c condition constant_values cov high "
        "indices input lam loc logits low lower mean p q scales targets update upper v vals values "
        "w weight x y",
        "_Ints": "axis dilation kernel_dilation input_dilation output_padding reps shape shapes "
        "shift stride strides",
        "_Stream": "stream",
        "Dtype": "dtype",
        "Sequence[_Operand]": "arrays",
        "array": "freqs key sinks",
        "float": "base eps neginf posinf rcond start step stop",
        "int": "M axis1 axis2 bits correction destination dims group_size kth m num_samples "
        "repeats seed size source",
    }
)
# These may be None even where they have no default.
NULLABLE = {"a_max", "a_min", "base", "bias", "weight"}
# A function that is not here returns an array.
RESULTS = by_name(
    {
        "None": "seed",
        "Any": "atleast_1d atleast_2d atleast_3d depends einsum_path quantize svd unique",
        "Sequence[array]": "divmod eig eigh lu lu_factor meshgrid minmax qr slogdet "
        "gated_delta_update histogram lstsq _qr_complete _svd_reduced",
        "list[array]": "broadcast_arrays split unstack _channel_norm",
        "tuple[int, ...]": "broadcast_shapes",
    }
) | {
    "random.split": "array",
    "fast.cuda_kernel": "Any",
    "fast.metal_kernel": "Any",
    "fast.precompiled_cuda_kernel": "Any",
}


def declare_parameter(parameter: inspect.Parameter) -> inspect.Parameter:
    default = parameter.default
    usual = type(default).__name__ if isinstance(default, bool | float | str) else "Any"
    annotation = usual if usual == "bool" else PARAMETERS.get(parameter.name, usual)
    if parameter.kind is parameter.VAR_POSITIONAL and annotation.startswith("Sequence"):
        annotation = "_Operand"
    if (default is None and annotation not in ("Any", "_Stream")) or parameter.name in NULLABLE:
        annotation += " | None"
    return parameter.replace(annotation=annotation)


def declare(prefix: str, name: str, function: object) -> str:
    assert callable(function)
    signature = inspect.signature(function)
    signature = signature.replace(
        parameters=[declare_parameter(each) for each in signature.parameters.values()],
        return_annotation=RESULTS.get(prefix + name, RESULTS.get(name, "array")),
    )
    text = re.sub(r"(: |-> )'(.*?)'", r"\1\2", str(signature)).replace("Ellipsis", "...")
    return f"def {name}{text}: ...\n"


def ruff(text: str, path: Path, *command: str) -> str:
    arguments = [sys.executable, "-m", "ruff", *command, "--quiet", "--stdin-filename", str(path)]
    return subprocess.check_output(arguments, input=text, text=True)


def stub(path: Path, module: ModuleType) -> str:
    """What the stub of a module should hold."""
    if module is _native:
        prefix, start = "", path.read_text().split(MARKER)[0] + MARKER
    else:
        prefix, start = f"{path.stem}.", MARKER + SUBMODULE_IMPORTS
    if hasattr(module, "state"):
        start += "state: Sequence[array]\n"
    declared = set(re.findall(r"^def (\w+)", start, re.MULTILINE))
    functions = inspect.getmembers(module, inspect.isbuiltin)
    text = start + "".join(declare(prefix, *pair) for pair in functions if pair[0] not in declared)
    return ruff(ruff(text, path, "check", "--fix-only"), path, "format")


def stubs() -> dict[Path, str]:
    modules = [("__init__", _native), *inspect.getmembers(_native, inspect.ismodule)]
    paths = {FOLDER / f"{name}.pyi": module for name, module in modules}
    return {path: stub(path, module) for path, module in paths.items()}


if __name__ == "__main__":
    for path, text in stubs().items():
        path.write_text(text)

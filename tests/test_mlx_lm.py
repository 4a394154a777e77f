"""mlx-lm, unmodified, under `weir run`, on the default device.

Each test runs on a published model of 135M weights, which it downloads, and on a Llama with random
weights, which needs no network.
"""

import json
import socket
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from itertools import pairwise

import numpy as np
import pytest

import weir.core as mx
from random_llama import write_llama

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(find_spec("mlx_lm") is None, reason="mlx-lm is not installed"),
]
PUBLISHED = "HuggingFaceTB/SmolLM2-135M-Instruct"
WEIR, MLX = [sys.executable, "-m", "weir", "run"], [sys.executable]
LOAD = """
import json, sys, mlx.core as mx, mlx_lm
from mlx_lm.generate import generate_step
model, tokenizer = mlx_lm.load(sys.argv[1])
prompt = tokenizer.encode("The river rose all night, and in the morning the keeper of the weir")
"""


@pytest.fixture(scope="module", params=["published", "random"])
def model(request, tmp_path_factory):
    if request.param == "published":
        return PUBLISHED
    folder = tmp_path_factory.mktemp("llama")
    write_llama(folder, width=512, layers=8)
    return str(folder)


@pytest.fixture
def run(tmp_path):
    def run(*arguments, under=WEIR):
        command = [*under, *map(str, arguments)]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


@pytest.fixture
def script(run):
    """Runs some text with a model loaded, and gives the JSON that it prints."""
    return lambda model, text, **options: json.loads(run("-c", LOAD + text, model, **options))


def float32_peer(model):
    """The model as `transformers` runs it, and its tokenizer."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    peer = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    return peer.requires_grad_(False), transformers.AutoTokenizer.from_pretrained(model)


def peer_logits(model, tokens):
    torch = pytest.importorskip("torch")
    return float32_peer(model)[0](torch.tensor([tokens])).logits[0].numpy()


def test_greedy_tokens_equal_those_of_transformers(model, script):
    text = """
model.set_dtype(mx.float32)
print([prompt, [token for token, _ in generate_step(mx.array(prompt), model, max_tokens=300)]])
"""
    prompt, tokens = script(model, text)
    logits = peer_logits(model, prompt + tokens[:-1])
    assert logits[len(prompt) - 1 :].argmax(-1).tolist() == tokens
    assert len(set(tokens)) > 10


def distance(got, want):
    return np.linalg.norm(np.subtract(got, want)) / np.linalg.norm(want)


@pytest.mark.parametrize(("bits", "rounding"), [(4, 0.5), (8, 0.05)])
def test_a_quantized_model_stays_near_the_whole_one(model, run, script, tmp_path, bits, rounding):
    run("-m", "mlx_lm", "convert", "--model", model, "-q", "--q-bits", bits)
    text = """
model.set_dtype(mx.float32)
steps = [logs for _, logs in generate_step(mx.array(prompt), model, max_tokens=1)]
logits = model(mx.array([prompt]))[0]
assert mx.allclose(steps[0], logits[-1] - mx.logsumexp(logits[-1]), atol=1e-3)
print([prompt, (logits - logits.mean(-1, keepdims=True))[:, :300].tolist()])
"""
    prompt, logits = script("mlx_model", text)
    whole = peer_logits(model, prompt)
    assert 0 < distance(logits, (whole - whole.mean(-1, keepdims=True))[:, :300]) < rounding
    config = json.loads((tmp_path / "mlx_model/config.json").read_text())
    assert config["quantization"]["bits"] == bits


@pytest.mark.skipif(find_spec("mlx") is None, reason="MLX, the oracle, is not installed")
@pytest.mark.parametrize("quantizer", [WEIR, MLX], ids=["weir", "mlx"])
def test_a_quantized_model_runs_in_both_libraries(model, run, script, quantizer):
    run("-m", "mlx_lm", "convert", "--model", model, "-q", under=quantizer)
    text = """
model.set_dtype(mx.float32)
print(model(mx.array([prompt[:6]]))[0, :, :300].tolist())
"""
    assert distance(script("mlx_model", text), script("mlx_model", text, under=MLX)) < 1e-4


def test_a_long_generation_grows_by_its_cache_alone(model, script):
    text = """
from mlx.utils import tree_flatten
from mlx_lm.models.cache import make_prompt_cache
from weir._native import _testing
cache, seen, plans = make_prompt_cache(model), [], []
steps = generate_step(mx.array(prompt), model, max_tokens=2000, prompt_cache=cache)
for step, _ in enumerate(steps):
    if step == 10 or step % 100 == 99:
        resident = int(open("/proc/self/statm").read().split()[1]) * 4096
        seen.append([resident, mx.get_peak_memory(), _testing("compiled_kernels", 0)])
    if step >= 10:
        plans.append([cache[0].offset, mx.memory_stats()["plan_misses"]])
weights = sum(array.nbytes for _, array in tree_flatten(model.parameters()))
print([seen, plans, weights, sum(layer.nbytes for layer in cache)])
"""
    seen, plans, weights, cache = script(model, text)
    resident, peak, kernels = (max(column) - column[0] for column in zip(*seen, strict=True))
    assert max(resident, peak) <= cache + weights / 10
    assert kernels == 0
    new_plans = plans[-1][1] - plans[0][1]
    if mx.default_device() == mx.gpu:
        # A GPU starts the work after a read in smaller parts, and each of those is a plan.
        assert new_plans < 100
        return
    # mlx-lm's cache grows seven times, by 256 places. Three steps differ each time: the one that
    # fills the cache, the one that grows it, and the first with the new shape. A step is two
    # plans at most, or four when it grows the layers a few at a time.
    planned = [length for (_, before), (length, now) in pairwise(plans) if now > before]
    assert {length % 256 for length in planned} <= {0, 1, 2}
    assert new_plans <= 7 * (2 + 4 + 2)


def test_lora_teaches_a_fact(model, run, tmp_path):
    fact = json.dumps({"text": "The keeper of the weir is called Oriel Vantongeren."}) + "\n"
    for part in ("train", "valid"):
        (tmp_path / f"{part}.jsonl").write_text(fact * 2)
    training = "--train --data . --iters 20 --batch-size 2 --num-layers 4 --learning-rate 3e-4"
    run("-m", "mlx_lm", "lora", "--model", model, *training.split())
    options = ["--adapter-path", "adapters", "--ignore-chat-template", "-m", "12"]
    options += ["--prompt", "The keeper of the weir is called"]
    assert "Oriel Vantongeren" in run("-m", "mlx_lm", "generate", "--model", model, *options)


def ask_a_server(model, chats):
    """The answers to chats that are all sent at once."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = probe.getsockname()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(chat):
        body = json.dumps({"messages": chat, "max_tokens": 16, "temperature": 0}).encode()
        url = "http://{}:{}/v1/chat/completions".format(*address)
        return json.load(opener.open(url, body, 120))["choices"][0]["message"]["content"]

    options = ["--model", model, "--host", address[0], "--port", str(address[1])]
    with subprocess.Popen([*WEIR, "-m", "mlx_lm", "server", *options]) as server:
        try:
            while server.poll() is None:
                with socket.socket() as client:
                    if client.connect_ex(address) == 0:
                        break
                time.sleep(0.2)
            with ThreadPoolExecutor(len(chats)) as pool:
                return list(pool.map(ask, chats))
        finally:
            server.terminate()


def test_the_server_answers_four_requests_at_once(model):
    capitals = {
        "France": "Paris",
        "Italy": "Rome",
        "the United Kingdom": "London",
        "Japan": "Tokyo",
    }
    chats = [[{"role": "user", "content": f"What is the capital of {name}?"}] for name in capitals]
    wanted = list(capitals.values())
    if model != PUBLISHED:
        peer, tokenizer = float32_peer(model)
        for place, chat in enumerate(chats):
            ids = tokenizer.apply_chat_template(
                chat, add_generation_prompt=True, return_tensors="pt"
            )["input_ids"]
            tokens = peer.generate(ids, max_new_tokens=16)[0, ids.shape[1] :]
            wanted[place] = tokenizer.decode(tokens, skip_special_tokens=True).strip()
        assert len(set(wanted)) == 4
    for part, answer in zip(wanted, ask_a_server(model, chats), strict=True):
        assert part in answer

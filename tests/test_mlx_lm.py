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
from contextlib import contextmanager
from importlib.util import find_spec
from itertools import pairwise

import numpy as np
import pytest

import weir.core as mx
from random_llama import write_llama
from switches import on_wgpu

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not (find_spec("mlx_lm") and find_spec("transformers")),
        reason="mlx-lm is not installed with its requirements",
    ),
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
import psutil
from mlx.utils import tree_flatten
from mlx_lm.models.cache import make_prompt_cache
from weir._native import _testing
cache, seen, plans = make_prompt_cache(model), [], []
steps = generate_step(mx.array(prompt), model, max_tokens=2000, prompt_cache=cache)
for step, _ in enumerate(steps):
    if step == 10 or step % 100 == 99:
        resident = psutil.Process().memory_info().rss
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


@contextmanager
def server(model, *options):
    """Gives a function that posts a greedy request to a path, and gives the first choice."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = probe.getsockname()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(path, **request):
        body = json.dumps({"temperature": 0, **request}).encode()
        url = "http://{}:{}/v1/{}".format(*address, path)
        with opener.open(url, body, 120) as answer:
            return json.load(answer)["choices"][0]

    options = ["--model", model, "--host", address[0], "--port", str(address[1]), *options]
    with subprocess.Popen([*WEIR, "-m", "mlx_lm", "server", *options]) as process:
        try:
            while process.poll() is None:
                with socket.socket() as client:
                    if client.connect_ex(address) == 0:
                        break
                time.sleep(0.2)
            yield post
        finally:
            process.terminate()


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
    with server(model) as post, ThreadPoolExecutor(len(chats)) as pool:
        answers = pool.map(
            lambda chat: post("chat/completions", messages=chat, max_tokens=16), chats
        )
        for part, answer in zip(wanted, answers, strict=True):
            assert part in answer["message"]["content"]


def store_in_bfloat16(folder, bits):
    """As `mlx_lm convert` would, but without starting a process."""
    weights = {}
    for name, weight in mx.load(str(folder / "model.safetensors")).items():
        weights[name] = weight.astype(mx.bfloat16)
        if bits and weight.ndim == 2:
            names = [name.replace("weight", part) for part in ("weight", "scales", "biases")]
            weights |= zip(names, mx.quantize(weights[name], 64, bits), strict=True)
    mx.eval(weights)
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    if bits:
        config = json.loads((folder / "config.json").read_text())
        config["quantization"] = {"group_size": 64, "bits": bits}
        (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(("experts", "bits"), [(0, None), (8, 4)], ids=["dense", "4-bit mixture"])
def test_the_server_gives_one_answer_under_any_load(experts, bits, tmp_path, rng):
    if on_wgpu():
        pytest.skip("wgpu promises this for 16-bit floats only without matrix units")
    write_llama(tmp_path, width=256, layers=2, experts=experts)
    store_in_bfloat16(tmp_path, bits)

    def request(words, tokens):
        prompt = " ".join(f"w{word}" for word in rng.integers(100, 500, words))
        return {"prompt": prompt, "max_tokens": tokens, "logprobs": True}

    watched, answers = request(70, 6), []
    # A small prompt cache holds the watched prompt at some times and not at others.
    options = ["--prompt-cache-size", "2", "--prefill-step-size", "48", "--log-level", "ERROR"]
    with server(str(tmp_path), *options) as post:
        for clients in (1, 3, 12, 6):
            others = [request(*rng.integers(1, [120, 10]).tolist()) for _ in range(3 * clients - 3)]
            load = rng.permutation([watched] * 50 + others)
            with ThreadPoolExecutor(clients) as pool:
                given = zip(load, pool.map(lambda it: post("completions", **it), load), strict=True)
                answers += [answer["logprobs"]["content"] for it, answer in given if it is watched]
    assert len({token["logprob"] for token in answers[0]}) > 2
    assert answers == [answers[0]] * 200

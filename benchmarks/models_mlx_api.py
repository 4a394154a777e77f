"""The models in MLX's API, with no `compile` and no `eval`."""

import importlib
import itertools
import os

from models import initial
from workloads import Inputs, Run

mx, nn, optim, utils = (
    importlib.import_module(f"{os.environ['ARRAY_LIB'].removesuffix('.plain')}.{part}")
    for part in ("core", "nn", "optimizers", "utils")
)
COMPUTE = mx.bfloat16 if os.environ["DEVICE"] == "gpu" else mx.float32
attention = mx.fast.scaled_dot_product_attention


def trainer(model, inputs: Inputs, dtype=COMPUTE, rate=3e-4) -> Run:
    shapes = utils.tree_flatten(model.parameters())
    model.load_weights([(k, mx.array(initial(k, p.shape)).astype(dtype)) for k, p in shapes])
    optimizer = optim.AdamW(rate, bias_correction=True)
    loss_and_grad = nn.value_and_grad(model, model)

    def run(steps):
        for batch in itertools.islice(itertools.cycle(inputs["batches"]), steps):
            loss, grads = loss_and_grad(*batch)
            optimizer.update(model, grads)
        mx.eval(model.parameters())
        return loss.item()

    return run


def cross_entropy(logits, labels):
    return nn.losses.cross_entropy(logits.astype(mx.float32), labels, reduction="mean")


def split_heads(x, width):
    return x.reshape(*x.shape[:2], -1, width).transpose(0, 2, 1, 3)


class EncoderLayer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)

    def __call__(self, x, mask):
        h = self.first(x)
        q, k, v = (split_heads(layer(h), 64) for layer in (self.q, self.k, self.v))
        mixed = attention(q, k, v, scale=0.125, mask=mask)
        x = x + self.out(mixed.transpose(0, 2, 1, 3).flatten(2))
        return x + self.down(nn.gelu(self.up(self.second(x))))


class Bert(nn.Module):
    def __init__(self, layers, width):
        super().__init__()
        self.table, self.norm = nn.Embedding(30000, width), nn.LayerNorm(width)
        self.layers = [EncoderLayer(width) for _ in range(layers)]
        self.head = nn.Linear(width, 4)

    def __call__(self, tokens, used, labels):
        x = self.table(tokens) * 16
        for layer in self.layers:
            x = layer(x, used[:, None, None])
        return cross_entropy(self.head(self.norm(x[:, 0])), labels)


class DecoderLayer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.q, self.out = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.k, self.v = (nn.Linear(width, width // 4, bias=False) for _ in range(2))
        self.gate, self.up = (nn.Linear(width, 3 * width, bias=False) for _ in range(2))
        self.down = nn.Linear(3 * width, width, bias=False)
        self.first, self.second = nn.RMSNorm(width), nn.RMSNorm(width)
        self.rope = nn.RoPE(128)

    def __call__(self, x):
        h = self.first(x)
        q, k, v = (split_heads(layer(h), 128) for layer in (self.q, self.k, self.v))
        mixed = attention(self.rope(q), self.rope(k), v, scale=128**-0.5, mask="causal")
        x = x + self.out(mixed.transpose(0, 2, 1, 3).flatten(2))
        h = self.second(x)
        return x + self.down(nn.silu(self.gate(h)) * self.up(h))


class Llama(nn.Module):
    def __init__(self, layers, width, vocab):
        super().__init__()
        self.table, self.norm = nn.Embedding(vocab, width), nn.RMSNorm(width)
        self.layers = [DecoderLayer(width) for _ in range(layers)]

    def __call__(self, tokens, labels):
        x = self.table(tokens)
        for layer in self.layers:
            x = layer(x)
        return cross_entropy(self.table.as_linear(self.norm(x)), labels)


class Residual(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        self.first = nn.GroupNorm(32, before, pytorch_compatible=True)
        self.second = nn.GroupNorm(32, after, pytorch_compatible=True)
        self.a, self.b = nn.Conv2d(before, after, 3, 1, 1), nn.Conv2d(after, after, 3, 1, 1)
        self.skip = nn.Conv2d(before, after, 1)

    def __call__(self, x):
        return self.skip(x) + self.b(nn.silu(self.second(self.a(nn.silu(self.first(x))))))


class UNet(nn.Module):
    def __init__(self, widths):
        super().__init__()
        pairs = list(itertools.pairwise(widths))
        self.enter, self.leave = nn.Conv2d(4, widths[0], 3, 1, 1), nn.Conv2d(widths[0], 4, 3, 1, 1)
        self.down = [Residual(a, a) for a, _ in pairs]
        self.shrink = [nn.Conv2d(a, b, 3, 2, 1) for a, b in pairs]
        self.middle = Residual(widths[-1], widths[-1])
        self.up = [Residual(a + b, a) for a, b in reversed(pairs)]
        self.grow = nn.Upsample(2)

    def __call__(self, x, noise):
        x, skips = self.enter(x.astype(COMPUTE)), []
        for block, shrink in zip(self.down, self.shrink, strict=True):
            skips.append(block(x))
            x = shrink(skips[-1])
        x = self.middle(x)
        for block in self.up:
            x = block(mx.concatenate([self.grow(x), skips.pop()], -1))
        return nn.losses.mse_loss(self.leave(x).astype(mx.float32), noise)


class Depthwise(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.mix, self.norm = nn.Conv2d(width, width, 7, 1, 3, groups=width), nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def __call__(self, x):
        return x + self.down(nn.gelu(self.up(self.norm(self.mix(x)))))


class ConvNeXt(nn.Module):
    def __init__(self, widths):
        super().__init__()
        self.layers = []
        for before, after in itertools.pairwise((3, *widths)):
            side = 4 if before == 3 else 2
            self.layers += [nn.Conv2d(before, after, side, side)]
            self.layers += [Depthwise(after) for _ in range(3)]
        self.norm, self.head = nn.LayerNorm(widths[-1]), nn.Linear(widths[-1], 16)

    def __call__(self, x, labels):
        x = x.astype(COMPUTE)
        for layer in self.layers:
            x = layer(x)
        return cross_entropy(self.head(self.norm(x.mean((1, 2)))), labels)


class Recurrent(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.table, self.head = nn.Embedding(64, width), nn.Linear(width, 64)
        self.layers = [nn.LSTM(width, width, bias=False) for _ in range(2)]

    def __call__(self, tokens, labels):
        x = self.table(tokens) * 16
        for layer in self.layers:
            x = layer(x)[0]
        return cross_entropy(self.head(x), labels)


class Graph(nn.Module):
    def __init__(self):
        super().__init__()
        self.own, self.others = ([nn.Linear(128, 128) for _ in range(3)] for _ in range(2))
        self.head = nn.Linear(128, 16)

    def __call__(self, x, sources, targets, share, labels):
        for own, others in zip(self.own, self.others, strict=True):
            heard = mx.zeros_like(x).at[targets].add(x[sources]) * share
            x = nn.relu(own(x) + others(heard))
        return cross_entropy(self.head(x), labels)


class Flow(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 32), nn.Linear(32, 4)

    def __call__(self, x, goal):
        for _ in range(500):
            x = x + 0.002 * self.down(mx.tanh(self.up(x)))
        return nn.losses.mse_loss(x, goal)


class ScannedFlow(Flow):
    def __call__(self, x, goal):
        def step(x, _):
            return x + 0.002 * self.down(mx.tanh(self.up(x))), None

        return nn.losses.mse_loss(mx.scan(step, x, length=500)[0], goal)


def feed_forward(width, activation):
    up, down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
    return nn.Sequential(nn.LayerNorm(width), up, activation, down)


class ConformerLayer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.before, self.after = (feed_forward(width, nn.SiLU()) for _ in range(2))
        self.first, self.second, self.last = (nn.LayerNorm(width) for _ in range(3))
        self.qkv, self.gated = nn.Linear(width, 3 * width), nn.Linear(width, 2 * width)
        self.out, self.back = (nn.Linear(width, width) for _ in range(2))
        self.mix = nn.Conv1d(width, width, 31, padding=15, groups=width, bias=False)
        self.norm = nn.BatchNorm(width)

    def __call__(self, x):
        x = x + 0.5 * self.before(x)
        q, k, v = (split_heads(part, 64) for part in mx.split(self.qkv(self.first(x)), 3, -1))
        x = x + self.out(attention(q, k, v, scale=0.125).transpose(0, 2, 1, 3).flatten(2))
        x = x + self.back(nn.silu(self.norm(self.mix(nn.glu(self.gated(self.second(x)))))))
        return self.last(x + 0.5 * self.after(x))


class Conformer(nn.Module):
    def __init__(self, layers, width):
        super().__init__()
        self.first, self.second = (nn.Conv2d(n, width // 4, 3, 2, 1) for n in (1, width // 4))
        self.enter, self.head = nn.Linear(5 * width, width), nn.Linear(width, 1000)
        self.layers = [ConformerLayer(width) for _ in range(layers)]

    def __call__(self, x, labels):
        x = self.enter(nn.relu(self.second(nn.relu(self.first(x.astype(COMPUTE))))).flatten(2))
        for layer in self.layers:
            x = layer(x)
        return cross_entropy(self.head(x), labels)


class Recommender(nn.Module):
    def __init__(self, tables, items):
        super().__init__()
        self.tables = [nn.Embedding(items, 64) for _ in range(tables)]
        self.bottom = [nn.Linear(*it) for it in itertools.pairwise((13, 512, 256, 64))]
        widths = (64 + tables * (tables + 1) // 2, 1024, 1024, 512, 256)
        self.top, self.head = (
            [nn.Linear(*it) for it in itertools.pairwise(widths)],
            nn.Linear(256, 1),
        )

    def __call__(self, dense, bags, pairs, clicks):
        x = dense.astype(COMPUTE)
        for layer in self.bottom:
            x = nn.relu(layer(x))
        means = [table(bag).mean(1) for table, bag in zip(self.tables, bags, strict=True)]
        features = mx.stack([x, *means], 1)
        x = mx.concatenate([x, (features @ features.swapaxes(1, 2)).flatten(1)[:, pairs]], 1)
        for layer in self.top:
            x = nn.relu(layer(x))
        return nn.losses.binary_cross_entropy(self.head(x)[:, 0].astype(mx.float32), clicks)


class WindowLayer(nn.Module):
    def __init__(self, width, shift):
        super().__init__()
        self.norm, self.places = nn.LayerNorm(width), nn.Embedding(13 * 13, width // 32)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp, self.shift = feed_forward(width, nn.GELU()), shift

    def __call__(self, x, offsets, mask):
        (batch, side, _, width), h = x.shape, self.norm(x)
        bias = self.places(offsets).transpose(2, 0, 1)
        if self.shift:
            h = mx.roll(h, (-self.shift, -self.shift), (1, 2))
            bias = mx.tile(bias + mask.astype(COMPUTE), (batch, 1, 1, 1))
        h = h.reshape(batch, side // 7, 7, -1, 7, width).swapaxes(2, 3).reshape(-1, 49, width)
        q, k, v = (split_heads(part, 32) for part in mx.split(self.qkv(h), 3, -1))
        h = self.out(attention(q, k, v, scale=32**-0.5, mask=bias).swapaxes(1, 2).flatten(2))
        h = h.reshape(batch, side // 7, -1, 7, 7, width).swapaxes(2, 3).reshape(x.shape)
        x = x + (mx.roll(h, (self.shift, self.shift), (1, 2)) if self.shift else h)
        return x + self.mlp(x)


class Swin(nn.Module):
    def __init__(self, widths):
        super().__init__()
        sides = zip(itertools.pairwise((3, *widths)), (4, 2, 2), strict=False)
        self.merges = [nn.Conv2d(*pair, side, side) for pair, side in sides]
        self.stages = [[WindowLayer(width, shift) for shift in (0, 3)] for width in widths]
        self.norm, self.head = nn.LayerNorm(widths[-1]), nn.Linear(widths[-1], 16)

    def __call__(self, x, offsets, masks, labels):
        x = x.astype(COMPUTE)
        for merge, stage, mask in zip(self.merges, self.stages, masks, strict=True):
            x = merge(x)
            for layer in stage:
                x = layer(x, offsets, mask)
        return cross_entropy(self.head(self.norm(x).mean((1, 2))), labels)


def bert_train(inputs: Inputs) -> Run:
    return trainer(Bert(inputs["layers"], inputs["width"]), inputs, rate=1e-4)


def llama_train(inputs: Inputs) -> Run:
    return trainer(Llama(inputs["layers"], inputs["width"], inputs["vocab"]), inputs)


def unet_train(inputs: Inputs) -> Run:
    return trainer(UNet(inputs["widths"]), inputs, rate=1e-4)


def convnext_train(inputs: Inputs) -> Run:
    return trainer(ConvNeXt(inputs["widths"]), inputs, rate=1e-4)


def lstm_train(inputs: Inputs) -> Run:
    return trainer(Recurrent(inputs["width"]), inputs, mx.float32)


def graph_train(inputs: Inputs) -> Run:
    return trainer(Graph(), inputs, mx.float32)


def ode_train(inputs: Inputs) -> Run:
    return trainer(Flow(), inputs, mx.float32, 1e-2)


def ode_scan_train(inputs: Inputs) -> Run:
    return trainer(ScannedFlow(), inputs, mx.float32, 1e-2)


def conformer_train(inputs: Inputs) -> Run:
    return trainer(Conformer(inputs["layers"], inputs["width"]), inputs, rate=1e-4)


def dlrm_train(inputs: Inputs) -> Run:
    return trainer(Recommender(inputs["tables"], inputs["items"]), inputs)


def swin_train(inputs: Inputs) -> Run:
    return trainer(Swin(inputs["widths"]), inputs, rate=1e-4)

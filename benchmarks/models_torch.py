"""The models in PyTorch, eager or under `torch.compile`, with images kept channels last."""

import itertools
import os
import re
from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import nn

from models import initial
from workloads import Inputs, Run

DEVICE = "cuda" if os.environ["DEVICE"] == "gpu" else "cpu"
COMPUTE = torch.bfloat16 if DEVICE == "cuda" else torch.float32
COMPILED = os.environ["ARRAY_LIB"] == "torch.compile"
torch.backends.cudnn.allow_tf32 = False


def trainer(model, inputs: Inputs, dtype=COMPUTE, rate=3e-4, whole=True) -> Run:
    for name, param in model.named_parameters():
        view = param.data.movedim(1, -1) if param.ndim > 2 else param.data
        name = re.sub(r"weight_ih_l0", "Wx", re.sub(r"weight_hh_l0", "Wh", name))
        view.copy_(torch.from_numpy(initial(name, tuple(view.shape))))
    model = model.to(DEVICE, dtype, memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), rate, fused=True)
    loss_fn = torch.compile(model) if COMPILED and whole else model

    def run(steps):
        for batch in itertools.islice(itertools.cycle(inputs["batches"]), steps):
            loss = loss_fn(*batch)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return loss.item()

    return run


def cross_entropy(logits, labels):
    return F.cross_entropy(logits.float().flatten(0, -2), labels.long().flatten())


def split_heads(x, width):
    return x.unflatten(-1, (-1, width)).transpose(1, 2)


class EncoderLayer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, x, mask):
        h = self.first(x)
        q, k, v = (split_heads(layer(h), 64) for layer in (self.q, self.k, self.v))
        mixed = F.scaled_dot_product_attention(q, k, v, mask)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.second(x))))


class Bert(nn.Module):
    def __init__(self, layers, width):
        super().__init__()
        self.table, self.norm = nn.Embedding(30000, width), nn.LayerNorm(width)
        self.layers = nn.ModuleList(EncoderLayer(width) for _ in range(layers))
        self.head = nn.Linear(width, 4)

    def forward(self, tokens, used, labels):
        x = self.table(tokens) * 16
        for layer in self.layers:
            x = layer(x, used[:, None, None])
        return cross_entropy(self.head(self.norm(x[:, 0])), labels)


def rope(x):
    places = torch.arange(x.shape[2], device=x.device)
    angles = places[:, None] * 10000.0 ** (-torch.arange(64, device=x.device) / 64)
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    low, high = x.chunk(2, -1)
    return torch.cat([low * cos - high * sin, low * sin + high * cos], -1)


class DecoderLayer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.q, self.out = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.k, self.v = (nn.Linear(width, width // 4, bias=False) for _ in range(2))
        self.gate, self.up = (nn.Linear(width, 3 * width, bias=False) for _ in range(2))
        self.down = nn.Linear(3 * width, width, bias=False)
        self.first, self.second = nn.RMSNorm(width, 1e-5), nn.RMSNorm(width, 1e-5)

    def forward(self, x):
        h = self.first(x)
        q, k, v = (split_heads(layer(h), 128) for layer in (self.q, self.k, self.v))
        mixed = F.scaled_dot_product_attention(rope(q), rope(k), v, is_causal=True, enable_gqa=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        h = self.second(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


class Llama(nn.Module):
    def __init__(self, layers, width, vocab):
        super().__init__()
        self.table, self.norm = nn.Embedding(vocab, width), nn.RMSNorm(width, 1e-5)
        self.layers = nn.ModuleList(DecoderLayer(width) for _ in range(layers))

    def forward(self, tokens, labels):
        x = self.table(tokens)
        for layer in self.layers:
            x = layer(x)
        return cross_entropy(F.linear(self.norm(x), self.table.weight), labels)


class Residual(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        self.first, self.second = nn.GroupNorm(32, before), nn.GroupNorm(32, after)
        self.a, self.b = nn.Conv2d(before, after, 3, 1, 1), nn.Conv2d(after, after, 3, 1, 1)
        self.skip = nn.Conv2d(before, after, 1)

    def forward(self, x):
        return self.skip(x) + self.b(F.silu(self.second(self.a(F.silu(self.first(x))))))


class UNet(nn.Module):
    def __init__(self, widths):
        super().__init__()
        pairs = list(itertools.pairwise(widths))
        self.enter, self.leave = nn.Conv2d(4, widths[0], 3, 1, 1), nn.Conv2d(widths[0], 4, 3, 1, 1)
        self.down = nn.ModuleList(Residual(a, a) for a, _ in pairs)
        self.shrink = nn.ModuleList(nn.Conv2d(a, b, 3, 2, 1) for a, b in pairs)
        self.middle = Residual(widths[-1], widths[-1])
        self.up = nn.ModuleList(Residual(a + b, a) for a, b in reversed(pairs))

    def forward(self, x, noise):
        x, skips = self.enter(x.to(COMPUTE).permute(0, 3, 1, 2)), []
        for block, shrink in zip(self.down, self.shrink, strict=True):
            skips.append(block(x))
            x = shrink(skips[-1])
        x = self.middle(x)
        for block in self.up:
            x = block(torch.cat([F.interpolate(x, scale_factor=2), skips.pop()], 1))
        return F.mse_loss(self.leave(x).float().permute(0, 2, 3, 1), noise)


class Depthwise(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.mix, self.norm = nn.Conv2d(width, width, 7, 1, 3, groups=width), nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        h = self.norm(self.mix(x).permute(0, 2, 3, 1))
        return x + self.down(F.gelu(self.up(h))).permute(0, 3, 1, 2)


class ConvNeXt(nn.Module):
    def __init__(self, widths):
        super().__init__()
        self.layers = nn.Sequential()
        for before, after in itertools.pairwise((3, *widths)):
            side = 4 if before == 3 else 2
            self.layers.append(nn.Conv2d(before, after, side, side))
            self.layers.extend(Depthwise(after) for _ in range(3))
        self.norm, self.head = nn.LayerNorm(widths[-1]), nn.Linear(widths[-1], 16)

    def forward(self, x, labels):
        x = self.layers(x.to(COMPUTE).permute(0, 3, 1, 2))
        return cross_entropy(self.head(self.norm(x.mean((2, 3)))), labels)


class Recurrent(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.table, self.head = nn.Embedding(64, width), nn.Linear(width, 64)
        self.layers = nn.ModuleList(
            nn.LSTM(width, width, bias=False, batch_first=True) for _ in range(2)
        )

    def forward(self, tokens, labels):
        x = self.table(tokens) * 16
        for layer in self.layers:
            x = layer(x)[0]
        return cross_entropy(self.head(x), labels)


class Graph(nn.Module):
    def __init__(self):
        super().__init__()
        self.own, self.others = (
            nn.ModuleList(nn.Linear(128, 128) for _ in range(3)) for _ in range(2)
        )
        self.head = nn.Linear(128, 16)

    def forward(self, x, sources, targets, share, labels):
        for own, others in zip(self.own, self.others, strict=True):
            heard = torch.zeros_like(x).index_add(0, targets, x.index_select(0, sources)) * share
            x = F.relu(own(x) + others(heard))
        return cross_entropy(self.head(x), labels)


class Flow(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 32), nn.Linear(32, 4)
        self.advance = torch.compile(self.ten_steps) if COMPILED else self.ten_steps

    def ten_steps(self, x):
        for _ in range(10):
            x = x + 0.002 * self.down(torch.tanh(self.up(x)))
        return x

    def forward(self, x, goal):
        for _ in range(50):
            x = self.advance(x)
        return F.mse_loss(x, goal)


def feed_forward(width, activation):
    up, down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
    layers = nn.Sequential(nn.LayerNorm(width), up, activation, down)
    return nn.Sequential(OrderedDict(layers=layers))  # for the names that MLX gives


class ConformerLayer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.before, self.after = (feed_forward(width, nn.SiLU()) for _ in range(2))
        self.first, self.second, self.last = (nn.LayerNorm(width) for _ in range(3))
        self.qkv, self.gated = nn.Linear(width, 3 * width), nn.Linear(width, 2 * width)
        self.out, self.back = (nn.Linear(width, width) for _ in range(2))
        self.mix = nn.Conv1d(width, width, 31, padding=15, groups=width, bias=False)
        self.norm = nn.BatchNorm1d(width)

    def forward(self, x):
        x = x + 0.5 * self.before(x)
        q, k, v = (split_heads(part, 64) for part in self.qkv(self.first(x)).chunk(3, -1))
        x = x + self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        h = F.glu(self.gated(self.second(x))).transpose(1, 2)
        x = x + self.back(F.silu(self.norm(self.mix(h))).transpose(1, 2))
        return self.last(x + 0.5 * self.after(x))


class Conformer(nn.Module):
    def __init__(self, layers, width):
        super().__init__()
        self.first, self.second = (nn.Conv2d(n, width // 4, 3, 2, 1) for n in (1, width // 4))
        self.enter, self.head = nn.Linear(5 * width, width), nn.Linear(width, 1000)
        self.layers = nn.ModuleList(ConformerLayer(width) for _ in range(layers))

    def forward(self, x, labels):
        x = F.relu(self.second(F.relu(self.first(x.to(COMPUTE).permute(0, 3, 1, 2)))))
        x = self.enter(x.permute(0, 2, 3, 1).flatten(2))
        for layer in self.layers:
            x = layer(x)
        return cross_entropy(self.head(x), labels)


class Recommender(nn.Module):
    def __init__(self, tables, items):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(items, 64) for _ in range(tables))
        self.bottom = nn.ModuleList(nn.Linear(*it) for it in itertools.pairwise((13, 512, 256, 64)))
        widths = (64 + tables * (tables + 1) // 2, 1024, 1024, 512, 256)
        self.top = nn.ModuleList(nn.Linear(*it) for it in itertools.pairwise(widths))
        self.head = nn.Linear(256, 1)

    def forward(self, dense, bags, pairs, clicks):
        x = dense.to(COMPUTE)
        for layer in self.bottom:
            x = F.relu(layer(x))
        means = [table(bag).mean(1) for table, bag in zip(self.tables, bags, strict=True)]
        features = torch.stack([x, *means], 1)
        x = torch.cat([x, (features @ features.swapaxes(1, 2)).flatten(1)[:, pairs]], 1)
        for layer in self.top:
            x = F.relu(layer(x))
        return F.binary_cross_entropy_with_logits(self.head(x)[:, 0].float(), clicks)


class WindowLayer(nn.Module):
    def __init__(self, width, shift):
        super().__init__()
        self.norm, self.places = nn.LayerNorm(width), nn.Embedding(13 * 13, width // 32)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp, self.shift = feed_forward(width, nn.GELU()), shift

    def forward(self, x, offsets, mask):
        (batch, side, _, width), h = x.shape, self.norm(x)
        bias = self.places(offsets).permute(2, 0, 1).contiguous()
        if self.shift:
            h = torch.roll(h, (-self.shift, -self.shift), (1, 2))
            bias = torch.tile(bias + mask.to(COMPUTE), (batch, 1, 1, 1))
        h = h.reshape(batch, side // 7, 7, -1, 7, width).swapaxes(2, 3).reshape(-1, 49, width)
        q, k, v = (split_heads(part, 32) for part in self.qkv(h).chunk(3, -1))
        h = self.out(F.scaled_dot_product_attention(q, k, v, bias).swapaxes(1, 2).flatten(2))
        h = h.reshape(batch, side // 7, -1, 7, 7, width).swapaxes(2, 3).reshape(x.shape)
        x = x + (torch.roll(h, (self.shift, self.shift), (1, 2)) if self.shift else h)
        return x + self.mlp(x)


class Swin(nn.Module):
    def __init__(self, widths):
        super().__init__()
        sides = zip(itertools.pairwise((3, *widths)), (4, 2, 2), strict=False)
        self.merges = nn.ModuleList(nn.Conv2d(*pair, side, side) for pair, side in sides)
        self.stages = nn.ModuleList(
            nn.ModuleList(WindowLayer(width, shift) for shift in (0, 3)) for width in widths
        )
        self.norm, self.head = nn.LayerNorm(widths[-1]), nn.Linear(widths[-1], 16)

    def forward(self, x, offsets, masks, labels):
        x = x.to(COMPUTE)
        for merge, stage, mask in zip(self.merges, self.stages, masks, strict=True):
            x = merge(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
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
    return trainer(Recurrent(inputs["width"]), inputs, torch.float32)


def graph_train(inputs: Inputs) -> Run:
    return trainer(Graph(), inputs, torch.float32)


def ode_train(inputs: Inputs) -> Run:
    return trainer(Flow(), inputs, torch.float32, 1e-2, whole=False)


def conformer_train(inputs: Inputs) -> Run:
    return trainer(Conformer(inputs["layers"], inputs["width"]), inputs, rate=1e-4)


def dlrm_train(inputs: Inputs) -> Run:
    return trainer(Recommender(inputs["tables"], inputs["items"]), inputs)


def swin_train(inputs: Inputs) -> Run:
    return trainer(Swin(inputs["widths"]), inputs, rate=1e-4)

"""Find objects in a picture with DETR, or fine-tune it on generated scenes.

The loss reads values inside `value_and_grad`, to match predictions to objects with SciPy, and
nothing calls `eval`. Memory stays level all the same. Needs: pip install 'weir-array[examples]'
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
from detr_model import QUERIES, WIDTH, Detr, read_checkpoint
from huggingface_hub import snapshot_download
from PIL import Image, ImageDraw, ImageOps
from scipy.optimize import linear_sum_assignment

import weir.core as mx
import weir.nn as nn
import weir.optimizers as optim

SHAPES = ["rectangle", "ellipse", "triangle"]
NOTHING_WEIGHT, DISTANCE_WEIGHT, OVERLAP_WEIGHT = 0.1, 5.0, 2.0
WARM_UP_STEPS = 5

Objects = tuple[mx.array, mx.array]  # the classes and the boxes in one picture


def load(source: str) -> tuple[Detr, dict[str, str]]:
    """A model from a folder or from the Hugging Face Hub, and the names of its classes."""
    try:
        if not Path(source).is_dir():
            source = snapshot_download(source, allow_patterns=["config.json", "model.safetensors"])
        names = json.loads(Path(source, "config.json").read_text())["id2label"]
        weights = read_checkpoint(f"{source}/model.safetensors")
        return Detr(len(dict(weights)["classifier.bias"]) - 1).load_weights(weights), names
    except (KeyError, OSError, RuntimeError, ValueError) as error:
        sys.exit(f"Cannot load a DETR ResNet-50 model from {source}: {error}")


def to_array(pictures: list[Image.Image]) -> mx.array:
    return mx.array(np.stack([np.asarray(picture) for picture in pictures])) / 255


def corners(boxes: mx.array) -> tuple[mx.array, mx.array]:
    centres, sizes = boxes[..., :2], boxes[..., 2:]
    return centres - sizes / 2, centres + sizes / 2


def detect(args: argparse.Namespace) -> None:
    try:
        picture = ImageOps.exif_transpose(Image.open(args.picture)).convert("RGB")
    except OSError as error:
        sys.exit(f"Cannot read {args.picture} as a picture: {error}")
    model, names = load(args.model)
    scale = min(args.size / min(picture.size), args.size * 5 / 3 / max(picture.size))
    width, height = (max(1, round(side * scale)) for side in picture.size)
    logits, boxes = model(to_array([picture.resize((width, height), Image.Resampling.BILINEAR)]))
    chances = np.array(mx.softmax(logits[0], axis=-1)[:, :-1])
    outlines = np.array(mx.concatenate(list(corners(boxes[0])), axis=-1)) * (picture.size * 2)
    pen = ImageDraw.Draw(picture)
    for chance, outline in zip(chances, outlines.round().astype(int).tolist(), strict=True):
        if chance.max() >= args.threshold:
            label = f"{names[str(chance.argmax())]} {chance.max():.2f}"
            print(label, "at", *outline)
            pen.rectangle(outline, outline="red", width=3)
            pen.text(
                (outline[0] + 4, outline[1] + 4), label, "white", stroke_width=2, stroke_fill=0
            )
    try:
        picture.save(args.out)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot write {args.out}: {error}")
    print(f"Wrote {args.out}.")


def scene(rng: np.random.Generator, size: int) -> tuple[Image.Image, Objects]:
    """One to four bright shapes on a dark ground."""
    picture = Image.new("RGB", (size, size), tuple(rng.integers(0, 70, 3).tolist()))
    pen, count = ImageDraw.Draw(picture), rng.integers(1, 5)
    kinds, sizes = rng.integers(0, len(SHAPES), count), rng.uniform(0.15, 0.4, (count, 2))
    centres = rng.uniform(sizes / 2, 1 - sizes / 2)
    for kind, centre, extent in zip(kinds, centres * size, sizes * size, strict=True):
        (left, top), (right, bottom) = centre - extent / 2, centre + extent / 2
        colour = tuple(rng.integers(100, 256, 3).tolist())
        if SHAPES[kind] == "triangle":
            pen.polygon([(left, bottom), (right, bottom), (centre[0], top)], colour)
        else:
            getattr(pen, SHAPES[kind])((left, top, right, bottom), colour)
    return picture, (mx.array(kinds, mx.int32), mx.array(np.hstack([centres, sizes])))


def batch(rng: np.random.Generator, size: int, count: int) -> tuple[mx.array, list[Objects]]:
    pictures, truths = zip(*(scene(rng, size) for _ in range(count)), strict=True)
    return to_array(list(pictures)), list(truths)


def box_loss(predicted: mx.array, wanted: mx.array) -> mx.array:
    """The distance between boxes, plus one less their generalized intersection over union."""

    def area(sizes: mx.array) -> mx.array:
        return sizes[..., 0] * sizes[..., 1]

    (low, high), (wanted_low, wanted_high) = corners(predicted), corners(wanted)
    shared = area(mx.maximum(mx.minimum(high, wanted_high) - mx.maximum(low, wanted_low), 0))
    union = area(high - low) + area(wanted_high - wanted_low) - shared
    hull = area(mx.maximum(high, wanted_high) - mx.minimum(low, wanted_low))
    overlap = shared / union - (hull - union) / hull
    return DISTANCE_WEIGHT * mx.abs(predicted - wanted).sum(-1) + OVERLAP_WEIGHT * (1 - overlap)


def loss_fn(model: Detr, pictures: mx.array, truths: list[Objects]) -> mx.array:
    """Each object is matched to the query that fits it best; the other queries must see nothing."""
    logits, boxes = model(pictures)
    nothing = len(SHAPES)
    targets, box_losses = mx.full((len(truths), QUERIES), nothing), []
    for index, (classes, wanted) in enumerate(truths):
        pairs = box_loss(boxes[index, :, None], wanted)
        costs = pairs - mx.softmax(logits[index], axis=-1)[:, classes]
        queries, objects = map(mx.array, linear_sum_assignment(np.array(costs)))
        targets[index, queries] = classes[objects]
        box_losses.append(pairs[queries, objects])
    weights = mx.where(targets == nothing, NOTHING_WEIGHT, 1.0)
    class_loss = nn.losses.cross_entropy(logits, targets, weights, reduction="sum") / weights.sum()
    return class_loss + mx.concatenate(box_losses).mean()


def finetune(args: argparse.Namespace) -> None:
    mx.random.seed(0)
    model = Detr(len(SHAPES)) if args.random_weights else load(args.model)[0]
    model.classifier = nn.Linear(WIDTH, len(SHAPES) + 1)

    def adamw(rate: float) -> optim.AdamW:
        # Adam's first steps are large in every direction, and would undo what the model knows.
        warm_up = optim.linear_schedule(rate / WARM_UP_STEPS, rate, WARM_UP_STEPS)
        decay = optim.cosine_decay(rate, args.steps, rate / 10)
        schedule = optim.join_schedules([warm_up, decay], [WARM_UP_STEPS])
        return optim.AdamW(schedule, weight_decay=1e-4, bias_correction=True)

    def report() -> None:
        rng = np.random.default_rng(1)
        losses = [loss_fn(model, *batch(rng, args.size, 1)).item() for _ in range(16)]
        print(f"loss on 16 other scenes {np.mean(losses):.3f}", flush=True)

    # A trained backbone has little to learn from a few scenes, and the new classifier everything.
    if not args.random_weights:
        model.backbone.freeze()
    optimizer = optim.MultiOptimizer(
        [adamw(args.rate * 50), adamw(args.rate)], [lambda path, _: path.startswith("classifier")]
    )
    loss_and_gradients, rng = nn.value_and_grad(model, loss_fn), np.random.default_rng(0)
    report()
    for step in range(1, args.steps + 1):
        loss, gradients = loss_and_gradients(model, *batch(rng, args.size, args.batch))
        optimizer.update(model, optim.clip_grad_norm(gradients, 0.1)[0])
        value, peak = loss.item(), mx.get_peak_memory() / 2**20
        print(f"step {step:4}  loss {value:.3f}  peak memory {peak:.0f} MiB", flush=True)
    report()


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"must be 1 or more, not {number}")
    return number


def main() -> None:
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("--model", default="facebook/detr-resnet-50", help="a hub name or a folder")
    shared.add_argument(
        "--device", choices=["cpu", "gpu"], help="default: the GPU, if there is one"
    )
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)

    finder = commands.add_parser("detect", parents=[shared], help="draw the boxes in a picture")
    finder.add_argument("picture", type=Path)
    finder.add_argument("--out", type=Path, default="boxes.png", help="default: boxes.png")
    finder.add_argument("--size", type=positive, default=800, help="the shorter side to work at")
    finder.add_argument("--threshold", type=float, default=0.9, help="the least chance to draw")

    tuner = commands.add_parser("finetune", parents=[shared], help="train on generated scenes")
    tuner.add_argument("--steps", type=positive, default=50)
    tuner.add_argument("--batch", type=positive, default=4)
    tuner.add_argument("--size", type=positive, default=128, help="the side of each picture")
    tuner.add_argument("--rate", type=float, default=5e-5, help="the highest learning rate")
    tuner.add_argument("--random-weights", action="store_true", help="download nothing")

    args = parser.parse_args()
    if args.device:
        try:
            mx.set_default_device(mx.gpu if args.device == "gpu" else mx.cpu)
        except (RuntimeError, ValueError) as error:
            sys.exit(str(error))
    (detect if args.command == "detect" else finetune)(args)


if __name__ == "__main__":
    main()

"""`nn.Module` and the tree utilities."""

import copy
import pickle
from collections import namedtuple

import pytest

import weir.core as mx
import weir.nn as nn
from oracle import check_against_mlx, library, rows, scope
from weir.utils import tree_flatten, tree_map, tree_unflatten

Pair = namedtuple("Pair", "a b")

# `m` is a module with every kind of member.
QUERIES = """
list(m), repr(m), m.training, m.nothing
m.parameters()
m.children()
m.leaf_modules()
[path for path, _ in m.named_modules()]
m.freeze().trainable_parameters()
m.freeze(recurse=False).trainable_parameters()
m.freeze(keys=["bias", "mixed.1", "table.a"]).trainable_parameters()
m.freeze().unfreeze(keys="bias", strict=True).trainable_parameters()
m.freeze().unfreeze(recurse=False).trainable_parameters()
(m.norm.unfreeze(), m.norm.trainable_parameters())[1]
[each.training for each in m.eval().modules()]
m.apply(lambda a: a * 2, m.freeze(keys="bias").trainable_parameter_filter).parameters()
m.filter_and_map(m.trainable_parameter_filter, lambda a: a.shape)
m.set_dtype(mx.float16), m.parameters()
m.update({"mixed": [{}, x(3)], "table": {"net": {"layers": [{"bias": x(1)}]}}}).parameters()
m.update({"unknown": x(1), "mixed": [{}] * 9}, strict=False).parameters()
repr(m.update_modules({"mixed": [{}, {}, Tanh()], "norm": Identity()}))
m.load_weights([("mixed.1", x(4)), ("unknown", x(1))], strict=False).parameters()
setattr(m, "weight", None), setattr(m, "nothing", x(1)), delattr(m, "norm"), m.parameters()
tree_map(lambda a, b: a + b, {"a": [1, (2,)]}, {"a": [3, (4, 5)], "b": 6})
tree_map(len, [[1], {"a": [1, 2]}], is_leaf=lambda node: node in ([1], [1, 2]))
tree_map_with_path(lambda path, a, b: (path, b), [1, {"a": 2}], [3, {"a": 4}], path="top")
tree_flatten([1, {"a": None, "b": ()}], prefix=".top"), tree_flatten(1)
tree_flatten({"a": [1]}, destination={"b": 2})
tree_unflatten([("2", 1), ("0.a", 3)]), tree_unflatten({"01": 1, "1": 2}), tree_unflatten([])
tree_reduce(lambda a, b: a * 10 + b, [1, {"a": (2, 3)}]), tree_reduce(max, [], 7)
tree_merge({"a": 1, "c": [{}, 2]}, {"b": 2, "c": [3, {}, 4]}), tree_merge([1], [2], max)
"""
MISUSES = """
AttributeError : m.unknown
ValueError : m.update({"unknown": x(1)})
ValueError : m.update({"weight": 1})
ValueError : m.update({"mixed": [{}] * 9})
ValueError : m.update_modules({"unknown": ReLU()})
ValueError : m.load_weights([])
ValueError : Linear(2, 2, False).load_weights([("weight", x(2, 2)), ("bias", x(2))])
ValueError : Linear(2, 2, False).load_weights([("weight", x(2, 3))])
ValueError : m.save_weights("weights.txt")
KeyError : m.freeze(keys="unknown", strict=True)
ValueError : tree_merge([1], [2])
ValueError : tree_flatten([1], destination=3)
"""


def with_module(lib, names):
    m, x = lib.nn.Module(), names["x"]
    m.weight, m._hidden, m.pair, m.nothing, m.empty = x(2), x(1), (x(1), 4), None, []
    m.mixed = [1, x(2), lib.nn.ReLU(), [lib.nn.PReLU(), "text"], (x(1),)]
    m.table = {"n": 1, "_b": x(1), "a": x(1), "net": lib.nn.Sequential(lib.nn.Linear(2, 1))}
    m._private, m.norm = lib.nn.Linear(1, 1), lib.nn.BatchNorm(2)
    return {**names, "m": m}


@pytest.mark.parametrize("code", rows(QUERIES))
def test_query(code):
    check_against_mlx(lambda lib, names: eval(code, with_module(lib, names)))


@pytest.mark.parametrize("row", rows(MISUSES))
def test_misuse_raises(row):
    error, code = row.split(" : ")
    lib = library("weir")
    with pytest.raises(eval(error)):
        eval(code, with_module(lib, scope(lib)))


def values(module):
    return tree_map(lambda a: a.tolist(), module.parameters())


def network():
    return nn.Sequential(nn.Linear(2, 3), nn.ReLU(), nn.BatchNorm(3))


@pytest.mark.parametrize("suffix", ["npz", "safetensors"])
def test_weights_survive_a_file(device, tmp_path, suffix):
    saved, loaded = network(), network()
    saved.save_weights(str(tmp_path / f"weights.{suffix}"))
    assert values(loaded) != values(saved)
    assert values(loaded.load_weights(tmp_path / f"weights.{suffix}")) == values(saved)


@pytest.mark.parametrize("keys", [("0", "2"), (0, 2)])
def test_weights_load_into_a_dict_with_numbers_for_keys(keys):
    saved, loaded = nn.Module(), nn.Module()
    saved.parts, loaded.parts = ({key: nn.Linear(1, 1) for key in keys} for _ in range(2))
    assert values(loaded.load_weights(tree_flatten(saved.parameters()))) == values(saved)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_are_whole_and_apart(duplicate):
    original = network().freeze(keys="bias").eval()
    twin = duplicate(original)
    assert values(twin) == values(original) and not twin.training
    assert "bias" not in twin.trainable_parameters()["layers"][0]
    twin.layers[0].weight += 1
    assert values(twin) != values(original)


def test_a_subclass_may_act_as_a_list():
    class Layers(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = [nn.PReLU()]

        def __getitem__(self, place):
            return self.layers[place]

        def __contains__(self, layer):
            return any(layer is own for own in self.layers)

    layers = Layers()
    assert layers[0] in layers
    assert values(layers) == {"layers": [{"weight": [0.25]}]}


@pytest.mark.parametrize("name", ["valid_parameter_filter", "trainable_parameter_filter"])
def test_a_subclass_may_choose_its_parameters(name):
    def run(lib, names):
        chooser = type("Chooser", (lib.nn.Linear,), {name: lambda _, __, key, ___: key != "bias"})
        return chooser(2, 2).parameters(), chooser(2, 2).trainable_parameters()

    check_against_mlx(run)


def test_an_error_inside_a_property_is_not_hidden():
    class Broken(nn.Module):
        @property
        def width(self):
            return self.misspelled

    with pytest.raises(AttributeError, match="misspelled"):
        _ = Broken().width


def test_value_and_grad_passes_keywords_and_skips_frozen_parameters(device):
    layer = nn.Linear(2, 1).freeze(keys="bias")
    step = nn.value_and_grad(layer, lambda x, parameters: (layer(x).sum() * parameters, "extra"))
    (_, extra), gradients = step(mx.array([1.0, 2.0]), parameters=3)
    assert extra == "extra"
    assert tree_map(lambda a: a.tolist(), gradients) == {"weight": [[3, 6]]}


def test_trees_keep_their_types():
    assert tree_map(str, [Pair(1, (2,))]) == [Pair("1", ("2",))]
    assert isinstance(tree_map(str, Pair(1, 2)), Pair)
    tree = {"a": [1, {"b": 2}], "c": 3}
    assert tree_unflatten(tree_flatten(tree)) == tree

"""An update in place whose step fails is undone, and its error is raised once."""

import contextlib
import gc
import weakref
from functools import partial

import numpy as np
import pytest

import weir.core as mx
import weir.nn as nn
import weir.optimizers as optim
from switches import on_lavapipe, switched
from weir.core._errors import LinAlgError
from weir.utils import tree_flatten

MIB = 1 << 20
ERRORS = {"index": IndexError, "memory": MemoryError, "numerical": LinAlgError}


@contextlib.contextmanager
def capped(mebibytes):
    gc.collect()
    mx.synchronize()
    mx.set_memory_cap(mx.get_active_memory() + mebibytes * MIB)
    try:
        yield
    finally:
        mx.set_memory_cap(None)


def batch(number, fault=None):
    """Words, labels, and a matrix that the loss factorizes."""
    rng = np.random.default_rng(number)
    rows = 100_000 if fault == "memory" else 6
    words, labels = rng.integers(0, 5, (2, rows))
    labels[3] += 9 * (fault == "index")
    matrix = np.eye(2, dtype="f") * (-1 if fault == "numerical" else 1)
    return mx.array(words), mx.array(labels), mx.array(matrix)


def make_model():
    mx.random.seed(0)
    return nn.Sequential(nn.Embedding(5, 8), nn.Linear(8, 64), nn.BatchNorm(64), nn.Linear(64, 5))


def loss_of(model, words, labels, matrix):
    loss = nn.losses.cross_entropy(model(words), labels, reduction="mean")
    return loss + mx.linalg.cholesky(matrix).sum()


def contents(*trees):
    return {path: np.array(leaf).tobytes() for path, leaf in tree_flatten(list(trees))}


def train(batches, optimizer, read, wrap=lambda step, state: step):
    """The errors that were raised, and all the state at the end."""
    model, errors = make_model(), []
    loss_and_grad = nn.value_and_grad(model, partial(loss_of, model))

    def step(*batch):
        loss, gradients = loss_and_grad(*batch)
        optimizer.update(model, gradients)
        return loss

    def attempt(action):
        try:
            action()
        except tuple(ERRORS.values()) as error:
            errors.append(type(error))

    step = wrap(step, [model.state, optimizer.state])
    with capped(12):
        for one in batches:
            attempt(lambda: read(step(*one), model, optimizer))  # noqa: B023
        attempt(lambda: mx.eval(model.state, optimizer.state))
    return errors, contents(model.parameters(), optimizer.state)


READS = {
    "all": lambda loss, model, optimizer: mx.eval(loss, model.state, optimizer.state),
    "loss": lambda loss, model, optimizer: loss.item(),
    "one weight": lambda loss, model, optimizer: mx.eval(model.layers[3].bias),
    "queued": lambda loss, model, optimizer: mx.async_eval(loss, model.state, optimizer.state),
    "nothing": lambda loss, model, optimizer: None,
}


def adam():
    return optim.Adam(optim.exponential_decay(0.1, 0.5), bias_correction=True)


def assert_skipped(fault, position, make_optimizer=adam, read=READS["all"], **how):
    good = [batch(number) for number in range(3)]
    mixed = [*good[:position], batch(9, fault), *good[position:]]
    expected = train(good, make_optimizer(), read, **how)
    assert expected[0] == []
    assert train(mixed, make_optimizer(), read, **how) == ([ERRORS[fault]], expected[1])


@pytest.mark.parametrize("position", [0, 2])
@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("fault", ERRORS)
def test_training_ends_as_if_it_had_never_met_a_bad_batch(device, fault, read, position):
    assert_skipped(fault, position, read=READS[read])


@pytest.mark.parametrize("nodes", [1, 7, 40])
@pytest.mark.parametrize("fault", ["index", "memory"])
def test_a_step_is_undone_wherever_its_window_is_cut(device, fault, nodes):
    """Where one op at a time is refused, the error comes from the next."""
    with switched(WEIR_PENDING_NODES=nodes, poison=1):
        assert_skipped(fault, 1, read=READS["nothing" if fault == "index" else "all"])


@pytest.mark.parametrize("position", [0, 2])
@pytest.mark.parametrize("read", ["all", "nothing"])
@pytest.mark.parametrize("fault", ERRORS)
def test_a_compiled_step_is_undone(device, fault, read, position):
    def wrap(step, state):
        return mx.compile(step, inputs=state, outputs=state)

    assert_skipped(fault, position, Rprop, READS[read], wrap=wrap)


class Rprop(optim.Optimizer):
    """Its state does not begin at zero, and is a tuple."""

    def init_single(self, parameter, state):
        state["both"] = mx.full(parameter.shape, 0.01), mx.zeros_like(parameter)
        state["count"] = mx.array(3)

    def apply_single(self, gradient, parameter, state):
        size, last = state["both"]
        state["count"] = state["count"] + 1
        size = size * mx.where(gradient * last < 0, 0.5, 1.2)
        state["both"] = size, gradient
        return parameter - size * mx.sign(gradient)


class InPlace(optim.Optimizer):
    def init_single(self, parameter, state):
        state["v"] = mx.ones_like(parameter)

    def apply_single(self, gradient, parameter, state):
        state["v"] *= 0.9
        state["v"] += gradient
        parameter -= 0.1 * state["v"]
        return parameter


class History(optim.Optimizer):
    """It makes its state as it goes, and that grows."""

    def init_single(self, parameter, state):
        pass

    def apply_single(self, gradient, parameter, state):
        state["past"] = [*state.get("past", []), gradient]
        return parameter - 0.1 * sum(state["past"]) / len(state["past"])


class Clipped(optim.SGD):
    def apply_gradients(self, gradients, parameters):
        self.state["seen"] = self.state.get("seen", mx.array(5)) + 1
        return super().apply_gradients(optim.clip_grad_norm(gradients, 1)[0], parameters)


OPTIMIZERS = {
    "tuple": Rprop,
    "in place": InPlace,
    "history": History,
    "override": lambda: Clipped(0.1, momentum=0.9),
    "muon": lambda: optim.Muon(0.1),
    "multi": lambda: optim.MultiOptimizer([Rprop(), adam()], [lambda path, _: "bias" in path]),
}


@pytest.mark.parametrize("position", [0, 1])
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("fault", ["index", "memory"])
def test_any_optimizer_is_undone(device, fault, name, position):
    assert_skipped(fault, position, OPTIMIZERS[name])


@pytest.mark.parametrize("how", ["numerical", "exception"])
def test_a_failure_in_one_parameters_rule_undoes_them_all(device, how):
    class Whitened(optim.SGD):
        def apply_single(self, gradient, parameter, state):
            if how == "exception" and gradient.ndim == 2:
                raise LinAlgError
            if gradient.ndim == 2:
                gradient = mx.linalg.cholesky(gradient)
            return super().apply_single(gradient, parameter, state)

    parameters = {"a": mx.ones(3), "b": mx.ones((2, 2))}
    optimizer = Whitened(0.5, momentum=0.5)
    optimizer.init(parameters)
    before = contents(parameters, optimizer.state)
    with pytest.raises(LinAlgError):
        parameters = optimizer.apply_gradients({"a": mx.ones(3), "b": -mx.eye(2)}, parameters)
        mx.eval(parameters["a"])
    assert contents(parameters, optimizer.state) == before


@pytest.mark.parametrize("reads", [False, True])
@pytest.mark.parametrize("fault", ERRORS)
def test_updates_by_operator_are_undone(device, fault, reads):
    def run(batches):
        model, errors = make_model().eval(), 0
        parameters = [leaf for _, leaf in tree_flatten(model.trainable_parameters())]

        def loss(parameters, *batch):
            paths = [path for path, _ in tree_flatten(model.trainable_parameters())]
            model.load_weights(list(zip(paths, parameters, strict=True)), strict=False)
            return loss_of(model, *batch)

        with capped(12):
            for one in [*batches, None]:
                for p, g in zip(parameters, mx.grad(loss)(parameters, *one) if one else []):  # noqa: B905
                    p -= 0.1 * g
                try:
                    mx.eval(parameters if reads or not one else [])
                except ERRORS[fault]:
                    errors += 1
        return errors, contents(parameters)

    assert run([batch(0), batch(9, fault), batch(1)]) == (1, run([batch(0), batch(1)])[1])


GOOD, BAD = [0, 2], [1, 7]
ASSIGNMENTS = {
    "row": lambda a, i: a.__setitem__(1, a[i].sum(0)),
    "strided": lambda a, i: a.__setitem__((slice(None), slice(None, None, -2)), a[i].sum()),
    "indices": lambda a, i: a.__setitem__(i, -1),
    "indexed value": lambda a, i: a.__setitem__(np.array([3, 3]), a[i] + 1),
    "two indices": lambda a, i: a.__setitem__((i, i), -1),
    "indices and slice": lambda a, i: a.__setitem__((slice(1, 3), i), -1),
    "mask": lambda a, i: a.__setitem__(a > 7, a[i].sum()),
    "all": lambda a, i: a.__setitem__(slice(None), a[i].sum(0)),
    "add at": lambda a, i: a.__setitem__(i, a[i].__iadd__(1)),
    "power": lambda a, i: a.__ipow__(a[i].max() > 0),
    "product": lambda a, i: a.__imatmul__(a[i].T @ a[i] // 64),
}


@pytest.mark.parametrize("nodes", [1, 4096])
@pytest.mark.parametrize("name", ASSIGNMENTS)
def test_an_assignment_is_undone(device, name, nodes):
    expected = np.arange(16, dtype="f").reshape(4, 4)
    a = mx.array(expected) + 0
    with switched(WEIR_PENDING_NODES=nodes):
        for indices in GOOD, BAD, GOOD:
            ASSIGNMENTS[name](a, mx.array(indices))
        with pytest.raises(IndexError, match="Index 7 .* undone"):
            mx.eval(a)
    for _ in range(2):
        ASSIGNMENTS[name](expected, np.array(GOOD))
    np.testing.assert_array_equal(np.array(a), expected)


def test_an_update_waits_on_more_queued_lookups_than_one_kernel_reads(device):
    table, total, a = mx.arange(4.0) + 0, mx.array(0.0), mx.zeros(3) + 0
    side = 8 if device == mx.cpu else 512 if on_lavapipe() else 8192
    for count, bad in (3, 1), (40, None), (40, 5), (3, None):
        # It keeps the lookups in the queue.
        mx.async_eval(mx.ones((side, side)) @ mx.ones((side, side)))
        for number in range(count):
            total = table[mx.array(9 if number == bad else 1)] + (total if number else 0)
            mx.async_eval(total if number % 8 == 2 else [])
        mx.async_eval(total)
        a += total
        mx.async_eval(a)
    with pytest.raises(IndexError):
        a.tolist()
    assert a.tolist() == [43] * 3


def test_a_temporary_that_is_changed_in_place_stays_failed(device):
    def forward():
        hidden = mx.array([1.0, 2.0])
        hidden += mx.arange(3.0)[mx.array([0, 5])]
        return hidden * 2

    result = forward()
    for _ in range(2):
        with pytest.raises(IndexError):
            result.tolist()


def test_an_update_from_an_array_that_is_known_to_have_failed_raises_too(device):
    failed, a = mx.arange(3)[mx.array([5])], mx.array([1])
    with pytest.raises(IndexError):
        failed.tolist()
    a += failed
    with pytest.raises(IndexError):
        a.tolist()
    failed[:] = a + 1
    assert (a.tolist(), failed.tolist()) == ([1], [2])


def test_refused_work_that_reads_an_undone_update_keeps_its_meaning(device):
    a, column = mx.zeros(2) + 0, mx.array(np.ones((1024, 1), "f"))
    a[0] = (column @ column.T).max()
    later = a + 1
    with capped(2), pytest.raises(MemoryError, match="undone"):
        later.tolist()
    assert (a.tolist(), later.tolist()) == ([0, 0], [2, 1])


def test_an_update_of_refused_work_waits_for_room_with_it(device):
    a = mx.arange(4 * MIB) + mx.array([0])
    a += 1
    with capped(8), pytest.raises(MemoryError):
        mx.eval(a)
    assert a[-1].item() == 4 * MIB


@pytest.mark.parametrize("name", ["adam", "operator", "slice", "indices", "compiled", "cache"])
def test_the_guard_costs_no_second_copy(device, name):
    model = nn.Module()
    model.w = [mx.ones(MIB // 4) + number for number in range(16)]
    optimizer, table = optim.Adam(0.1), mx.arange(4.0) + 0

    def step(indices):
        gradient = table[indices].sum()
        if name in ("adam", "compiled"):
            optimizer.update(model, {"w": [mx.broadcast_to(gradient, (MIB // 4,))] * 16})
        for w in model.w:
            if name == "operator":
                w -= gradient
            elif name in ("slice", "indices", "cache"):
                w[indices if name == "indices" else slice(2)] = gradient

    state = [model.state, optimizer.state]
    if name in ("compiled", "cache"):
        step = mx.compile(step, inputs=state, outputs=state)
    for _ in range(3):
        mx.eval(state)
        mx.synchronize()
        before = mx.get_active_memory()
        mx.reset_peak_memory()
        step(mx.array([1, 2]))
        mx.eval(state)
    assert mx.get_peak_memory() - before < MIB


def test_assignments_to_the_state_of_a_compiled_function_are_undone_together(device):
    state = {"log": mx.zeros(4), "calls": mx.array(0), "apart": mx.zeros(2)}

    @partial(mx.compile, inputs=state, outputs=state)
    def step(index):
        value = mx.arange(4.0)[index]
        state["log"][0] = value
        state["log"][2:] = value + 1
        state["apart"][1] = index
        state["calls"] += 1
        return state["apart"] * 1

    step(mx.array(2))
    assert step(mx.array(9)).tolist() == [0, 9]
    with pytest.raises(IndexError):
        mx.eval(state)
    assert [leaf.tolist() for leaf in state.values()] == [[2, 0, 3, 3], 1, [0, 2]]


@pytest.mark.parametrize("read", [np.array, np.asarray, np.exp, lambda a: np.array([a, a])])
def test_a_read_by_numpy_raises_the_error_once(device, read):
    a = mx.zeros(3)
    a[mx.array([0, 7])] = 1
    with pytest.raises(IndexError, match="Index 7 "):
        read(a)
    assert np.array(a).tolist() == [0, 0, 0]


@pytest.mark.parametrize("wrap", [lambda function: function, mx.compile])
@pytest.mark.parametrize("fails_first", [False, True])
def test_a_failed_batch_leaves_a_batch_norms_statistics(device, wrap, fails_first):
    """Also where the norm is outside the module that is differentiated, as a discriminator's is."""
    table, norm = nn.Embedding(4, 2), nn.BatchNorm(2)

    def loss(labels):
        if fails_first:
            return norm(table(labels)).sum()
        return nn.losses.cross_entropy(norm(mx.ones((2, 2))), labels).mean()

    with pytest.raises(IndexError):
        step = wrap(nn.value_and_grad(table if fails_first else norm, loss))
        mx.eval(step(mx.array([0, 9])), norm)
    assert norm.running_mean.tolist() == [0, 0]


def test_a_compiled_step_is_undone_while_numpy_has_a_weight(device):
    model, optimizer = nn.Linear(2, 3), optim.SGD(0.1)
    slope = nn.value_and_grad(model, lambda y: nn.losses.cross_entropy(model(mx.ones(2)), y))
    step = mx.compile(lambda y: optimizer.update(model, slope(y)[1]))
    step(mx.array(0))
    step(mx.array(0))
    view = np.asarray(model.weight)
    before = view.tolist()
    with pytest.raises(IndexError):
        step(mx.array(9))
        mx.eval(model)
    assert model.weight.tolist() == before


def test_a_compiled_step_that_samples_what_it_assigns_takes_no_copy(device):
    state = {"buffer": mx.array(np.ones((4096, 256), np.float32))}
    rows = mx.array([0, 3])

    def step(at, rows):
        state["buffer"][at] = 3
        return state["buffer"][rows].mean()

    step = mx.compile(step, inputs=state, outputs=state)
    assert step(mx.array(0), rows).item() == 2
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    mean = step(mx.array(3), rows)
    mx.eval(mean, state)
    assert mean.item() == 3
    assert mx.get_peak_memory() - before < state["buffer"].nbytes // 4


def twice(a, at, value):
    a[1:3] = value
    a[at] += 1
    a[3::-2] = a[:4:2] * 2


WRITES = {
    "slice": lambda a, at, value: a.__setitem__((slice(1, 3), slice(None, None, -2)), value),
    "repeated rows": lambda a, at, value: a.__setitem__(at, value),
    "columns": lambda a, at, value: a.__setitem__((slice(None), at), value),
    "two indices": lambda a, at, value: a.__setitem__((at, at), value),
    "overlapping": twice,
    "columns twice": lambda a, at, value: [a.__setitem__((..., at // n), value) for n in (1, 2)],
}


@pytest.mark.parametrize("waits", [False, True])
@pytest.mark.parametrize("name", WRITES)
def test_a_compiled_step_that_assigns_is_undone_if_only_a_result_fails(device, name, waits):
    expected = np.arange(24, dtype="f").reshape(4, 6)
    state = {"a": mx.array(expected), "calls": mx.array(0)}

    @partial(mx.compile, inputs=state, outputs=state)
    def step(at, value, row):
        WRITES[name](state["a"], at, value)
        state["calls"] += 1
        return state["a"][row].sum(), state["a"].sum()

    at, sums = np.array([3, -4, 3]), []
    for value, row in (1.5, 0), (2.5, 9), (4.5, 1):
        results = step(mx.array(at), mx.array(value), mx.array(row))
        WRITES[name](written := expected.copy(), at, value)
        sums.append((results[1], written.sum()))
        expected = expected if row == 9 else written
        if waits:
            mx.async_eval(state, results)
    with pytest.raises(IndexError, match="Index 9 .* undone"):
        mx.eval(state)
    assert (state["a"].tolist(), state["calls"].item()) == (expected.tolist(), 2)
    # A result that did not fail has read what its step assigned.
    assert [got.item() for got, _ in sums] == [want for _, want in sums]


@pytest.mark.parametrize("name", ["slice", "repeated rows", "two indices", "overlapping"])
@pytest.mark.parametrize("row", [0, 4096])
def test_an_undo_log_is_no_copy(device, name, row):
    expected = np.ones((4096, 256), np.float32)
    state = {"a": mx.array(expected)}

    @partial(mx.compile, inputs=state, outputs=state)
    def step(at, value, row):
        WRITES[name](state["a"], at, value)
        return state["a"][row].sum()

    at = mx.array([1, 1])
    mx.eval(step(at, mx.array(2.0), mx.array(0)), state)
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    with pytest.raises(IndexError) if row else contextlib.nullcontext():
        step(at, mx.array(3.0), mx.array(row)).item()
    mx.eval(state)
    assert mx.get_peak_memory() - before < state["a"].nbytes // 4
    for value in [2] if row else [2, 3]:
        WRITES[name](expected, np.array(at), value)
    np.testing.assert_array_equal(state["a"], expected)


IMAGE = mx.ones((1, 4, 1))
READERS = {
    "arange": mx.arange,
    "seed": mx.random.key,
    "axis of a join": lambda n: mx.stack([IMAGE, IMAGE], n),
    "tensordot": lambda n: mx.tensordot(IMAGE, IMAGE, n),
    "padding": lambda n: mx.conv_general(IMAGE, IMAGE, padding=n),
    "array_equal": lambda n: np.array_equal(n, 1),
    "array_equiv": lambda n: np.array_equiv(a1=1, a2=n),
    "NumPy's index": lambda n: np.ones(3)[n],
    "NumPy's shape": np.zeros,
    "NumPy's arange": np.arange,
    "NumPy's scalar": np.float32,
    "bytearray": bytearray,
}


@pytest.mark.parametrize("name", READERS)
def test_no_second_try_hides_the_error(device, name):
    n = mx.array(1)
    n += mx.arange(3)[mx.array(7)]
    with pytest.raises(IndexError, match="Index 7 .* undone"):
        READERS[name](n)
    assert n.item() == 1
    READERS[name](n)


@pytest.mark.parametrize("read", [mx.eval, mx.array.tolist])
def test_an_error_that_gave_way_to_another_comes_with_the_next_read(device, read):
    n = mx.array(1)
    n += mx.arange(3)[mx.array(7)]
    with pytest.raises(TypeError, match="dtype"):
        mx.zeros(2, n)
    with pytest.raises(IndexError, match="Index 7 .* undone"):
        read(n)
    read(n)


def test_an_error_that_was_caught_holds_no_frame():
    def read():
        held = mx.zeros(3)
        references.append(weakref.ref(held))
        held[mx.array([7])] = 1
        np.array(held)

    references = []
    with contextlib.suppress(IndexError):
        read()
    gc.collect()
    assert references[0]() is None

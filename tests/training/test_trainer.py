import csv
import errno
import itertools
import os
import signal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gxflow as gx
from gxflow.training import lock
from gxflow.training.history import History

X = np.random.default_rng(0).normal(3, 1, (64, 2)).astype("float32")


def objective(w, batch, key):
    noise = jax.random.normal(key)
    return jnp.mean((w - batch - 0.1 * noise) ** 2), {"noise": noise, "first": batch[0, 0]}


def train(folder=None, *, trainer=(), **changes):
    call = {
        "model": jnp.zeros(2),
        "objective": objective,
        "data": gx.Batches(X, 16),
        "optimizer": optax.adam(0.1),
        "steps": 10,
        "key": jax.random.key(0),
    }
    return gx.Trainer(checkpoint_dir=folder, progress=False, **dict(trainer)).train(
        **call | changes
    )


def stream(limit=None):
    return itertools.islice((np.roll(X, i, 0)[:16] for i in itertools.count()), limit)


class Bookmarked:
    """An iterator in Grain's manner, which counts the batches that it makes."""

    def __init__(self):
        self.index = self.made = 0

    def __iter__(self):
        return self

    def __next__(self):
        self.index, self.made = self.index + 1, self.made + 1
        return np.roll(X, self.index, 0)[:16]

    def get_state(self):
        return {"index": self.index}

    def set_state(self, state):
        self.index = state["index"]


def assert_identical(a, b):
    for one, other in zip(
        *(jax.tree.leaves((r.model, r.state, r.history)) for r in (a, b)), strict=True
    ):
        np.testing.assert_array_equal(one, other)


def test_the_loop_is_the_pure_step_repeated(key):
    learner = gx.Learner(objective, optax.adam(0.1), average=0.9)
    state = learner.init(jnp.zeros(2), key=key)
    state, metrics = jax.lax.scan(learner.step, state, np.stack(list(stream(10))))
    result = train(data=stream(), average=0.9)
    np.testing.assert_allclose(result.model, state.average, rtol=1e-6)
    np.testing.assert_allclose(result.history["loss"], metrics["loss"], rtol=1e-6)
    assert result.history["step"].tolist() == list(range(1, 11))


def test_averaging_and_sgd_in_closed_form():
    result = train(
        objective=lambda w, batch, key: w.sum(), optimizer=optax.sgd(1.0), steps=2, average=0.15
    )
    np.testing.assert_allclose(result.state.model, -2)
    np.testing.assert_allclose(result.model, 0.15 * -0.9 + 0.85 * -2)


def test_accumulation_equals_the_whole_batch_with_fresh_noise():
    def plain(w, batch, key):
        return jnp.mean((w - batch) ** 2), {"noise": jax.random.normal(key)}

    whole, parts = (
        train(objective=plain, optimizer=optax.sgd(0.01), accumulate=n, steps=400) for n in (1, 4)
    )
    np.testing.assert_allclose(parts.model, whole.model, rtol=1e-5)
    assert parts.history["noise"].std() == pytest.approx(0.5, abs=0.07)
    with pytest.raises(ValueError, match="multiple of `accumulate`"):
        train(accumulate=3)


def test_fixed_and_frozen_arrays_do_not_decay(key):
    net = gx.TimeDependentResNet(2, 8, 8, 1, key=key)
    flow = gx.ContinuousNormalizingFlow(
        net, 2, transform=gx.Standardize(3.0, 2.0), source=gx.Gaussian(2)
    )
    trained = train(
        model=flow,
        objective=gx.FlowMatching(),
        data=gx.Batches({"x": X}, 16),
        optimizer=optax.adamw(1e-2, weight_decay=0.1),
        steps=1000,
        frozen=lambda flow: flow.field.first,
    ).model
    for part in (lambda f: f.transform, lambda f: f.source, lambda f: f.field.first):
        assert eqx.tree_equal(part(trained), part(flow))
    assert not eqx.tree_equal(trained.field.last, net.last)


def test_any_equinox_model_trains_and_loads_from_a_checkpoint(key, tmp_path):
    def regression(mlp, batch, key):
        return jnp.mean((jax.vmap(mlp)(batch[0]) - batch[1]) ** 2)

    data = gx.Batches((X, X.sum(1, keepdims=True)), 32)
    result = train(
        tmp_path, model=eqx.nn.MLP(2, 1, 8, 1, key=key), objective=regression, data=data, steps=300
    )
    assert result.history["loss"][-1] < 0.02
    assert eqx.tree_equal(gx.load(tmp_path / "step-0000000300.safetensors"), result.model)


def test_callbacks_and_logs_fall_on_exact_steps(tmp_path):
    seen, logged = [], []

    class Writer:
        def add_scalar(self, name, value, step):
            logged.append((name, step))

    callbacks = [
        gx.Callback(lambda r: seen.append((r.step, int(r.state.step))), 333),
        gx.log_to(Writer(), 700),
    ]
    result = train(tmp_path, steps=1000, callbacks=callbacks)
    assert seen == [(333, 333), (666, 666), (999, 999)]
    assert sorted(logged) == [("first", 700), ("loss", 700), ("noise", 700)]
    rows = list(csv.DictReader((tmp_path / "metrics.csv").read_text().splitlines()))
    np.testing.assert_allclose(
        [float(row["loss"]) for row in rows], result.history["loss"], rtol=1e-6
    )
    assert_identical(result, train(steps=1000))


def test_validation_keeps_the_best_and_stops_early(tmp_path):
    validation = gx.Validation(lambda w: abs(w[0] - 1), every=2, patience=3)
    result = train(tmp_path, steps=100, validation=validation)
    assert result.step == 16
    np.testing.assert_array_equal(result.model, train(steps=10).model)
    np.testing.assert_array_equal(gx.load(tmp_path / "best.safetensors"), result.model)
    assert_identical(result, train(tmp_path, steps=100, validation=validation))


def test_history_is_bounded_and_even():
    history = History()
    for steps in np.arange(1, 200_001).reshape(50, -1):
        history.record(steps, {"loss": 1.0 * steps})
    np.testing.assert_array_equal(history.arrays["loss"], np.arange(8, 200_001, 8))


DATA = {
    "device": lambda: gx.Batches(X, 16),
    "host": lambda: gx.Batches(X, 16, on_device=False),
    "generator": stream,
    "ragged list": lambda: [X[:16], X[16:32], X[32:37]],
    "bookmarked": Bookmarked,
}


@pytest.mark.parametrize("data", DATA.values(), ids=DATA)
def test_resuming_is_bit_identical(tmp_path, data):
    train(tmp_path, data=data(), steps=4, average=0.9)
    assert_identical(train(tmp_path, data=data(), average=0.9), train(data=data(), average=0.9))


def test_a_bookmarked_iterator_is_not_replayed(tmp_path):
    train(tmp_path, data=Bookmarked(), steps=1000)
    data = Bookmarked()
    assert_identical(train(tmp_path, data=data, steps=1010), train(data=Bookmarked(), steps=1010))
    assert data.made < 300


def test_a_memory_map_gives_the_same_batches(tmp_path):
    np.save(tmp_path / "x.npy", X)
    data = gx.Batches(np.load(tmp_path / "x.npy", mmap_mode="r"), 16)
    assert not data.on_device
    np.testing.assert_array_equal(
        train(data=data, steps=600).history["first"], train(steps=600).history["first"]
    )


def test_a_finished_run_does_not_train_and_few_checkpoints_are_kept(tmp_path):
    first, calls = train(tmp_path, trainer={"checkpoint_every": 2}), []
    assert_identical(first, train(tmp_path, callbacks=[gx.Callback(calls.append, 1)]))
    assert not calls
    assert [int(path.stem[5:]) for path in sorted(tmp_path.glob("step-*"))] == [6, 8, 10]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": jnp.zeros((1, 2))}, "model.shape"),
        ({"model": jnp.ones(2)}, "initial weights"),
        ({"data": gx.Batches(X + 1, 16)}, "data.contents"),
        ({"data": gx.Batches(X, 8)}, "batch size was 16 and is now 8"),
        ({"key": jax.random.key(1)}, "key"),
        ({"objective": lambda w, batch, key: jnp.abs(w - batch).mean()}, "objective"),
        ({"optimizer": optax.adam(0.101)}, "optimiser"),
        ({"optimizer": optax.adam(0.1, b2=0.99)}, "optimiser"),
        ({"optimizer": optax.sgd(0.1)}, "optimiser state"),
        ({"steps": 5}, "taken 10 steps"),
    ],
)
def test_another_run_is_refused_by_name(tmp_path, change, message):
    train(tmp_path)
    with pytest.raises(gx.CheckpointMismatchError, match=message):
        train(tmp_path, **change)


def test_an_edited_schedule_is_seen_past_its_warm_up(tmp_path):
    def optimizer(end):
        return optax.adam(optax.warmup_cosine_decay_schedule(0, 0.1, 20, 100, end))

    train(tmp_path, optimizer=optimizer(0.0), steps=100)
    with pytest.raises(gx.CheckpointMismatchError, match="schedule"):
        train(tmp_path, optimizer=optimizer(0.01), steps=100)


def test_a_reshuffled_loader_resumes_but_other_data_does_not(tmp_path):
    train(tmp_path, data=[X[:32], X[32:]], steps=4)
    assert train(tmp_path, data=[X[32:], X[:32]]).step == 10
    with pytest.raises(gx.CheckpointMismatchError, match="first batch"):
        train(tmp_path, data=[X[:32] + 9])


def test_restarting_sets_the_old_run_aside(tmp_path):
    old = train(tmp_path)
    train(tmp_path, optimizer=optax.sgd(0.1), trainer={"restart": True})
    assert_identical(old, train(next(tmp_path.glob("previous-*"))))


def test_a_damaged_checkpoint_falls_back(tmp_path):
    whole = train(tmp_path, trainer={"checkpoint_every": 4, "keep": 2})
    (tmp_path / "step-0000000010.safetensors").write_bytes(b"torn")
    with pytest.warns(RuntimeWarning, match="Falling back to step 8"):
        assert_identical(whole, train(tmp_path))
    for path in tmp_path.glob("step-*.safetensors"):
        path.write_bytes(b"torn")
    with pytest.raises(gx.DamagedFileError, match="restart=True"):
        train(tmp_path)


def test_a_full_disk_raises_and_leaves_earlier_checkpoints(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    train(tmp_path, steps=4)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.raises(OSError, match="No space left"):
            train(tmp_path)
    assert not list(tmp_path.glob(".*partial"))
    assert_identical(train(tmp_path), train())
    with pytest.raises(OSError):
        train(tmp_path / "metrics.csv" / "inside")


def test_a_folder_in_use_is_refused(tmp_path):
    with pytest.raises(RuntimeError, match="Another run is using"):
        train(tmp_path, callbacks=[gx.Callback(lambda result: train(tmp_path), 5)])


def test_ctrl_c_gives_the_model_so_far_and_a_checkpoint(tmp_path):
    interrupt = gx.Callback(lambda result: signal.raise_signal(signal.SIGINT), 4)
    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(gx.Interrupted) as stop:
        train(tmp_path, callbacks=[interrupt])
    assert_identical(stop.value.result, train(steps=4))
    assert (tmp_path / "step-0000000004.safetensors").exists()
    assert signal.getsignal(signal.SIGINT) is handler


def test_a_non_finite_step_never_reaches_the_weights(tmp_path):
    with pytest.warns(RuntimeWarning, match="5 of 10 steps were skipped"):
        result = train(data=[X, np.nan * X])
    assert result.history["step"].tolist() == [1, 3, 5, 7, 9]
    with pytest.raises(gx.NonFiniteError, match="at step 7 ") as stop:
        train(
            tmp_path, data=itertools.chain(stream(6), itertools.repeat(np.inf * X[:16])), steps=100
        )
    expected = train(data=stream(), steps=6)
    assert_identical(stop.value.result, expected)
    np.testing.assert_array_equal(gx.load(max(tmp_path.glob("step-*"))), expected.model)


def test_an_iterator_that_ends_or_raises_loses_no_step(tmp_path):
    def broken():
        yield from stream(7)
        raise KeyError("the loader broke")

    with pytest.warns(RuntimeWarning, match="ended after 7 of 10"):
        assert train(data=stream(7)).step == 7
    with pytest.raises(KeyError, match="loader broke"):
        train(tmp_path, data=broken())
    assert (tmp_path / "step-0000000007.safetensors").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": X}, "gx.Batches"),
        ({"data": iter([])}, "empty"),
        ({"steps": 0}, "at least 1"),
        ({"objective": lambda w, batch, key: w}, "Return its mean"),
        ({"optimizer": optax.adam}, "optax optimiser"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        train(**change)


def test_complex_weights_descend_with_no_data():
    result = train(
        model=jnp.array([1 + 1j]),
        objective=lambda w, batch, key: jnp.sum(jnp.abs(w) ** 2),
        data=None,
        optimizer=optax.sgd(0.1),
    )
    np.testing.assert_allclose(result.model, [(1 + 1j) * 0.8**10], rtol=1e-5)


def test_a_line_search_gets_the_loss():
    def bowl(w, batch, key):
        return jnp.sum(jnp.array([1, 100]) * (w - 3) ** 2)

    result = train(objective=bowl, data=None, optimizer=optax.lbfgs())
    np.testing.assert_allclose(result.model, 3, atol=1e-3)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.lookahead(optax.sgd(0.5), 2, 0.5),
        optax.contrib.sophia(optax.linear_schedule(0.1, 0, 300)),
    ],
)
def test_optimisers_with_needs_of_their_own(optimizer):
    def bowl(w, batch, key):
        return jnp.sum((w - 3) ** 2) / 2

    result = train(objective=bowl, data=None, optimizer=optimizer, steps=300)
    np.testing.assert_allclose(result.model, 3, atol=0.1)


def test_the_ema_of_bfloat16_weights_moves():
    def drift(w, batch, key):
        return jnp.sum((w - 1 - batch) ** 2).astype("float32")

    data = [np.float32(0)] * 3000 + [np.float32(1)] * 1000
    options = {"objective": drift, "optimizer": optax.sgd(0.5), "average": 0.999, "steps": 4000}
    coarse, fine = (
        train(model=jnp.ones(1, dtype), data=iter(data), **options).model
        for dtype in (jnp.bfloat16, jnp.float32)
    )
    assert coarse.dtype == jnp.bfloat16
    assert float(coarse[0]) == pytest.approx(float(fine[0]), abs=0.01)
    assert fine[0] > 1.8


@pytest.mark.parametrize("on_device", [True, False])
def test_rows_are_drawn_by_their_weights(on_device):
    data = gx.Batches(np.eye(4, dtype="f4"), 500, weights=[0, 1, 3, 0], on_device=on_device)
    result = train(
        model=jnp.zeros(4),
        objective=lambda w, batch, key: -w @ batch.mean(0),
        data=data,
        optimizer=optax.sgd(0.01),
        steps=100,
    )
    np.testing.assert_allclose(result.model, [0, 0.25, 0.75, 0], rtol=0.02)


def test_the_users_model_and_every_snapshot_outlive_donation():
    model, seen = jnp.zeros(2), []
    train(model=model, average=0.5, callbacks=[gx.Callback(seen.append, 4)])
    np.testing.assert_array_equal(model, 0)
    assert_identical(seen[0], train(steps=4, average=0.5))


def test_batches_on_the_device_give_the_same_run():
    assert_identical(train(data=map(jnp.asarray, stream())), train(data=stream()))


@pytest.mark.parametrize("data", DATA.values(), ids=DATA)
def test_an_accelerators_blocks_stop_at_exact_steps(data, as_if_on_a_gpu):
    options = {"steps": 37, "average": 0.9, "validation": gx.Validation(jnp.sum, 32)}
    expected = train(data=data(), **options)
    with as_if_on_a_gpu():
        found = train(data=data(), **options)
    assert found.step == 37
    np.testing.assert_allclose(found.state.average, expected.state.average, rtol=1e-5)
    np.testing.assert_allclose(found.history["loss"], expected.history["loss"], rtol=1e-5)


def test_running_out_of_memory_names_the_remedies_and_loses_no_checkpoint(tmp_path):
    def hungry(w, batch, key):
        wide = jnp.sort(jax.random.normal(key, (2**20, 2**30 if len(batch) == 5 else 1)), 0)
        return objective(w, batch, key)[0] + (len(batch) == 5) * wide[7, ::999].sum()

    with pytest.raises(MemoryError, match=r"`batch_size`.*`accumulate`"):
        train(tmp_path, objective=hungry, data=[X, X[:5]], trainer={"checkpoint_every": 1})
    np.testing.assert_allclose(gx.load(max(tmp_path.glob("step-*"))), 0.1, rtol=1e-4)


def test_rounding_never_forbids_a_resume(tmp_path):
    def run(error, steps):
        shift = jnp.full(2, 0.3 + error)
        return train(
            tmp_path,
            model=jnp.array([1, 2.5 + error]),
            objective=lambda w, batch, key: objective((1.7 + error) * w, batch + shift, key),
            data=gx.Batches(X * (1 + error * np.sign(X - 3)), 16),
            steps=steps,
        )

    run(0, 4)
    assert run(2e-7, 10).step == 10


def test_another_jax_resumes_but_still_sees_a_new_rate(tmp_path, monkeypatch):
    def rearranged(w, batch, key):
        return objective(2 * w / 2, batch, key)

    train(tmp_path, steps=4)
    monkeypatch.setattr(jax, "__version__", "99.0.0")
    with pytest.raises(gx.CheckpointMismatchError, match=r"has 0\.03 where it had 0\.1"):
        train(tmp_path, optimizer=optax.adam(0.03))
    assert train(tmp_path, objective=rearranged).step == 10


@pytest.mark.parametrize("optimizer", [optax.adam(1e-6), optax.sgd(1e-6)])
def test_a_changed_run_can_go_on_anyway(tmp_path, optimizer):
    before = train(tmp_path, steps=4)
    after = train(tmp_path, optimizer=optimizer, trainer={"resume_anyway": True})
    assert after.history["step"].tolist() == list(range(1, 11))
    np.testing.assert_allclose(after.model, before.model, atol=1e-4)


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_without_flock_a_live_run_is_respected_and_a_dead_one_is_not(tmp_path, monkeypatch, number):
    def flock(*arguments):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", flock)
    monkeypatch.setattr(lock, "_HEARTBEAT_SECONDS", 0.02)
    with pytest.raises(RuntimeError, match="Another run is using"):
        train(tmp_path, callbacks=[gx.Callback(lambda result: train(tmp_path), 5)])
    (tmp_path / ".heartbeat").write_text("left by a job that was killed on another node")
    assert train(tmp_path).step == 10


def test_an_open_metrics_file_does_not_end_training(tmp_path, monkeypatch):
    def replace(source, target, replace=os.replace):
        if str(target).endswith("metrics.csv"):
            raise PermissionError(errno.EACCES, "The file is open in another program")
        replace(source, target)

    monkeypatch.setattr(os, "replace", replace)
    assert_identical(train(tmp_path), train(tmp_path))
    assert (tmp_path / "step-0000000010.safetensors").exists()

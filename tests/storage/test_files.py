import errno
import functools
import os
import stat

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import gxflow as gx
from gxflow.storage import files


class Mine(eqx.Module):
    mlp: eqx.nn.MLP

    def __call__(self, t, x, cond):
        return self.mlp(x)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def test_awkward_leaves_come_back_whole(path, key):
    tree = {
        "transposed": np.arange(6.0).reshape(2, 3).T,
        "others": (
            jnp.ones((), jnp.bfloat16),
            jnp.zeros((0, 2), bool),
            [None, "=text", float("inf"), 3],
        ),
        "layer": eqx.nn.MLP(2, 2, 3, 1, activation=jax.nn.gelu, key=key),
    }
    gx.save(path, [tree, key])
    loaded, loaded_key = gx.load(path)
    assert eqx.tree_equal(loaded, tree, typematch=True)
    assert loaded_key == key
    (path.parent / "plain").touch()
    assert path.stat().st_mode == (path.parent / "plain").stat().st_mode


def test_a_users_class_needs_like_or_registering(path, key):
    flow, other = (
        gx.ContinuousNormalizingFlow(Mine(eqx.nn.MLP(2, 2, 3, 1, key=k)), 2)
        for k in jax.random.split(key)
    )
    gx.save(path, flow)
    with pytest.raises(ValueError, match=r"`Mine`.*gx.register"):
        gx.load(path)
    assert eqx.tree_equal(gx.load(path, like=other), flow)
    assert eqx.tree_equal(gx.load(path, like=other.field), flow)
    with pytest.raises(ValueError, match="in the file but"):
        gx.load(path, like=gx.ContinuousNormalizingFlow(Mine(eqx.nn.MLP(2, 2, 5, 1, key=key)), 2))
    gx.register(Mine)
    assert eqx.tree_equal(gx.load(path), flow)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-3], "truncated"),
        (lambda data: b"", "truncated"),
        (lambda data: data[:-1] + b"\x01", "checksum"),
        (lambda data: data.replace(b"12345", b"12346"), "checksum"),
        (lambda data: safetensors.numpy.save({"a": np.ones(2)}), "not one written by gxflow"),
        (
            lambda data: data.replace(b'"gxflow_format":"2"', b'"gxflow_format":"9"'),
            "Upgrade gxflow",
        ),
    ],
)
def test_a_bad_file_is_refused_with_the_reason(path, damage, message):
    gx.save(path, [jnp.ones(4), 12345])
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=message):
        gx.load(path)


@pytest.mark.parametrize("name", ["os.system", "gxflow.train"])
def test_a_file_cannot_name_arbitrary_code(path, name):
    files.write(path, {"kind": "model", "model": {"function": name}}, {})
    with pytest.raises(ValueError, match="does not know"):
        gx.load(path)


def test_a_failed_write_leaves_the_old_file(path):
    gx.save(path, 1)
    with pytest.raises(KeyError), files.atomic_write(path) as file:
        file.write(b"half")
        raise KeyError
    assert gx.load(path) == 1
    assert list(path.parent.iterdir()) == [path]


def test_partials_pooling_and_big_endian_arrays_load_unaided(path):
    leaky = functools.partial(jax.nn.leaky_relu, negative_slope=0.5)
    gx.save(path, [leaky, eqx.nn.MaxPool1d(2), np.arange(3, dtype=">f4")])
    activation, pool, array = gx.load(path)
    np.testing.assert_array_equal(pool(activation(jnp.array([[-4.0, -2.0]]))), [[-1]])
    np.testing.assert_array_equal(array, [0, 1, 2])


def test_a_type_that_could_not_be_read_back_is_refused(path):
    with pytest.raises(TypeError, match="cannot hold"):
        gx.save(path, jnp.ones(2, jnp.float8_e4m3fn))


def test_64_bit_arrays_are_not_narrowed_in_silence(path):
    with jax.enable_x64():
        gx.save(path, jnp.array([1 / 3]))
    with pytest.warns(RuntimeWarning, match="jax_enable_x64"):
        assert gx.load(path).dtype == jnp.float32
    with jax.enable_x64():
        gx.save(path, jnp.array([2**40]))
    with pytest.raises(ValueError, match="jax_enable_x64"):
        gx.load(path)


def test_lambdas_are_matched_by_their_order(path, key):
    def net(key):
        steps = {"activation": lambda x: x + 1, "final_activation": lambda x: 2 * x}
        return eqx.nn.MLP(2, 2, 3, 1, **steps, key=key)

    gx.save(path, {"net": net(key)})
    loaded = gx.load(path, like=net(jax.random.key(1)))["net"]
    np.testing.assert_array_equal(loaded(jnp.ones(2)), net(key)(jnp.ones(2)))
    with pytest.raises(ValueError, match="does not know"):
        gx.load(path, like=eqx.nn.Lambda(lambda x: x))


def scaler(factor, module="nets"):
    class Scaler(eqx.Module):
        __module__ = module

        def __call__(self, x):
            return factor * x

    return gx.register(Scaler)()


def test_classes_that_share_a_name_each_come_back(path):
    gx.save(path, [scaler(2), scaler(3), scaler(5, "other_nets")])
    scaler(7)
    assert [net(1) for net in gx.load(path)] == [2, 3, 5]


def test_a_name_that_could_mean_two_classes_is_refused(path):
    name = type(scaler(2)).__qualname__
    scaler(3, "other_nets")
    files.write(path, {"kind": "model", "model": {"class": name, "fields": {}}}, {})
    with pytest.raises(ValueError, match="each registered one"):
        gx.load(path)


def test_a_class_can_gain_a_field_with_a_default(path):
    @gx.register
    class Growing(eqx.Module):
        size: int
        gain: float = 2.0
        tags: list = eqx.field(default_factory=list)

    described = {"class": Growing.__qualname__, "fields": {"size": 3}}
    files.write(path, {"kind": "model", "model": described}, {})
    assert gx.load(path) == Growing(3)
    files.write(path, {"kind": "model", "model": described | {"fields": {}}}, {})
    with pytest.raises(ValueError, match=r"\['size'\]"):
        gx.load(path)


def test_files_do_not_hold_diffraxs_field_names(path, key):
    flow = gx.ContinuousNormalizingFlow(gx.TimeDependentResNet(2, key=key), 2)
    gx.save(path, flow)
    assert b"scan_kind" not in path.read_bytes()
    assert b"checkpoints" not in path.read_bytes()
    assert eqx.tree_equal(gx.load(path), flow)


def test_declared_arrays_are_checked_and_held_once(path):
    def load(*nodes):
        files.write(path, {"kind": "model", "model": list(nodes)}, {"a": np.ones(4, "f4")})
        return gx.load(path)

    assert len({id(a) for a in load(*[{"array": "a", "shape": [4]}] * 1000)}) == 1
    with pytest.raises(gx.DamagedFileError, match="declares the shape"):
        load({"array": "a", "shape": [2, 2]})
    with pytest.raises(gx.DamagedFileError, match="lacks its array `b`"):
        load({"array": "b", "shape": [4]})


@pytest.mark.filterwarnings("ignore:The file's 64-bit")
def test_a_model_that_float32_cannot_resolve_is_refused(path, key):
    x = 1e9 + 0.01 * np.random.default_rng(0).normal(size=(100, 1))
    with jax.enable_x64():
        gx.save(path, gx.train(x, key=key, steps=1, progress=False))
        assert gx.load(path).sample(key, 1000).std() == pytest.approx(0.01, rel=0.2)
    with pytest.raises(ValueError, match="float32 cannot resolve"):
        gx.load(path)


def test_saving_keeps_a_files_permissions(path):
    path.touch(0o600)
    gx.save(path, 1)
    assert path.stat().st_mode & 0o777 == 0o600


def test_a_folder_that_cannot_be_synced_still_takes_files(path, monkeypatch):
    def sync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", sync)
    gx.save(path, 1)
    assert gx.load(path) == 1

"""Small data sets for trying things out."""

import functools
import hashlib
import tarfile
import urllib.request
from fnmatch import fnmatch
from pathlib import Path
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
import platformdirs
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, UInt8

from ._core.batching import in_blocks
from ._core.checks import as_numbers, leading_axes
from .storage.files import PathLike, atomic_write

MNIST_URL = "https://storage.googleapis.com/tensorflow/tf-keras-datasets/mnist.npz"
# The file's hash as Keras publishes it.
MNIST_SHA256 = "731c5ac602752760c8e48fbffcf8c3b850d9dc2a2aedcf2cc48468fc17b673d1"
CIFAR10_URL = "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz"
CIFAR10_MD5 = "c32a1d4ab5d03f1284b67883e8d87530"  # as its authors publish it

_ROLL_NOISE = 0.5
_ROLL_POINTS = 1024

Labelled = tuple[UInt8[np.ndarray, "n height width *channels"], Int[np.ndarray, " n"]]


@functools.cache
def _spiral() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Evenly weighted points along the roll, and the noisy roll's mean and spread."""
    angle = 1.5 * np.pi * (1 + (2 * np.arange(_ROLL_POINTS) + 1) / _ROLL_POINTS)
    points = angle[:, None] * np.stack([np.cos(angle), np.sin(angle)], 1)
    return points, points.mean(0), np.sqrt(points.var(0) + _ROLL_NOISE**2)


def _circle(angle: Array) -> Array:
    return jnp.stack([jnp.cos(angle), jnp.sin(angle)], -1)


@functools.partial(jax.jit, static_argnames="n")
def swiss_roll(key: PRNGKeyArray, n: int) -> Float[Array, "n 2"]:
    """The spiral `(u cos u, u sin u)` for `u` from 1.5 pi to 4.5 pi, plus noise, standardised."""
    angle_key, noise_key = jax.random.split(key)
    angle = jax.random.uniform(angle_key, (n,), minval=1.5 * np.pi, maxval=4.5 * np.pi)
    _, mean, spread = _spiral()
    noise = _ROLL_NOISE * jax.random.normal(noise_key, (n, 2))
    return (angle[:, None] * _circle(angle) + noise - mean) / spread


@jax.jit
def swiss_roll_log_prob(x: Float[ArrayLike, "... 2"]) -> Float[Array, "..."]:
    """The true log-density of `swiss_roll`, by quadrature along the spiral."""
    x = jnp.asarray(as_numbers(x, "x"))
    points, mean, spread = _spiral()

    def one(x: Array) -> Array:
        terms = jax.scipy.stats.norm.logpdf(x * spread + mean, points, _ROLL_NOISE).sum(1)
        return jax.nn.logsumexp(terms) + np.log(spread.prod() / _ROLL_POINTS)

    return in_blocks(one, 1024, x.reshape(-1, 2)).reshape(leading_axes(x, (2,), "x"))


@functools.partial(jax.jit, static_argnames="n")
def moons(key: PRNGKeyArray, n: int, noise: float = 0.05) -> Float[Array, "n 2"]:
    """Two interleaved half circles of radius 1, placed as in scikit-learn."""
    angle_key, side_key, noise_key = jax.random.split(key, 3)
    upper = _circle(jax.random.uniform(angle_key, (n,), maxval=np.pi))
    x = jnp.where(jax.random.bernoulli(side_key, shape=(n, 1)), upper, jnp.array([1, 0.5]) - upper)
    return x + noise * jax.random.normal(noise_key, (n, 2))


@functools.partial(jax.jit, static_argnames="n")
def eight_gaussians(
    key: PRNGKeyArray, n: int, radius: float = 5.0, scale: float = 1.0
) -> Float[Array, "n 2"]:
    """Eight equal Gaussians around a circle."""
    mode_key, noise_key = jax.random.split(key)
    centers = radius * _circle(np.pi / 4 * jax.random.randint(mode_key, (n,), 0, 8))
    return centers + scale * jax.random.normal(noise_key, (n, 2))


@functools.partial(jax.jit, static_argnames="n")
def checkerboard(key: PRNGKeyArray, n: int) -> Float[Array, "n 2"]:
    """Uniform on eight alternate unit squares of the board from -2 to 2."""
    square_key, offset_key = jax.random.split(key)
    row, pair = jnp.divmod(jax.random.randint(square_key, (n,), 0, 8), 2)
    return jnp.stack([2 * pair + row % 2, row], 1) - 2 + jax.random.uniform(offset_key, (n, 2))


def digits() -> Labelled:
    """scikit-learn's 1,797 digits of 8 x 8 (Alpaydin and Kaynak), scaled to 0..255. Offline."""
    from sklearn.datasets import load_digits

    images, labels = map(np.asarray, load_digits(return_X_y=True))
    return np.round(images * 255 / 16).astype(np.uint8).reshape(-1, 8, 8), labels.astype(np.int32)


def mnist(path: PathLike | None = None, split: Literal["train", "test"] = "train") -> Labelled:
    """MNIST (LeCun, Cortes and Burges): images of 28 x 28 and their labels.

    Args:
        path: A local `.npz` with `x_train`, `y_train`, `x_test` and `y_test`. By default the
            file is downloaded once into the user's cache folder.
        split: Which part to return.
    """
    _check_split(split)
    path = _downloaded("mnist.npz", MNIST_URL, "sha256", MNIST_SHA256) if path is None else path
    with np.load(path) as file:
        if f"x_{split}" not in file or f"y_{split}" not in file:
            raise ValueError(f"{path} needs x_{split} and y_{split}, but holds {list(file)}.")
        return file[f"x_{split}"], file[f"y_{split}"].astype(np.int32)


def cifar10(path: PathLike | None = None, split: Literal["train", "test"] = "train") -> Labelled:
    """CIFAR-10 (Krizhevsky 2009): images of 32 x 32 x 3 and their labels.

    Args:
        path: A local `cifar-10-binary.tar.gz`. By default it is downloaded once into the user's
            cache folder.
        split: Which part to return.
    """
    _check_split(split)
    path = path or _downloaded("cifar-10-binary.tar.gz", CIFAR10_URL, "md5", CIFAR10_MD5)
    pattern = "*data_batch_?.bin" if split == "train" else "*test_batch.bin"
    with tarfile.open(path) as archive:
        parts = {m.name: archive.extractfile(m).read() for m in archive if fnmatch(m.name, pattern)}  # pyright: ignore[reportOptionalMemberAccess]
    if not parts:
        raise ValueError(f"{path} holds no {pattern[1:]}. Pass CIFAR-10's binary version.")
    content = b"".join(parts[name] for name in sorted(parts))
    rows = np.frombuffer(content, np.uint8).reshape(-1, 3073)
    images = rows[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    return images.copy(), rows[:, 0].astype(np.int32)


def _check_split(split: str) -> None:
    if split not in ("train", "test"):
        raise ValueError(f"`split` must be 'train' or 'test', not {split!r}.")


def _downloaded(name: str, url: str, algorithm: str, digest: str) -> Path:
    path = platformdirs.user_cache_path("gxflow") / name
    if path.exists():
        return path
    try:
        with urllib.request.urlopen(url, timeout=30) as response:
            content = response.read()
        if hashlib.new(algorithm, content).hexdigest() != digest:
            raise ValueError("its checksum is wrong")
    except Exception as error:
        raise OSError(
            f"Could not download {url}: {error}. "
            "Pass the path of a local copy, or use `digits()`, which needs no network."
        ) from error
    with atomic_write(path) as file:
        file.write(content)
    return path

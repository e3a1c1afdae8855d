"""Grids and animations of images."""

import math

import numpy as np
from jaxtyping import ArrayLike, PRNGKeyArray, UInt8
from matplotlib.axes import Axes
from PIL import Image

from ..storage.files import PathLike, atomic_write
from ..training.callbacks import Callback
from ..training.results import Result
from .figures import axes_or_new


def tile(images: ArrayLike, columns: int | None = None) -> UInt8[np.ndarray, "height width ..."]:
    """Images joined into one. uint8 stays as it is; floats are stretched to 0..255."""
    images = np.asarray(images)
    images = images[..., 0] if images.ndim == 4 and images.shape[-1] == 1 else images
    if not (images.ndim == 3 or (images.ndim == 4 and images.shape[-1] in (3, 4))):
        raise ValueError(
            f"Pass images of shape (n, height, width) or (n, height, width, 3), not {images.shape}."
        )
    if images.dtype != np.uint8:
        images = np.interp(images, np.nanquantile(images, [0.001, 0.999]), [0, 255])
        images = np.nan_to_num(images).astype(np.uint8)
    columns = columns or math.ceil(math.sqrt(len(images)))
    images = np.concatenate(
        [images, np.zeros_like(images, shape=(-len(images) % columns, *images.shape[1:]))]
    )
    return np.vstack(
        [np.hstack(list(row)) for row in images.reshape(-1, columns, *images.shape[1:])]
    )


def grid(images: ArrayLike, columns: int | None = None, *, ax: Axes | None = None) -> Axes:
    """A grid of images."""
    picture = tile(images, columns)
    ax = axes_or_new(ax, (5, 5 * picture.shape[0] / picture.shape[1] + 0.3))
    ax.imshow(picture, cmap="gray", vmin=0, vmax=255)
    ax.set_axis_off()
    return ax


class Animation:
    """Grids sampled from fixed noise at each stage of training, joined into a GIF.

    Pass `animation.callback(every=...)` to training. The file is rewritten after each frame, and
    the grids are kept in `frames`.
    """

    def __init__(
        self,
        path: PathLike,
        *,
        key: PRNGKeyArray,
        n: int = 100,
        cond: ArrayLike | None = None,
        columns: int | None = None,
    ) -> None:
        self.path, self.key, self.cond, self.columns = path, key, cond, columns
        self.n = n if cond is None or not np.ndim(cond) else len(np.asarray(cond))
        self.frames: list[np.ndarray] = []

    def callback(self, every: int) -> Callback:
        return Callback(self.add_frame, every)

    def add_frame(self, result: Result) -> None:
        self.frames.append(
            tile(result.model.sample(self.key, self.n, cond=self.cond), self.columns)
        )
        first, *rest = map(Image.fromarray, self.frames)
        with atomic_write(self.path) as file:
            first.save(file, "GIF", save_all=True, append_images=rest, duration=200, loop=0)

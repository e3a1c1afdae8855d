"""Mirroring images in training."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from ..models.base import GenerativeModel
from ..spaces.structured import Image
from .method import Batch, Loss


class Flipped(eqx.Module):
    """An objective on images of which half are mirrored, with any that they are conditioned on."""

    objective: Any

    def __call__(self, model: GenerativeModel, batch: Batch, key: PRNGKeyArray) -> Loss:
        if not isinstance(model.space, Image):
            raise ValueError(
                "Only images can be flipped. Pass space=gx.Image(), or leave out `flip`."
            )
        flip_key, key = jax.random.split(key)
        is_flipped = jax.random.bernoulli(flip_key, shape=batch["x"].shape[:1])

        def flipped(images: Array) -> Array:
            return jax.vmap(jnp.where)(is_flipped, images[:, :, ::-1], images)

        names = {"x", "x0", *["cond"] * isinstance(model.cond_space, Image)}
        return self.objective(
            model, {k: flipped(a) if k in names else a for k, a in batch.items()}, key
        )

"""The choices with which a saved run of `train` began, and with which it must go on."""

import contextlib
import dataclasses
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from ..models.base import GenerativeModel, replaced
from ..models.cnf import ContinuousNormalizingFlow
from ..objectives.joint import Joint
from ..objectives.method import Method, Parts
from ..storage import trees
from ..storage.files import PathLike
from ..training.checkpoints import Checkpoint, read_newest
from .dataset import Dataset
from .holdout import most_held
from .plan import Plan


@dataclasses.dataclass(frozen=True)
class SavedRun:
    """A run's plan, and the parts of its model that were fitted and not trained.

    Fitting them again would give other ones on other hardware, or in a later release.
    """

    plan: Plan
    fits: dict[str, Any]

    @staticmethod
    def read(folder: PathLike, method: Method) -> "SavedRun | None":
        checkpoint, _ = read_newest(folder)
        settings = checkpoint.header["identity"]["settings"] if checkpoint else {}
        if checkpoint is None or "plan" not in settings:
            return None
        if (settings["method"] == "Joint") != (type(method) is Joint):
            return None  # nothing of it would fit, and the Trainer says what differs
        plan, fits = Plan(**settings["plan"]), {}
        encoder = [f"field.encoder.{name}" for name in ("transform", "seen")]
        for place in ["transform", "field.base", *encoder] + ["space"] * (plan.version == 1):
            with contextlib.suppress(trees.UnregisteredError):  # the user's own is fitted afresh
                fits[place] = _part(checkpoint, place)
        return SavedRun(plan, fits)

    def with_fits(self, parts: Parts) -> Parts:
        encoder: Any = parts.encoder
        for place, fit in self.fits.items():
            owner, _, name = place.rpartition(".")
            if owner == "field.encoder" and hasattr(encoder, name):
                encoder = replaced(encoder, **{name: fit})
        own = {name: fit for name, fit in self.fits.items() if name in Parts._fields}
        return parts._replace(
            **own, encoder=encoder, fit_base=lambda times: self.fits.get("field.base")
        )


def _part(checkpoint: Checkpoint, place: str) -> Any:
    description = checkpoint.header["model"]
    for name in place.split("."):
        description = description and description.get("fields", {}).get(name)
    return trees.rebuild(description, checkpoint.part("model"), {})


def split_of_version_1(
    data: Dataset, model: GenerativeModel, key: PRNGKeyArray
) -> tuple[Dataset, Dataset | None]:
    """The split that checkpoints of format version 1 were trained and validated on."""
    data = Dataset(data.given or data.arrays)
    rows = len(data)
    count = min(round(0.12 * rows), most_held(model))
    if not isinstance(model, ContinuousNormalizingFlow) or count < 4:
        return data, None
    if isinstance(data.arrays["x"], np.memmap):
        return data[:-count], data[-count:]
    rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
    if rows > 200_000:
        held = rng.choice(rows, count, replace=False)
    else:
        flat = np.hstack(
            [np.ascontiguousarray(a).reshape(rows, -1).view(np.uint8) for a in data.arrays.values()]
        )
        distinct, groups = np.unique(flat.view(f"S{flat.shape[1]}")[:, 0], return_inverse=True)
        groups = groups if len(distinct) > rows / 2 else np.arange(rows)
        held = np.argsort(rng.permutation(rows)[groups], kind="stable")[:count]
    return data[np.setdiff1d(np.arange(rows), held)], data[held]

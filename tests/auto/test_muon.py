import equinox as eqx
import jax
import numpy as np
import optax

from gxflow.auto.muon import Muon


def test_it_matches_optaxs_muon_and_adam():
    rng = np.random.default_rng(0)
    shapes = {"wide": (32, 64), "tall": (64, 32), "square": (40, 40), "thin": (3, 64)}
    gradients = [{k: rng.normal(size=s).astype("f4") for k, s in shapes.items()} for _ in range(3)]
    labels = {name: "adam" if name == "thin" else "muon" for name in shapes}
    parts = {"muon": optax.contrib.muon(0.02), "adam": optax.adam(0.01, b2=0.99)}
    schedule = optax.scale_by_schedule(lambda count: 1 - count / 8)

    def last_update(optimizer):
        state, update = optimizer.init(gradients[0]), jax.jit(optimizer.update)
        for gradient in gradients:
            updates, state = update(gradient, state, gradient)
        return updates

    found = last_update(Muon(0.02, 0.01, 8))
    expected = last_update(optax.chain(optax.partition(parts, labels), schedule))
    for name in shapes:
        np.testing.assert_allclose(found[name], expected[name], atol=1e-6)


def test_both_layouts_of_a_matrix_are_treated_alike(key):
    theirs = eqx.nn.Linear(32, 128, use_bias=False, key=key)
    layers, optimizer = {"ours": theirs.weight.T, "theirs": theirs}, Muon(0.01, 0.01, 100)
    updates, _ = jax.jit(optimizer.update)(layers, optimizer.init(layers))
    np.testing.assert_allclose(updates["theirs"].weight.T, updates["ours"], atol=1e-6)


def test_embeddings_and_outer_layers_are_left_to_adam(key):
    model = eqx.nn.MLP(32, 32, 32, 2, key=key), eqx.nn.Embedding(32, 32, key=key)
    mlp, embedding = Muon(0.01, 0.01, 100).init(eqx.filter(model, eqx.is_array)).variance
    assert [layer.weight is not None for layer in mlp.layers] == [True, False, True]
    assert embedding.weight is not None

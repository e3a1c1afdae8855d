"""What a competent JAX user would write without gxflow."""

import diffrax
import jax
import jax.numpy as jnp
import optax


def scan_training(loss, weights, optimizer, data, batch_size, steps):
    """A compiled scan of `steps` steps, with the data on the device. Call it with its state."""

    def step(data, state, key):
        weights, optimizer_state = state
        batch_key, loss_key = jax.random.split(key)
        batch = data[jax.random.randint(batch_key, (batch_size,), 0, len(data))]
        value, gradient = jax.value_and_grad(loss)(weights, batch, loss_key)
        updates, optimizer_state = optimizer.update(gradient, optimizer_state, weights)
        return (optax.apply_updates(weights, updates), optimizer_state), value

    @jax.jit
    def scan(state, data, key):
        return jax.lax.scan(lambda *a: step(data, *a), state, jax.random.split(key, steps))[0]

    return (lambda state, key: scan(state, data, key)), (weights, optimizer.init(weights))


def matching_loss(net, x1, key):
    noise_key, time_key = jax.random.split(key)
    x0, t = jax.random.normal(noise_key, x1.shape), jax.random.uniform(time_key, (len(x1),))
    xt = t[:, None] * x1 + (1 - t[:, None]) * x0
    return jnp.mean((jax.vmap(net, (0, 0, None))(t, xt, None) - (x1 - x0)) ** 2)


def tutorial_recipe(net, data, key, steps):
    """Steps of 128 rows, 1,000 to a scan, with clipping, warm-up and AdamW."""
    rate = optax.linear_schedule(0, 1e-3, 1000)
    optimizer = optax.chain(optax.clip_by_global_norm(15), optax.adamw(rate))
    scan, state = scan_training(matching_loss, net, optimizer, data, 128, 1000)
    for scan_key in jax.random.split(key, steps // 1000):
        state = scan(state, scan_key)
    return state[0]


def _solve(dynamics, y0, t0, t1, tolerance):
    controller = diffrax.PIDController(rtol=tolerance, atol=tolerance)
    term = diffrax.ODETerm(dynamics)
    with jax.default_matmul_precision("highest"):
        solution = diffrax.diffeqsolve(
            term, diffrax.Dopri5(), t0, t1, None, y0, stepsize_controller=controller
        )
    return jax.tree.map(lambda ys: ys[0], solution.ys)


@jax.jit
def log_prob(field, x, tolerance=1e-5):
    def dynamics(t, y, args):
        velocity, push = jax.linearize(lambda x: field(t, x, None), y[0])
        return velocity, jnp.trace(jax.vmap(push)(jnp.eye(len(velocity))))

    x0, change = jax.vmap(lambda x: _solve(dynamics, (x, 0.0), 1.0, 0.0, tolerance))(x)
    return jax.scipy.stats.norm.logpdf(x0).sum(1) + change


@jax.jit
def sample(field, x0, tolerance=1e-5):
    return jax.vmap(lambda x: _solve(field, x, 0.0, 1.0, tolerance))(x0)

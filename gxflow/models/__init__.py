"""Continuous normalizing flows and flow maps, with their ODE, SDE and divergence."""

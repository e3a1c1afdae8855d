"""ODE, SDE and few-step solvers, and divergences. They take plain functions and arrays."""

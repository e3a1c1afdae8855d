"""Flow matching, likelihoods and few-step sampling in JAX and Equinox."""

import lazy_loader

# Names load on first use, so that `gxflow --help` does not wait for JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

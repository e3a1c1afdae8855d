"""Probability paths from noise at t = 0 to data at t = 1."""

from .base import Coefficients as Coefficients
from .base import Path as Path
from .base import Prediction as Prediction
from .geodesic import on_manifold as on_manifold
from .schedules import BrownianBridge as BrownianBridge
from .schedules import ConditionalOptimalTransport as ConditionalOptimalTransport
from .schedules import CosinePath as CosinePath
from .schedules import CustomPath as CustomPath
from .schedules import MinimumNoisePath as MinimumNoisePath
from .schedules import PolynomialPath as PolynomialPath
from .schedules import VariancePreservingPath as VariancePreservingPath

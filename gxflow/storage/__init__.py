"""Any registered pytree to and from one file."""

from .files import atomic_write as atomic_write
from .models import load as load
from .models import save as save
from .registry import register as register

"""Every type, structure and constant that the kernels share with Python code or with other ranks."""

# ruff: noqa: F403
from shoal.kernels.layout.collectives import *
from shoal.kernels.layout.constants import *
from shoal.kernels.layout.copy_tables import *
from shoal.kernels.layout.lists import *
from shoal.kernels.layout.messaging import *
from shoal.kernels.layout.methods import *
from shoal.kernels.layout.network import *
from shoal.kernels.layout.objects import *
from shoal.kernels.layout.process import *
from shoal.kernels.layout.python_objects import *
from shoal.kernels.layout.recording import *
from shoal.kernels.layout.requests import *
from shoal.kernels.layout.segment import *
from shoal.kernels.layout.structures import *
from shoal.kernels.layout.value_types import *

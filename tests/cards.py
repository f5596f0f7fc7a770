"""Tracing for a GPU that is not there."""

import jax
from jax.sharding import AbstractDevice, AbstractMesh


def on_card(kind, sms=132):
    device = AbstractDevice(device_kind=kind, num_cores=sms, platform="gpu")
    return jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=device))

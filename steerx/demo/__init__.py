"""``steerx demo``: steer a small model toward gloom, with SASA and with a vector."""

from steerx.demo.show import run

__all__ = ["run"]

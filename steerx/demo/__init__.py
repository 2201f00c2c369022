"""``steerx demo``: fit a gloomy-against-cheerful probe and steer a small model with it."""

from steerx.demo.show import run

__all__ = ["run"]

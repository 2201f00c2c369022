"""Importing the packages that only some features need."""

from importlib import import_module
from typing import Any


def require(module: str, extra: str) -> Any:
    """The imported ``module``, or an ImportError that names the extra of steerx which installs it."""
    package = module.partition(".")[0]
    try:
        import_module(package)
    except ModuleNotFoundError as error:
        raise ImportError(f"this needs the {package} package: pip install 'steerx[{extra}]'") from error
    return import_module(module)

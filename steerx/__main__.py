"""``python -m steerx``."""

import sys

from steerx.cli import main

sys.exit(main())

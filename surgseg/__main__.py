"""The entry point of `python -m surgseg`."""

import sys

from surgseg.cli import main

sys.exit(main())

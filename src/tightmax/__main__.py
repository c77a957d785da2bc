"""`python -m tightmax`."""

import sys

from tightmax.cli import main

sys.exit(main())

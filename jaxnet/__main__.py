"""`python -m jaxnet` is the `jaxnet` command."""

import sys

from jaxnet.cli.main import main

sys.exit(main())

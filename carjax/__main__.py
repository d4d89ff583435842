import sys

from carjax.cli.main import main

sys.exit(main())

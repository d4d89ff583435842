"""python launch.py --config configs/compcars.py"""

import sys

from carjax.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))

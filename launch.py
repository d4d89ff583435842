"""python launch.py --config configs/compcars.py"""

import sys

from carjax.cli.main import main
from carjax.huge_pages import restart_with_huge_pages

if __name__ == "__main__":
    restart_with_huge_pages()
    sys.exit(main(["train", *sys.argv[1:]]))

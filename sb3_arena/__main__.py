import sys

from sb3_arena.cli import main

if __name__ == "__main__":
    sys.exit(main())

import os

import torch as th

os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
# Tests run one to a core.
th.set_num_threads(1)

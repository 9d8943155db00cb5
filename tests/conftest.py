import os

import torch as th

os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
# Once a Unity test has started gRPC, its fork handlers can crash any later child process, such as ffmpeg.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
# Tests run one to a core.
th.set_num_threads(1)

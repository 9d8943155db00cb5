"""The Udacity build of Unity's Tennis, without Unity. `physics` needs numpy and numba alone."""

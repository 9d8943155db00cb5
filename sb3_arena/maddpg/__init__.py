"""DDPG for several agents, with flipped replay."""

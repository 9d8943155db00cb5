"""Atari Pong, on the real emulator."""

"""The networks and their optimiser: every trick for speed, behind the interfaces of torch."""

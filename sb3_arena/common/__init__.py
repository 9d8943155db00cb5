"""What the algorithms and environments share."""

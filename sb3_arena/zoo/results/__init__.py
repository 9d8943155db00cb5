"""What one does with a finished run: plot it, watch it and export it."""

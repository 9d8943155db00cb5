"""From a config to an env, a model and a run folder, and back."""

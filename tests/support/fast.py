"""The fast paths outside a Run."""

from toolkit.models.fast_paths import FastPaths


def checked(objective, model, data):
    """Lend the objective fast paths, as a Run does, and have it try them."""
    objective.fast_paths = FastPaths(model)
    objective.check(model, data)
    return objective.fast_paths

"""Listing the recipes that +recipe= finds by name."""

from collections.abc import Iterator
from pathlib import Path

from ftpipe.config.hydra_app import HydraApp
from ftpipe.config.recipe_text import About, about_in
from ftpipe.config.recipes import find_recipe, read_recipe, recipe_names
from ftpipe.pipeline.errors import InputError


def list_recipes(app: HydraApp) -> Iterator[tuple[str, Path, About]]:
    """Yield each recipe's name, file and description. A broken recipe is described by its error."""
    for name in recipe_names(app.recipes.folders):
        path = find_recipe(name, app.recipes.folders)
        try:
            yield name, path, about_in(read_recipe(path), path)
        except InputError as error:
            yield name, path, About(f"Broken. {error}")

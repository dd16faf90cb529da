"""List the recipes that +recipe= finds by name, with their purpose and the memory that they need."""

import json

from ftpipe.cli.arguments import subcommand_parser
from ftpipe.config.bundled import RECIPES
from ftpipe.config.hydra_app import HydraApp
from ftpipe.config.json_schema import recipe_schema
from ftpipe.config.recipe_text import About, about_in
from ftpipe.config.recipes import find_recipe, read_recipe, recipe_folders, recipe_names
from ftpipe.pipeline.errors import InputError
from ftpipe.reports.console import Display, printable


def main(arguments: list[str]) -> int:
    parser = subcommand_parser("recipes", __doc__)
    parser.add_argument("-cd", "--config-dir", metavar="DIR", help="a folder with your own recipes")
    parser.add_argument("--schema", action="store_true", help="print the JSON Schema of a recipe, for an editor")
    options = parser.parse_args(arguments)
    if options.schema:
        print(json.dumps(recipe_schema(), indent=1))
        return 0
    folders = recipe_folders(HydraApp(options.config_dir).config_dir)
    rows = [("recipe", "memory", "purpose")]
    for name in recipe_names(folders):
        path = find_recipe(name, folders)
        try:
            about = about_in(read_recipe(path), path)
        except InputError as error:
            about = About(f"Broken. {error}")
        whose = f" [{path}]" * (path.parent != RECIPES)
        rows.append((name, " ".join(about.memory.split()) or "?", " ".join(f"{about.purpose}{whose}".split())))
    names, memories = (max(len(row[column]) for row in rows) for column in (0, 1))
    for name, memory, purpose in rows:
        print(printable(f"{name:<{names}}  {memory:>{memories}}  {purpose}"))
    Display().info("\nMemory is an estimate for the longest rows. For your data and machine: ftpipe plan +recipe=NAME")
    return 0

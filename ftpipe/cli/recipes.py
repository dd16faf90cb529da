"""List the recipes that +recipe= finds by name, with their purpose and the memory that they need."""

import json

from ftpipe.cli.arguments import subcommand_parser
from ftpipe.config import RECIPES
from ftpipe.config.hydra_app import HydraApp
from ftpipe.config.recipe_lookup import describe_recipe, find_recipe, recipe_names
from ftpipe.config.schema import recipe_schema
from ftpipe.reports.console import Display, printable


def main(arguments: list[str]) -> int:
    parser = subcommand_parser("recipes", __doc__)
    parser.add_argument("-cd", "--config-dir", metavar="DIR", help="a folder with your own recipes")
    parser.add_argument("--schema", action="store_true", help="print the JSON Schema of a recipe, for an editor")
    options = parser.parse_args(arguments)
    if options.schema:
        print(json.dumps(recipe_schema(), indent=1))
        return 0
    rows = [("recipe", "memory", "purpose")]
    folders = HydraApp(options.config_dir).recipes.folders
    for name in recipe_names(folders):
        path = find_recipe(name, folders)
        purpose, memory = describe_recipe(path)
        purpose += "" if path.parent == RECIPES else f" [{path}]"
        rows.append((name, " ".join(memory.split()) or "?", " ".join(purpose.split())))
    names, memories = (max(len(row[column]) for row in rows) for column in (0, 1))
    for name, memory, purpose in rows:
        print(printable(f"{name:<{names}}  {memory:>{memories}}  {purpose}"))
    Display().info("\nMemory is an estimate for the longest rows. For your data and machine: ftpipe plan +recipe=NAME")
    return 0

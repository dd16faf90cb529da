"""Writing settings as YAML that reads back, as a recipe, to the very same values."""

import re
from typing import Any

import yaml


def recipe_text(settings: dict[str, Any]) -> str:
    return yaml.dump(escaped(settings), Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)


def escaped(value: Any) -> Any:
    """Final text as a recipe must write it, so that what looks like an interpolation is not one."""
    if isinstance(value, dict):
        return {name: escaped(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(escaped, value))
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        # A recipe's reader takes more for a number than this writer does, such as 1e5.
        return self.represent_scalar("tag:yaml.org,2002:str", data, "'" if data[:1] in "+-0123456789" else None)

    def represent_list(self, data: Any) -> yaml.SequenceNode:
        is_flat = not any(isinstance(item, dict) for item in data)
        return self.represent_sequence("tag:yaml.org,2002:seq", data, flow_style=is_flat)


_Dumper.add_representer(str, _Dumper.represent_str)
_Dumper.add_representer(list, _Dumper.represent_list)

"""The export formats, by the name that `export.formats` takes, in the order of writing."""

# Named and not imported, since the formats import the settings, which take their choices from here.
FORMATS = {
    "adapter": "ftpipe.exporters.adapter:Adapter",
    "merged": "ftpipe.exporters.merged:Merged",
    "gguf": "ftpipe.exporters.gguf.export:Gguf",
    "ollama": "ftpipe.exporters.ollama.export:Ollama",
}


def default_format(*, has_adapter: bool) -> str:
    return "adapter" if has_adapter else "merged"

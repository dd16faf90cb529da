"""Starting the OpenAI-compatible servers, guarding them, and checking their answers."""

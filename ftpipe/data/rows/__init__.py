"""From a file's records to conversations, preference pairs and documents."""

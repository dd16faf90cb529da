"""What llama.cpp expects of each family: its keys, and where its tensors differ from transformers'."""

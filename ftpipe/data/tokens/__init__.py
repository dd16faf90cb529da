"""From rows to labelled tokens, stored in shards."""

"""Showing checkpoints, diffs and runs to people: in a terminal, as a page, and in a notebook."""

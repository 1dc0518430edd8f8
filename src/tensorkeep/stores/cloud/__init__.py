"""Stores that are reached over the network, through obstore. See docs/stores.md."""

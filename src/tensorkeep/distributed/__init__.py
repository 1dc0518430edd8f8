"""Saves, restores and runs that several processes share. See docs/many-machines.md.

Ranks talk through their engine's key-value store, never through a communicator, and rank 0 leads each call.
They exchange only descriptions: every tensor goes straight between its rank and the storage.
"""

"""Plug-ins for training libraries."""

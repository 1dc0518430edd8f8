"""Converting, comparing and combining checkpoints, streamed and across formats."""

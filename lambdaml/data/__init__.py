"""From the user's files to one shard a worker, under one schema."""

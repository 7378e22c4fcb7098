"""A job's options and record in the store, and the launchers that start its workers."""

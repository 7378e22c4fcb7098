"""Collectives, written once over any store."""

"""Submitting a job, watching it, and managing it afterwards."""

"""Predicting a job's time and cost."""

"""A job or a sweep as one HTML file, and its history as CSV and JSON."""

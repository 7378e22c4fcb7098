"""Speed and memory, measured side by side with a peer in one run. They are not tests."""

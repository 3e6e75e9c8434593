"""The sweep's known findings."""

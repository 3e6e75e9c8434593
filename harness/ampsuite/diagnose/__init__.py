"""The diagnosis tools."""

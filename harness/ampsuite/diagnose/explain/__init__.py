"""Names the likely causes of a pasted error or log, without running anything."""

"""One module for each kind of fault. `base.Check` lists the events that a check can hear."""
